"""Damaged or stale metadata is recovered from its copy or refused by name, and never misread."""

import os
import shutil
import signal
import struct

import pytest

from ..framework.lvols import Store, assert_same, check_file, refused
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.rig import noise

PAGE = 4 * KIB
SUPERBLOCKS = [0, 96 * KIB]
METADATA_BYTES = 3 * MIB


def read_page(file, offset):
    with file.open("rb") as stream:
        return os.pread(stream.fileno(), PAGE, offset)


def write_page(file, offset, page):
    with file.open("r+b") as stream:
        os.pwrite(stream.fileno(), page, offset)


def log_pages(file):
    """For each page of the current log, its offset in both mirrors."""
    areas_at, area_pages, second_pair, nonce = struct.unpack_from("<QI?8s", read_page(file, 0), 57)
    area_bytes = area_pages * PAGE
    start = areas_at + 2 * second_pair * area_bytes
    offsets = range(start, start + area_bytes, PAGE)
    return [[at, at + area_bytes] for at in offsets if read_page(file, at).startswith(nonce)]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


@pytest.fixture
def store(rig):
    """A closed store. `earlier` is its metadata from when an older log had the same place."""
    store = Store(rig, rig.bdev("uring", size=16 * MIB))
    store.create("disk", 2 * MIB)
    for number in range(8):
        store.create(f"gone{number}", MIB)
    store.earlier = store.file.read_bytes()[:METADATA_BYTES]
    for number in range(8):
        store.delete(f"gone{number}")
    for _ in range(2):
        store.close()
        store.open()
        store.write("disk", (len(store.images) * 512, 512))
        store.snapshot("disk", f"snapshot{len(store.images)}")
    store.write("disk", (MIB, 8 * KIB))
    store.close()
    return store


def spoil(store, offset, how):
    page = read_page(store.file, offset)
    spoiled = {
        "flipped bit": page[:40] + bytes([page[40] ^ 1]) + page[41:],
        "noise": noise(PAGE),
        "zeroes": bytes(PAGE),
        "stale": store.earlier[offset : offset + PAGE],
    }[how]
    assert spoiled != page
    assert how != "stale" or any(spoiled)
    write_page(store.file, offset, spoiled)


def assert_recovers_and_is_repaired(store):
    store.open()
    store.verify()
    store.create("new", MIB)
    store.verify_reopened()


def assert_refused_untouched(store, words):
    before = store.file.read_bytes()
    with refused(words):
        check_file(store.rig, store.file)
    store.open()
    assert list(store.rig.client.bdevs()) == [store.base]
    with refused(words):
        store.rig.call("bdev_examine", name=store.base)
    with refused("force"):
        Store(store.rig, store.base)
    assert_same(store.file.read_bytes(), before)


@pytest.mark.parametrize("how", ["flipped bit", "zeroes", "stale"])
@pytest.mark.parametrize("offset", SUPERBLOCKS)
def test_one_bad_superblock_is_made_up_for_by_the_other(rig, store, offset, how):
    spoil(store, offset, how)
    notes = check_file(rig, store.file)["notes"]
    # A crash between the two writes leaves one copy behind too, so that is no damage.
    assert notes == ([] if how == "stale" else [f"the superblock at byte {offset} is bad"])
    assert_recovers_and_is_repaired(store)


@pytest.mark.parametrize("how", ["flipped bit", "noise", "stale"])
@pytest.mark.parametrize("mirror", [0, 1])
def test_log_pages_that_are_bad_in_one_mirror_are_read_from_the_other(rig, store, mirror, how):
    pages = log_pages(store.file)
    for number, offsets in enumerate(pages):
        spoil(store, offsets[(mirror + number) % 2], how)
    assert len(check_file(rig, store.file)["notes"]) == len(pages) > 2
    assert_recovers_and_is_repaired(store)


@pytest.mark.parametrize("other", ["flipped bit", "zeroes"])
def test_store_with_no_whole_superblock_is_refused(store, other):
    spoil(store, SUPERBLOCKS[0], other)
    spoil(store, SUPERBLOCKS[1], "flipped bit")
    assert_refused_untouched(store, "damaged.*superblock")


def test_superblocks_that_are_both_stale_are_refused(store):
    for offset in SUPERBLOCKS:
        spoil(store, offset, "stale")
    assert_refused_untouched(store, "damaged")


@pytest.mark.parametrize("how", ["flipped bit", "stale"])
@pytest.mark.parametrize("page", [0, 1, -1])
def test_log_page_that_is_bad_in_both_mirrors_is_refused_by_name(store, page, how):
    offsets = log_pages(store.file)[page]
    for offset in offsets:
        spoil(store, offset, how)
    assert_refused_untouched(store, f"damaged: log page .*{offsets[0]} and {offsets[1]}")


def test_damage_within_the_log_of_a_killed_daemon_is_not_taken_for_its_end(start):
    rig = start()
    store = Store(rig)
    for number in range(4):
        store.create(f"disk{number}")
    rig.stop(signal.SIGKILL)
    store.rig, file = start(), shutil.copy(store.file, rig.folder / "copy.img")
    for offset in log_pages(file)[2]:
        write_page(file, offset, noise(PAGE))
    with refused("log page 2"):
        check_file(store.rig, file)


def test_store_on_a_truncated_file_is_refused(store):
    os.truncate(store.file, 8 * MIB)
    assert_refused_untouched(store, f"damaged: the device has {8 * MIB} bytes")


def test_store_of_a_later_format_is_refused(store):
    page = read_page(store.file, 0)
    body = page[:8] + struct.pack("<I", 99) + page[12:-4]
    write_page(store.file, 0, body + struct.pack("<I", crc32c(body)))
    assert_refused_untouched(store, "format version 99")


def test_check_refuses_a_store_that_is_open_for_writing(rig):
    store = Store(rig)
    with refused(store.name):
        rig.call("penstock_lvol_check", bdev_name=store.base)
