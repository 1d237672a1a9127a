"""The RPC server: JSON-RPC 2.0 itself, claims, statistics, reactors and the saved configuration."""

import json
import os
import socket
import stat

import pytest

from penstock.target import RpcError

from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.rig import DISK_BYTES, noise, round_trips


def converse(rig, text):
    """Send raw bytes, and return every reply."""
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(DEADLINE_S)
        client.connect(str(rig.client.rpc_socket))
        client.sendall(text)
        client.shutdown(socket.SHUT_WR)
        with client.makefile("rb") as replies:
            return [json.loads(line) for line in replies]


def request(method="bdev_get_bdevs", **members):
    return json.dumps({"jsonrpc": "2.0", "method": method, **members}).encode()


def test_calls_in_a_row_are_answered_in_order_and_a_notification_is_not(shared_rig):
    replies = converse(shared_rig, request(id=1) + request() + b"\n" + request(id='}"{'))
    assert [(reply["id"], "result" in reply) for reply in replies] == [(1, True), ('}"{', True)]


def test_batch_gets_a_batch_of_replies(shared_rig):
    (batch,) = converse(shared_rig, b"[%s, %s]" % (request(id=1), request("absent", id=2)))
    assert [(reply["id"], "error" in reply) for reply in batch] == [(1, False), (2, True)]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (b"bdev_get_bdevs\n", -32700),
        (b'{"method": }', -32700),
        (b'{"method": "bdev_get_bdevs"', -32700),
        (b'{"method": "\xff", "id": 1}', -32700),
        (b"[" * 100, -32700),
        (b"[]", -32600),
        (b'{"id": 1}', -32600),
        (request(id=1, jsonrpc="1.0"), -32600),
        (request(id=1, params=["Malloc0"]), -32602),
    ],
)
def test_malformed_request_gets_one_error(shared_rig, text, code):
    assert [reply["error"]["code"] for reply in converse(shared_rig, text)] == [code]


def test_client_that_stops_halfway_holds_up_no_other(shared_rig):
    with socket.socket(socket.AF_UNIX) as stalled:
        stalled.connect(str(shared_rig.client.rpc_socket))
        stalled.sendall(request(id=1)[:20])
        assert shared_rig.client.version().startswith("Penstock")


def test_bdev_has_one_writer_until_its_controller_is_deleted(shared_rig):
    rig, bdev = shared_rig, shared_rig.bdev()
    writer = rig.serve("blk", bdev)
    assert rig.client.bdevs()[bdev]["claim_type"] == "exclusive_write"
    for rival in (
        lambda: rig.serve("blk", bdev),
        lambda: rig.serve("scsi", bdev),
        lambda: rig.serve("blk", bdev, readonly=True),
        lambda: rig.delayed(bdev),
        lambda: rig.call("bdev_split_create", base_bdev=bdev, split_count=2),
        lambda: rig.call("bdev_malloc_delete", name=bdev),
    ):
        with pytest.raises(RpcError, match=f'claimed by vhost controller "{writer}"'):
            rival()
    rig.call("vhost_delete_controller", ctrlr=writer)
    assert round_trips(rig.guest("scsi", bdev))


def test_readers_share_a_bdev_and_keep_a_writer_out(shared_rig):
    rig, bdev = shared_rig, shared_rig.bdev()
    readers = [rig.connect(rig.serve(kind, bdev, readonly=True)) for kind in ("blk", "scsi")]
    assert [reader.read(0, 512) for reader in readers] == [bytes(512)] * 2
    with pytest.raises(RpcError, match="claimed"):
        rig.serve("blk", bdev)


def test_bdev_opened_read_only_makes_its_parts_read_only(shared_rig, kind):
    rig, name = shared_rig, f"golden-{kind}"
    rig.call("bdev_aio_create", name=name, filename=rig.file(name), readonly=True)
    guest = rig.guest(kind, rig.call("bdev_split_create", base_bdev=name, split_count=2)[0])
    assert guest.is_read_only()
    with pytest.raises(DiskError):
        guest.write(0, noise(512))


def test_iostat_counts_a_part_and_its_base_and_outlives_the_guest(rig, kind):
    part = rig.bdev("split-aio")
    # Looking for a store on each new bdev has read from it.
    before = {bdev: rig.iostat(bdev) for bdev in rig.client.bdevs()}
    guest = rig.guest(kind, part, queues=2)
    for queue in (0, 1, 1):
        guest.read(0, 4096, queue=queue)
    guest.write(0, noise(512))
    guest.write(0, noise(1024))
    guest.discard(0, 8192)
    guest.flush()
    with pytest.raises(DiskError):
        guest.read(DISK_BYTES, 512)
    expected = {
        "num_read_ops": 3,
        "bytes_read": 12288,
        "num_write_ops": 2,
        "bytes_written": 1536,
        "num_unmap_ops": 1,
        "bytes_unmapped": 8192,
        "num_flush_ops": 1,
    }

    def counts(bdev):
        return {key: rig.iostat(bdev)[key] - before[bdev][key] for key in expected}

    assert counts(part) == counts("aio0") == expected
    assert not any(counts("aio0p0").values())
    rig.detach(guest)
    assert counts(part) == expected


def test_iostat_latency_is_in_ticks_of_the_stated_rate(shared_rig):
    bdev = shared_rig.delayed(shared_rig.bdev(), read_s=0.05)
    shared_rig.guest("blk", bdev).read(0, 512)
    stats = shared_rig.call("bdev_get_iostat", name=bdev)
    assert 0.045 < stats["bdevs"][0]["read_latency_ticks"] / stats["tick_rate"] < DEADLINE_S


def test_saved_configuration_keeps_serials_and_socket_access(start, kind):
    rig = start()
    controller = rig.serve(kind, serial="shelf-4", readonly=True)
    rig.call("penstock_vhost_set_socket_access", ctrlr=controller, mode=0o606)
    config = rig.save_config()
    assert rig.stop() == 0

    guest = start(config=config).connect(controller)
    assert (guest.serial(), guest.is_read_only()) == ("shelf-4", True)
    assert stat.S_IMODE(guest.path.stat().st_mode) == 0o606


@pytest.fixture
def cores():
    """Two cores, or the only one."""
    return sorted(os.sched_getaffinity(0))[:2]


def queues_by_core(rig):
    reactors = rig.call("framework_get_reactors")["reactors"]
    return {reactor["lcore"]: len(reactor["lw_threads"]) for reactor in reactors}


def test_each_reactor_is_pinned_to_its_core(start, cores):
    reactors = start(cores=cores).call("framework_get_reactors")["reactors"]
    assert [reactor["lcore"] for reactor in reactors] == cores
    assert [os.sched_getaffinity(reactor["tid"]) for reactor in reactors] == [{c} for c in cores]


@pytest.mark.parametrize("stack", ["malloc", "split-aio", "split-uring"])
def test_queues_spread_over_reactors_and_see_one_disk(start, cores, kind, stack):
    rig = start(cores=cores)
    guest, blocks = rig.guest(kind, rig.bdev(stack), queues=4), [noise(4096) for _ in range(64)]
    assert queues_by_core(rig) == dict.fromkeys(cores, 4 // len(cores))
    for write in [guest.begin_write(n * 4096, data, queue=n % 4) for n, data in enumerate(blocks)]:
        write.result()
    assert all(guest.read(0, 64 * 4096, queue=queue) == b"".join(blocks) for queue in range(4))


def test_controllers_cpumask_keeps_its_queues_on_one_reactor(start, cores):
    rig = start(cores=cores)
    assert round_trips(rig.connect(rig.serve(cpumask=hex(1 << cores[-1])), queues=3))
    assert queues_by_core(rig) == {**dict.fromkeys(cores, 0), cores[-1]: 3}
