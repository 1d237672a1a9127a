"""The SCSI disk, byte for byte against SPC-4 and SBC-3."""

import struct
from typing import NamedTuple

import pytest

from ..framework.mock_guest import scsi
from ..framework.mock_guest.memory import MIB
from ..framework.mock_guest.scsi import Answer, cdb10, cdb16, inquiry, sense
from ..framework.rig import DISK_BYTES, noise

BLOCKS = DISK_BYTES // 512
MISCOMPARE, MAPPED, DEALLOCATED = 0x0E, 0, 1
REPORT_LUNS = struct.pack(">B5xIxx", 0xA0, 256)
INVALID_OPCODE, OUT_OF_RANGE, INVALID_FIELD, NO_SUCH_LUN, INVALID_PARAMETER = (
    sense(0x05, code) for code in (0x20, 0x21, 0x24, 0x25, 0x26)
)


@pytest.fixture(scope="module")
def guest(shared_rig):
    return shared_rig.connect(shared_rig.serve("scsi", serial="disk-7"))


def vpd(guest, page):
    """A page of vital product data, with its header checked."""
    data = guest.command(inquiry(page), room=255)
    assert struct.unpack_from(">BBH", data) == (0, page, len(data) - 4)
    return data


def test_inquiry_describes_a_fixed_disk_that_queues_commands(guest):
    data = guest.command(inquiry(), room=255)
    assert (data[0], data[1], data[3] & 0x0F, data[4]) == (0, 0, 2, len(data) - 5)
    assert data[2] >= 5, "Linux reads no VPD pages from a disk older than SPC-3"
    assert data[7] & 0x02
    assert data[8:16] == b"PENSTOCK"
    assert data[16:36].decode("ascii").isprintable()


def test_every_listed_vpd_page_can_be_read(guest):
    pages = list(vpd(guest, 0)[4:])
    assert pages == sorted(pages)
    assert {0x00, 0x80, 0x83, 0xB0, 0xB1, 0xB2} <= set(pages)
    assert all(vpd(guest, page)[4:] for page in pages)


def test_disks_have_their_serial_and_distinct_naa_names(shared_rig, guest):
    assert vpd(guest, 0x80)[4:] == b"disk-7"
    names = [vpd(each, 0x83)[4:16] for each in (guest, shared_rig.guest("scsi"))]
    assert all(name[:4] == bytes([1, 3, 0, 8]) and name[4] >> 4 == 3 for name in names)
    assert names[0] != names[1]


def test_disk_is_thin_and_tells_its_unmap_limits(guest):
    limits = vpd(guest, 0xB0)
    assert len(limits) == 64
    assert all(struct.unpack_from(">III4xQ", limits, 20))
    assert vpd(guest, 0xB2)[5] & 0xE0 == 0xE0
    assert guest.command(cdb16(0x9E, 0, 32, 0x10), room=32)[14] & 0x80


def test_mode_sense_6_tells_of_the_write_cache_and_fua(guest):
    data = guest.command(bytes([0x1A, 0, 0x08, 0, 255]), room=255)
    assert data[:4] == bytes([len(data) - 1, 0, 0x10, 8])
    assert struct.unpack_from(">II", data, 4) == (BLOCKS, 512)
    assert data[12:] == bytes([0x08, 18, 0x04]) + bytes(17)


def test_mode_sense_10_lists_all_pages_without_a_block_descriptor(guest):
    data = guest.command(struct.pack(">BBB4xHx", 0x5A, 0x08, 0x3F, 255), room=255)
    assert struct.unpack_from(">HxB2xH", data) == (len(data) - 2, 0x10, 0)
    heads = [tuple(data[at : at + 2]) for at in (8, 20, 40, 52)]
    assert (heads, len(data)) == ([(0x01, 10), (0x08, 18), (0x0A, 10), (0x1C, 10)], 64)


def test_mode_sense_10_gives_a_large_disk_a_long_block_descriptor(shared_rig):
    huge = shared_rig.guest("scsi", shared_rig.bdev("null", size=4 << 40))
    data = huge.command(struct.pack(">BBB4xHx", 0x5A, 0x10, 0x08, 255), room=255)
    assert struct.unpack_from(">4xBxHQ4xI", data) == (1, 16, 8 << 30, 512)


def mode_page(guest, code, values=0):
    return bytearray(guest.command(bytes([0x1A, 0x08, values << 6 | code, 0, 255]), room=255)[4:])


def test_only_the_write_cache_and_write_protection_are_changeable(guest):
    bits = {at: byte for at, byte in enumerate(mode_page(guest, 0x3F, values=1)) if byte}
    heads = {0: 0x01, 1: 10, 12: 0x08, 13: 18, 32: 0x0A, 33: 10, 44: 0x1C, 45: 10}
    assert bits == heads | {12 + 2: 0x04, 32 + 4: 0x08}


def test_without_its_write_cache_the_disk_makes_each_write_durable(loop, rig):
    guest = rig.guest("scsi", rig.call("bdev_aio_create", name="loop", filename=loop.path))
    page = mode_page(guest, 0x08)
    page[2] &= ~0x04

    def flushes(action, *arguments):
        before = loop.flushes()
        action(*arguments)
        return loop.flushes() - before

    assert not flushes(guest.write, 0, noise(512))
    assert flushes(guest.command, *scsi.mode_select(page))
    assert mode_page(guest, 0x08) == page != mode_page(guest, 0x08, values=2)
    assert flushes(guest.write, 0, noise(512))
    assert flushes(guest.command, cdb16(0x93, 0, 4), noise(512))


def test_software_write_protection_comes_and_goes(shared_rig):
    guest = shared_rig.guest("scsi")
    page = mode_page(guest, 0x0A)
    for protected in (True, False):
        page[4] ^= 0x08
        guest.command(*scsi.mode_select(page))
        assert guest.is_read_only() == protected
        expected = sense(0x07, 0x27) if protected else b""
        assert guest.attempt(cdb10(0x2A, 0, 1), bytes(512)).sense == expected


def test_read_capacity_10_gives_the_last_block_or_says_to_use_16(shared_rig, guest):
    huge = shared_rig.guest("scsi", shared_rig.bdev("null", size=4 << 40))
    assert guest.command(b"\x25", room=8) == struct.pack(">II", BLOCKS - 1, 512)
    assert huge.command(b"\x25", room=8) == struct.pack(">II", 0xFFFF_FFFF, 512)


def test_report_luns_lists_lun_0(guest):
    assert guest.command(REPORT_LUNS, room=256) == struct.pack(">I12x", 8)


def test_ready_disk_has_no_sense_to_report(guest):
    assert guest.attempt(b"\x00") == Answer(scsi.OK, scsi.GOOD, b"", 0, b"")
    assert guest.command(bytes([0x03, 0, 0, 0, 252]), room=252) == sense(0, 0)


TRANSFERS = {
    6: lambda write, lba, blocks: struct.pack(">IBx", (0x08 | write) << 24 | lba, blocks),
    10: lambda write, lba, blocks: cdb10(0x28 | write, lba, blocks),
    12: lambda write, lba, blocks: struct.pack(">BxIIxx", 0xA8 | write, lba, blocks),
}


@pytest.mark.parametrize("length", TRANSFERS)
def test_each_size_of_read_and_write_names_the_same_blocks(guest, length):
    data, cdb = noise(3 * 512), TRANSFERS[length]
    guest.command(cdb(2, 0x1234, 3), data)
    assert guest.read(0x1234 * 512, len(data)) == data
    assert guest.command(cdb(0, 0x1234, 3), room=len(data)) == data


def test_length_0_is_256_blocks_in_read_6_and_none_in_read_10(guest):
    assert len(guest.command(TRANSFERS[6](0, 0, 0), room=MIB)) == 256 * 512
    assert guest.command(cdb10(0x28, 0, 0), room=512) == b""


@pytest.mark.parametrize(
    ("cdb", "data"),
    [(cdb10(0x41, 1, 2), bytes(512)), (cdb16(0x93, 1, 2, flags=0x09), b"")],
    ids=["10", "16-without-data"],
)
def test_write_same_zeroes_its_blocks(guest, cdb, data):
    before = noise(2048)
    guest.write(0, before)
    guest.command(cdb, data)
    assert guest.read(0, 2048) == before[:512] + bytes(1024) + before[1536:]


@pytest.mark.parametrize("cdb", [cdb10(0x2F, 0, 8), cdb16(0x8F, BLOCKS - 1, 1)], ids=["10", "16"])
def test_verify_within_the_disk_succeeds(guest, cdb):
    assert guest.attempt(cdb).status == scsi.GOOD


@pytest.mark.parametrize("kind", ["aio", "thin-uring", "nvme"])
@pytest.mark.parametrize("block_bytes", [512, 4096])
def test_write_same_repeats_a_pattern_that_verify_then_finds(shared_rig, kind, block_bytes):
    guest = shared_rig.guest("scsi", shared_rig.bdev(kind, block_bytes))
    block, count = noise(block_bytes), MIB // block_bytes + 3
    guest.command(cdb16(0x93, 1, count, flags=0x08), block)
    edge = bytes(block_bytes)
    assert guest.read(0, (count + 2) * block_bytes) == edge + block * count + edge
    guest.command(cdb16(0x8F, 1, count, flags=0x06), block)
    assert guest.attempt(cdb16(0x8F, 1, count + 1, flags=0x06), block).sense[2] == MISCOMPARE


@pytest.mark.parametrize("at", [0, 511, 600_000])
def test_verify_tells_where_the_first_difference_is(guest, at):
    data = bytearray(noise(MIB))
    guest.command(cdb10(0x2E, 8, 2048, flags=0x02), data)
    guest.command(cdb10(0x2F, 8, 2048, flags=0x02), data)
    data[at] ^= 1
    data[-1] ^= 1
    expected = struct.pack(">BxBIB4xB5x", 0xF0, MISCOMPARE, at, 10, 0x1D)
    assert guest.attempt(cdb10(0x2F, 8, 2048, flags=0x02), data).sense == expected


def test_verify_reads_the_medium(shared_rig):
    base = shared_rig.bdev()
    shared_rig.call("bdev_error_create", base_name=base)
    guest = shared_rig.guest("scsi", f"EE_{base}")
    fault = {"io_type": "read", "error_type": "failure"}
    shared_rig.call("bdev_error_inject_error", name=f"EE_{base}", **fault)
    assert [guest.attempt(cdb10(0x2F, 0, 8)).sense for _ in "12"] == [sense(0x03, 0x11), b""]


def test_compare_and_write_writes_only_over_what_it_expects(guest):
    old, new = noise(1024), noise(1024)
    guest.write(512, old)
    assert guest.attempt(*scsi.compare_and_write(1, new, new)).sense[2] == MISCOMPARE
    assert guest.read(512, 1024) == old
    guest.command(*scsi.compare_and_write(1, old, new))
    assert guest.read(512, 1024) == new


def test_unmap_of_many_ranges_spares_what_lies_between(guest):
    before = noise(512 * 512)
    guest.write(0, before)
    guest.command(*scsi.unmap(*((lba, 1) for lba in range(0, 512, 2))))
    kept = (before[at : at + 512] for at in range(512, len(before), 1024))
    assert guest.read(0, len(before)) == b"".join(bytes(512) + block for block in kept)


@pytest.mark.parametrize("kind", ["aio", "thin-malloc"])
def test_get_lba_status_finds_the_holes(shared_rig, kind):
    guest, part = shared_rig.guest("scsi", shared_rig.bdev(kind, size=16 * MIB)), 4 * MIB // 512

    def runs(lba):
        data = guest.command(cdb16(0x9E, lba, 1024, 0x12), room=1024)
        assert struct.unpack_from(">I", data) == (len(data) - 4,)
        return list(struct.iter_unpack(">QIB3x", data[8:]))

    assert runs(3) == [(3, 4 * part - 3, DEALLOCATED)]
    guest.write(12 * MIB, noise(4 * MIB))
    assert runs(0) == [(0, 3 * part, DEALLOCATED), (3 * part, part, MAPPED)]
    guest.discard(12 * MIB, 4 * MIB)
    assert runs(0) == [(0, 4 * part, DEALLOCATED)]


def test_exactly_the_reported_operation_codes_exist(shared_rig):
    for options in ({}, {"readonly": True}):
        guest = shared_rig.connect(shared_rig.serve("scsi", **options))
        listed = guest.command(struct.pack(">BB4xIxx", 0xA3, 0x0C, 4096), room=4096)[4::8]
        known = {
            code for code in range(256) if guest.attempt(bytes([code])).sense != INVALID_OPCODE
        }
        assert set(listed) == known
        assert (0x5F in known) == (not options)


def test_unmap_with_an_empty_list_is_no_error(guest):
    assert guest.attempt(*scsi.unmap()).status == scsi.GOOD
    assert guest.attempt(cdb10(0x42, 0, 0)).status == scsi.GOOD


class BadCommand(NamedTuple):
    sense: bytes
    cdb: bytes
    data: bytes = b""
    room: int = 0


ERRORS = {
    "unknown opcode": (INVALID_OPCODE, b"\xc7"),
    "page without EVPD": (INVALID_FIELD, bytes([0x12, 0, 0x80, 0, 255]), b"", 255),
    "unknown VPD page": (INVALID_FIELD, inquiry(0x89), b"", 255),
    "unknown mode page": (INVALID_FIELD, bytes([0x1A, 0, 0x19, 0, 255]), b"", 255),
    "saved mode values": (sense(0x05, 0x39), bytes([0x1A, 0, 0xC8, 0, 255]), b"", 255),
    "unknown service action": (INVALID_FIELD, cdb16(0x9E, 0, 32, 0x1F), b"", 32),
    "protection information": (INVALID_FIELD, cdb10(0x2A, 0, 1, 0x20), bytes(512)),
    "read past the end": (OUT_OF_RANGE, cdb10(0x28, BLOCKS - 1, 2), b"", 1024),
    "write that wraps": (OUT_OF_RANGE, cdb16(0x8A, 2**64 - 1, 2), bytes(1024)),
    "verify past the end": (OUT_OF_RANGE, cdb16(0x8F, BLOCKS, 1)),
    "verify against too little": (INVALID_FIELD, cdb10(0x2F, 0, 2, 0x02), bytes(512)),
    "compare without new data": (INVALID_FIELD, cdb16(0x89, 0, 1), bytes(512)),
    "mode value that is fixed": (INVALID_PARAMETER, *scsi.mode_select(b"\x01\x0a" + bytes(10))),
    "mode page cut short": (sense(0x05, 0x1A), *scsi.mode_select(b"\x08\x12\x04")),
    "sync past the end": (OUT_OF_RANGE, cdb16(0x91, BLOCKS, 1)),
    "unmap past the end": (OUT_OF_RANGE, *scsi.unmap((0, 1), (BLOCKS, 1))),
    "unmap of too many ranges": (INVALID_PARAMETER, *scsi.unmap(*[(0, 1)] * 257)),
    "unmap list cut short": (sense(0x05, 0x1A), cdb10(0x42, 0, 4), bytes(4)),
    "write same of no blocks": (INVALID_FIELD, cdb16(0x93, 0, 0), bytes(512)),
    "write same of half a block": (INVALID_FIELD, cdb16(0x93, 0, 1), bytes(256)),
}


@pytest.mark.parametrize("case", ERRORS)
def test_bad_command_gets_its_sense_data_and_moves_nothing(guest, case):
    expected, cdb, data, room = BadCommand(*ERRORS[case])
    before = noise(1024)
    guest.write(0, before)
    answer = guest.attempt(cdb, data, room)
    assert answer == Answer(scsi.OK, scsi.CHECK_CONDITION, expected, len(data) + room, b"")
    assert guest.read(0, 1024) == before


def test_write_to_a_read_only_disk_is_write_protected(shared_rig):
    guest = shared_rig.connect(shared_rig.serve("scsi", readonly=True))
    assert guest.attempt(cdb10(0x2A, 0, 1), bytes(512)).sense == sense(0x07, 0x27)


def test_residual_is_the_part_of_the_buffer_that_was_not_used(guest):
    before, data = noise(2048), noise(2048)
    guest.write(0, before)
    assert guest.attempt(cdb10(0x2A, 0, 1), data).residual == 1536
    assert guest.read(0, 2048) == data[:512] + before[512:]
    read = guest.attempt(cdb10(0x28, 0, 1), room=2000)
    assert (read.residual, read.data) == (1488, data[:512])
    cut = guest.attempt(inquiry(size=5), room=36)
    assert (cut.residual, len(cut.data)) == (31, 5)


def test_buffer_too_small_for_its_command_is_an_overrun(guest):
    before = noise(1024)
    guest.write(0, before)
    assert guest.attempt(cdb10(0x28, 0, 2), room=512).response == scsi.OVERRUN
    assert guest.attempt(cdb10(0x2A, 0, 2), bytes(512)).response == scsi.OVERRUN
    assert guest.read(0, 1024) == before


def test_data_in_both_directions_fails(guest):
    assert guest.attempt(cdb10(0x28, 0, 1), bytes(512), 512).response == scsi.FAILURE


@pytest.mark.parametrize("target", [1, 8, 255])
def test_absent_target_is_a_bad_target(guest, target):
    assert guest.attempt(inquiry(), room=255, target=target).response == scsi.BAD_TARGET


@pytest.mark.parametrize("lun", [1, 256])
def test_absent_lun_answers_only_what_a_scan_asks(guest, lun):
    assert guest.command(inquiry(), room=255, lun=lun)[0] == 0x7F
    assert guest.command(REPORT_LUNS, room=256, lun=lun) == struct.pack(">I12x", 8)
    assert guest.attempt(cdb10(0x28, 0, 1), room=512, lun=lun).sense == NO_SUCH_LUN
