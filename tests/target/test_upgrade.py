"""Upgrade in place: guests stay connected, and nothing is lost whether or not it succeeds."""

import fcntl
import itertools
import select
import shlex
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from penstock.target import RpcError
from penstock.util.processes import find_own_program

from ..framework.loads import repeat_for, steady_load
from ..framework.lvols import Store, attached
from ..framework.mock_guest.memory import GIB, KIB, MIB, PAGE, Region
from ..framework.mock_guest.protocol import DEADLINE_S, Message, frame
from ..framework.mock_guest.ring import Framing
from ..framework.rig import either_format, noise, round_trips, sockets_in
from ..framework.waiting import wait_until

STACKS = ["malloc", "split-aio", "clone-uring", "thin-malloc", "nvme", "thin-nvme"]


def program(folder, body):
    path = folder / "next"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def guests_with_data(rig, kind):
    guests = {rig.guest(kind, rig.bdev(stack), queues=2): noise(300 * KIB) for stack in STACKS}
    for guest, data in guests.items():
        guest.write(MIB - 4 * KIB, data)
    return guests


def all_is_well(guests):
    return all(
        guest.read(MIB - 4 * KIB, len(data), queue=1) == data and round_trips(guest, 4 * MIB)
        for guest, data in guests.items()
    )


def calls(rig):
    """The configuration, in no order."""
    return sorted(str(call) for part in rig.config().values() for call in part)


def test_guests_keep_their_connections_and_data_on_every_stack(rig, kind):
    guests, idle = guests_with_data(rig, kind), rig.serve(kind)
    before, descriptors = calls(rig), []
    for _ in range(3):
        old = rig.process.pid
        assert rig.upgrade()["pid"] == rig.call("framework_get_reactors")["pid"] != old
        assert all_is_well(guests)
        descriptors.append(rig.descriptor_count())
    assert max(descriptors) - min(descriptors) < 5
    assert calls(rig) == before
    assert round_trips(rig.connect(idle))
    rig.stop()
    assert sockets_in(rig.folder) == []


def test_store_that_needs_a_later_store_is_closed_before_it(rig):
    older, newer = Store(rig), Store(rig)
    data, origin = noise(4 * KIB), newer.create("origin")
    with attached(rig, origin) as guest:
        guest.write(0, data)
    rig.call("bdev_lvol_clone_bdev", bdev=origin, lvs_name=older.name, clone_name="clone")
    guest = rig.guest("blk", older["clone"])
    rig.upgrade()
    assert guest.read(0, len(data)) == data


@either_format
def test_requests_in_flight_end_first_and_waiting_ones_afterwards(rig, kind):
    guest = rig.guest(kind, rig.delayed(rig.bdev("aio"), write_s=0.3), ring_size=1024)
    blocks = [noise(512) for _ in range(300)]
    writes = [guest.begin_write(512 * n, block) for n, block in enumerate(blocks)]
    rig.upgrade()
    for write in writes:
        write.result()
    assert guest.read(0, 512 * 300) == b"".join(blocks)


@either_format
def test_session_is_carried_over_in_every_detail(rig):
    bdev = rig.bdev("thin-aio")
    guest, region = rig.guest("blk", bdev, queues=2), Region(8 * GIB, MIB, PAGE)
    guest.memory.regions.append(region)
    guest.plug(region)
    guest.start_logging()
    guest.enable_ring(1, False)
    held = guest.begin_read(0, 512, queue=1)
    with guest.open_channel() as channel:
        message = frame(Message.GET_QUEUE_NUM)
        guest.link.send(message[:5])
        rig.call("vhost_get_controllers")
        rig.upgrade()
        guest.link.send(message[5:])
        assert guest.link.reply(Message.GET_QUEUE_NUM)
        rig.call("bdev_lvol_resize", name=bdev, size_in_mib=12)
        assert channel.recv(100)
    assert round_trips(guest, framing=Framing(data_at=region.address))
    assert region.address in guest.take_dirty_pages()
    assert not held.is_done()
    guest.enable_ring(1)
    held.result()


@either_format
def test_successor_can_crash_and_be_restarted_from_the_state(start, folder):
    flags = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start(**flags)
    gone = rig.bdev("aio")
    guest = rig.guest("blk", rig.delayed(rig.bdev("thin-aio"), write_s=0.5))
    rig.stop(signal.SIGKILL)
    (folder / f"{gone}.img").unlink()
    rig = start(**flags)
    guest.recover()
    pending = rig.call("penstock_state_get_pending")
    rig.upgrade()
    rig.bdev("null")
    write = guest.begin_write(0, data := noise(512))
    rig.await_taken(guest, write)
    guest.read(4096, 512)
    rig.stop(signal.SIGKILL)
    rig = start(**flags)
    guest.recover()
    write.result()
    assert guest.read(0, 512) == data
    assert rig.call("penstock_state_get_pending") == pending != []


# Speaks as far as `Started`, takes the target's first packet, and then does as it is told.
IMPOSTOR = """exec python3 -c '
import socket, time
link = socket.socket(fileno=0)
link.recv(9999)
link.send(b"\\1{\\"started\\":{\\"version\\":\\"9\\"}}")
link.recv(9999)
%s'"""
# Takes the preview, says that it is prepared, and does as it is told at the next packet.
PREPARED_IMPOSTOR = """exec python3 -c '
import json, os, socket, time
link = socket.socket(fileno=0)
link.recv(9999)
link.send(b"\\1" + json.dumps({"started": {"version": "9", "takes_preview": True}}).encode())
preview = json.load(os.fdopen(socket.recv_fds(link, 9999, 1)[1][0]))
for _ in preview["files"]:
    link.recv(9999)
for _ in preview["controllers"]:
    for _ in range(int(link.recv(9999)[1:])):
        link.recv(9999)
%s'"""
IN_THE_PAUSE = 'link.send(b"\\1" + json.dumps("prepared").encode()); link.recv(9999)'
BAD_SUCCESSORS = {
    "exits at once": ("exit 1", "it ended"),
    "never starts": ("exec sleep 600", "did not answer"),
    "dies with the guests in hand": (IMPOSTOR % "", "it ended"),
    "hangs with the guests in hand": (IMPOSTOR % "time.sleep(600)", "did not answer"),
    "dies with the preview": (PREPARED_IMPOSTOR % "", "it ended"),
    "dies in the pause": (PREPARED_IMPOSTOR % IN_THE_PAUSE, "it ended"),
}


@pytest.mark.parametrize(("body", "message"), BAD_SUCCESSORS.values(), ids=BAD_SUCCESSORS)
def test_old_process_goes_on_if_the_new_one_fails(rig, folder, body, message):
    guests = guests_with_data(rig, "blk") | {rig.guest("scsi", queues=2): bytes(512)}
    before, timeout_ms = calls(rig), 1500 if "answer" in message else None
    with pytest.raises(RpcError, match=f"the old process goes on: .*{message}"):
        rig.upgrade(binary=program(folder, body), timeout_ms=timeout_ms)
    assert all_is_well(guests)
    assert calls(rig) == before
    rig.upgrade()
    assert all_is_well(guests)


@contextmanager
def preview_of_an_upgrade_that_fails(rig):
    previewed, done = rig.folder / "previewed", rig.folder / "done"
    waits = f'open("{previewed}", "w")\nwhile not os.path.exists("{done}"): time.sleep(0.01)'
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(rig.upgrade, binary=program(rig.folder, PREPARED_IMPOSTOR % waits))
        wait_until(previewed.exists)
        yield
        done.touch()
        with pytest.raises(RpcError, match="it ended"):
            upgrade.result()


def test_requests_are_served_during_the_preview_and_messages_wait(rig):
    guest = rig.guest("blk", rig.bdev("thin-aio"))
    with preview_of_an_upgrade_that_fails(rig):
        guest.link.send(frame(Message.GET_QUEUE_NUM))
        assert round_trips(guest)
        assert select.select([guest.link.socket], [], [], 0.1)[0] == []
    assert guest.link.reply(Message.GET_QUEUE_NUM)


def test_first_writes_between_the_preview_and_the_pause_are_kept(rig):
    """The new process reads a store's maps once before those writes, and again after them."""
    guest, written = rig.guest("blk", Store(rig).create("disk", 4 * MIB)), {}
    offsets = itertools.cycle(range(0, 4 * MIB, MIB))
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(rig.upgrade)
        while not upgrade.done():
            offset = next(offsets)
            guest.discard(offset, MIB)
            written[offset] = noise(512)
            guest.write(offset, written[offset])
            assert {at: guest.read(at, 512) for at in written} == written
        upgrade.result()


def test_files_stay_locked_and_are_free_once_the_new_process_closes_them(rig, folder):
    bdev = rig.bdev("aio")
    rig.upgrade()
    with (folder / f"{bdev}.img").open() as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        rig.call("bdev_aio_delete", name=bdev)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_new_process_that_cannot_open_everything_says_why_and_removes_nothing(rig, folder):
    guests, idle = guests_with_data(rig, "blk"), rig.serve("blk", rig.bdev("malloc", size=GIB))
    real = shlex.quote(str(find_own_program("penstockd")))
    # The limit on private memory leaves room to start, but not for the large bdev.
    cramped = program(folder, f'ulimit -d 900000; exec {real} "$@"')
    with pytest.raises(RpcError, match="goes on: bdev_malloc_create: cannot allocate"):
        rig.upgrade(binary=cramped)
    assert all_is_well(guests)
    assert round_trips(rig.connect(idle))


@pytest.mark.parametrize("replace", [False, True])
def test_upgrade_is_refused_if_a_file_could_not_be_opened_again(rig, replace):
    bdev = rig.bdev("uring")
    guest = rig.guest("blk", bdev)
    guest.write(0, data := noise(512))
    (rig.folder / f"{bdev}.img").unlink()
    if replace:
        rig.file(bdev)
    with pytest.raises(RpcError, match="cannot be opened again"):
        rig.upgrade()
    assert guest.read(0, 512) == data
    assert rig.stop() == 1


def test_missing_binary_is_named(rig):
    with pytest.raises(RpcError, match=r"/nowhere.*No such file"):
        rig.upgrade(binary="/nowhere")


def test_default_binary_is_the_one_that_is_now_at_the_first_ones_path(rig, folder):
    path = folder / "installed"
    shutil.copy(find_own_program("penstockd"), path)
    rig.upgrade(binary=path)
    shutil.copy(path, folder / "new")
    (folder / "new").rename(path)
    rig.upgrade()
    assert (rig.proc / "exe").readlink() == path


@pytest.mark.parametrize(
    "ring_format", ["split", pytest.param("packed", marks=pytest.mark.slow)], indirect=True
)
def test_verified_load_and_rpc_clients_notice_nothing(rig, ring_format):
    stacks = [("blk", "thin-uring"), ("scsi", "split-aio"), ("scsi", "nvme")]
    controllers = [rig.serve(kind, rig.bdev(stack)) for kind, stack in stacks]
    flags = ["-w", "verify", *["--packed"] * (ring_format == "packed")]
    with steady_load(rig, controllers, *flags), ThreadPoolExecutor() as pool:
        upgrading = pool.submit(repeat_for, 2, rig.upgrade)
        while not upgrading.done():
            assert len(rig.client.controllers()) == 3
        upgrading.result()


def test_service_manager_is_told_of_the_new_process(start, folder, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "notify"))
        manager.settimeout(DEADLINE_S)
        monkeypatch.setenv("NOTIFY_SOCKET", str(folder / "notify"))
        rig = start()
        assert manager.recv(100) == b"READY=1\n"
        pid = rig.upgrade()["pid"]
        assert manager.recv(100).split() == [b"MAINPID=%d" % pid, b"READY=1"]
        rig.stop()
        assert manager.recv(100) == b"STOPPING=1\n"


def test_stuck_request_calls_the_upgrade_off_and_holds_nobody_else(rig):
    stuck, other = rig.guest("blk", rig.drive(name="D")[0]), rig.guest("scsi")
    rig.call("penstock_nvme_inject", name="D", fault="stall")
    read = stuck.begin_read(0, 512)
    rig.await_taken(stuck, read)
    with pytest.raises(RpcError, match=r"goes on: .*did not end within"):
        rig.upgrade(drain_timeout_ms=200)
    assert round_trips(other)
    rig.call("bdev_nvme_reset_controller", name="D")
    read.result()
    assert round_trips(stuck)
    rig.upgrade()
    assert round_trips(stuck)


def test_upgrade_does_not_hide_a_drive_that_died_while_idle(rig):
    rig.drive(name="D")
    rig.call("penstock_nvme_inject", name="D", fault="die")
    with pytest.raises(RpcError, match="goes on: D: the drive reports a fatal error"):
        rig.upgrade()
    rig.call("bdev_nvme_detach_controller", name="D")


@either_format
def test_scsi_event_that_waits_for_a_buffer_is_carried_over(rig):
    guest = rig.guest("scsi")
    rig.add_target(guest.path.name, 3, rig.bdev())
    rig.upgrade()
    assert guest.offer_event_buffer().result()[1] == 3
