"""Guests come, work and go, and the daemon ends as it began. `make soak` makes 10,000 visits."""

import re
import struct

import pytest

from ..framework import effort
from ..framework.mock_guest.memory import KIB, MIB, Memory, Region
from ..framework.rig import DRIVERS, make_file, noise, round_trips, run
from ..framework.waiting import wait_until

VISITS = effort.rounds(200, "PENSTOCK_VISITS")
WARM_UP_VISITS = 60
# Lists grow to their longest use, and the allocator keeps pages and mappings that it has freed.
SLACK = {"heap_bytes": 16 * KIB, "resident_kib": 2048, "mappings": 8}

# Preloaded, it keeps a count of its rounds and of the bytes that are allocated in a file.
HEAP_GAUGE = """
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
static void *report(void *unused) {
    volatile size_t *out = mmap(0, 16, PROT_WRITE, MAP_SHARED, open(FILE_NAME, O_RDWR), 0);
    for (;; usleep(50000)) {
        struct mallinfo2 heap = mallinfo2();
        out[1] = heap.uordblks + heap.hblkhd;
        out[0]++;
    }
}
__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, 0, report, 0);
}
"""


@pytest.fixture
def rig(start, folder, monkeypatch):
    library, name = folder / "gauge.so", f'-DFILE_NAME="{make_file(folder / "heap", 16)}"'
    run("cc", "-shared", "-fPIC", name, "-o", library, "-xc", "-", input=HEAP_GAUGE)
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        # What a thread's cache holds would count as allocated.
        patch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
        return start()


def heap_bytes(rig):
    def reading():
        return struct.unpack("2N", (rig.folder / "heap").read_bytes())

    rounds, _ = reading()
    wait_until(lambda: reading()[0] > rounds + 1)
    return reading()[1]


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
    heap = heap_bytes(rig)
    status = (rig.proc / "status").read_text()
    threads, resident = (
        int(re.search(rf"{key}:\s+(\d+)", status)[1]) for key in ("Threads", "RssAnon")
    )
    mappings = len((rig.proc / "maps").read_text().splitlines())
    return {
        "descriptors": rig.descriptor_count(),
        "mappings": mappings,
        "threads": threads,
        "heap_bytes": heap,
        "resident_kib": resident,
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
    allowed = {key: count + SLACK.get(key, 0) for key, count in before.items()}
    try:
        wait_until(lambda: all(count <= allowed[key] for key, count in level(rig).items()))
    finally:
        print(f"before {VISITS} visits: {before}\nafter: {level(rig)}")
