"""Rate limits in the target. A busy host can only slow a guest, so these tests check that no limit
is exceeded, and the order of requests. How closely a limit is met is for `make bench`."""

import operator
import signal
import struct
import time

import pytest

from penstock.host import facts
from penstock.target import RpcError
from penstock.util.processes import find_own_program

from ..framework.loads import steady_load
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise, round_trips, run, spdk_rpc
from ..framework.waiting import wait_until

# What a disk may save up, and what a request of its own may be ahead.
SLACK_S = 0.06


def limit(rig, name, **params):
    rig.call("penstock_qos_set", name=name, **params)


def seconds_for(begin):
    start = time.monotonic()
    for request in begin():
        request.result()
    return time.monotonic() - start


def reads(guest, count, size=512, **how):
    return [guest.begin_read(0, size, **how) for _ in range(count)]


def stuck_read(rig, guest):
    """For a disk with one byte a second: a read that would wait for over an hour."""
    guest.read(0, 4 * KIB)
    rig.await_idle(guest)
    return guest.begin_read(0, 4 * KIB)


def settings(rig):
    return rig.call("penstock_qos_get")


@pytest.mark.parametrize("stack", ["null", "split-malloc", "thin-malloc"])
def test_limit_holds_across_the_queues_of_a_disk(shared_rig, kind, stack):
    bdev = shared_rig.bdev(stack)
    guest = shared_rig.guest(kind, bdev, queues=3)
    guest.read(0, 512)
    shared_rig.call("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=150)
    elapsed = seconds_for(lambda: [it for n in range(3) for it in reads(guest, 15, queue=n)])
    assert elapsed > 44 / 150 - SLACK_S
    (entry,) = (it for it in settings(shared_rig)["bdevs"] if it["name"] == bdev)
    assert 0 < entry["throttled_ios"] <= 45
    assert entry["throttled_us"] > 0


def test_limit_holds_across_reactors(start):
    rig = start(cores=facts.usable_cores()[:2])
    bdev = rig.bdev("null")
    limit(rig, bdev, rw_ios_per_sec=200)
    guest = rig.guest("blk", bdev, queues=2)
    elapsed = seconds_for(lambda: reads(guest, 30, queue=0) + reads(guest, 30, queue=1))
    assert elapsed > 59 / 200 - SLACK_S
    assert all(it["lw_threads"] for it in rig.call("framework_get_reactors")["reactors"])


def test_bandwidth_is_limited_and_data_stays_whole(shared_rig, kind):
    bdev = shared_rig.bdev()
    guest, data = shared_rig.guest(kind, bdev), noise(64 * KIB)
    shared_rig.call("bdev_set_qos_limit", name=bdev, w_mbytes_per_sec=1)
    # One that lost its core while polling would charge the first write to an earlier time.
    shared_rig.await_sleep()
    elapsed = seconds_for(lambda: [guest.begin_write(n * 64 * KIB, data) for n in range(6)])
    assert elapsed > 5 / 16 - SLACK_S
    assert guest.read(0, 6 * 64 * KIB) == data * 6


def test_held_read_delays_neither_writes_nor_flushes_and_a_lifted_limit_frees_it(shared_rig, kind):
    bdev = shared_rig.bdev()
    guest = shared_rig.guest(kind, bdev)
    limit(shared_rig, bdev, r_bytes_per_sec=1)
    held = stuck_read(shared_rig, guest)
    guest.write(MIB, noise(4096))
    guest.flush()
    assert not held.is_done()
    limit(shared_rig, bdev, r_bytes_per_sec=0)
    assert held.result() == bytes(4 * KIB)


def test_burst_lets_a_rested_disk_go_beyond_its_rate(shared_rig):
    bdev = shared_rig.bdev("null")
    guest = shared_rig.guest("blk", bdev)
    limit(shared_rig, bdev, r_bytes_per_sec=1, burst_ms=5000 * 1000)
    seconds_for(lambda: reads(guest, 10))
    held = guest.begin_read(0, 512)
    guest.flush()
    assert not held.is_done()
    limit(shared_rig, bdev, r_bytes_per_sec=0)


@pytest.mark.parametrize("way", ["group", "base"])
def test_disks_share_the_limit_of_their_group_or_their_base(rig, way):
    base = rig.bdev("null")
    parts = rig.call("bdev_split_create", base_bdev=base, split_count=3)
    if way == "base":
        limit(rig, base, rw_ios_per_sec=150)
    else:
        rig.call("penstock_qos_set_group", name="tenant", rw_ios_per_sec=150)
        for part in parts:
            limit(rig, part, group="tenant")
    guests = [rig.guest("blk", part) for part in parts]
    assert seconds_for(lambda: [it for g in guests for it in reads(g, 15)]) > 44 / 150 - SLACK_S


def test_bdev_and_its_base_may_be_in_one_group(rig):
    base = rig.bdev()
    part = rig.call("bdev_split_create", base_bdev=base, split_count=2)[0]
    rig.call("penstock_qos_set_group", name="all", queue_depth=1)
    for name in (base, part):
        limit(rig, name, group="all")
    assert round_trips(rig.guest("blk", part))


def test_group_keeps_its_depth_and_a_minimum_goes_past_it(rig):
    slow = rig.delayed(rig.bdev("null"), write_s=3600)
    hog, plain, promised = rig.call("bdev_split_create", base_bdev=slow, split_count=3)
    rig.call("penstock_qos_set_group", name="pool", queue_depth=2)
    for name in (hog, plain):
        limit(rig, name, group="pool")
    limit(rig, promised, group="pool", min_ios_per_sec=100)
    hog, plain, promised = (rig.guest("blk", name) for name in (hog, plain, promised))
    writes = [hog.begin_write(0, bytes(512)) for _ in range(2)]
    wait_until(lambda: rig.in_flight(hog) == 2)
    held = plain.begin_read(0, 512)
    seconds_for(lambda: reads(promised, 5))
    assert not held.is_done()
    rig.call(
        "bdev_delay_update_latency", delay_bdev_name=slow, latency_type="p99_write", latency_us=0
    )
    seconds_for(lambda: [*writes, held])


def test_weights_divide_a_group_under_the_generator(start):
    rig = start(cores=facts.usable_cores()[:2])
    parts = rig.call("bdev_split_create", base_bdev=rig.bdev("null"), split_count=2)
    rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=400)
    for part, weight in zip(parts, (100, 300), strict=True):
        limit(rig, part, group="pool", weight=weight)
    controllers = [rig.serve("blk", part) for part in parts]

    def served():
        return [it["num_read_ops"] for it in rig.call("bdev_get_iostat", names=parts)["bdevs"]]

    # So deep that neither disk runs dry while the generator is off its core.
    at_rest = served()
    with steady_load(rig, controllers, "--indirect", "-q", 1024):
        wait_until(lambda: all(map(operator.gt, served(), at_rest)))
        before = served()
        wait_until(lambda: sum(served()) > sum(before) + 400)
        light, heavy = map(operator.sub, served(), before)
        rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=0)
    assert heavy > 2 * light > 0


def test_no_request_is_forgotten_when_dozens_of_disks_are_held(rig):
    parts = rig.call("bdev_split_create", base_bdev=rig.bdev("null"), split_count=48)
    for part in parts:
        limit(rig, part, rw_ios_per_sec=10_000)
    sockets = [rig.socket(rig.serve("blk", part)) for part in parts]
    run(find_own_program("penstock-perf"), "vhost", "-t", 1, "--timeout", 20, "--blk", *sockets)


def test_write_same_does_not_get_round_a_limit(shared_rig):
    bdev = shared_rig.bdev()
    guest = shared_rig.guest("scsi", bdev)
    guest.read(0, 512)
    limit(shared_rig, bdev, w_bytes_per_sec=4 * MIB)
    cdb = struct.pack(">BBQIBB", 0x93, 0, 0, 2048, 0, 0)
    elapsed = seconds_for(lambda: [guest.begin(cdb, b"x" * 512) for _ in range(3)])
    assert elapsed > 0.5 - SLACK_S


def test_stopping_a_queue_starts_what_is_held_and_the_disk_still_pays(rig):
    bdev = rig.bdev("null")
    guest = rig.guest("blk", bdev)
    limit(rig, bdev, rw_ios_per_sec=1)
    held = reads(guest, 40)
    # A queue takes its requests in order, and no limit holds a flush.
    guest.flush()
    assert not held[-1].is_done()
    guest.resume_ring(0, guest.stop_ring(0))
    assert all(request.is_done() for request in held)
    later = guest.begin_read(0, 512)
    guest.flush()
    assert not later.is_done()


def test_stopping_a_queue_borrows_nothing_from_its_group(rig):
    rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=100)
    limit(rig, bdev := rig.bdev("null"), group="pool")
    guest, start = rig.guest("blk", bdev), time.monotonic()
    held = reads(guest, 40)
    wait_until(lambda: held[0].is_done())
    guest.stop_ring(0)
    done = sum(request.is_done() for request in held)
    assert time.monotonic() - start > (done - 1) / 100 - SLACK_S


def test_absent_member_keeps_its_minimum_and_its_group(start, folder):
    options = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start(**options)
    rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=100)
    limit(rig, bdev := rig.bdev("aio"), group="pool", min_ios_per_sec=80)
    rig.stop()
    (folder / f"{bdev}.img").unlink()
    rig = start(**options)
    with pytest.raises(RpcError, match="80 IOPS"):
        rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=50)
    with pytest.raises(RpcError, match="could not be restored"):
        rig.call("penstock_qos_delete_group", name="pool")


@pytest.mark.parametrize("end", ["upgrade", "stop"])
def test_held_request_holds_up_neither_an_upgrade_nor_a_shutdown(rig, end):
    bdev = rig.bdev("aio")
    guest = rig.guest("blk", bdev)
    limit(rig, bdev, r_bytes_per_sec=1)
    held, before = stuck_read(rig, guest), settings(rig)
    rig.await_taken(guest, held)
    getattr(rig, end)()
    assert held.result() == bytes(4 * KIB)
    if end == "upgrade":
        assert settings(rig) == before
        held = stuck_read(rig, guest)
        guest.flush()
        assert not held.is_done()


def test_reactor_sleeps_while_a_request_is_held(rig):
    bdev = rig.bdev("null")
    guest = rig.guest("blk", bdev)
    limit(rig, bdev, r_bytes_per_sec=1)
    rig.await_taken(guest, stuck_read(rig, guest))
    rig.await_sleep()


def test_limits_and_groups_come_back_after_a_kill(start, folder):
    options = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start(**options)
    volume, part = rig.bdev("thin-aio"), rig.bdev("split-aio")
    rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=900, burst_ms=5, queue_depth=7)
    limit(rig, volume, group="pool", weight=5, min_ios_per_sec=50, w_bytes_per_sec=12345)
    rig.call("bdev_set_qos_limit", name=part, rw_ios_per_sec=1500)
    before = settings(rig)
    assert [len(before["bdevs"]), before["groups"][0]["bdevs"]] == [2, [volume]]
    rig.stop(signal.SIGKILL)
    after = settings(start(**options))
    assert after["groups"] == before["groups"]
    assert sorted(map(str, after["bdevs"])) == sorted(map(str, before["bdevs"]))


def test_stock_client_sets_and_shows_limits_and_leaves_the_others(shared_rig):
    bdev = shared_rig.bdev("null")
    spdk_rpc(
        shared_rig, "bdev_set_qos_limit", bdev, "--rw-ios-per-sec", 50, "--r-mbytes-per-sec", 9
    )
    shared_rig.call("set_bdev_qos_limit", name=bdev, w_mbytes_per_sec=2**64 - 1, r_mbytes_per_sec=0)
    assert shared_rig.call("bdev_get_bdevs", name=bdev)[0]["assigned_rate_limits"] == {
        "rw_ios_per_sec": 50,
        "rw_mbytes_per_sec": 0,
        "r_mbytes_per_sec": 0,
        "w_mbytes_per_sec": 2**44,
    }
    shared_rig.guest("blk", bdev).write(0, bytes(MIB))


def test_refusals_name_the_fix_and_change_nothing(rig):
    one, two, alone = (rig.bdev("null") for _ in range(3))
    rig.call("penstock_qos_set_group", name="pool", rw_ios_per_sec=1000)
    limit(rig, one, group="pool", min_ios_per_sec=700)
    before = settings(rig)
    for method, params, hint in [
        ("bdev_set_qos_limit", {"name": one}, "give any of rw_ios_per_sec"),
        ("bdev_set_qos_limit", {"name": one, "rw_ios_per_sec": -1}, "whole number"),
        ("bdev_set_qos_limit", {"name": "nil", "rw_ios_per_sec": 1}, "no bdev"),
        ("penstock_qos_set", {"name": one, "rw_iops": 1}, "rw_iops"),
        ("penstock_qos_set", {"name": one, "weight": 10_001}, "from 1 to 10000"),
        ("penstock_qos_set", {"name": alone, "weight": 5, "r_ios_per_sec": 1}, "give a group"),
        ("penstock_qos_set", {"name": two, "group": "nil"}, "penstock_qos_set_group"),
        ("penstock_qos_set", {"name": two, "group": "pool", "min_ios_per_sec": 301}, "1001 IOPS"),
        ("penstock_qos_set_group", {"name": "pool", "w_ios_per_sec": 699}, "raise the limit"),
        ("penstock_qos_set_group", {"name": "a\nb"}, "printable"),
        ("penstock_qos_delete_group", {"name": "pool"}, "take it out"),
    ]:
        with pytest.raises(RpcError, match=hint):
            rig.call(method, **params)
    assert settings(rig) == before
    limit(rig, one, group="")
    rig.call("penstock_qos_delete_group", name="pool")
    assert settings(rig) == {"bdevs": [], "groups": [], "pools": []}
