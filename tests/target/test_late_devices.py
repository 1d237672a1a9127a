"""A disk's storage appears after the daemon has started, or never answers."""

import fcntl
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from ..framework.lvols import STORE_BYTES, Store, assert_same, refused
from ..framework.mock_guest.memory import KIB
from ..framework.remotes import Far, attach
from ..framework.rig import round_trips
from ..framework.waiting import wait_until


def hide(file):
    return file.rename(file.with_suffix(".hidden"))


@contextmanager
def unanswered(file):
    """Opening the file hangs, as on a dead file server, for up to 45 s. Yields a function that says
    whether anybody is trying to."""
    with file.open("r+b") as holder:
        # By default the kernel would tell us of the other open with a signal that kills.
        fcntl.fcntl(holder, fcntl.F_SETSIG, signal.SIGURG)
        # It is refused while a daemon that was killed still has requests on the file.
        wait_until(lambda: try_lease(holder))
        yield lambda: fcntl.fcntl(holder, fcntl.F_GETLEASE) != fcntl.F_WRLCK


def try_lease(holder):
    try:
        fcntl.fcntl(holder, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return False
    return True


def two_pools(rig, kind="blk"):
    """Each pool with the controller of its disk, which has data."""
    stores = [Store(rig, rig.bdev("aio", size=STORE_BYTES)) for _ in range(2)]
    pools = [(store, rig.serve(kind, store.create("disk"))) for store in stores]
    for store, served in pools:
        guest = rig.connect(served)
        store.write_through(guest, "disk", 0, 4 * KIB)
        guest.close()
    return pools


def check_served(rig, store, served):
    wait_until(rig.socket(served).exists)
    assert_same(rig.connect(served).read(0, 4 * KIB), store.images["disk"][: 4 * KIB])


def test_retry_that_hangs_holds_up_no_other_pool_and_no_upgrade_for_ever(boot):
    rig = boot()
    stuck, late = two_pools(rig)
    assert rig.stop() == 0
    hidden = [hide(store.file) for store, _ in (stuck, late)]
    rig = boot()
    with unanswered(hidden[0]) as is_tried:
        hidden[0].rename(stuck[0].file)
        wait_until(is_tried)
        hidden[1].rename(late[0].file)
        check_served(rig, *late)
        with refused(f"{stuck[0].file.name}. does not answer"):
            rig.upgrade(timeout_ms=200)
        assert not rig.socket(stuck[1]).exists()
    check_served(rig, *stuck)
    assert rig.call("penstock_state_get_pending") == []


def test_file_that_hangs_at_start_holds_up_no_other_pool(boot, start, folder, kind):
    """A guest must not find the controller either, since its requests would fail."""
    rig = boot()
    stuck, healthy = two_pools(rig, kind)
    assert rig.stop() == 0
    rig = start(extra_args=["--state-dir", folder / "state", "--wait-for-rpc"])
    with ThreadPoolExecutor() as threads:
        with unanswered(stuck[0].file):
            started = threads.submit(rig.call, "framework_start_init")
            check_served(rig, *healthy)
            assert not started.done() and not rig.socket(stuck[1]).exists()
        started.result()
    assert rig.call("penstock_state_get_pending") == []
    check_served(rig, *stuck)


@pytest.mark.slow
def test_file_that_hangs_cannot_be_forgotten_and_does_not_prevent_a_stop(boot):
    rig = boot()
    (store, _), _ = two_pools(rig)
    assert rig.stop() == 0
    hidden, rig = hide(store.file), boot()
    with unanswered(hidden) as is_tried:
        hidden.rename(store.file)
        wait_until(is_tried)
        with refused("does not answer"):
            rig.call("penstock_pool_delete", name=store.name, force=True)
        assert rig.stop() == 0
        assert "does not answer" in rig.log()


def test_store_that_hangs_while_it_opens_holds_up_no_other(rig):
    stuck, other = Store(rig), rig.bdev(size=STORE_BYTES)
    stuck.close()
    rig.client.call_unexamined("bdev_uring_create", name=stuck.base, filename=stuck.file)
    rig.client.call_unexamined("bdev_error_create", base_name=stuck.base)
    name = f"EE_{stuck.base}"
    hold = {"io_type": "read", "error_type": "pending", "penstock_timeout_ms": 600_000}
    rig.call("bdev_error_inject_error", name=name, **hold)
    with ThreadPoolExecutor() as threads:
        opened = threads.submit(rig.call, "bdev_examine", name=name)
        try:
            wait_until(lambda: rig.call("bdev_get_bdevs", name=name)[0]["claimed"])
            Store(rig, other)
            assert not opened.done()
        finally:
            rig.call("bdev_error_resume_pending", name=name)
        opened.result()


def test_scsi_controller_appears_only_when_its_remote_disk_has_answered(boot, start, folder):
    with Far(folder / "far") as far, ThreadPoolExecutor() as threads:
        rig = boot()
        remote, local = rig.serve("scsi", attach(rig, far.ports[0])[0]), rig.serve("scsi")
        assert rig.stop() == 0
        rig = start(extra_args=["--state-dir", folder / "state", "--wait-for-rpc"])
        far.rig.process.send_signal(signal.SIGSTOP)
        try:
            started = threads.submit(rig.call, "framework_start_init")
            wait_until(rig.socket(local).exists)
            assert round_trips(rig.connect(local))
            assert not rig.socket(remote).exists()
        finally:
            far.rig.process.send_signal(signal.SIGCONT)
        started.result()
        assert round_trips(rig.connect(remote))
        assert rig.stop() == 0


def test_remote_target_that_starts_later_is_served_unasked(boot, folder):
    with Far(folder / "far") as far:
        rig = boot()
        served = rig.serve("blk", attach(rig, far.ports[0])[0])
        assert rig.stop() == 0
        far.kill()
        rig = boot()
        assert not rig.socket(served).exists()
        far.start()
        wait_until(rig.socket(served).exists)
        assert round_trips(rig.connect(served))
        assert rig.stop() == 0
