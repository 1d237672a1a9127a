"""Guests come, work and go, and the daemon ends as it began. `make soak` makes 10,000 visits."""

import os
import re

from .mock_guest.memory import KIB, MIB, Memory, Region
from .rig import DRIVERS, noise, round_trips, wait_until

VISITS = int(os.environ.get("PENSTOCK_VISITS", "200"))
WARM_UP_VISITS = 60
# What the allocator may hold on to. Over 10,000 visits it is 26 bytes for each.
SLACK_KIB = 256


def visit(path, number):
    """Each has an in-flight region, and they leave in five ways."""
    kind = path.name.split(".")[0]
    guest = DRIVERS[kind](path, queues=2, memory=Memory([Region(0, MIB)]))
    assert guest.inflight and round_trips(guest, queue=1)
    match number % 5:
        case 1:
            guest.reset()
            assert round_trips(guest)
        case 2:
            guest.start_logging()
            guest.begin_write(0, noise(4 * KIB))
        case 3:
            guest.link.send(bytes(12), [guest.memory.regions[0].fd])
        case 4:
            guest.ring.offer(guest.ring.size)
    guest.close()


def level(rig):
    status = (rig.proc / "status").read_text()
    threads, resident = (
        int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("Threads", "RssAnon")
    )
    mappings = len((rig.proc / "maps").read_text().splitlines())
    return {
        "descriptors": rig.descriptor_count(),
        "mappings": mappings,
        "threads": threads,
        "memory_kib": resident,
    }


def test_visits_leave_descriptors_mappings_threads_and_memory_as_they_were(rig):
    stacks = [(kind, stack) for kind in DRIVERS for stack in ("uring", "thin-aio")]
    paths = [rig.socket(rig.serve(kind, rig.bdev(stack))) for kind, stack in stacks]

    def make_visits(count):
        for number in range(count):
            visit(paths[number % len(paths)], number)
        wait_until(lambda: not any(each["sessions"] for each in rig.client.controllers().values()))
        wait_until(lambda: rig.guest_mappings() == 0)

    make_visits(WARM_UP_VISITS)
    before = level(rig)
    make_visits(VISITS)
    # Whether two neighbouring mappings of the allocator merge depends on where they landed.
    allowed = before | {
        "memory_kib": before["memory_kib"] + SLACK_KIB,
        "mappings": before["mappings"] + 8,
    }
    try:
        wait_until(lambda: all(count <= allowed[key] for key, count in level(rig).items()))
    finally:
        print(f"before {VISITS} visits: {before}\nafter: {level(rig)}")
