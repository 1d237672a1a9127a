"""The NVMe-oF initiator over TCP, with a second daemon as its target."""

import json
import os
import signal

import pytest

from penstock.target import RpcError
from penstock.util import processes

from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.remotes import (
    NQN,
    Far,
    Relay,
    attach,
    await_all_paths,
    check_every_size,
    controller,
    current_port,
)
from ..framework.rig import noise, round_trips, run, script
from ..framework.waiting import wait_until


@pytest.fixture
def far(folder):
    with Far(folder / "far", 16 * MIB) as far:
        yield far


@pytest.fixture
def relay(far):
    with Relay(far.ports[0]) as relay:
        yield relay


@pytest.fixture
def start_near(far, start, folder):
    return lambda: start(extra_args=["--state-dir", folder / "state"])


@pytest.fixture
def near(start_near):
    near = start_near()
    near.call("bdev_nvme_set_options", keep_alive_timeout_ms=30_000)
    return near


@pytest.fixture
def short_keep_alive(near):
    """For tests that wait it out. A busy host could end other tests' connections with it."""
    near.call("bdev_nvme_set_options", keep_alive_timeout_ms=2000)


def volume_on(near, bdev):
    near.call("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="pool")
    shape = {"size_in_mib": 8, "thin_provision": True}
    return near.call("bdev_lvol_create", lvs_name="pool", lvol_name="disk", **shape)


def fault_of_disk(near):
    (disk,) = near.call("penstock_disk_list")
    return disk["reason"]


def begin_writes(guest):
    blocks = {n * 256 * KIB: noise((4 * KIB, 200 * KIB)[n % 2]) for n in range(16)}
    return blocks, [guest.begin_write(offset, data) for offset, data in blocks.items()]


def check_writes(guest, blocks, writes):
    for write in writes:
        write.result()
    assert {offset: guest.read(offset, len(data)) for offset, data in blocks.items()} == blocks


@pytest.mark.parametrize("digests", [False, True])
def test_guest_on_a_split_reaches_the_remote_file(far, near, kind, digests):
    (bdev,) = attach(near, far.ports[0], hdgst=digests, ddgst=digests)
    guest = near.guest(kind, near.call("bdev_split_create", base_bdev=bdev, split_count=2)[1])
    check_every_size(guest)
    assert far.file.read_bytes()[8 * MIB :][:512] == guest.read(0, 512) != bytes(512)


def test_discard_gives_space_back_at_the_target(far, near):
    guest = near.guest("blk", *attach(near, far.ports[0]))
    guest.write(0, noise(256 * KIB))
    before = far.file.stat().st_blocks
    guest.discard(0, 256 * KIB)
    assert far.file.stat().st_blocks < before


def test_stock_client_adds_lists_and_removes_paths_under_load(far, near):
    ways = [f"-t tcp -a 127.0.0.1 -f ipv4 -s {port} -n {NQN}" for port in far.ports]
    options = "-x failover -l 30 -o 1 -u 20 -e -d"
    script(near, [f"bdev_nvme_attach_controller -b R {way} {options}" for way in ways])
    paths, guest = controller(near)["ctrlrs"], near.guest("blk", "Rn1")
    assert [int(path["trid"]["trsvcid"]) for path in paths] == far.ports
    assert paths[0]["host"]["nqn"] == near.call("penstock_nvme_get_host_nqn")
    assert near.call("bdev_nvme_get_controller_health_info", name="R")["traddr"] == "127.0.0.1"

    under_way = begin_writes(guest)
    script(near, [f"bdev_nvme_detach_controller R {ways[0]}"])
    check_writes(guest, *under_way)

    assert (len(controller(near)["ctrlrs"]), current_port(near)) == (1, far.ports[1])
    near.call("bdev_nvme_reset_controller", name="R")
    assert round_trips(guest)
    near.detach(guest)
    script(near, [f"bdev_nvme_detach_controller R {ways[1]}"])
    assert near.call("bdev_get_bdevs") == []
    wait_until(lambda: far.rig.call("nvmf_subsystem_get_controllers", nqn=NQN) == [])


def test_refusals_name_the_host_or_the_subsystem(far, near):
    with pytest.raises(RpcError, match=r"does not allow host nqn\.2025-01\.org\.example:x"):
        attach(near, far.ports[0], hostnqn="nqn.2025-01.org.example:x")
    with pytest.raises(RpcError, match="check subnqn"):
        attach(near, far.ports[0], subnqn=f"{NQN}2")


@pytest.mark.usefixtures("short_keep_alive")
def test_volume_holds_its_requests_while_the_target_is_killed_and_restarted(far, near):
    guest = near.guest("blk", volume_on(near, *attach(near, far.ports[0])))
    far.rig.process.send_signal(signal.SIGSTOP)
    # Its threads go on until one of them has taken the signal.
    os.waitid(os.P_PID, far.rig.process.pid, os.WSTOPPED)
    blocks, writes = begin_writes(guest)
    wait_until(lambda: near.in_flight(guest) == len(writes))
    far.kill()
    wait_until(lambda: controller(near)["state"] == "resetting")

    assert round_trips(near.guest()) and near.config() and near.call("bdev_lvol_get_lvstores")
    assert not any(write.is_done() for write in writes)
    with pytest.raises(RpcError, match="reconnecting"):
        near.upgrade()
    far.start()

    check_writes(guest, blocks, writes)
    guest.flush()


@pytest.mark.usefixtures("short_keep_alive")
def test_io_moves_off_a_path_that_falls_silent_and_the_path_comes_back(far, relay, near):
    guest = near.guest("blk", *attach(near, relay.port))
    attach(near, far.ports[1])
    relay.cut()

    check_writes(guest, *begin_writes(guest))

    assert current_port(near) == far.ports[1]
    assert controller(near)["ctrlrs"][0]["state"] == "resetting"
    relay.mend()
    await_all_paths(near)


@pytest.mark.usefixtures("short_keep_alive")
def test_write_that_lingers_on_a_cut_path_never_lands_on_a_newer_one(far, relay, near):
    guest, old, new = near.guest("blk", *attach(near, relay.port)), noise(4096), noise(4096)
    attach(near, far.ports[1])
    relay.cut()
    write = guest.begin_write(0, old)
    wait_until(lambda: relay.holds(old) or write.is_done())
    relay.reset_near_side()

    write.result()
    guest.write(0, new)
    relay.deliver_late()

    assert guest.read(0, 4096) == new


def test_write_that_a_killed_daemon_left_in_the_network_never_lands_on_a_newer_one(
    far, relay, near, start_near
):
    guest, old, new = near.guest("blk", *attach(near, relay.port)), noise(4096), noise(4096)
    attach(near, far.ports[1])
    relay.cut()
    write = guest.begin_write(0, old)
    wait_until(lambda: relay.holds(old))
    near.process.send_signal(signal.SIGSTOP)
    relay.reset_near_side()
    near.stop(signal.SIGKILL)
    again = start_near()
    guest.recover()

    write.result()
    guest.write(0, new)
    relay.deliver_late()

    assert guest.read(0, 4096) == new
    assert "the attach waits" not in again.log(), "our own target ends the old controller at once"


def test_read_only_namespace_is_a_read_only_bdev(far, near):
    namespace = {"bdev_name": far.rig.bdev(), "readonly": True}
    far.rig.call("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace)
    _, bdev = attach(near, far.ports[0])
    assert not near.client.bdevs()[bdev]["supported_io_types"]["write"]
    guest = near.guest("blk", bdev)
    with pytest.raises(DiskError):
        guest.write(0, noise(512))
    assert guest.read(0, 512) == bytes(512)


def test_requests_fail_fast_until_the_target_is_back(far, near):
    limits = {"fast_io_fail_timeout_sec": 1, "ctrlr_loss_timeout_sec": -1}
    patient = near.guest("blk", *attach(near, far.ports[0], **limits))
    far.kill()

    with pytest.raises(DiskError):
        patient.read(0, 512)
    assert controller(near)["state"] == "unreachable"
    wait_until(lambda: "no path to its target is up" in (fault_of_disk(near) or ""))
    far.start()

    wait_until(lambda: controller(near)["state"] == "enabled")
    assert round_trips(patient) and fault_of_disk(near) is None


def test_requests_fail_for_good_after_the_limit_until_a_new_attach(far, near):
    guest = near.guest("blk", *attach(near, far.ports[0], ctrlr_loss_timeout_sec=1))
    far.kill()
    with pytest.raises(DiskError):
        guest.read(0, 512)
    far.start()

    assert controller(near)["state"] == "failed"
    assert "no path came back" in controller(near)["ctrlrs"][0]["last_error"]
    assert "the controller has failed" in fault_of_disk(near)
    near.detach(guest)
    near.call("bdev_nvme_detach_controller", name="R")
    assert round_trips(near.guest("blk", *attach(near, far.ports[0])))


def test_namespace_that_grows_is_followed(far, near):
    guest = near.guest("blk", *attach(near, far.ports[0]))
    os.truncate(far.file, 24 * MIB)
    far.rig.call("bdev_aio_rescan", name="disk")
    wait_until(lambda: guest.geometry()[0] == 24 * MIB)
    assert round_trips(guest, 23 * MIB)


def test_number_of_a_removed_namespace_never_reaches_the_volume_that_gets_it(far, near):
    call, other, second = far.rig.call, far.rig.bdev(), far.rig.bdev("aio")
    call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": second})
    removed, kept = (near.guest("blk", bdev) for bdev in attach(near, far.ports[0]))
    call("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    wait_until(lambda: "namespaces [1] are gone" in near.log())
    # The line comes before the deed. One thread follows all changes, so wait for a later one.
    os.truncate(far.folder / f"{second}.img", 12 * MIB)
    call("bdev_aio_rescan", name=second)
    wait_until(lambda: kept.geometry()[0] == 12 * MIB)
    call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": other, "nsid": 1})

    with pytest.raises(DiskError):
        removed.write(0, noise(512))
    assert far.rig.iostat(other)["num_write_ops"] == 0
    assert round_trips(kept)


def test_upgrade_and_restart_keep_volumes_and_paths_though_one_is_down(
    far, relay, near, start_near
):
    guest = near.guest("blk", volume_on(near, *attach(near, relay.port, ddgst=True)))
    attach(near, far.ports[1])
    config, under_way = near.config(), begin_writes(guest)
    near.upgrade()
    check_writes(guest, *under_way)

    near.stop(signal.SIGKILL)
    relay.cut()
    under_way = begin_writes(guest)
    again = start_near()
    guest.recover()

    check_writes(guest, *under_way)
    assert (again.config(), current_port(again)) == (config, far.ports[1])


def test_target_that_is_down_or_has_other_data_at_start_stays_pending(far, near, start_near):
    attach(near, far.ports[0])
    served = near.serve("blk", "Rn1")
    far.kill()
    assert near.stop() == 0
    again = start_near()
    first, second = again.call("penstock_state_get_pending")
    assert "refused" in first["error"] and second["params"]["ctrlr"] == served

    far.start()
    swap = far.rig.call
    (own,) = swap("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    swap("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    swap("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": far.rig.bdev(), "nsid": 1})
    assert "another one than before" in again.call("penstock_state_retry")[0]["error"]

    swap("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    swap("nvmf_subsystem_add_ns", nqn=NQN, namespace={k: own[k] for k in ("bdev_name", "uuid")})
    assert again.call("penstock_state_retry") == []
    assert round_trips(again.connect(served))


def test_daemon_that_is_its_own_target_upgrades_restarts_and_stops(far):
    guest = far.rig.guest("blk", *attach(far.rig, far.ports[0], shared=True))
    served, under_way = guest.path.name, begin_writes(guest)
    far.rig.upgrade()
    check_writes(guest, *under_way)
    assert far.rig.stop() == 0
    far.rig.close()
    far.start()
    check_writes(far.rig.connect(served), under_way[0], [])


def test_load_generator_verifies_a_remote_drive(far):
    drive = f"trtype:tcp traddr:127.0.0.1 trsvcid:{far.ports[0]} subnqn:{NQN} hdgst:1 ddgst:1"
    load = ["-w", "verify", "-o", 16384, "-t", 0.3, "--format", "json"]
    earlier_reads = far.rig.iostat("disk")["num_read_ops"]
    done = run(processes.find_own_program("penstock-perf"), "nvme", "--no-huge", "-r", drive, *load)
    assert json.loads(done.stdout)["total"]["errors"] == 0
    # Unlike the report, these counts include the requests that ended after the time was up.
    served = far.rig.iostat("disk")
    assert served["num_read_ops"] - earlier_reads >= served["num_write_ops"] > 0
    assert any(far.file.read_bytes())
