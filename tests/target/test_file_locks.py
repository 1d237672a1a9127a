"""A bdev and QEMU's tools respect each other's image locks."""

import subprocess
from contextlib import contextmanager

import pytest

from penstock.util import processes

from ..framework.lvols import refused
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.rig import DISK_BYTES, noise, round_trips, run

WRITERS = [("aio", {}), ("uring", {}), ("aio", {"shared": True})]


def qemu_img(*words):
    return run(processes.require_program("qemu-img"), *words, check=False)


def qemu_write(file):
    program = processes.require_program("qemu-io")
    return run(program, "-f", "raw", "-c", "write -P 7 0 512", file, check=False)


@contextmanager
def open_in_qemu(file, *options):
    """Holds the file open, with the locks of a raw image that is opened with these options."""
    command = [processes.require_program("qemu-io"), "-f", "raw", *options, file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        try:
            assert qemu.stdout.read(8) == b"qemu-io>"
            yield
        finally:
            qemu.communicate(timeout=DEADLINE_S)


@pytest.mark.parametrize(("leaf", "options"), [*WRITERS, ("aio", {"readonly": True})])
def test_file_that_qemu_writes_is_refused_until_qemu_ends(rig, leaf, options):
    file = rig.file("image")
    with open_in_qemu(file), refused("in use by QEMU"):
        rig.call(f"bdev_{leaf}_create", name="disk", filename=file, **options)
    assert rig.call(f"bdev_{leaf}_create", name="disk", filename=file, **options)


def test_block_device_is_locked_both_ways(loop, rig):
    with open_in_qemu(loop.path), refused("in use by QEMU"):
        rig.call("bdev_aio_create", name="disk", filename=loop.path)
    rig.call("bdev_aio_create", name="disk", filename=loop.path)
    assert "lock" in qemu_write(loop.path).stderr


@pytest.mark.parametrize(("leaf", "options"), WRITERS)
def test_qemu_cannot_write_shrink_or_replace_a_bdevs_file(rig, leaf, options):
    file = rig.file("image")
    guest = rig.guest("blk", rig.call(f"bdev_{leaf}_create", name="F", filename=file, **options))
    guest.write(0, data := noise(512))
    assert "lock" in qemu_img("resize", "-f", "raw", "--shrink", file, "1M").stderr
    assert "lock" in qemu_img("create", "-f", "qcow2", file, "1M").stderr
    assert "lock" in qemu_write(file).stderr
    assert qemu_img("info", "--force-share", file).returncode == 0
    assert (file.stat().st_size, guest.read(0, 512)) == (DISK_BYTES, data)

    rig.detach(guest)
    rig.call(f"bdev_{leaf}_delete", name="F")
    assert qemu_write(file).returncode == 0


def test_locks_hold_after_an_upgrade(rig):
    file = rig.folder / f"{rig.bdev('uring')}.img"
    rig.upgrade()
    assert "lock" in qemu_write(file).stderr


def test_readers_share_a_file_and_keep_writers_out(rig):
    file = rig.file("image")
    with open_in_qemu(file, "-r"):
        for leaf in ("aio", "uring"):
            rig.call(f"bdev_{leaf}_create", name=leaf, filename=file, readonly=True)
    assert qemu_img("convert", "-f", "raw", file, rig.folder / "copy").returncode == 0
    assert "lock" in qemu_write(file).stderr
    links = [link for link in (rig.proc / "fd").iterdir() if link.resolve() == file]
    # A descriptor's link has the permissions that the file was opened with.
    assert [link.lstat().st_mode & 0o600 for link in links] == [0o400, 0o400]


def test_image_that_qemu_counts_on_not_changing_can_only_be_read(rig):
    image = rig.folder / "image.qcow2"
    assert qemu_img("create", "-f", "qcow2", image, "1M").returncode == 0
    with open_in_qemu(image, "-r", "-f", "qcow2"):
        for options in ({}, {"shared": True}):
            with refused("in use by QEMU"):
                rig.call("bdev_aio_create", name="writer", filename=image, **options)
        rig.call("bdev_aio_create", name="reader", filename=image, readonly=True)


def test_shared_file_stays_locked_against_qemu_until_its_last_user_leaves(rig):
    file = rig.file("image")
    for name in "ab":
        rig.call("bdev_aio_create", name=name, filename=file, shared=True)
    rig.call("bdev_aio_delete", name="a")
    assert "lock" in qemu_write(file).stderr
    rig.call("bdev_aio_create", name="c", filename=file, shared=True)
    assert round_trips(rig.guest("blk", "c"))
