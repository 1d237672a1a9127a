"""The NVMe-oF target, as a host and an operator see it."""

import json
import shlex
import signal
import struct
import uuid
from contextlib import suppress

import pytest

from penstock.target import RpcError
from penstock.util.processes import find_own_program

from ..framework import mock_host as nvme
from ..framework.exports import HOST, OTHER_HOST, Export, fails_with, works
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_host import DISCOVERY, blocks
from ..framework.remotes import NQN, address, attach, check_every_size, reserve_port
from ..framework.rig import DISK_BYTES, noise, round_trips, script, spdk_rpc
from ..framework.waiting import wait_until
from .test_upgrade import program

STRANGER = "nqn.2025-01.org.example:stranger"


def ranges(*spans):
    """The words and data of a deallocation."""
    data = b"".join(struct.pack("<IIQ", 0, size // 512, at // 512) for at, size in spans)
    return (len(spans) - 1, 4), data


def restartable(start, folder):
    """A daemon with saved state that exports a file, on a port that nobody else can take."""
    rig = start(extra_args=["--state-dir", folder / "state"])
    export = Export(rig, rig.bdev("aio"))
    holder = reserve_port()
    export.call("nvmf_subsystem_remove_listener", listen_address=address(export.port))
    export.port = export.listen(holder.getsockname()[1])
    return export, holder


@pytest.mark.parametrize("bdev", ["malloc", "uring", "split-aio", "thin-aio", "nvme_prp"])
def test_data_of_every_size_reads_back_and_is_counted(rig, bdev):
    name = rig.bdev(bdev)
    queue, earlier_reads = Export(rig, name).host().queue(), rig.iostat(name)["num_read_ops"]
    sizes = [512, 4 * KIB, 8 * KIB, 17 * KIB, 128 * KIB]
    parts = {n * MIB: noise(size) for n, size in enumerate(sizes)}
    for write in [queue.begin_write(at, data) for at, data in parts.items()]:
        queue.finish(write)
    reads = [queue.begin_read(at, len(data)) for at, data in parts.items()]
    assert [queue.finish(read).incoming for read in reads] == list(parts.values())
    stats = rig.iostat(name)
    assert stats["bytes_written"] == sum(sizes)
    assert stats["num_read_ops"] == earlier_reads + len(sizes)

    queue.execute(nvme.WRITE_ZEROES, 1, blocks(4 * MIB, 64 * KIB))
    assert queue.read(4 * MIB, 128 * KIB) == bytes(64 * KIB) + parts[4 * MIB][64 * KIB :]
    queue.execute(nvme.DATASET_MANAGEMENT, 1, *ranges((0, 512), (MIB, 4096), (2 * MIB, 4096)))
    assert rig.iostat(name)["num_unmap_ops"] == 3
    assert queue.read(2 * MIB + 4096, 4096) == parts[2 * MIB][4096:]


@pytest.mark.parametrize(("digests", "c2h_success"), [(1, True), (2, False), (3, True)])
def test_digests_and_alignment_are_honoured(rig, digests, c2h_success):
    export = Export(rig, rig.bdev(), c2h_success=c2h_success)
    queue = export.host(digests=digests, alignment=15).queue()
    assert works(queue) and works(queue, 36 * KIB)


def test_replies_that_overfill_the_socket_arrive_whole(rig):
    queue, data = Export(rig, rig.bdev()).host().queue(), noise(128 * KIB)
    queue.write(0, data)
    reads = [queue.begin_read(0, len(data)) for _ in range(127)]
    assert all(queue.finish(read).incoming == data for read in reads)


def test_flush_fua_and_a_cache_that_is_off_reach_the_device(rig, loop):
    rig.call("bdev_aio_create", name="disk", filename=str(loop.path))
    host = Export(rig, "disk").host()
    queue = host.queue()

    def flushes(action):
        before = loop.flushes()
        action()
        return loop.flushes() > before

    assert not flushes(lambda: queue.write(0, noise(4096)))
    assert flushes(lambda: queue.execute(nvme.FLUSH, 1))
    assert flushes(lambda: queue.write(0, noise(4096), flags=nvme.FUA))
    host.admin.execute(nvme.SET_FEATURES, 0, (6, 0))
    assert flushes(lambda: queue.write(0, noise(4096)))


def test_read_of_a_null_bdev_shows_no_earlier_data(rig):
    export = Export(rig, rig.bdev(), rig.bdev("null"))
    host = export.host()
    queue = host.queue()

    def read_all(size, nsid):
        """So many at once that they reach every buffer that was used before."""
        reads = [queue.begin_read(0, size, nsid) for _ in range(32)]
        return {bytes(queue.finish(read).incoming) for read in reads}

    for size in (4 * KIB, 64 * KIB):
        assert works(queue, size) and queue.read(0, size, nsid=2) == bytes(size)
        assert read_all(size, 1) != {bytes(size)}
        for length in (512, 512, size, size):
            assert read_all(length, 2) == {bytes(length)}
        queue.write(0, noise(size), 2)
        assert read_all(size, 2) == {bytes(size)}

    assert works(queue) and read_all(4 * KIB, 1) != {bytes(4 * KIB)}
    export.call("nvmf_subsystem_remove_ns", nsid=1)
    export.add(rig.bdev("null"), nsid=1)
    host.identify(0, 1)
    assert read_all(4 * KIB, 1) == {bytes(4 * KIB)}


def test_write_is_answered_though_the_host_stops_in_the_middle_of_the_next(rig):
    queue, data = Export(rig, rig.bdev()).host().queue(), noise(4096)
    (first, whole), (second, cut) = (
        queue.prepare(nvme.WRITE, 1, blocks(at, 4096), data) for at in (0, 4096)
    )
    queue.send(whole + cut[:1000])
    queue.finish(first)
    queue.send(cut[1000:])
    queue.finish(second)
    assert queue.read(0, 8192) == 2 * data


def test_bad_commands_fail_and_the_queue_goes_on(rig):
    export = Export(rig, rig.bdev())
    export.add(rig.bdev(), readonly=True)
    queue = export.host().queue()
    for status, command in [
        (0x80, (nvme.READ, 1, blocks(DISK_BYTES, 512), b"", 512)),
        (0x80, (nvme.READ, 1, (0, 1 << 23, 0), b"", 512)),
        (0x80, (nvme.DATASET_MANAGEMENT, 1, *ranges((0, 512), (DISK_BYTES, 512)))),
        (0x0F, (nvme.READ, 1, blocks(0, 1024), b"", 512)),
        (0x0F, (nvme.READ, 1, blocks(0, MIB), b"", MIB)),
        (0x0F, (nvme.WRITE, 1, blocks(0, 1024), bytes(512))),
        (0x0B, (nvme.FLUSH, 3)),
        (0x0B, (nvme.FLUSH, 0xFFFFFFFF)),
        (0x20, (nvme.WRITE, 2, blocks(0, 512), bytes(512))),
        (0x01, (0x7C, 1)),
    ]:
        with fails_with(status):
            queue.execute(*command)
    assert works(queue)


def test_limit_holds_a_hosts_requests(rig):
    bdev = rig.bdev()
    rig.call("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=500)
    queue = Export(rig, bdev).host().queue()
    for read in [queue.begin_read(0, 512) for _ in range(100)]:
        queue.finish(read)
    assert rig.call("penstock_qos_get")["bdevs"][0]["throttled_ios"] > 0


def test_hosts_and_paths_share_one_namespace_through_distinct_controllers(rig):
    bdev = rig.bdev()
    export = Export(rig, bdev)
    hosts = [export.host(), export.host(port=export.listen()), export.host(OTHER_HOST)]
    assert len({host.id for host in hosts}) == 3
    for host in hosts:
        controller, namespace = host.identify(1), host.identify(0, 1)
        assert controller[76] & 2 and namespace[30] & 1
        assert struct.unpack_from("<H", controller, 78) == (host.id,)
        assert namespace[104:120] == uuid.UUID(rig.client.bdevs()[bdev]["uuid"]).bytes
    first, *others = [host.queue() for host in hosts]
    first.write(0, data := noise(4096))
    assert [queue.read(0, 4096) for queue in others] == [data, data]
    with pytest.raises(RpcError, match="claimed by NVMe-oF subsystem"):
        rig.call("bdev_malloc_delete", name=bdev)


def test_host_that_is_not_allowed_is_refused_and_discovers_nothing(rig):
    export = Export(rig, rig.bdev())
    with fails_with(0x184):
        export.host(STRANGER)
    assert export.host(STRANGER, DISCOVERY).discover() == []
    assert export.host(HOST, DISCOVERY).discover() == [(NQN, "127.0.0.1", str(export.port))]

    allowed = export.host()
    for name, status in [(STRANGER, 0x184), (OTHER_HOST, 0x182)]:
        with fails_with(status):
            export.dial().connect(NQN, name, 1, allowed.id)
    with fails_with(0x0C):
        export.dial().read(0, 512)

    export.call("nvmf_subsystem_allow_any_host", allow_any_host=True)
    guest, stays = export.host(STRANGER).queue(), allowed.queue()
    export.call("nvmf_subsystem_allow_any_host", allow_any_host=False)
    guest.await_end()
    assert works(stays)
    export.call("nvmf_subsystem_remove_host", host=HOST)
    stays.await_end()


def test_subsystem_is_reached_only_through_its_own_listeners(rig):
    export = Export(rig, rig.bdev())
    rig.call("nvmf_subsystem_add_listener", nqn=DISCOVERY, listen_address=address(0))
    (listener,) = rig.call("nvmf_subsystem_get_listeners", nqn=DISCOVERY)
    port = int(listener["address"]["trsvcid"])
    with fails_with(0x182):
        export.host(port=port)
    finder, queue = export.host(HOST, DISCOVERY, port), export.host().queue()
    finder.admin.execute(nvme.SET_FEATURES, 0, (0x0B, 1 << 31))
    event = finder.admin.begin(nvme.ASYNC_EVENT)
    export.call("nvmf_subsystem_remove_listener", listen_address=address(export.port))
    queue.await_end()
    assert finder.admin.finish(event).result == 0x70F002 and finder.discover() == []


def test_host_hears_of_each_namespace_that_comes_grows_or_goes(rig):
    export, bdev = Export(rig, rig.bdev()), rig.bdev("null")
    host = export.host()
    host.admin.execute(nvme.SET_FEATURES, 0, (0x0B, 1 << 8))
    queue = host.queue()

    def is_announced(change):
        event = host.admin.begin(nvme.ASYNC_EVENT)
        change()
        result = host.admin.finish(event).result
        return result == 0x040002 and struct.unpack_from("<II", host.log(4, 4096)) == (2, 0)

    assert is_announced(lambda: export.add(bdev)) and host.namespaces() == [1, 2]
    queue.read(0, 512, nsid=2)
    assert is_announced(lambda: rig.call("bdev_null_resize", name=bdev, new_size=16))
    assert struct.unpack_from("<Q", host.identify(0, 2)) == (16 * MIB // 512,)
    queue.read(15 * MIB, 512, nsid=2)
    assert is_announced(lambda: export.call("nvmf_subsystem_remove_ns", nsid=2))
    rig.call("bdev_null_delete", name=bdev)
    with fails_with(0x0B):
        queue.read(0, 512, nsid=2)
    assert host.namespaces() == [1] and works(queue)


def test_missed_keep_alive_closes_all_of_a_controllers_queues(rig):
    export = Export(rig, rig.bdev())
    host, bystander = export.host(), export.host(OTHER_HOST, keep_alive_ms=600_000).queue()
    queues = [host.queue(), host.queue()]
    host.admin.execute(nvme.KEEP_ALIVE)
    host.admin.execute(nvme.SET_FEATURES, 0, (0x0F, 100))
    for queue in [host.admin, *queues]:
        queue.await_end()
    assert works(bystander) and export.queue_count() == 2


@pytest.mark.parametrize("way_back", ["same path", "other path"])
def test_write_left_in_a_device_lands_before_the_hosts_next(rig, way_back):
    faulty = f"EE_{(base := rig.bdev())}"
    rig.call("bdev_error_create", base_name=base)
    export = Export(rig, faulty)
    old, bystander = export.host().queue(), export.host(OTHER_HOST).queue()
    rig.call("bdev_error_inject_error", name=faulty, io_type="write", error_type="pending")
    old.begin_write(MIB, noise(4096))
    old.read(0, 512)
    if way_back == "same path":
        new = export.host().queue()
    else:
        new = export.host(port=export.listen()).queue()
        old.close()
        wait_until(lambda: export.queue_count() == 5)
    write = new.begin_write(MIB, data := noise(4096))
    assert works(bystander)
    rig.call("bdev_error_resume_pending", name=faulty)
    new.finish(write)
    wait_until(lambda: rig.iostat(faulty)["num_write_ops"] == 3)
    assert new.read(MIB, 4096) == data


def test_write_left_in_the_network_is_never_served_after_a_reconnect(rig):
    export = Export(rig, rig.bdev())
    old = export.host().queue()
    _, capsule = old.prepare(nvme.WRITE, 1, blocks(0, 4096), noise(4096))
    old.send(capsule[:-1])
    new = export.host().queue()
    new.write(0, data := noise(4096))
    with suppress(ConnectionError):
        old.send(capsule[-1:])
    old.await_end()
    assert new.read(0, 4096) == data


@pytest.mark.parametrize("event", ["upgrade", "failed upgrade", "SIGTERM", "SIGKILL"])
def test_export_and_its_identity_outlast(start, folder, event):
    export, holder = restartable(start, folder)
    with holder:
        rig, host = export.rig, export.host()
        before, queue = (rig.config()["nvmf"], host.identify(3, 1)), host.queue()
        queue.write(0, data := noise(4096))
        if event == "upgrade":
            rig.upgrade()
        elif event == "failed upgrade":
            # The new process has half the bdevs open when it finds that it cannot open this one.
            rig.bdev("malloc", size=1024 * MIB)
            real = shlex.quote(str(find_own_program("penstockd")))
            cramped = program(folder, f'ulimit -d 900000; exec {real} "$@"')
            with pytest.raises(RpcError, match="cannot allocate"):
                rig.upgrade(binary=cramped)
        else:
            assert rig.stop(signal.Signals[event]) == (0 if event == "SIGTERM" else -9)
            export.rig = start(extra_args=["--state-dir", folder / "state"])
        queue.await_end()
        host = export.host()
        assert (export.rig.config()["nvmf"], host.identify(3, 1)) == before
        assert host.queue().read(0, 4096) == data


def test_shutdown_lets_a_write_in_a_device_finish(rig):
    bdev = rig.bdev("aio")
    queue = Export(rig, rig.delayed(bdev, write_s=0.2)).host().queue()
    queue.begin_write(0, data := noise(4096))
    queue.read(MIB, 512)
    assert rig.stop() == 0
    assert (rig.folder / f"{bdev}.img").read_bytes()[:4096] == data


@pytest.mark.parametrize(
    "params",
    [{"hdgst": True, "ddgst": True}, {"hostaddr": "127.0.0.2"}, {"penstock_write_back": True}],
    ids=["digests", "second address", "write-back"],
)
def test_daemon_that_is_its_own_host_upgrades_and_restarts(start, folder, params):
    export, holder = restartable(start, folder)
    with holder:
        rig = export.rig
        (remote,) = attach(rig.client, export.port, hostnqn=HOST, **params)
        rig.call("bdev_lvol_create_lvstore", bdev_name=remote, lvs_name="pool", cluster_sz=1 << 17)
        shape = {"size_in_mib": 8, "thin_provision": True}
        volume = rig.call("bdev_lvol_create", lvs_name="pool", lvol_name="disk", **shape)
        guest = rig.guest("blk", volume)
        check_every_size(guest)
        rig.upgrade()
        guest.write(0, data := noise(4096))
        assert rig.stop() == 0
        again = start(extra_args=["--state-dir", folder / "state"]).connect(guest.path.name)
        assert again.read(0, 4096) == data and round_trips(again)


def test_id_of_a_namespace_whose_bdev_is_missing_stays_reserved(start, folder):
    export, holder = restartable(start, folder)
    with holder:
        assert export.rig.stop() == 0
        (folder / "aio0.img").unlink()
        export.rig = rig = start(extra_args=["--state-dir", folder / "state"])
        with pytest.raises(RpcError, match="could not be restored"):
            export.add(rig.bdev(), nsid=1)
        assert export.add(rig.bdev()) == 2
        assert rig.call("penstock_state_forget", name="aio0") == []


def test_stock_client_exports_saves_and_loads(start, folder):
    rig = start()
    listener = "-t tcp -a 127.0.0.1 -s 0"
    script(
        rig,
        [
            "bdev_malloc_create -b Ram 4 512",
            "nvmf_create_transport -t tcp -q 256 -a 64",
            f"nvmf_create_subsystem {NQN} -s SERIAL -d MODEL",
            f"nvmf_subsystem_add_host {NQN} {HOST}",
            f"nvmf_subsystem_add_ns {NQN} Ram -n 7 -e 0123456789ABCDEF",
            f"nvmf_subsystem_add_listener {NQN} {listener}",
        ],
    )
    before = json.loads(spdk_rpc(rig, "nvmf_get_subsystems"))
    assert before == rig.call("get_nvmf_subsystems")
    port = int(before[1]["listen_addresses"][0]["trsvcid"])
    with nvme.Host(port, NQN, HOST) as host:
        assert host.identify(1)[4:29] == b"SERIAL".ljust(20) + b"MODEL"
        assert host.identify(0, 7)[120:128].hex() == "0123456789abcdef"
        assert works(host.queue(), nsid=7)
    rig.call("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=address(port))
    (saved := folder / "saved.json").write_text(spdk_rpc(rig, "save_config"))
    assert rig.stop() == 0

    rig = start(config=saved)
    assert rig.call("nvmf_get_subsystems", nqn=NQN) == [{**before[1], "listen_addresses": []}]
    script(rig, [f"nvmf_delete_subsystem {NQN}", "bdev_malloc_delete Ram"])


def test_bad_calls_name_their_fault_and_change_nothing(rig):
    export = Export(rig, bdev := rig.bdev())
    spare, before = rig.bdev(), rig.config()["nvmf"]
    with reserve_port() as taken:
        taken.listen()
        for method, params, reason in [
            ("create_subsystem", {}, "already names a subsystem"),
            ("create_subsystem", {"nqn": "disk"}, "is not an NQN"),
            ("create_subsystem", {"nqn": HOST, "serial_number": "x" * 21}, "up to 20"),
            ("create_subsystem", {"nqn": HOST, "ana_reporting": True}, "not supported"),
            ("delete_subsystem", {"nqn": DISCOVERY}, "only the listeners"),
            ("subsystem_add_host", {"host": STRANGER, "psk": "key"}, "not supported"),
            ("subsystem_add_ns", {"namespace": {"bdev_name": bdev}}, "claimed"),
            ("subsystem_add_ns", {"namespace": {"bdev_name": spare, "nsid": 1}}, "already"),
            ("subsystem_add_ns", {"namespace": {"bdev_name": spare, "nguid": "1"}}, "32 hex"),
            ("subsystem_remove_ns", {"nsid": 9}, "no namespace 9"),
            ("subsystem_add_listener", {"listen_address": address(export.port)}, "already"),
            ("subsystem_add_listener", {"listen_address": address("nvme")}, "give a port"),
            (
                "subsystem_add_listener",
                {"listen_address": address(taken.getsockname()[1])},
                "another trsvcid",
            ),
        ]:
            with pytest.raises(RpcError, match=reason):
                rig.call(f"nvmf_{method}", **{"nqn": NQN, **params})
    assert rig.config()["nvmf"] == before
    rig.call("bdev_malloc_delete", name=spare)


def test_daemon_without_the_network_says_what_to_do(start):
    with pytest.raises(RpcError, match="restart it, and leave --no-network out"):
        Export(start(extra_args=["--no-network"]))
