"""The NVMe-oF initiator against a target that ignores FUA, loses its cache and writes late."""

import errno
import signal
import threading

import pytest

from penstock.target import RpcError

from ..framework.mock_guest import blk
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB
from ..framework.mock_host import FLUSH, WRITE
from ..framework.mock_target import MockTarget
from ..framework.remotes import attach, controller, reserve_port
from ..framework.rig import noise
from ..framework.waiting import wait_until

KEEP_ALIVE_S = 1


@pytest.fixture
def mock():
    with MockTarget() as mock:
        yield mock


def answer(connection, command):
    """What the mock does without mischief, even if more of that waits."""
    later, connection.target.mischief = connection.target.mischief, []
    try:
        return connection._io(command)
    finally:
        connection.target.mischief = later


def test_flush_covers_writes_from_before_the_target_lost_its_cache(mock, rig):
    guest = rig.guest("blk", *attach(rig, mock.port))
    blocks = {n * 256 * KIB: noise((4 * KIB, 200 * KIB)[n % 2]) for n in range(16)}
    for write in [guest.begin_write(offset, data) for offset, data in blocks.items()]:
        write.result()
    guest.write_zeroes(0, 512)
    blocks[0] = bytes(512) + blocks[0][512:]

    mock.lose_power()
    guest.flush()

    assert {offset: guest.read(offset, len(data)) for offset, data in blocks.items()} == blocks


def test_write_whose_flush_is_cut_off_with_the_cache_is_sent_again(mock, rig):
    guest = rig.guest("blk", *attach(rig, mock.port))
    mock.mischief += [answer, lambda connection, command: mock.lose_power() or b""]
    guest.write(0, data := noise(4096))
    assert mock.flushed[:4096] == data


def test_write_fails_if_its_flush_does(mock, rig):
    guest = rig.guest("blk", *attach(rig, mock.port))
    write_fault = 0x280 | 1 << 14
    mock.mischief += [answer, lambda c, command: c.response(command.id, write_fault)]
    with pytest.raises(DiskError):
        guest.write(0, noise(4096))


def test_write_back_still_makes_a_write_durable_that_asks_for_it(mock, rig):
    guest = rig.guest("blk", *attach(rig, mock.port, penstock_write_back=True), without=blk.F_FLUSH)
    guest.write(0, data := noise(4096))
    assert mock.flushed[:4096] == data


def test_target_without_a_cache_gets_no_flush_of_ours(mock, rig):
    mock.has_cache = False
    rig.guest("blk", *attach(rig, mock.port)).write(0, noise(4096))
    opcodes = [command.opcode for command in mock.seen]
    assert WRITE in opcodes and FLUSH not in opcodes


@pytest.mark.parametrize("how", ["restart", "new attach after a crash", "detach and attach"])
def test_write_that_the_target_still_holds_never_lands_on_a_newer_one(mock, start, folder, how):
    def start_rig():
        rig = start(extra_args=["--state-dir", folder / "state"] if how == "restart" else [])
        rig.call("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_S * 1000)
        return rig

    def land():
        mock.disk[:4096] = old

    # Its timer lets the target carry a command out for up to twice the keep-alive time-out.
    rig, old, new, late = start_rig(), noise(4096), noise(4096), threading.Timer(1.8, land)
    guest = rig.guest("blk", *attach(rig, mock.port, fast_io_fail_timeout_sec=1))
    mock.mischief.append(lambda connection, command: late.start() or b"")
    write = guest.begin_write(0, old)
    wait_until(lambda: not mock.mischief)
    if how == "detach and attach":
        mock.drop_connections()
        with pytest.raises(DiskError):
            write.result()
        rig.detach(guest)
        rig.call("bdev_nvme_detach_controller", name="R")
    else:
        rig.stop(signal.SIGKILL)
        guest.close()
        rig = start_rig()
    if how == "restart":
        guest = rig.connect(guest.path.name)
    else:
        guest = rig.guest("blk", *attach(rig, mock.port, name="S"))

    guest.write(0, new)
    late.join()

    assert guest.read(0, 4096) == new


def test_attach_does_not_wait_after_a_clean_stop_upgrade_or_detach(mock, start, folder):
    flags = {"extra_args": ["--state-dir", folder / "state"]}
    rig = start(**flags)
    rig.guest("blk", *attach(rig, mock.port)).write(0, noise(4096))
    rig.upgrade()
    assert rig.stop() == 0
    log, rig = rig.log(), start(**flags)
    assert controller(rig)["state"] == "enabled"
    rig.call("vhost_delete_controller", ctrlr="blk.0")
    rig.call("bdev_nvme_detach_controller", name="R")

    assert "the attach waits" not in log + rig.log()
    assert not list((folder / "state").glob("nvme-host-*"))


def test_attach_keeps_its_record_on_a_full_file_system(small_file_system, mock, start):
    flags = {"extra_args": ["--state-dir", state := small_file_system / "state"]}
    rig = start(**flags)
    rig.call("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_S * 1000)
    attach(rig, mock.port)
    assert rig.stop() == 0
    with pytest.raises(OSError, match="No space"):
        (small_file_system / "ballast").write_bytes(bytes(2048 * KIB))

    rig = start(**flags)
    assert controller(rig)["state"] == "enabled"
    assert len(list(state.glob("nvme-host-*"))) == 1
    rig.stop(signal.SIGKILL)
    rig = start(**flags)

    assert controller(rig)["state"] == "enabled"
    assert "the attach waits" in rig.log()


def test_target_that_is_away_is_not_taken_for_one_that_lost_writes(rig):
    with reserve_port() as closed, pytest.raises(RpcError) as refusal:
        attach(rig, closed.getsockname()[1])
    assert refusal.value.code == -errno.EHOSTUNREACH
