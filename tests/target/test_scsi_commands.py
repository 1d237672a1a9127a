"""The SCSI disk, byte for byte against SPC-4 and SBC-3."""

import struct
from typing import NamedTuple

import pytest

from .mock_guest import scsi
from .mock_guest.memory import MIB
from .mock_guest.scsi import Answer, cdb10, cdb16, inquiry, sense
from .rig import DISK_BYTES, noise

BLOCKS = DISK_BYTES // 512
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
    assert (data[8:10], data[28:30], len(data)) == (bytes([0x08, 18]), bytes([0x0A, 10]), 40)


def test_no_mode_value_is_changeable(guest):
    data = guest.command(bytes([0x1A, 0x08, 0x48, 0, 255]), room=255)
    assert data[4:] == bytes([0x08, 18]) + bytes(18)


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
    "verify against data": (INVALID_FIELD, cdb10(0x2F, 0, 1, 0x02), bytes(512)),
    "sync past the end": (OUT_OF_RANGE, cdb16(0x91, BLOCKS, 1)),
    "unmap past the end": (OUT_OF_RANGE, *scsi.unmap((BLOCKS, 1))),
    "unmap of too many ranges": (INVALID_PARAMETER, *scsi.unmap((0, 1), (1, 1))),
    "unmap list cut short": (sense(0x05, 0x1A), cdb10(0x42, 0, 4), bytes(4)),
    "write same of no blocks": (INVALID_FIELD, cdb16(0x93, 0, 0), bytes(512)),
    "write same of a pattern": (INVALID_PARAMETER, cdb16(0x93, 0, 1), bytes(511) + b"x"),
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
