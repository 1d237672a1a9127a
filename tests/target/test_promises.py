"""Latency promises and histograms in the target. A busy host can only slow a guest, so these tests
wait for what a missing promise could never give. How well one is kept is for `make bench`."""

import pytest

from penstock.host import facts
from penstock.monitor import latency
from penstock.target import RpcError

from ..framework.loads import steady_load
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until

# Four neighbours at depth 128 give this drive a backlog of half a second.
SLOW_DRIVE = "iops=1000"
P99_US = 64_000
FLOOD = ("-q", 128, "--indirect")


def promise(rig, name, p99_us=P99_US):
    rig.call("penstock_qos_set", name=name, p99_us=p99_us)


def entries(rig):
    return {it["name"]: it for it in rig.call("penstock_qos_get")["bdevs"]}


def status(rig, name):
    return entries(rig)[name]["promise"]


def histogram(rig, name, kind="read"):
    return latency.from_rpc(rig.iostat(name)[f"{kind}_latency_histogram"])


def split(rig, base, count):
    return rig.call("bdev_split_create", base_bdev=base, split_count=count)


def light_beside_flood(rig, bdevs, *flags):
    """The first bdev gets 100 requests a second, and the others as many as they take."""
    controllers = [rig.serve("blk", bdev) for bdev in bdevs]
    return steady_load(rig, controllers, *FLOOD, "--rate", 100, "--paced", 1, *flags)


def next_median_us(rig, name, requests=20):
    before = histogram(rig, name)
    wait_until(lambda: histogram(rig, name).total() >= before.total() + requests)
    return latency.percentile_us(histogram(rig, name) - before, 50)


def disks_on_one_drive(rig, layout):
    if layout == "namespaces":
        return rig.drive(f"{SLOW_DRIVE},namespaces=5")
    [drive] = rig.drive(SLOW_DRIVE)
    if layout == "splits":
        return split(rig, drive, 5)
    rig.call("bdev_lvol_create_lvstore", bdev_name=drive, lvs_name="tank")
    rig.call("penstock_qos_set_pool", name="tank", queue_depth=400)
    shape = {"lvs_name": "tank", "size_in_mib": 1}
    volumes = [rig.call("bdev_lvol_create", lvol_name=f"v{n}", **shape) for n in range(5)]
    for volume in volumes:
        guest = rig.guest("blk", volume)
        guest.write(0, noise(MIB))
        rig.detach(guest)
    return volumes


@pytest.mark.parametrize("layout", ["splits", "namespaces", "limited pool"])
def test_promise_shortens_the_backlog_on_two_reactors_and_starves_nobody(start, layout):
    rig = start(cores=facts.usable_cores()[:2])
    db, *neighbours = bdevs = disks_on_one_drive(rig, layout)
    with light_beside_flood(rig, bdevs):
        wait_until(lambda: next_median_us(rig, db) > 3 * P99_US)
        promise(rig, db)
        wait_until(lambda: next_median_us(rig, db) <= P99_US)
        assert all(next_median_us(rig, it, requests=5) for it in neighbours)
        assert all(entries(rig)[it]["throttled_ios"] > 0 for it in neighbours)
        assert 1 <= wait_until(lambda: status(rig, db)["others_depth"]) < 2 * P99_US / 1000
        promise(rig, db, 0)
        assert entries(rig) == {}
        wait_until(lambda: next_median_us(rig, db) > 3 * P99_US)


def test_shorter_promise_holds_back_a_longer_one(rig):
    bdevs = split(rig, rig.drive(SLOW_DRIVE)[0], 3)
    for bdev, p99_us in zip(bdevs, (P99_US, 5_000_000, 5_000_000), strict=True):
        promise(rig, bdev, p99_us)
    with light_beside_flood(rig, bdevs):
        wait_until(lambda: all(entries(rig)[it]["throttled_ios"] for it in bdevs[1:]))
        wait_until(lambda: next_median_us(rig, bdevs[0]) <= P99_US)
        assert entries(rig)[bdevs[0]]["throttled_ios"] == 0


def test_minimum_that_fills_the_drive_does_not_starve_the_other_neighbours(rig):
    db, insured, plain = split(rig, rig.drive(SLOW_DRIVE)[0], 3)
    rig.call("penstock_qos_set_group", name="gold", queue_depth=400)
    rig.call("penstock_qos_set", name=insured, group="gold", min_ios_per_sec=100_000)
    promise(rig, db, 5000)
    guest = rig.guest("blk", plain)
    with light_beside_flood(rig, [db, insured]):
        wait_until(lambda: status(rig, db)["state"] == "missed")
        for _ in range(3):
            guest.read(0, 512)


def test_held_neighbour_can_be_reset_and_snapshotted_while_the_promise_changes(start):
    rig = start(cores=facts.usable_cores()[:2])
    db, flooder, volume, *_ = disks_on_one_drive(rig, "limited pool")
    guest = rig.guest("blk", volume)
    with steady_load(rig, [rig.serve("blk", it) for it in (db, flooder)], "-q", 16):
        for number, p99_us in enumerate((5000, 10, 0)):
            data = noise(4 * KIB)
            writes = [guest.begin_write(n * len(data), data) for n in range(20)]
            # A queue takes its requests in order, and no promise holds a flush.
            guest.flush()
            promise(rig, db, p99_us)
            rig.call("bdev_lvol_snapshot", lvol_name=volume, snapshot_name=f"s{number}")
            guest.resume_ring(0, guest.stop_ring(0))
            assert all(write.is_done() for write in writes)
            assert guest.read(0, 20 * len(data)) == 20 * data


def test_files_on_one_file_system_are_neighbours_and_other_drives_are_not(rig):
    db, other_file = rig.bdev("aio"), rig.bdev("uring")
    rig.bdev("malloc")
    rig.drive()
    promise(rig, db)
    assert set(entries(rig)) == {db, other_file}
    assert round_trips(rig.guest("blk", db)) and round_trips(rig.guest("scsi", other_file))


def test_idle_disk_lets_go_and_stuck_requests_stop_no_other_disk(rig):
    db, part, third = split(rig, rig.bdev("null"), 3)
    stuck = rig.guest("blk", slow := rig.delayed(part, write_s=3600))
    promise(rig, db)
    assert status(rig, db) == {"state": "idle", "requests": 0, "late_requests": 0} | {
        "others_depth": None
    }
    writes = [stuck.begin_write(0, bytes(512)) for _ in range(20)]
    stuck.flush()
    with steady_load(rig, [rig.serve("blk", db)], "--rate", 10, "-q", 1):
        wait_until(lambda: status(rig, db)["others_depth"])
        rig.guest("blk", third).read(0, 512)
    wait_until(lambda: status(rig, db)["others_depth"] is None)
    assert not any(write.is_done() for write in writes)
    rig.call(
        "bdev_delay_update_latency", delay_bdev_name=slow, latency_type="p99_write", latency_us=0
    )


def test_clone_of_a_neighbour_does_not_wait_for_its_own_place(rig):
    db, image, device = split(rig, rig.bdev("malloc", size=96 * MIB), 3)
    rig.call("bdev_lvol_create_lvstore", bdev_name=device, lvs_name="tank")
    clone = rig.call("bdev_lvol_clone_bdev", bdev=image, lvs_name="tank", clone_name="clone")
    promise(rig, db)
    guest = rig.guest("blk", clone)
    with steady_load(rig, [rig.serve("blk", db)], "--rate", 100):
        wait_until(lambda: status(rig, db)["others_depth"])
        for read in [guest.begin_read(0, 4 * KIB) for _ in range(40)]:
            read.result()
    assert entries(rig)[image]["throttled_ios"] == 0


@pytest.mark.parametrize(
    ("drive", "settings", "state"),
    [
        ("", {"p99_us": 10_000_000}, "kept"),
        ("latency_us=2000", {"p99_us": 1000}, "unkeepable"),
        ("", {"p99_us": 100_000, "rw_ios_per_sec": 20}, "limited"),
    ],
)
def test_state_says_whether_the_promise_is_kept_and_why_not(rig, drive, settings, state):
    [db] = rig.drive(drive)
    rig.call("penstock_qos_set", name=db, **settings)
    guest = rig.guest("blk", db)
    for read in [guest.begin_read(0, 512) for _ in range(10)]:
        read.result()
    guest.flush()
    got = status(rig, db)
    assert (got["state"], got["requests"]) == (state, 10)
    assert (got["late_requests"] == 0) == (state == "kept")


def test_promise_comes_back_after_a_kill_and_an_upgrade_under_load(boot):
    rig = boot()
    db, neighbour = split(rig, rig.bdev("aio"), 2)
    promise(rig, db)
    rig = boot(rig)
    assert entries(rig)[db]["p99_us"] == P99_US
    with light_beside_flood(rig, [db, neighbour]):
        wait_until(lambda: status(rig, db)["requests"])
        rig.upgrade()
        wait_until(lambda: status(rig, db)["requests"] and entries(rig)[neighbour]["throttled_ios"])


def test_promise_ends_with_its_bdev(rig):
    base = rig.bdev("null")
    promise(rig, split(rig, base, 2)[0])
    rig.call("bdev_split_delete", base_bdev=base)
    wait_until(lambda: entries(rig) == {})


@pytest.mark.parametrize("p99_us", [9, 10_000_001, -1, 2**32, "1ms", 1.5])
def test_promise_out_of_range_is_refused_and_changes_nothing(shared_rig, p99_us):
    bdev = shared_rig.bdev("null")
    with pytest.raises(RpcError, match="p99"):
        shared_rig.call("penstock_qos_set", name=bdev, rw_ios_per_sec=5, p99_us=p99_us)
    assert bdev not in entries(shared_rig)


def test_histograms_count_each_read_and_write_and_outlive_the_guest(rig, kind):
    slow = rig.delayed(rig.bdev(), write_s=0.02)
    guest = rig.guest(kind, slow, queues=2)
    for queue in (0, 1, 1):
        guest.write(0, bytes(512), queue=queue)
    for read in [guest.begin_read(0, 512) for _ in range(7)]:
        read.result()
    guest.flush()
    rig.call("penstock_bdev_set_histograms", enable=False)
    guest.read(0, 512)
    rig.detach(guest)
    writes, stats = histogram(rig, slow, "write"), rig.call("bdev_get_iostat", name=slow)
    assert (histogram(rig, slow).total(), writes.total()) == (7, 3)
    slowest_us = 1e6 * stats["bdevs"][0]["max_write_latency_ticks"] / stats["tick_rate"]
    assert min(writes) >= 20_000 and slowest_us <= max(writes) <= slowest_us * 9 / 8


def test_simulated_drive_takes_longer_for_a_longer_backlog_and_can_slow_down(rig):
    [bdev] = rig.drive("iops=1000", name="Slow")
    guest = rig.guest("blk", bdev)
    for _ in range(2):
        rig.call("penstock_nvme_inject", name="Slow", fault="slow_down")
    # Each takes two turns of 4 ms. The last cannot end before all have had theirs.
    began = rig.call("bdev_get_iostat", name=bdev)
    for read in [guest.begin_read(0, 64 * KIB) for _ in range(10)]:
        read.result()
    ended = rig.call("bdev_get_iostat", name=bdev)
    assert (ended["ticks"] - began["ticks"]) / ended["tick_rate"] > 0.079
    rig.drive(name="Instant")
    with pytest.raises(RpcError, match="iops=100000"):
        rig.call("penstock_nvme_inject", name="Instant", fault="slow_down")
