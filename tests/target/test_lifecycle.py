"""How the daemon starts, stops and comes back."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from penstock.target import RpcError
from penstock.util import processes

from ..framework.mock_guest.blk import Blk
from ..framework.mock_guest.memory import MIB
from ..framework.rig import (
    AS_NOBODY,
    NOBODY,
    make_file,
    noise,
    round_trips,
    sockets_in,
    write_config,
)
from ..framework.waiting import wait_until


def test_wait_for_rpc_holds_everything_back_until_init(start):
    rig = start(extra_args=["--wait-for-rpc"])
    current = rig.call("rpc_get_methods", current=True)
    assert "framework_start_init" in current and "bdev_malloc_create" not in current
    with pytest.raises(RpcError, match="call framework_start_init") as refusal:
        rig.bdev()
    assert refusal.value.code == -1

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rig.call, "framework_wait_init")
        rig.call("framework_start_init")
        assert waiting.result() is True
    assert round_trips(rig.guest())


@pytest.mark.root
def test_sigterm_drains_a_slow_write_then_flushes_and_removes_the_sockets(rig, kind):
    base, data = rig.bdev("aio"), noise(4096)
    guest = rig.guest(kind, rig.delayed(base, write_s=0.5))
    with rig.traced("io_submit") as trace:
        write = guest.begin_write(0, data)
        rig.await_taken(guest, write)
        assert rig.stop() == 0
    assert re.search("IOCB_CMD_PWRITE.*IOCB_CMD_FDSYNC", trace(), re.DOTALL)
    assert write.is_done()
    write.result()
    assert (rig.folder / f"{base}.img").read_bytes()[:4096] == data
    assert sockets_in(rig.folder) == []


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_each_signal_of_kill_instance_is_a_clean_stop(rig, name):
    rig.guest()
    rig.call("spdk_kill_instance", sig_name=name)
    assert rig.await_exit() == 0
    assert sockets_in(rig.folder) == []


@pytest.mark.parametrize("leaf", ["aio", "uring"])
def test_restart_after_kill_9_takes_over_stale_sockets_and_rings(start, kind, leaf):
    rig, data = start(), noise(4096)
    guest, config = rig.guest(kind, rig.bdev(leaf)), rig.save_config()
    guest.write(0, data)
    rig.stop(signal.SIGKILL)
    assert len(sockets_in(rig.folder)) == 2
    read = guest.begin_read(0, 4096)

    start(config=config)
    guest.link.close()
    guest.connect()
    for index, ring in guest.rings.items():
        guest.resume_ring(index, ring.used_index)
    assert read.result() == data


@pytest.mark.root
def test_daemon_needs_no_root(folder):
    # A copy, because another user may have no way into the checkout.
    program = shutil.copy(processes.find_own_program("penstockd"), folder)
    folder.chmod(0o777)
    make_file(folder / "disk.img").chmod(0o666)
    calls = [
        ("bdev_uring_create", {"name": "disk", "filename": str(folder / "disk.img")}),
        ("vhost_create_blk_controller", {"ctrlr": "blk.0", "dev_name": "disk"}),
        ("penstock_vhost_set_socket_access", {"ctrlr": "blk.0", "mode": 0o666}),
    ]
    config, log = write_config(folder / "config.json", *calls), folder / "log"
    config.chmod(0o644)
    command = [*AS_NOBODY, program, "--no-huge", "-r", folder / "rpc.sock", "-c", config]
    with processes.background(command, log) as process:
        wait_until(lambda: "ready" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        assert (folder / "blk.0").stat().st_uid == NOBODY
        with closing(Blk(folder / "blk.0")) as guest:
            assert round_trips(guest)
    assert sockets_in(folder) == []


def hugepage_bytes(rig):
    return int(re.search(r"HugetlbPages:\s+(\d+)", (rig.proc / "status").read_text())[1]) << 10


def test_malloc_bdev_lives_on_hugepages_and_gives_them_back(hugepages, start):
    rig = start(hugepages=True)
    before = hugepage_bytes(rig)
    bdev = rig.bdev(size=8 * MIB)
    assert hugepage_bytes(rig) >= 8 * MIB
    guest = rig.guest("blk", bdev)
    assert round_trips(guest, size=8 * MIB)
    rig.detach(guest)
    rig.call("bdev_malloc_delete", name=bdev)
    assert hugepage_bytes(rig) == before


def test_malloc_bdev_beyond_the_hugepage_pool_is_refused(hugepages, start):
    rig = start(hugepages=True)
    with pytest.raises(RpcError, match="hugepages"):
        rig.bdev(size=1 << 44)
    assert rig.client.bdevs() == {}
    assert round_trips(rig.guest("blk", rig.bdev(size=MIB)))


@pytest.mark.parametrize("on_hugepages", [False, True])
def test_new_malloc_bdev_shows_nothing_of_a_deleted_one(hugepages, start, on_hugepages):
    rig = start(hugepages=on_hugepages, memory_mib=8 if on_hugepages else None)
    for _ in range(2):
        bdev = rig.bdev(size=MIB)
        guest = rig.guest("blk", bdev)
        assert guest.read(0, MIB) == bytes(MIB)
        guest.write(0, noise(MIB))
        rig.detach(guest)
        rig.call("bdev_malloc_delete", name=bdev)


def test_no_huge_leaves_the_pool_alone(hugepages, rig):
    assert round_trips(rig.guest())
    assert hugepage_bytes(rig) == 0
