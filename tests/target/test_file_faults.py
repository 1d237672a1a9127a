"""A bdev's file is truncated or deleted in use, or its file system is full or stalls."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from penstock.target import RpcError
from penstock.util import processes

from ..framework.lvols import Store, assert_same
from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.ring import Framing
from ..framework.rig import AS_ROOT, DISK_BYTES, make_file, noise, round_trips, run
from ..framework.waiting import wait_until

either_leaf = pytest.mark.parametrize("leaf", ["aio", "uring"])


def written_disk(rig, leaf):
    """A guest whose disk starts with data, that data, and the disk's file."""
    bdev, data = rig.bdev(leaf), noise(2 * MIB)
    guest = rig.guest("blk", bdev)
    guest.write(0, data)
    return guest, data, rig.folder / f"{bdev}.img"


@either_leaf
@pytest.mark.parametrize("framing", [Framing(), Framing(skew=1)], ids=["direct", "copied"])
def test_write_does_not_extend_a_truncated_file(rig, leaf, framing):
    guest, _, file = written_disk(rig, leaf)
    os.truncate(file, MIB)
    with pytest.raises(DiskError):
        guest.write(DISK_BYTES - 4096, noise(4096), framing=framing)
    with pytest.raises(DiskError):
        guest.read(MIB, 4096, framing=framing)
    assert file.stat().st_size == MIB
    assert rig.stop() == 1


@either_leaf
def test_file_that_is_truncated_and_regrown_between_requests_never_reads_as_zeroes(rig, leaf):
    guest, _, file = written_disk(rig, leaf)
    os.truncate(file, 0)
    os.truncate(file, DISK_BYTES)
    with pytest.raises(DiskError):
        guest.read(0, 4096)
    assert "has been truncated" in rig.log()
    assert rig.stop() == 1


def test_part_that_a_file_has_grown_by_is_guarded_too(rig):
    guest, _, file = written_disk(rig, "aio")
    os.truncate(file, 2 * DISK_BYTES)
    rig.call("bdev_aio_rescan", name=file.stem)
    assert round_trips(guest, DISK_BYTES)
    os.truncate(file, DISK_BYTES)
    os.truncate(file, 2 * DISK_BYTES)
    with pytest.raises(DiskError):
        guest.read(DISK_BYTES, 4096)
    assert rig.stop() == 1


@either_leaf
def test_changes_to_the_last_block_are_not_taken_for_a_truncation(rig, leaf):
    guest, data, _ = written_disk(rig, leaf)
    for clear in (guest.discard, guest.write_zeroes):
        assert round_trips(guest, DISK_BYTES - 4096)
        clear(DISK_BYTES - MIB, MIB)
    guest.flush()
    assert guest.read(0, len(data)) == data


@either_leaf
@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_deleted_file_takes_no_writes_but_can_still_be_read(rig, leaf, how):
    guest, data, file = written_disk(rig, leaf)
    if how == "deleted":
        file.unlink()
    else:
        rig.file("new").rename(file)
    for request in (
        lambda: guest.write(0, noise(4096)),
        lambda: guest.write_zeroes(0, 4096),
        guest.flush,
    ):
        with pytest.raises(DiskError):
            request()
    assert guest.read(0, len(data)) == data
    assert rig.stop() == 1


def test_read_only_disk_outlives_its_files_name(rig):
    file = rig.file("image")
    guest = rig.guest("blk", rig.call("bdev_aio_create", name="F", filename=file, readonly=True))
    file.unlink()
    guest.flush()
    assert guest.read(0, 512) == bytes(512)


def test_upgrade_over_a_truncated_pool_is_refused_and_changes_nothing(rig):
    store = Store(rig)
    guest, bystander = rig.guest("blk", store.create("disk")), rig.guest("blk", rig.bdev("aio"))
    guest.write(0, noise(4096))
    os.truncate(store.file, 8 * MIB)
    disks = rig.client.controllers().keys(), [bdev["name"] for bdev in rig.call("bdev_get_bdevs")]
    with pytest.raises(RpcError) as refusal:
        rig.upgrade()
    assert disks[0] == rig.client.controllers().keys()
    assert disks[1] == [bdev["name"] for bdev in rig.call("bdev_get_bdevs")]
    assert "was truncated" in str(refusal.value)
    assert round_trips(bystander)
    rig.stop(signal.SIGKILL)


@contextmanager
def ext4(folder, size):
    """Mounts a new file system on `folder`."""
    image = make_file(folder.with_suffix(".ext4"), size)
    owner = f"root_owner={os.geteuid()}:{os.getegid()}"
    run("/sbin/mkfs.ext4", "-q", "-m0", "-b4096", "-O", "^has_journal", "-E", owner, image)
    folder.mkdir()
    run(*AS_ROOT, "mount", "-o", "loop", image, folder)
    try:
        yield folder
    finally:
        # A loop device on one of its files lets go only a moment after its own unmount.
        run(*AS_ROOT, "umount", "--lazy", folder)


@pytest.fixture
def stallable(folder):
    """A folder on ext4, and a context in which its drive takes no changes."""

    @contextmanager
    def stalled():
        run(*AS_ROOT, "/sbin/fsfreeze", "--freeze", outer)
        try:
            yield
        finally:
            run(*AS_ROOT, "/sbin/fsfreeze", "--unfreeze", outer)

    with ExitStack() as stack:
        outer = stack.enter_context(ext4(folder / "outer", 64 * MIB))
        yield stack.enter_context(ext4(outer / "inner", 32 * MIB)), stalled


def is_drive_busy(mount):
    device = mount.stat().st_dev
    counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/inflight").read_text()
    return counts.split() != ["0", "0"]


def is_any_thread_stuck(rig, name):
    """Whether a thread of that name waits in the kernel and cannot be interrupted."""
    for task in (rig.proc / "task").iterdir():
        try:
            if f"({name}) D " in (task / "stat").read_text():
                return True
        except (FileNotFoundError, ProcessLookupError):
            continue
    return False


@either_leaf
@pytest.mark.root
def test_hole_punch_that_never_ends_does_not_stop_the_reactor(stallable, rig, leaf):
    mount, stalled = stallable
    base = rig.call(f"bdev_{leaf}_create", name="pool", filename=make_file(mount / "pool.img"))
    parts = rig.call("bdev_split_create", base_bdev=base, split_count=2)
    trimmer, neighbour = (rig.guest("blk", part) for part in parts)
    stranger, data = rig.guest("blk"), noise(4096)
    trimmer.write(0, noise(MIB))
    neighbour.write(0, data)
    trimmer.flush()
    with stalled():
        # The punch takes the file's lock, and then waits for this write.
        overwrite = trimmer.begin_write(0, data)
        wait_until(lambda: is_drive_busy(mount))
        trim = trimmer.begin(blk.DISCARD, data=blk.extent(0, MIB))
        wait_until(lambda: is_any_thread_stuck(rig, "blocking"))
        read, write = neighbour.begin_read(0, 4096), neighbour.begin_write(4096, data)
        # The second round trip begins after the reactor has passed those two to the kernel.
        assert round_trips(stranger) and round_trips(stranger)
        assert not trim.is_done()
    for request in (overwrite, trim, write):
        request.result()
    assert read.result() == neighbour.read(4096, 4096) == data


@pytest.mark.root
def test_files_whose_requests_are_stuck_leave_room_for_another(stallable, rig):
    """Together they ask for more than the aio context that all of them share can hold."""
    mount, stalled = stallable
    data, stuck = noise(4096), []
    for number in range(12):
        file = make_file(mount / f"{number}.img", MIB)
        bdev = rig.call("bdev_aio_create", name=file.name, filename=file)
        stuck.append(rig.guest("blk", bdev, ring_size=512))
    healthy = rig.guest("blk", rig.bdev("aio"))
    with stalled():
        # These allocate, so other threads submit them. Overwrites would fill the drive's own queue
        # from the reactor, and Linux then blocks the caller even if it has asked not to wait.
        offsets = range(0, MIB // 2, 4096)
        writes = [guest.begin_write(at, data) for guest in stuck for at in offsets]
        wait_until(lambda: sum(map(rig.in_flight, stuck)) == len(writes))
        assert round_trips(healthy) and round_trips(healthy, 4096)
        assert not any(write.is_done() for write in writes)
    for write in writes:
        write.result()
    for guest in stuck:
        assert_same(guest.read(0, MIB // 2), data * len(offsets))


@either_leaf
@pytest.mark.root
def test_block_device_whose_queue_is_full_does_not_stop_the_reactor(stallable, rig, leaf):
    mount, stalled = stallable
    losetup = [*AS_ROOT, "/sbin/losetup"]
    image = make_file(mount.with_name("drive.img"), 4 * MIB)
    device = run(*losetup, "--find", "--show", image).stdout.strip()
    with ExitStack() as stack:
        stack.callback(run, *losetup, "--detach", device)
        stack.callback(run, *AS_ROOT, "chown", Path(device).stat().st_uid, device)
        run(*AS_ROOT, "chown", os.geteuid(), device)
        bdev = rig.call(f"bdev_{leaf}_create", name="drive", filename=device)
        stuck, healthy = rig.guest("blk", bdev, ring_size=1024), rig.guest("blk")
        # The gaps keep the kernel from merging them into fewer than its queue holds.
        data, offsets = noise(4096), range(0, 250 * 8192, 8192)
        with stalled():
            writes = [stuck.begin_write(at, data) for at in offsets]
            wait_until(lambda: rig.in_flight(stuck) == len(writes))
            assert round_trips(healthy) and round_trips(healthy, 4096)
            assert not any(write.is_done() for write in writes)
        for write in writes:
            write.result()
        assert_same(stuck.read(0, offsets.stop), (data + bytes(4096)) * len(offsets))


@pytest.fixture
def xfs(folder):
    image, mount = make_file(folder / "xfs", 320 * MIB), folder / "mount"
    run("/sbin/mkfs.xfs", "-q", "-m", "reflink=1", "-s", "size=512", image)
    mount.mkdir()
    run(*AS_ROOT, "mount", "-o", "loop", image, mount)
    try:
        run(*AS_ROOT, "chown", os.geteuid(), mount)
        yield mount
    finally:
        run(*AS_ROOT, "umount", "--lazy", mount)


@either_leaf
@pytest.mark.root
def test_reflinked_file_survives_an_upgrade_and_a_restart(xfs, boot, leaf):
    """From Linux 6.14 on, XFS asks for 4 KiB writes to such a file."""
    rig, file, copy = boot(), make_file(xfs / "pool.img", 32 * MIB), xfs / "copy.img"
    store = Store(rig, rig.call(f"bdev_{leaf}_create", name="base", filename=file, block_size=512))
    served = rig.serve("blk", store.create("disk"))
    guest = rig.connect(served)
    store.write_through(guest, "disk", 0, 64 * KIB)
    guest.flush()
    run("cp", "--reflink=always", file, copy)
    copied = copy.read_bytes()

    rig.upgrade()
    store.write_through(guest, "disk", 512, 512)
    rig = boot(rig)
    guest = rig.connect(served)
    store.write_through(guest, "disk", 7 * KIB, 2 * KIB)
    assert_same(guest.read(0, 64 * KIB), store.images["disk"][: 64 * KIB])
    assert_same(copy.read_bytes(), copied, "the copy")
    assert "page cache" not in rig.log()


@either_leaf
@pytest.mark.root
def test_large_discard_frees_the_file_in_small_steps(rig, leaf):
    guest = rig.guest("blk", rig.bdev(leaf, size=128 * MIB))
    with rig.traced("fallocate") as trace:
        guest.discard(MIB, 100 * MIB)
        steps = re.findall(r"PUNCH_HOLE, (\d+), (\d+)", trace())
    starts, sizes = ([int(number) for number in column] for column in zip(*steps, strict=True))
    assert max(sizes) <= 8 * MIB
    assert [*starts, 101 * MIB] == [MIB, *map(sum, zip(starts, sizes, strict=True))]


@pytest.fixture
def small_ext4(folder):
    with ext4(folder / "small", 16 * MIB) as mount:
        yield mount


@either_leaf
@pytest.mark.root
def test_zeroing_and_freeing_work_on_a_full_file_system(small_ext4, rig, leaf):
    file = make_file(small_ext4 / "thin.img")
    guest = rig.guest("blk", rig.call(f"bdev_{leaf}_create", name="thin", filename=file))
    guest.write(0, expected := bytearray(noise(2 * MIB)))
    with (small_ext4 / "ballast").open("wb", buffering=0) as ballast:

        def fill():
            with pytest.raises(OSError, match="No space"):
                while True:
                    os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), 4096)

        # Each of these splits an extent, and the fifth extent needs a block of its own.
        for number, offset in enumerate(range(64 * KIB, MIB, 64 * KIB)):
            fill()
            guest.write_zeroes(offset, 4096, unmap=number % 2 == 0)
            expected[offset : offset + 4096] = bytes(4096)
        assert guest.read(0, 2 * MIB) == expected
        guest.write_zeroes(MIB, MIB)
        fill()
        assert round_trips(guest, MIB, MIB)
        with pytest.raises(DiskError):
            guest.write(4 * MIB, noise(MIB))
        guest.discard(MIB + 4096, 4096)
        guest.discard(0, 2 * MIB)
        assert round_trips(guest, 4 * MIB, MIB)


@pytest.mark.root
def test_zeroing_and_freeing_succeed_where_even_a_hole_needs_space(rig):
    """A full XFS or Btrfs refuses such calls. Here strace does so in their place."""
    guest, data, file = written_disk(rig, "aio")
    allocated = file.stat().st_blocks
    strace = [*AS_ROOT, processes.require_program("strace"), "-f", f"-p{rig.process.pid}"]
    refusal = ["-o", rig.folder / "trace", "-efallocate", "-einject=fallocate:error=ENOSPC"]
    with subprocess.Popen([*strace, *refusal], stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            guest.discard(0, 4096)
            guest.write_zeroes(4096, 4096)
            guest.write_zeroes(MIB, 4 * MIB, unmap=True)
        finally:
            tracer.terminate()
    expected = data[:4096] + bytes(4096) + data[8192:MIB] + bytes(4 * MIB)
    assert_same(guest.read(0, 5 * MIB), expected)
    assert file.stat().st_blocks == allocated


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_pool_on_a_damaged_file_is_shown_as_failed_with_its_disks(rig, damage):
    file = rig.folder / "pool.img"
    rig.call("penstock_pool_create", name="pool", path=file, size_bytes=64 * MIB)
    rig.call("penstock_disk_create", name="disk", pool="pool", size_bytes=4 * MIB)
    if damage == "truncated":
        os.truncate(file, 8 * MIB)
    else:
        file.unlink()
    for (shown,) in (rig.call("penstock_pool_list"), rig.call("penstock_disk_list")):
        assert shown["state"] == "failed"
        assert f"was {damage}" in shown["reason"]
    assert rig.stop() == 1
