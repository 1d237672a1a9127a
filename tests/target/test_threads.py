"""The daemon's threads do not grow with its disks, and a disk that is stuck holds up no other."""

import os
from collections import Counter
from contextlib import suppress

from ..framework.mock_guest.memory import MIB, Memory, Region
from ..framework.mock_guest.protocol import Message, frame, state
from ..framework.mock_guest.ring import Framing
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until

# The first 48 disks have guests, and are 24 each of aio and uring, and of blk and scsi. That is
# more than either limit below, so one thread for each disk of any one kind fails the test.
AIO_DISKS, GUESTS = 24, 48
DISKS = int(os.environ.get("PENSTOCK_DISKS", GUESTS))
# The most workers that the blocking thread pool keeps busy, not counting those that are blocked.
POOL_WORKERS = 16
# The main thread, the reactor, the watchdog and a few such, with slack.
FIXED_THREADS = 12


def thread_names(rig):
    names = Counter()
    for task in (rig.proc / "task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            names[(task / "comm").read_text().strip().rstrip("-0123456789")] += 1
    return names


def connect(rig, controller):
    return rig.connect(controller, memory=Memory([Region(0, MIB)]))


def await_few_threads(rig):
    def is_within_bounds():
        names = thread_names(rig)
        # The kernel gives each reactor at most four io_uring workers for each CPU.
        return (
            names.pop("iou-wrk", 0) <= 4 * os.cpu_count()
            and names.pop("blocking", 0) <= POOL_WORKERS
            and names.total() <= FIXED_THREADS
        )

    try:
        wait_until(is_within_bounds)
    finally:
        names = thread_names(rig)
        print(f"{DISKS} disks take {names.total()} threads: {dict(names)}")


def test_thread_count_does_not_depend_on_the_number_of_disks(rig):
    controllers = [
        rig.serve(
            ("blk", "scsi")[number % 2],
            rig.bdev("aio" if number < AIO_DISKS else "uring", size=MIB),
        )
        for number in range(DISKS)
    ]
    await_few_threads(rig)
    for controller in controllers[:GUESTS]:
        guest = connect(rig, controller)
        # A write to a hole, an unaligned buffer and a discard each take a different blocking path.
        assert round_trips(guest) and round_trips(guest, framing=Framing(skew=1))
        guest.discard(0, 4096)
        guest.flush()
    await_few_threads(rig)


def test_more_stuck_queues_than_pool_workers_hold_up_no_other_disk(rig):
    stuck = []
    for _ in range(POOL_WORKERS + 4):
        base = rig.bdev(size=MIB)
        rig.call("bdev_error_create", base_name=base)
        name = f"EE_{base}"
        guest = connect(rig, rig.serve("blk", name))
        rig.call(
            "bdev_error_inject_error",
            name=name,
            io_type="write",
            error_type="pending",
            penstock_timeout_ms=600_000,
        )
        rig.await_taken(guest, guest.begin_write(0, noise(512)))
        # The reply has to wait for the write, and so takes a thread.
        guest.link.send(frame(Message.GET_VRING_BASE, state(0, 0)))
        stuck.append((guest, name))
    wait_until(lambda: thread_names(rig)["blocking"] >= len(stuck))

    newcomer = connect(rig, rig.serve("scsi", rig.bdev("aio")))
    assert round_trips(newcomer, framing=Framing(skew=1))
    assert all(rig.in_flight(guest) == 1 for guest, _ in stuck)

    for guest, name in stuck:
        rig.call("bdev_error_resume_pending", name=name)
        assert guest.link.reply(Message.GET_VRING_BASE) == state(0, 1)


def test_reactor_whose_affinity_was_widened_is_pinned_again(rig):
    [reactor] = rig.call("framework_get_reactors")["reactors"]
    os.sched_setaffinity(reactor["tid"], os.sched_getaffinity(0))
    wait_until(lambda: os.sched_getaffinity(reactor["tid"]) == {reactor["lcore"]})
