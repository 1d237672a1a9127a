"""The NVMe-oF initiator against a mock target that is odd, wrong or silent."""

import socket
import threading
import time
from contextlib import ExitStack

import pytest

from penstock.target import RpcError

from ..framework.exports import Export
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.mock_host import C2H_TERM, FLUSH, FUA, IC_RESP, WRITE, WRITE_ZEROES
from ..framework.mock_target import LAST, SUCCESS, MockTarget
from ..framework.remotes import (
    LOOPBACK,
    attach,
    check_every_size,
    controller,
    current_port,
    reserve_port,
)
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until

DIGESTS = {"hdgst": True, "ddgst": True}
KEEP_ALIVE_S = 1


@pytest.fixture
def mock():
    with MockTarget() as mock:
        yield mock


@pytest.fixture
def near(mock, shared_rig):
    """A daemon from which guests and controllers are cleared after each test."""
    options = {"keep_alive_timeout_ms": 30_000, "timeout_us": 30_000_000, "bdev_retry_count": 3}
    shared_rig.call("bdev_nvme_set_options", **options)
    with ExitStack() as guests:

        def serve(bdev):
            guests.callback(
                shared_rig.detach, guest := shared_rig.guest("blk", bdev, ring_size=256)
            )
            return guest

        shared_rig.serve_guest = serve
        yield shared_rig
    for each in shared_rig.call("bdev_nvme_get_controllers"):
        shared_rig.call("bdev_nvme_detach_controller", name=each["name"])


def guest_on(near, mock, *, spare_path=False, **params):
    (bdev,) = attach(near, mock.port, **params)
    if spare_path:
        attach(near, mock.listen(), **params)
    return near.serve_guest(bdev)


def first_error(near):
    return controller(near)["ctrlrs"][0]["last_error"] or ""


def flipped(pdu, at):
    return pdu[:at] + bytes([pdu[at] ^ 1]) + pdu[at + 1 :]


@pytest.mark.parametrize(("capsule_bytes", "alignment"), [(0, 128), (8192, 4)])
def test_data_moves_within_whatever_limits_the_target_states(near, mock, capsule_bytes, alignment):
    mock.capsule_bytes, mock.alignment = capsule_bytes, alignment
    check_every_size(guest_on(near, mock, hdgst=True))
    assert max(len(it.data) for it in mock.seen) == capsule_bytes


JUNK = b"\xee" * 4096
BAD_READS = {
    "too long": ("outside", lambda c, id: c.data(id, 0, JUNK + JUNK)),
    "past the end": ("outside", lambda c, id: c.data(id, 4096, JUNK)),
    "wrapping offset": ("outside", lambda c, id: c.data(id, 0xFFFFF000, JUNK)),
    "half twice": ("outside", lambda c, id: 2 * c.data(id, 0, JUNK[:2048], 0) + c.response(id)),
    "r2t": ("outside", lambda c, id: c.r2t(id, 0, 4096)),
    "no data": ("missing", lambda c, id: c.response(id)),
    "half": ("missing", lambda c, id: c.data(id, 0, JUNK[:2048]) + c.response(id)),
    "half as all": ("missing", lambda c, id: c.data(id, 0, JUNK[:2048], LAST | SUCCESS)),
    "idle id": ("not out", lambda c, id: c.data(id + 1, 0, JUNK)),
    "huge id": ("not out", lambda c, id: c.response(0xFFFF)),
    "header digest": ("header digest", lambda c, id: flipped(c.response(id), 10)),
    "data digest": ("data digest", lambda c, id: flipped(c.data(id, 0, JUNK, LAST | SUCCESS), 99)),
    "noise": ("malformed", lambda c, id: JUNK),
    "greeting": ("out of turn", lambda c, id: bytes([IC_RESP, 0, 128, 0, 128]) + bytes(123)),
    "termination": ("ended", lambda c, id: bytes([C2H_TERM, 0, 24, 0, 24]) + bytes(19)),
    "path error": ("by this path", lambda c, id: c.response(id, 0x302)),
}


@pytest.mark.parametrize("case", BAD_READS)
def test_wrong_answer_to_a_read_ends_the_connection_and_the_read_is_sent_again(near, mock, case):
    complaint, answer = BAD_READS[case]
    guest = guest_on(near, mock, spare_path=True, **DIGESTS)
    mock.disk[:4096] = data = noise(4096)
    mock.mischief.append(lambda connection, command: answer(connection, command.id))

    assert guest.read(0, 4096) == data
    assert complaint in first_error(near)
    assert current_port(near) != mock.port


BAD_WRITES = {
    "too long": ("outside", lambda c, id: c.r2t(id, 0, 32 * KIB)),
    "data": ("outside", lambda c, id: c.data(id, 0, JUNK)),
    "never asked": ("missing", lambda c, id: c.response(id)),
}


@pytest.mark.parametrize("case", BAD_WRITES)
def test_wrong_answer_to_a_write_holds_it_for_twice_the_keep_alive(near, mock, case):
    complaint, answer = BAD_WRITES[case]
    near.call("bdev_nvme_set_options", keep_alive_timeout_ms=KEEP_ALIVE_S * 1000)
    guest, data = guest_on(near, mock), noise(16 * KIB)
    mock.mischief.append(lambda connection, command: answer(connection, command.id))
    logged, began = len(near.log()), time.monotonic()

    guest.write(0, data)

    assert time.monotonic() - began >= 2 * KEEP_ALIVE_S
    assert mock.disk[: len(data)] == data
    assert complaint in near.log()[logged:]


def test_read_that_breaks_every_connection_fails_alone(near, mock):
    near.call("bdev_nvme_set_options", bdev_retry_count=1)
    guest = guest_on(near, mock, spare_path=True)
    mock.mischief += 2 * [lambda connection, command: connection.response(command.id)]
    with pytest.raises(DiskError):
        guest.read(0, 4096)
    assert round_trips(guest)


def test_command_that_is_never_answered_times_out_while_the_reactor_sleeps(near, mock):
    guest = guest_on(near, mock, spare_path=True)
    near.call("bdev_nvme_set_options", timeout_us=300_000)
    mock.mischief.append(lambda connection, command: b"")
    assert guest.read(0, 512) == bytes(512)
    assert "timed out" in first_error(near)


def test_guest_that_changes_its_data_during_a_write_never_causes_a_wrong_digest(near, mock):
    guest, stop = guest_on(near, mock, **DIGESTS), threading.Event()
    marker = noise(16)
    resume = threading.Event()
    mock.mischief.append(lambda c, command: resume.wait(DEADLINE_S) and c._io(command))
    write = guest.begin_write(0, marker + bytes(64 * KIB - 16))
    memory = guest.memory.regions[0].map
    at = memory.find(marker)

    def scribble():
        while not stop.is_set():
            memory[at : at + 64 * KIB] = noise(1) * 64 * KIB
            resume.set()

    (thread := threading.Thread(target=scribble)).start()
    try:
        write.result()
    finally:
        stop.set()
        thread.join()
    assert mock.disk[:16] != marker
    assert near.call("penstock_nvme_get_stats", name="R")["resets"] == 0


def test_peer_that_stops_reading_leaves_other_disks_and_rpc_alone_and_the_reactor_asleep(
    near, mock
):
    mock.capsule_bytes = 128 * KIB
    stalled, local, resume = guest_on(near, mock), near.serve_guest(near.bdev()), threading.Event()
    mock.mischief.append(lambda c, command: resume.wait(DEADLINE_S) and c._io(command))
    blocks = [noise(128 * KIB) for _ in range(64)]
    writes = [stalled.begin_write(n * 128 * KIB, data) for n, data in enumerate(blocks)]
    wait_until(lambda: near.in_flight(stalled) == len(writes))
    near.await_sleep()
    assert round_trips(local)
    assert near.config() and near.call("bdev_get_bdevs") and controller(near)["state"] == "enabled"
    assert not any(write.is_done() for write in writes)
    resume.set()
    for write in writes:
        write.result()
    assert mock.disk == b"".join(blocks)


@pytest.mark.parametrize(
    ("has_cache", "write_back", "fua"), [(True, False, FUA), (True, True, 0), (False, False, 0)]
)
def test_writes_go_through_a_volatile_cache_unless_told(near, mock, has_cache, write_back, fua):
    mock.has_cache = has_cache
    guest = guest_on(near, mock, penstock_write_back=write_back)
    guest.write(0, noise(512))
    guest.flush()
    assert [it.words[12] & FUA for it in mock.seen if it.opcode == WRITE] == [fua]
    assert mock.seen[-1].opcode == FLUSH


@pytest.mark.parametrize(("has_cache", "sent"), [(True, (WRITE, FUA)), (False, (WRITE_ZEROES, 0))])
def test_zeroes_are_written_as_data_where_a_cache_could_lose_them(near, mock, has_cache, sent):
    mock.has_cache = has_cache
    guest_on(near, mock).write_zeroes(0, 4 * KIB)
    assert [(it.opcode, it.words[12] & FUA) for it in mock.seen if it.opcode != FLUSH][-1] == sent


@pytest.mark.parametrize("leave", ["detach", "upgrade"])
def test_write_back_cache_is_flushed_before_the_controller_is_left(mock, rig, leave):
    guest = rig.guest("blk", *attach(rig, mock.port, penstock_write_back=True))
    guest.write(0, noise(512))
    if leave == "upgrade":
        rig.upgrade()
    else:
        rig.detach(guest)
        rig.call("bdev_nvme_detach_controller", name="R")
    assert FLUSH in [it.opcode for it in mock.seen]


def test_failed_flush_calls_an_upgrade_off_and_a_partly_exported_split_is_served_on(mock, rig):
    attach(rig, mock.port, penstock_write_back=True)
    own, exported = rig.call("bdev_split_create", base_bdev=rig.bdev("aio"), split_count=2)
    guest, export = rig.guest("blk", own), Export(rig, exported)
    mock.mischief.append(lambda connection, command: connection.response(command.id, status=6))

    with pytest.raises(RpcError, match="did not flush"):
        rig.upgrade()

    assert round_trips(guest) and export.call("nvmf_get_subsystems")[0]["namespaces"]


def test_write_back_survives_the_loss_of_one_path_and_never_flushes_after_that_of_all(near, mock):
    guest = guest_on(near, mock, spare_path=True, penstock_write_back=True)
    guest.write(0, data := noise(512))
    mock.mischief.append(lambda connection, command: connection.response(command.id, 0x302))
    assert guest.read(0, 512) == data

    mock.drop_connections()

    with pytest.raises(DiskError):
        guest.flush()
    assert "write-back cache" in first_error(near)


@pytest.mark.parametrize(
    ("field", "other", "complaint"),
    [
        ("uuid", b"\x22" * 16, "another one than before"),
        ("nqn", "nqn.2025-01.org.example:other", "is not nqn"),
        ("disk", bytearray(MIB), "have changed"),
    ],
    ids=["namespace", "subsystem", "size"],
)
def test_other_data_at_the_same_address_gets_no_request(near, mock, field, other, complaint):
    guest, own = guest_on(near, mock), getattr(mock, field)
    setattr(mock, field, other)
    with pytest.raises(RpcError, match=complaint):
        attach(near, mock.listen())
    mock.seen.clear()
    mock.drop_connections()
    read = guest.begin_read(0, 512)

    wait_until(lambda: complaint in first_error(near))
    assert not mock.seen and not read.is_done()
    setattr(mock, field, own)
    assert read.result() == bytes(512)


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"traddr": "storage.example"}, "not an IP address"),
        ({"adrfam": "ipv6"}, "is IPv4"),
        ({"trsvcid": "65536"}, "not a port"),
        ({"hostaddr": "::1"}, "must be IPv4"),
        ({"subnqn": "far"}, "subnqn: .* not an NQN"),
        ({"hostnqn": ""}, "hostnqn: .* not an NQN"),
        ({"ctrlr_loss_timeout_sec": -2}, "-1 for no limit"),
        ({"ctrlr_loss_timeout_sec": 1, "fast_io_fail_timeout_sec": 2}, "lower it"),
        ({"multipath": "all"}, "failover"),
        ({"psk": "key0"}, "not supported"),
    ],
)
def test_bad_parameters_are_refused_with_the_fix(near, mock, params, complaint):
    with pytest.raises(RpcError, match=complaint):
        attach(near, mock.port, **params)
    assert near.call("bdev_nvme_get_controllers") == []


def test_port_that_refuses_or_is_silent_fails_the_attach(near):
    with reserve_port() as closed, socket.create_server((LOOPBACK, 0)) as silent:
        with pytest.raises(RpcError, match="refused"):
            attach(near, closed.getsockname()[1])
        with pytest.raises(RpcError, match=r"timed out|in time"):
            attach(near, silent.getsockname()[1], fabrics_connect_timeout_us=300_000)


def test_second_path_must_be_new_and_agree_with_the_first(near, mock):
    attach(near, mock.port)
    with pytest.raises(RpcError, match="that path already"):
        attach(near, mock.port)
    with pytest.raises(RpcError, match="already names"):
        attach(near, mock.listen(), multipath="disable")
    with pytest.raises(RpcError, match="Rn1 is that namespace already"):
        attach(near, mock.listen(), name="S")
    with pytest.raises(RpcError, match="all its paths share"):
        attach(near, mock.listen(), hostnqn="nqn.2025-01.org.example:other")
    with pytest.raises(RpcError, match="no such path"):
        near.call("bdev_nvme_detach_controller", name="R", traddr="127.0.0.2")
    assert len(controller(near)["ctrlrs"]) == 1
