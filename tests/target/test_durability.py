"""What must be durable reaches the leaf device before it completes.

The witnesses are the leaf bdev's counters, strace, and a loop device's count of cache flushes.
"""

import re
import signal

import pytest

from ..framework.mock_guest import blk
from ..framework.mock_guest.ring import Framing
from ..framework.rig import noise

STACKS = ["aio", "uring", "split-aio", "split-uring"]


def leaf_of(bdev):
    return re.sub(r"p\d+$", "", bdev)


def durable_guest(rig, kind, bdev):
    """A guest, and the arguments that make its writes durable: write-through or FUA."""
    if kind == "blk":
        return rig.guest(kind, bdev, without=blk.F_FLUSH), {}
    return rig.guest(kind, bdev), {"fua": True}


@pytest.mark.parametrize("stack", STACKS)
def test_flush_has_reached_the_leaf_when_it_completes(shared_rig, kind, stack):
    bdev = shared_rig.bdev(stack)
    guest = shared_rig.guest(kind, bdev)
    for count in (1, 2):
        guest.write(0, noise(4096))
        guest.flush()
        assert shared_rig.iostat(leaf_of(bdev))["num_flush_ops"] == count


@pytest.mark.parametrize("stack", ["aio", "split-aio"])
@pytest.mark.root
def test_flush_is_a_sync_of_the_file(shared_rig, kind, stack):
    guest = shared_rig.guest(kind, shared_rig.delayed(shared_rig.bdev(stack)))
    with shared_rig.traced("io_submit") as trace:
        guest.write(0, noise(4096))
        assert "IOCB_CMD_PWRITE" in trace()
        assert "SYNC" not in trace()
        guest.flush()
        assert "IOCB_CMD_FDSYNC" in trace()


@pytest.mark.parametrize("stack", ["aio", "split-aio"])
@pytest.mark.root
def test_fua_and_write_through_ask_the_kernel_for_a_durable_write(shared_rig, kind, stack):
    guest, how = durable_guest(shared_rig, kind, shared_rig.bdev(stack))
    with shared_rig.traced("io_submit") as trace:
        guest.write(0, noise(4096), **how)
        assert "RWF_DSYNC" in trace()


@pytest.mark.parametrize("stack", ["aio", "split-uring"])
@pytest.mark.root
def test_durable_write_from_an_unaligned_buffer_is_synced(shared_rig, kind, stack):
    guest, how = durable_guest(shared_rig, kind, shared_rig.bdev(stack))
    with shared_rig.traced("pwrite64,fdatasync") as trace:
        guest.write(0, noise(4096), framing=Framing(piece_bytes=1001), **how)
        assert re.search(r"pwrite64.*fdatasync", trace(), re.DOTALL)


@pytest.mark.root
def test_write_zeroes_is_synced_without_a_write_cache(shared_rig):
    guest = shared_rig.guest("blk", shared_rig.bdev("uring"), without=blk.F_FLUSH)
    with shared_rig.traced("fallocate,fdatasync") as trace:
        guest.write_zeroes(0, 4096)
        assert re.search(r"fallocate.*fdatasync", trace(), re.DOTALL)


@pytest.mark.parametrize("stack", STACKS)
def test_flush_and_durable_write_empty_a_drives_cache(loop, rig, kind, stack):
    bdev = rig.call(f"bdev_{stack.removeprefix('split-')}_create", name="drive", filename=loop.path)
    if stack.startswith("split-"):
        bdev = rig.call("bdev_split_create", base_bdev=bdev, split_count=2)[1]

    guest = rig.guest(kind, bdev)
    before = loop.flushes()
    guest.write(0, noise(4096))
    assert loop.flushes() == before
    guest.flush()
    assert loop.flushes() == before + 1
    rig.detach(guest)

    guest, how = durable_guest(rig, kind, bdev)
    guest.write(0, noise(4096), **how)
    assert loop.flushes() > before + 1


@pytest.mark.parametrize("leaf", ["aio", "uring"])
def test_completed_write_survives_kill_9_without_a_flush(rig, leaf):
    bdev, data = rig.bdev(leaf), noise(8192)
    guest = rig.guest("blk", bdev)
    guest.write(0, data[:4096])
    guest.write(4096, data[4096:], framing=Framing(skew=1))
    rig.stop(signal.SIGKILL)
    assert (rig.folder / f"{bdev}.img").read_bytes()[:8192] == data
