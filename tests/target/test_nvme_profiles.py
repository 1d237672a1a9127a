"""The NVMe driver, on simulated drives that have the habits of real ones.

A stalled drive answers nothing, so what the driver has sent it shows the depth and the order of
commands without any timing.
"""

import os
import re

import pytest

from penstock.target import RpcError

from ..framework.loads import steady_load
from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import GIB, KIB, MIB
from ..framework.mock_guest.ring import Framing
from ..framework.rig import DRIVE_PROFILES, noise, round_trips
from ..framework.waiting import wait_until
from .test_nvme import inject, on_drive, stats

BULK_COMMANDS = 8
CORES = sorted(os.sched_getaffinity(0))[:2]


def reset(rig):
    rig.call("bdev_nvme_reset_controller", name="D")


def workarounds(rig):
    return " ".join(rig.call("penstock_nvme_get_health", name="D")[0]["workarounds"])


def stall(rig):
    """Returns a function that counts the commands which the drive has been sent since."""
    inject(rig, "stall")
    before = stats(rig)["commands"]
    return lambda: stats(rig)["commands"] - before


def begin_zeroing(guest, offset, size):
    return guest.begin(blk.WRITE_ZEROES, data=blk.extent(offset, size))


def test_every_profile_is_under_test_or_is_the_broken_one(rig):
    with pytest.raises(RpcError) as refusal:
        rig.drive("profile=unheard-of")
    offered = re.search(r"give (.*drops-writes)", str(refusal.value))[1].split(" or ")
    assert sorted(offered) == sorted([*DRIVE_PROFILES, "drops-writes"])


def test_broken_profile_loses_a_write_without_a_word(rig):
    guest = on_drive(rig, "profile=drops-writes")
    assert [round_trips(guest, size=512) for _ in range(50)].count(False) == 1


@pytest.mark.parametrize("size", [4 * KIB, 16 * KIB])
def test_copied_guest_has_the_drives_full_depth(rig, size):
    guest = rig.guest("blk", rig.drive("latency_us=80", "D")[0], ring_size=1024)
    blocks, copied = [noise(size) for _ in range(256)], stats(rig)["bounced_commands"]
    sent = stall(rig)
    writes = [guest.begin_write(n * size, data) for n, data in enumerate(blocks)]
    wait_until(lambda: sent() == 256, "all the writes to be in the drive")
    assert stats(rig)["bounced_commands"] - copied == 256
    reset(rig)
    for write in writes:
        write.result()
    reads = [guest.begin_read(n * size, size) for n in range(256)]
    assert [read.result() for read in reads] == blocks


def test_copied_requests_of_all_sizes_share_too_few_bounce_buffers(rig):
    guest = rig.guest("blk", rig.drive("latency_us=5000", "D")[0], ring_size=512)
    sizes = [512, 20 * KIB, 32 * KIB, 300 * KIB] * 20
    blocks = {n * 300 * KIB: noise(size) for n, size in enumerate(sizes)}
    sent = stall(rig)
    writes = [guest.begin_write(offset, data) for offset, data in blocks.items()]
    wait_until(lambda: rig.in_flight(guest) == len(writes))
    assert sent() < len(writes) + 40, "the long writes have three parts each"
    reset(rig)
    for write in writes:
        write.result()
    reads = [guest.begin_read(offset, len(data)) for offset, data in blocks.items()]
    assert [read.result() for read in reads] == list(blocks.values())


@pytest.mark.parametrize("cache", ["on", "off"])
def test_neighbour_does_not_wait_for_a_tenant_that_zeroes(rig, cache):
    """The tenant has more requests than the drive's queue has entries."""
    shape = f"profile=p4510,cache={cache},namespaces=2,size_mib=1024,data=off,entries=128"
    tenant, neighbour = (rig.guest("blk", bdev, ring_size=512) for bdev in rig.drive(shape, "D"))
    sent = stall(rig)
    zeroing = [begin_zeroing(tenant, n * 2 * MIB, 2 * MIB) for n in range(130)]
    wait_until(lambda: rig.in_flight(tenant) == len(zeroing) and sent() >= BULK_COMMANDS)
    others = [neighbour.begin_read(0, 64 * KIB), neighbour.begin(blk.FLUSH)]
    if cache == "off":
        others.pop().result()
    wait_until(lambda: sent() >= BULK_COMMANDS + len(others))
    assert sent() == BULK_COMMANDS + len(others)
    reset(rig)
    for request in [*others, *zeroing]:
        request.result()
    assert stats(rig)["seen"]["writes"] == 130 * 2 * MIB // (128 * KIB)


def test_lost_drive_fails_the_zeroing_that_waits_for_its_turn(rig):
    guest = on_drive(rig, f"size_mib={32 * KIB},data=off,entries=32")
    inject(rig, "die")
    for request in [begin_zeroing(guest, n * GIB, GIB) for n in range(32)]:
        with pytest.raises(DiskError):
            request.result()
    rig.detach(guest)
    rig.call("bdev_nvme_detach_controller", name="D")


@pytest.mark.parametrize(
    ("shape", "counts"), [("write_zeroes=off", True), ("profile=refuses-zeroes", True), ("", False)]
)
def test_zeroes_count_against_a_limit_only_if_they_are_really_written(rig, shape, counts):
    (part,) = rig.call("bdev_split_create", base_bdev=rig.drive(shape, "D")[0], split_count=1)
    guest = rig.guest("blk", part)
    guest.write_zeroes(0, 4 * KIB)
    rig.call("penstock_qos_set", name=part, w_bytes_per_sec=1)
    guest.write_zeroes(0, 4 * KIB)
    second = begin_zeroing(guest, 0, 4 * KIB)
    if counts:
        for _ in range(3):
            guest.read(0, 512)
        assert not second.is_done()
        rig.call("penstock_qos_set", name=part, w_bytes_per_sec=0)
    second.result()


@pytest.mark.parametrize(
    ("profile", "failed_starts"),
    [
        ("p4510", 0),
        ("all-ones-in-reset", 0),
        ("slow-start", 0),
        ("fails-first-start", 1),
        pytest.param("pm1725", 0, marks=pytest.mark.slow),
    ],
)
def test_drive_that_is_hard_to_start_comes_up_and_survives_a_reset(rig, profile, failed_starts):
    guest = on_drive(rig, f"profile={profile}")
    guest.write(0, data := noise(4096))
    reset(rig)
    assert guest.read(0, 4096) == data
    seen = stats(rig)["seen"]
    assert (seen["starts"], seen["failed_starts"]) == (2 + failed_starts, failed_starts)


def test_drive_that_never_starts_is_refused_after_three_tries(rig):
    with pytest.raises(RpcError, match="did not start in time"):
        rig.drive("failed_starts=3")
    assert rig.log().count("trying again") == 2


def test_no_command_crosses_a_stripe_of_a_drive_that_is_known_to_have_them(rig):
    for name, shape, crossings in [("D", "profile=p4510", 0), ("E", "latency_us=80", 4)]:
        guest = rig.guest("blk", rig.drive(shape, name)[0])
        before = stats(rig, name)["seen"]["crossings"]
        assert round_trips(guest, 124 * KIB, 8 * KIB)
        assert round_trips(guest, 64 * KIB, 128 * KIB)
        assert stats(rig, name)["seen"]["crossings"] - before == crossings


@pytest.mark.parametrize(("profile", "byte"), [("p4510", b"\0"), ("trims-to-ones", b"\xff")])
def test_trims_reach_a_drive_without_dlfeat_and_are_never_taken_for_zeroes(rig, profile, byte):
    guest = on_drive(rig, f"profile={profile}")
    guest.write(0, data := noise(16 * KIB))
    guest.discard(0, 4 * KIB)
    guest.write_zeroes(4 * KIB, 4 * KIB, unmap=True)
    assert guest.read(0, 16 * KIB) == byte * 4 * KIB + bytes(4 * KIB) + data[8 * KIB :]
    assert stats(rig)["seen"]["trims"] == 1


def test_refused_write_zeroes_is_done_with_data(rig):
    rig.call("bdev_nvme_set_options", bdev_retry_count=0)
    guest = on_drive(rig, "profile=refuses-zeroes")
    guest.write(0, data := noise(3 * MIB))
    sent = stall(rig)
    requests = [begin_zeroing(guest, 512, 2 * MIB), begin_zeroing(guest, 2 * MIB, 64 * KIB)]
    wait_until(lambda: sent() > BULK_COMMANDS)
    reset(rig)
    for request in requests:
        request.result()
    end = 2 * MIB + 64 * KIB
    assert guest.read(0, 3 * MIB) == data[:512] + bytes(end - 512) + data[end:]
    assert "Write Zeroes was refused" in workarounds(rig)


def test_refused_sgl_is_replaced_before_and_after_a_reset(rig):
    rig.call("bdev_nvme_set_options", bdev_retry_count=0)
    guest = on_drive(rig, "profile=refuses-sgl")
    assert workarounds(rig) == ""
    for size in (8 * KIB, 200 * KIB):
        assert round_trips(guest, size=size, framing=Framing(piece_bytes=2048))
        reset(rig)
    assert "uses no SGLs" in workarounds(rig)


def test_refused_trim_is_no_error(rig):
    guest = on_drive(rig, "trim=refused")
    guest.write(0, data := noise(4096))
    for _ in range(2):
        guest.discard(0, 4 * MIB)
    assert guest.read(0, 4096) == data
    assert "drops discards" in workarounds(rig)


def test_disks_of_a_drive_with_one_queue_use_one_reactor(start):
    rig = start(cores=CORES)
    assert round_trips(on_drive(rig, "profile=one-queue", queues=4), queue=3)
    counts = [len(it["lw_threads"]) for it in rig.call("framework_get_reactors")["reactors"]]
    assert (counts[0], sum(counts)) == (4, 4)


def test_disks_that_are_held_to_other_reactors_share_the_one_queue(start):
    rig = start(cores=CORES)
    bdevs = rig.drive(f"profile=one-queue,entries=32,namespaces={len(CORES)}", "D")
    places = zip(bdevs, CORES, strict=True)
    controllers = [rig.serve("blk", bdev, cpumask=f"[{core}]") for bdev, core in places]

    def await_progress():
        before = [rig.iostat(bdev)["num_read_ops"] + 64 for bdev in bdevs]
        for bdev, count in zip(bdevs, before, strict=True):
            wait_until(lambda bdev=bdev, count=count: rig.iostat(bdev)["num_read_ops"] > count)

    with steady_load(rig, controllers, "-w", "verify", "-q", 32):
        await_progress()
        inject(rig, "babble")
        wait_until(lambda: stats(rig)["resets"])
        await_progress()


def test_loss_of_power_loses_unflushed_writes_and_fails_the_next_flush(rig):
    guest = on_drive(rig, "profile=cached")
    guest.write(0, flushed := noise(4096))
    guest.flush()
    guest.write(0, noise(8192))
    inject(rig, "power_loss")
    with pytest.raises(DiskError):
        guest.flush()
    assert guest.read(0, 8192) == flushed + bytes(4096)
    assert "stopped by itself" in rig.log()
    guest.flush()


def test_rings_and_bounce_buffers_prefer_the_drives_node(rig):
    def kib_on_node():
        policies = dict(it.split()[:2] for it in (rig.proc / "numa_maps").read_text().splitlines())
        ranges = re.findall(r"^(\w+)-(\w+)", (rig.proc / "maps").read_text(), re.MULTILINE)
        near = [(start, end) for start, end in ranges if policies.get(start) == "prefer:0"]
        return sum(int(end, 16) - int(start, 16) for start, end in near) // KIB

    rig.drive()
    assert kib_on_node() == 0
    rig.drive("node=0")
    bounces, lists, rings, zeroes, admin = 4096, 511 * 4, 32 + 16, 128, 8 + 4
    assert kib_on_node() >= bounces + lists + rings + zeroes + admin
