"""Drivers and hypervisors other than a recent Linux on QEMU, and what each is told of its disk."""

import select
import signal
import struct

import pytest

from ..framework.mock_guest import blk, protocol, scsi
from ..framework.mock_guest.cloud_hypervisor import OLD_CONFIG_OFFSET, CloudHypervisor
from ..framework.mock_guest.memory import KIB, MIB, PAGE
from ..framework.mock_guest.ring import Framing
from ..framework.rig import DISK_BYTES, noise, round_trips

LEGACY = protocol.F_VERSION_1 | protocol.F_ANY_LAYOUT
CONFIG_CHANGE = protocol.frame(2)


def test_legacy_driver_is_served_through_an_upgrade_and_a_reset(rig, kind):
    guest = rig.guest(kind, without=LEGACY | protocol.F_EVENT_IDX | protocol.F_INDIRECT)
    assert round_trips(guest)
    rig.upgrade()
    assert round_trips(guest)
    # The operating system takes the device over from the firmware.
    guest.features |= protocol.F_VERSION_1
    guest.reset()
    assert round_trips(guest, framing=Framing(merged=True))


def test_legacy_scsi_headers_may_be_padded_unless_any_layout_is_accepted(shared_rig):
    guest, data = shared_rig.guest("scsi", without=LEGACY), noise(512)

    def padded(opcode, data=b"", room=0):
        header = scsi.address(0) + bytes(11) + scsi.cdb10(opcode, 1, 1).ljust(32 + 5, b"\0")
        written = guest.ring.wait(guest.ring.submit([header, data], [112, room]))
        assert written[:12] == bytes(12)
        return written[112:]

    padded(0x2A, data)
    assert padded(0x28, room=512) == data == guest.read(512, 512)
    modern_framing = shared_rig.guest("scsi", without=protocol.F_VERSION_1)
    assert round_trips(modern_framing, framing=Framing(merged=True))


@pytest.mark.root
@pytest.mark.parametrize("can_flush", [False, True])
def test_legacy_blk_driver_has_durable_writes_unless_it_can_flush(shared_rig, can_flush):
    without = LEGACY | (0 if can_flush else blk.F_FLUSH)
    guest = shared_rig.guest("blk", shared_rig.bdev("aio"), without=without)
    with shared_rig.traced("io_submit") as trace:
        guest.write(0, noise(4096))
        assert "IOCB_CMD_PWRITE" in trace()
        assert ("RWF_DSYNC" in trace()) != can_flush


def test_legacy_name_of_a_flush_is_understood(shared_rig):
    bdev = shared_rig.bdev("aio")
    guest = shared_rig.guest("blk", bdev, without=LEGACY)
    guest.begin(blk.FLUSH_OUT).result()
    assert shared_rig.iostat(bdev)["num_flush_ops"] == 1


def cloud_hypervisor(rig, bdev=None, **options):
    guest = CloudHypervisor(rig.socket(rig.serve("blk", bdev)), **options)
    rig.callback(guest.close)
    return guest


def test_cloud_hypervisor_finds_the_configuration_at_either_offset(shared_rig):
    guest = cloud_hypervisor(shared_rig)
    space = guest.config_space(OLD_CONFIG_OFFSET)
    assert space == guest.config_space(0)
    assert struct.unpack_from("<Q", space) == (DISK_BYTES // blk.SECTOR,)


@pytest.mark.parametrize(
    ("stop", "keep_inflight"),
    [(signal.SIGTERM, True), (signal.SIGKILL, True), (signal.SIGKILL, False)],
)
def test_cloud_hypervisor_has_each_request_done_once_after_a_restart(start, stop, keep_inflight):
    rig, is_crash = start(), stop == signal.SIGKILL
    bdev = rig.delayed(rig.bdev("aio"), write_s=3600 * is_crash)
    guest, blocks = cloud_hypervisor(rig, bdev, start=False), [noise(512) for _ in range(4)]
    guest.start_ring(0, base=0xFFFD)
    writes = [guest.begin_write(0, blocks[0])]
    guest.read(8 * KIB, 512)
    if not is_crash:
        writes[0].result()
    config = rig.save_config()
    config.write_text(config.read_text().replace("3600000000", "0"))
    rig.stop(stop)
    writes += [guest.begin_write(512 * n, blocks[n]) for n in (1, 2, 3)]
    rig = start(config=config)
    guest.recover(keep_inflight=keep_inflight)
    for write in writes:
        write.result()
    stats = rig.iostat(bdev)
    assert (stats["num_write_ops"], stats["num_read_ops"]) == (3 + is_crash, 0)
    assert guest.read(0, 2 * KIB) == b"".join(blocks)


def test_cloud_hypervisor_gets_each_dirty_page_in_the_log_that_it_has_replaced(shared_rig):
    guest = cloud_hypervisor(shared_rig)
    guest.start_logging()
    for page in (512 * MIB, 512 * MIB + PAGE):
        guest.read(0, PAGE, framing=Framing(data_at=page))
        assert {it for it in guest.take_dirty_pages() if it >= 512 * MIB} == {page}


def topology(guest):
    """The physical block, the offset of the first one, and the least efficient write, in bytes."""
    if isinstance(guest, blk.Blk):
        assert guest.features & blk.F_TOPOLOGY
        block, exponent, first, least = struct.unpack("<IBBH", guest.config(20, "8s"))
    else:
        capacity = guest.command(scsi.cdb16(0x9E, 0, 32, flags=0x10), room=32)
        block, exponent, first = struct.unpack_from(">IxBH", capacity, 8)
        first &= 0x3FFF
        (least,) = struct.unpack_from(">H", guest.command(scsi.inquiry(0xB0), room=255), 6)
    return block << exponent, block * first, block * least


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("malloc", (512, 0, 0)),
        ("nvme:512e", (4 * KIB, 0, 4 * KIB)),
        ("thin-nvme:512e", (4 * KIB, 0, 4 * KIB)),
        ("nvme:large-unit", (4 * KIB, 0, 64 * KIB)),
    ],
)
def test_guest_is_told_the_drives_physical_block(shared_rig, kind, stack, expected):
    assert topology(shared_rig.guest(kind, shared_rig.bdev(stack))) == expected


def test_guest_is_told_where_physical_blocks_begin_on_a_split(shared_rig, kind):
    shape = {"num_blocks": 2 * 1025, "block_size": 512, "physical_block_size": 4 * KIB}
    base = shared_rig.call("bdev_null_create", **shape)
    _, part = shared_rig.call("bdev_split_create", base_bdev=base, split_count=2)
    assert topology(shared_rig.guest(kind, part)) == (4 * KIB, 7 * 512, 4 * KIB)


def pause(guest):
    """Stops the rings as QEMU does. Returns the function that resumes them."""
    bases = {index: guest.stop_ring(index) for index in guest.rings}
    return lambda: [guest.resume_ring(index, base) for index, base in bases.items()]


def has_request(channel, timeout_s=protocol.DEADLINE_S):
    return bool(select.select([channel], [], [], timeout_s)[0])


@pytest.mark.parametrize("upgrades", [False, True])
def test_blk_guest_hears_of_growth_when_it_is_resumed(rig, upgrades):
    bdev = rig.bdev("null")
    guest = rig.guest("blk", bdev)
    assert guest.geometry()[0] == DISK_BYTES
    with guest.open_channel() as channel:
        resume = pause(guest)
        rig.call("bdev_null_resize", name=bdev, new_size=12)
        if upgrades:
            rig.upgrade()
        assert not has_request(channel, 0), "QEMU ignores it now, and 7.1 and older crash"
        resume()
        assert channel.recv(100) == CONFIG_CHANGE
        # QEMU has paused again before it saw the request.
        pause(guest)()
        assert channel.recv(100) == CONFIG_CHANGE
        assert guest.geometry()[0] == 12 * MIB
        pause(guest)()
        rig.upgrade()
        assert not has_request(channel, 0.3)


def test_blk_guest_that_reconnects_is_asked_to_read_its_size_again(shared_rig):
    guest = shared_rig.guest("blk")
    guest.geometry()
    guest.recover()
    with guest.open_channel() as channel:
        assert channel.recv(100) == CONFIG_CHANGE


def test_scsi_guest_hears_of_growth_when_it_is_resumed(shared_rig):
    bdev = shared_rig.bdev("null")
    guest = shared_rig.guest("scsi", bdev)
    event, resume = guest.offer_event_buffer(), pause(guest)
    shared_rig.call("bdev_null_resize", name=bdev, new_size=12)
    resume()
    assert event.result() == (3, 0, int.from_bytes(bytes(scsi.CAPACITY_CHANGED), "little"))
    assert guest.attentions() == [scsi.CAPACITY_CHANGED]
    assert guest.geometry()[0] == 12 * MIB
