"""Queues move between reactors, by hand and by the dynamic scheduler."""

import itertools
import json
import resource
import time

import pytest

from penstock.host import facts
from penstock.target import RpcError

from ..framework import effort
from ..framework.loads import load
from ..framework.mock_guest.memory import KIB, PAGE
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.mock_guest.scsi import GOOD, compare_and_write
from ..framework.rig import noise, round_trips, spdk_rpc
from ..framework.waiting import wait_until

MOVES = effort.rounds(300, "PENSTOCK_MOVES")
# So that a move succeeds however busy the host is.
PATIENT_MS = 10_000


@pytest.fixture
def cores():
    cores = list(facts.usable_cores()[:2])
    assert len(cores) == 2, "these tests need two cores"
    return cores


@pytest.fixture
def rig(start, cores):
    return start(cores=cores)


def places(rig):
    """The core of each queue, by its controller and index."""
    return {
        (controller, int(index)): reactor["lcore"]
        for reactor in rig.call("framework_get_reactors")["reactors"]
        for controller, _, index in (it["name"].rpartition(".") for it in reactor["lw_threads"])
    }


def move(rig, controller, queue, core, timeout_ms=PATIENT_MS):
    where = {"ctrlr": controller, "queue": queue, "lcore": core}
    rig.call("penstock_vhost_move_queue", **where, timeout_ms=timeout_ms)


def move_over(rig, cores, guest, **options):
    """Move a guest's first request queue to the other reactor."""
    queue = guest.path.name, guest.first_request_queue
    (other,) = set(cores) - {places(rig)[queue]}
    move(rig, *queue, other, **options)
    assert places(rig)[queue] == other


def test_moves_under_verified_load_lose_and_repeat_no_request(rig, cores):
    stacks = itertools.product(["blk", "scsi"], ["split-uring", "thin-malloc"])
    bdevs = {}
    for kind, stack in stacks:
        bdev = rig.bdev(stack)
        bdevs[rig.serve(kind, bdev)] = bdev

    def served(op):
        return [rig.iostat(bdev)[f"num_{op}_ops"] for bdev in bdevs.values()]

    def unpaired():
        return [a - b for a, b in zip(served("read"), served("write"), strict=True)]

    # Each run ends by itself, so it waits for every request, and reads each write back once.
    moves, at_start = 0, unpaired()
    while moves < MOVES:
        before = served("write")
        # Unless it is forced, it first reads each disk to look for known data.
        flags = "-w", "verify", "--force", "--queues", 2, "-q", 8, "-t", 1
        with load(rig, bdevs, *flags) as process:
            while process.poll() is None and served("write") == before:
                time.sleep(0.002)
            while process.poll() is None:
                for queue, core in places(rig).items():
                    try:
                        move(rig, *queue, cores[core == cores[0]])
                        moves += 1
                    except RpcError as error:
                        assert "no VM" in str(error) or "not a running" in str(error)
        assert unpaired() == at_start, "a request was carried out twice"
    print(f"{moves} moves during {sum(served('write'))} writes and as many reads")


def test_queue_stays_and_goes_on_when_a_request_is_slow(rig, cores, kind):
    base = rig.bdev()
    rig.call("bdev_error_create", base_name=base)
    guest, bdev = rig.guest(kind, f"EE_{base}"), f"EE_{base}"
    guest.read(0, 512)
    rig.await_idle(guest)
    fault = {"io_type": "read", "error_type": "pending", "penstock_timeout_ms": 600_000}
    rig.call("bdev_error_inject_error", name=bdev, **fault)
    held, before = guest.begin_read(0, 512), places(rig)
    rig.await_taken(guest, held)
    with pytest.raises(RpcError, match="did not end within 10ms"):
        move_over(rig, cores, guest, timeout_ms=None)
    assert round_trips(guest, 4 * KIB) and not held.is_done() and places(rig) == before
    rig.call("bdev_error_resume_pending", name=bdev)
    assert held.result() == bytes(512)
    move_over(rig, cores, guest)
    assert round_trips(guest)


def test_move_does_not_hurry_what_a_limit_holds(rig, cores):
    bdev = rig.bdev("null")
    guest = rig.guest("blk", bdev)
    # A stop would start the second read at once, since its wait is under a minute.
    rig.call("penstock_qos_set", name=bdev, r_bytes_per_sec=10)
    guest.read(0, 512)
    rig.await_idle(guest)
    held = guest.begin_read(0, 512)
    rig.await_taken(guest, held)
    with pytest.raises(RpcError, match="did not end"):
        move_over(rig, cores, guest, timeout_ms=50)
    assert not held.is_done()


def test_command_that_is_set_aside_ends_before_its_queue_moves(rig, cores):
    guest = rig.guest("scsi", rig.delayed(rig.bdev(), read_s=0.1))
    data = noise(512)
    swap = guest.begin_attempt(*compare_and_write(0, bytes(512), data))
    rig.await_taken(guest, swap)
    move_over(rig, cores, guest)
    assert swap.is_done() and swap.result().status == GOOD
    assert guest.read(0, 512) == data


def test_moved_queue_logs_dirty_pages_and_lasts_through_an_upgrade(rig, cores, kind):
    guest, data = rig.guest(kind, rig.bdev("thin-uring")), noise(64 * KIB)
    guest.write(0, data)
    guest.start_logging()
    reads = [guest.begin_read(0, 64 * KIB)]
    move_over(rig, cores, guest)
    reads.append(guest.begin_read(0, 64 * KIB))
    assert [read.result() for read in reads] == [data, data]
    base = guest.stop_ring(guest.first_request_queue)
    written = {start & -PAGE for read in reads for start, _ in read.chain.writable}
    assert written <= guest.take_dirty_pages()
    guest.resume_ring(guest.first_request_queue, base)
    rig.upgrade()
    move_over(rig, cores, guest)
    assert guest.read(0, 64 * KIB) == data


def test_queue_stays_served_when_its_device_cannot_be_opened_on_the_new_reactor(rig, cores):
    guest = rig.guest("blk", rig.bdev("thin-uring"))
    guest.read(0, 512)
    used = {int(fd.name) for fd in (rig.proc / "fd").iterdir()}
    free = (fd for fd in itertools.count() if fd not in used)
    limits, refusals = resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE), 0
    # Each try has one more descriptor, and so fails at a later step.
    for limit in itertools.islice(free, 2, 32):
        resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            move_over(rig, cores, guest)
            break
        except RpcError as error:
            assert "Too many open files" in str(error)
            refusals += 1
        assert round_trips(guest)
    resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, limits)
    assert 0 < refusals < 30 and round_trips(guest) and not rig.status(guest)["last_error"]


def test_bad_moves_and_schedulers_are_refused_by_name(rig, cores):
    bound = rig.connect(rig.serve("scsi", cpumask=f"[{cores[0]}]")).path.name
    for arguments, reason in [
        ((bound, 2, cores[1]), "cpumask lacks"),
        ((bound, 2, 1 << 40), "cpumask lacks"),
        ((bound, 0, cores[0]), "not a running request queue"),
        ((bound, 999, cores[0]), "not a running request queue"),
        ((bound, 2, cores[0], 0), "give 1 to"),
        ((rig.serve(), 0, cores[0]), "no VM"),
        (("absent", 0, cores[0]), "no controller"),
    ]:
        with pytest.raises(RpcError, match=reason):
            move(rig, *arguments)
    for params, reason in [({"name": "fair"}, "static or dynamic"), ({"core_busy": 101}, "to 100")]:
        with pytest.raises(RpcError, match=reason):
            rig.call("framework_set_scheduler", **{"name": "dynamic", **params})
    assert places(rig) == {(bound, 2): cores[0]}
    assert rig.call("framework_get_scheduler")["scheduler_name"] == "static"


def test_scheduler_lasts_through_a_restart_and_an_upgrade(start, folder, cores):
    options = {"cores": cores, "extra_args": ["--state-dir", str(folder / "state")]}
    rig = start(**options)
    spdk_rpc(rig, "framework_set_scheduler", "dynamic", "-p", 500_000, "--load-limit", 30)
    chosen = json.loads(spdk_rpc(rig, "framework_get_scheduler"))
    wanted = {"scheduler_name": "dynamic", "scheduler_period": 500_000, "load_limit": 30}
    assert chosen.items() >= wanted.items()
    assert rig.stop() == 0
    rig = start(**options)
    assert rig.call("framework_get_scheduler") == chosen
    rig.upgrade()
    assert rig.call("framework_get_scheduler") == chosen


def test_dynamic_scheduler_gathers_light_queues_where_a_cpumask_allows(rig, cores):
    free, bound = rig.guest(queues=4), rig.connect(rig.serve(cpumask=f"[{cores[1]}]"))
    assert set(places(rig).values()) == set(cores)
    rig.call("framework_set_scheduler", name="dynamic", period=10_000)

    def is_gathered():
        assert all(round_trips(free, queue=queue) for queue in range(4)) and round_trips(bound)
        return list(places(rig).values()) == [cores[1]] * 5

    wait_until(is_gathered)


def test_dynamic_scheduler_spreads_one_disks_queues_when_their_core_is_busy(rig, cores):
    bdev = rig.bdev()
    controller = rig.serve(bdev=bdev)
    with load(rig, [controller], "--queues", 2, "-o", "64k", "-t", 10 * DEADLINE_S):
        wait_until(lambda: len(places(rig)) == 2 and rig.iostat(bdev)["num_read_ops"])
        for queue in range(2):
            move(rig, controller, queue, cores[0])
        assert set(places(rig).values()) == {cores[0]}
        # A reactor's part of a shared core is not ours to choose, so little counts as busy.
        limits = {"load_limit": 0, "core_busy": 2}
        rig.call("framework_set_scheduler", name="dynamic", period=50_000, **limits)
        wait_until(lambda: set(places(rig).values()) == set(cores))
