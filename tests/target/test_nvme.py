"""The NVMe driver, on a controller in memory. tests/appliance has it on VFIO."""

import json
import os
import signal

import pytest

from penstock.target import RpcError

from ..framework.loads import repeat_for, steady_load
from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import GIB, KIB, MIB, Memory, Region
from ..framework.mock_guest.ring import Framing
from ..framework.rig import noise, round_trips, script, spdk_rpc
from ..framework.waiting import wait_until


def stats(rig, name="D"):
    return rig.call("penstock_nvme_get_stats", name=name)


def state(rig, name="D"):
    return rig.call("bdev_nvme_get_controllers", name=name)[0]["ctrlrs"][0]["state"]


def inject(rig, fault):
    rig.call("penstock_nvme_inject", name="D", fault=fault)


def on_drive(rig, shape="", kind="blk", **options):
    controller = rig.serve(kind, rig.drive(shape, "D")[0])
    rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="always")
    return rig.connect(controller, **options)


def held_writes(rig, guest, fault):
    """Writes that the drive has and does not answer: more than it has room for, some in parts."""
    inject(rig, fault)
    blocks = {n * MIB: noise((4 * KIB, 300 * KIB)[n % 2]) for n in range(40)}
    framings = [Framing(), Framing(), Framing(), Framing(skew=1)]
    writes = [
        guest.begin_write(offset, data, framing=framings[n % 4])
        for n, (offset, data) in enumerate(blocks.items())
    ]
    return blocks, writes


def test_stock_client_attaches_resets_and_detaches(rig):
    attach = "bdev_nvme_attach_controller -b D -t memory -a namespaces=2,block=4096"
    assert script(rig, ["bdev_nvme_set_options -t 5000000 -a reset", attach]).split()[-2:] == [
        "Dn1",
        "Dn2",
    ]
    script(rig, ["bdev_nvme_reset_controller D"])
    health = json.loads(spdk_rpc(rig, "bdev_nvme_get_controller_health_info", "-c", "D"))
    assert (health["serial_number"], health["temperature_celsius"]) == ("D", 20)
    assert json.loads(spdk_rpc(rig, "bdev_nvme_get_controllers"))[0]["name"] == "D"
    script(rig, ["bdev_nvme_detach_controller D"])
    assert rig.call("bdev_get_bdevs") == rig.call("bdev_nvme_get_controllers") == []
    assert "told to shut down" in rig.log()


def test_namespaces_and_controllers_keep_their_own_data(rig):
    guests = [rig.guest("blk", bdev) for _ in "ab" for bdev in rig.drive("namespaces=2")]
    blocks = [noise(4096) for _ in guests]
    for guest, block in zip(guests, blocks, strict=True):
        guest.write(0, block)
    assert [guest.read(0, 4096) for guest in guests] == blocks


@pytest.mark.parametrize("sgl", [True, False])
def test_drive_reaches_guest_pages_directly_unless_it_cannot(rig, sgl):
    rig.call("bdev_nvme_set_options", penstock_use_sgl=sgl)
    guest = on_drive(rig)
    # The search for a store is copied.
    own = stats(rig)["bounced_commands"]
    assert round_trips(guest, size=MIB)
    assert stats(rig)["split_requests"] == 2
    assert stats(rig)["bounced_commands"] == own
    assert round_trips(guest, size=8 * KIB, framing=Framing(piece_bytes=1024))
    assert (stats(rig)["seen"]["sgl"], stats(rig)["bounced_commands"] - own) == (
        (2, 0) if sgl else (0, 2)
    )


def test_guest_that_gives_pages_back_or_is_too_large_to_pin_is_copied(rig):
    ballooning, huge = (rig.serve("blk", bdev) for bdev in rig.drive("namespaces=2", "D"))
    rig.call("penstock_vhost_set_copying", ctrlr=ballooning, enable=True)
    rig.call("penstock_vhost_set_pinning", ctrlr=huge, mode="always")
    rig.upgrade()
    for guest in (rig.connect(ballooning), rig.connect(huge, memory=Memory([Region(0, 1 << 42)]))):
        before = stats(rig)["bounced_commands"]
        assert round_trips(guest)
        assert stats(rig)["bounced_commands"] == before + 2
    with pytest.raises(RpcError, match="a VM is connected"):
        rig.call("penstock_vhost_set_copying", ctrlr=huge, enable=True)


def test_hot_plugged_memory_is_reached_directly(rig):
    guest, region = on_drive(rig), Region(8 * GIB, MIB)
    guest.memory.regions.append(region)
    own = stats(rig)["bounced_commands"]
    for _ in range(3):
        guest.plug(region)
        assert round_trips(guest, framing=Framing(data_at=region.address))
        guest.unplug(region)
    assert stats(rig)["bounced_commands"] == own


@pytest.mark.parametrize("stack", ["nvme_cached", "split-nvme_cached", "thin-nvme_cached"])
def test_flush_reaches_the_disks_own_namespace(rig, stack):
    guest = rig.guest("blk", rig.bdev(stack))
    (name,) = (entry["name"] for entry in rig.call("bdev_nvme_get_controllers"))
    guest.write(0, noise(4096))
    before = stats(rig, name)["seen"]["flushes"]
    guest.flush()
    assert stats(rig, name)["seen"]["flushes"][:2] == [0, before[1] + 1]


def test_without_a_write_cache_every_part_is_forced_to_the_medium(rig):
    guest = on_drive(rig, without=blk.F_FLUSH)
    assert round_trips(guest, size=256 * KIB)
    guest.write_zeroes(0, 4096)
    assert stats(rig)["seen"]["fua"] == 3


def test_drive_without_erase_commands_still_zeroes_and_keeps_unmapped_data(rig):
    guest, data = on_drive(rig, "erase=off"), noise(MIB)
    guest.write(0, data)
    guest.discard(0, MIB)
    guest.write_zeroes(512, MIB - 1024, unmap=True)
    assert guest.read(0, MIB) == data[:512] + bytes(MIB - 1024) + data[-512:]


@pytest.mark.parametrize("fault", ["stall", "crash", "babble", "hiccup"])
def test_drive_that_misbehaves_once_loses_nothing(rig, fault):
    rig.call("bdev_nvme_set_options", timeout_us=200_000 if fault == "stall" else 0)
    guest = on_drive(rig, "entries=32")
    blocks, writes = held_writes(rig, guest, fault)
    for write in writes:
        write.result()
    assert all(guest.read(offset, len(data)) == data for offset, data in blocks.items())
    assert stats(rig)["retries"] > 0
    assert (stats(rig)["resets"] > 0) == (fault != "hiccup")


def test_after_a_crash_that_loses_the_cache_each_disks_next_flush_fails(rig):
    (whole,) = rig.drive("size_mib=8,cache=on", "D")
    guests = [
        rig.guest("blk", part)
        for part in rig.call("bdev_split_create", base_bdev=whole, split_count=2)
    ]
    for guest in guests:
        guest.write(0, noise(4096))
    inject(rig, "crash")

    for guest in guests:
        assert guest.read(0, 4096) == bytes(4096)
        with pytest.raises(DiskError):
            guest.flush()
        assert round_trips(guest)
        guest.flush()


def test_reset_of_a_sound_drive_saves_its_cache_first(rig):
    guest = on_drive(rig, "size_mib=8,cache=on")
    guest.write(0, data := noise(4096))
    rig.call("bdev_nvme_reset_controller", name="D")
    guest.flush()
    inject(rig, "crash")
    assert guest.read(0, 4096) == data
    assert rig.stop() != 0, "its last flush cannot vouch for the time before the crash"


def test_without_an_action_a_late_command_waits_for_a_reset_by_hand(rig):
    rig.call("bdev_nvme_set_options", timeout_us=1, action_on_timeout="none")
    guest = on_drive(rig)
    inject(rig, "stall")
    read = guest.begin_read(0, 512)
    wait_until(lambda: stats(rig)["timeouts"])
    assert (read.is_done(), stats(rig)["resets"]) == (False, 0)
    rig.call("bdev_nvme_reset_controller", name="D")
    assert read.result() == bytes(512)


def test_command_that_always_times_out_fails_after_its_retries(rig):
    rig.call("bdev_nvme_set_options", timeout_us=1000, bdev_retry_count=2)
    guest = on_drive(rig)
    inject(rig, "hang")
    with pytest.raises(DiskError):
        guest.read(0, 512)
    assert (stats(rig)["timeouts"], stats(rig)["retries"]) == (3, 2)
    inject(rig, "stall")
    rig.call("bdev_nvme_reset_controller", name="D")


def test_error_fails_only_its_request_and_a_failed_flush_is_not_repeated(rig):
    guest = on_drive(rig, "cache=on")
    for fault, request in [("fail", lambda: guest.read(0, MIB)), ("hiccup", guest.flush)]:
        inject(rig, fault)
        with pytest.raises(DiskError):
            request()
        assert round_trips(guest)


@pytest.mark.parametrize("fault", ["remove", "die"])
def test_lost_drive_fails_its_own_disks_only(rig, fault):
    guest, neighbour = on_drive(rig, "entries=32"), rig.guest("blk", rig.bdev("nvme"))
    _, writes = held_writes(rig, guest, fault)
    for request in [*writes, guest.begin_read(0, 512)]:
        with pytest.raises(DiskError):
            request.result()
    assert state(rig) == "failed"
    assert sorted(disk["state"] for disk in rig.call("penstock_disk_list")) == ["failed", "up"]
    assert round_trips(neighbour)
    with pytest.raises(RpcError, match="detach it and attach it again"):
        rig.call("bdev_nvme_reset_controller", name="D")
    rig.detach(guest)
    rig.call("bdev_nvme_detach_controller", name="D")


def test_resets_under_verified_load_on_every_reactor_lose_nothing(start):
    rig = start(cores=sorted(os.sched_getaffinity(0))[:2])
    controllers = [rig.serve("blk", bdev) for bdev in rig.drive("namespaces=2", "D")]
    at_rest = stats(rig)["commands"]
    with steady_load(rig, controllers, "-w", "verify", "-o", "192k", "-q", 8):
        wait_until(lambda: stats(rig)["commands"] > at_rest)
        repeat_for(2, lambda: rig.call("bdev_nvme_reset_controller", name="D"))
    assert stats(rig)["resets"] > 0


@pytest.mark.parametrize("size", ["4k", "22k", "192k"], ids=["page", "chunks", "parts"])
def test_guests_that_share_bounce_buffers_get_only_their_own_data_across_resets(rig, size):
    controllers = [rig.serve("blk", bdev) for bdev in rig.drive("namespaces=2", "D")]
    for controller in controllers:
        rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="never")
    with steady_load(rig, controllers, "-w", "verify", "-o", size, "-q", 32):
        for _ in range(3):
            enough = stats(rig)["bounced_commands"] + 1000
            wait_until(lambda enough=enough: stats(rig)["bounced_commands"] > enough)
            rig.call("bdev_nvme_reset_controller", name="D")
    assert stats(rig)["resets"] == 3


def test_queues_go_to_reactors_on_the_drives_node(start):
    cores = sorted(os.sched_getaffinity(0))[:2]
    rig = start(cores=cores)
    on_drive(rig, f"core={cores[-1]}", queues=4).read(0, 512, queue=3)
    counts = [len(it["lw_threads"]) for it in rig.call("framework_get_reactors")["reactors"]]
    assert (counts[-1], sum(counts)) == (4, 4)


def test_options_and_drives_are_restored_and_shut_down(start, folder):
    flags = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start(**flags)
    rig.serve("blk", rig.drive("block=4096", "D")[0])
    rig.call("bdev_nvme_set_options", timeout_us=7)
    config = rig.config()
    rig.stop(signal.SIGKILL)
    rig = start(**flags)
    assert rig.config() == config
    assert {"method": "bdev_nvme_set_options", "params": {"timeout_us": 7}} in config["bdev"]
    assert rig.stop() == 0
    assert "told to shut down" in rig.log()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"trtype": "fc", "traddr": "x"}, "use PCIe"),
        ({"trtype": "PCIe", "traddr": "/dev/nvme0n1"}, "write it as 0000:5e:00.0"),
        ({"trtype": "PCIe", "traddr": "fffe:ff:1f.7"}, "no such PCI device"),
        ({"trtype": "memory", "traddr": "block=520"}, "power of two"),
        ({"trtype": "memory", "traddr": "profile=p9"}, "give p4510 or"),
        ({"trtype": "memory", "traddr": "pci_id=8086"}, "as 8086:0a54"),
        ({"trtype": "memory", "traddr": "speed=1"}, "use profile, size_mib"),
        ({"trtype": "memory", "serial": "other"}, 'is "E", not "other"'),
        ({"trtype": "memory", "prchk_guard": True}, "prchk_guard"),
        ({"trtype": "memory", "name": "D"}, "already names"),
    ],
)
def test_bad_attach_is_refused_and_changes_nothing(rig, params, message):
    rig.drive(name="D")
    config = rig.config()
    with pytest.raises(RpcError, match=message):
        rig.call("bdev_nvme_attach_controller", **{"name": "E", **params})
    assert rig.config() == config


def test_no_pci_refuses_a_drive(start):
    with pytest.raises(RpcError, match="--no-pci"):
        start(extra_args=["-u"]).call(
            "bdev_nvme_attach_controller", name="D", trtype="pcie", traddr="fffe:ff:1f.7"
        )


def test_drive_in_use_is_not_detached(rig):
    guest = on_drive(rig)
    with pytest.raises(RpcError, match="claimed by"):
        rig.call("bdev_nvme_detach_controller", name="D")
    assert round_trips(guest)
