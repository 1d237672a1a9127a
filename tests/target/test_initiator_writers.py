"""One writer on a remote namespace, among guests of several daemons and other hosts."""

import signal
from contextlib import ExitStack

import pytest

from penstock.target import RpcError

from ..framework.exports import HOST, OTHER_HOST, Export, fails_with, works
from ..framework.mock_guest import scsi
from ..framework.mock_guest.device import DiskError
from ..framework.mock_host import Host
from ..framework.mock_target import MockTarget
from ..framework.remotes import NQN, Far, attach, controller, current_port, is_refused
from ..framework.rig import Rig, noise, round_trips
from ..framework.waiting import wait_until
from .test_scsi_controller import RESCAN, TRANSPORT_RESET


@pytest.fixture
def far(folder):
    with Far(folder / "far") as far:
        far.rig.call("nvmf_subsystem_allow_any_host", nqn=NQN, allow_any_host=True)
        yield far


@pytest.fixture
def start_host(far, folder):
    """Starts the daemon of a host, which has the namespace from its first start on."""

    def start_host(nqn):
        home = folder / nqn.rpartition(":")[2]
        is_new = not home.exists()
        home.mkdir(exist_ok=True)
        rig = stack.enter_context(Rig(home, extra_args=["--state-dir", home / "state"]))
        if is_new:
            rig.call("bdev_nvme_set_options", keep_alive_timeout_ms=30_000)
            attach(rig, far.ports[0], hostnqn=nqn, shared=True)
        return rig

    with ExitStack() as stack:
        yield start_host


def holders(far):
    (namespace,) = far.rig.call("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    registrants = namespace.get("penstock_reservation", {}).get("registrants", [])
    return [it["hostnqn"] for it in registrants if it["holder"]]


def test_second_hosts_guest_and_a_foreign_host_cannot_write_until_the_first_guest_has_left(
    far, start_host
):
    first, second = start_host(HOST), start_host(OTHER_HOST)
    guest, served = first.guest("blk", "Rn1"), second.serve("blk", "Rn1")
    guest.write(0, data := noise(512))

    with Host(far.ports[0], NQN, "nqn.2025-01.org.example:foreign") as foreign:
        queue = foreign.queue()
        assert is_refused(second, served)
        assert HOST in second.log()
        with fails_with(0x83):
            queue.write(0, noise(512))
        assert guest.read(0, 512) == data

        guest.close()
        wait_until(lambda: not holders(far))
        assert works(queue)
    assert round_trips(second.connect(served))
    assert holders(far) == [OTHER_HOST]


def test_right_outlasts_a_fail_over_and_upgrades_and_crashes_at_both_ends(far, start_host):
    first, second = start_host(HOST), start_host(OTHER_HOST)
    guest, served = first.guest("blk", "Rn1"), second.serve("blk", "Rn1")
    attach(first, far.ports[1])

    def check():
        assert holders(far) == [HOST]
        assert round_trips(guest)

    assert round_trips(guest)
    first.call("bdev_nvme_reset_controller", name="R")
    assert current_port(first) == far.ports[1]
    check()
    for interrupt in (far.rig.upgrade, lambda: (far.kill(), far.start())):
        resets = first.call("penstock_nvme_get_stats", name="R")["resets"]
        interrupt()
        wait_until(lambda n=resets: first.call("penstock_nvme_get_stats", name="R")["resets"] > n)
        check()
    first.upgrade()
    check()
    wait_until(lambda: controller(second)["state"] == "enabled")
    for number in (signal.SIGTERM, signal.SIGKILL):
        first.stop(number)
        assert is_refused(second, served)
        first = start_host(HOST)
        guest.recover()
        check()


def test_lock_of_a_silent_host_is_broken_and_that_host_never_writes_again(far, start_host):
    first, second = start_host(HOST), start_host(OTHER_HOST)
    zombie = first.guest("blk", "Rn1")
    assert round_trips(zombie)
    first.process.send_signal(signal.SIGSTOP)
    try:
        second.call("penstock_bdev_break_writer_lock", name="Rn1")
        guest = second.guest("blk", "Rn1")
        guest.write(0, data := noise(4096))
        second.detach(guest)
        wait_until(lambda: not holders(far))
    finally:
        first.process.send_signal(signal.SIGCONT)

    wait_until(lambda: "another host has taken" in first.log())
    with pytest.raises(DiskError):
        zombie.write(0, noise(4096))
    with pytest.raises(RpcError, match="another host has taken"):
        first.upgrade()
    assert far.file.read_bytes()[:4096] == data
    first.detach(zombie)
    assert round_trips(first.guest("blk", "Rn1"))


def test_parts_of_a_split_are_locked_one_by_one(far, start_host):
    first, second = start_host(HOST), start_host(OTHER_HOST)
    for rig in (first, second):
        rig.call("bdev_split_create", base_bdev="Rn1", split_count=3)
    guests = [
        first.guest("blk", "Rn1p0"),
        first.guest("blk", "Rn1p1"),
        second.guest("blk", "Rn1p2"),
    ]
    assert all(round_trips(guest) for guest in guests)
    served = second.serve("blk", "Rn1p1")
    assert is_refused(second, served)

    first.detach(guests.pop(1))

    assert all(round_trips(guest) for guest in [*guests, second.connect(served)])
    assert is_refused(second, second.serve("blk", "Rn1p0"))


@pytest.mark.parametrize("is_split", [False, True])
def test_guest_takes_the_lock_where_a_store_has_been_or_is_beside_it(far, rig, is_split):
    attach(rig, far.ports[0], hostnqn=HOST)
    if is_split:
        rig.call("bdev_split_create", base_bdev="Rn1", split_count=2)
    bdev = "Rn1p0" if is_split else "Rn1"
    rig.call("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="store", cluster_sz=4096)
    if not is_split:
        rig.call("bdev_lvol_delete_lvstore", lvs_name="store")

    assert round_trips(rig.guest("blk", "Rn1p1" if is_split else "Rn1"))

    assert holders(far) == [HOST]
    if is_split:
        rig.call("bdev_lvol_create", lvs_name="store", lvol_name="volume", size_in_mib=1)
        assert round_trips(rig.guest("blk", "store/volume"))


def test_scsi_target_that_is_added_while_unreachable_comes_later_and_stalls_no_other(
    far, start_host
):
    host = start_host(HOST)
    guest = host.guest("scsi")
    assert round_trips(guest)
    event = guest.offer_event_buffer()
    far.kill()
    host.add_target(guest.path.name, 1, "Rn1")
    assert round_trips(guest)
    assert guest.attempt(scsi.inquiry(), room=255, target=1).response == scsi.BAD_TARGET
    assert not event.is_done()

    far.start()
    assert event.result() == (TRANSPORT_RESET, 1, RESCAN)
    assert round_trips(guest, target=1)
    assert holders(far) == [HOST]


def test_detach_gives_up_a_reservation_from_before_a_crash(far, start_host):
    first = start_host(HOST)
    guest = first.guest("blk", "Rn1")
    assert round_trips(guest)
    first.stop(signal.SIGKILL)
    first = start_host(HOST)
    assert holders(far) == [HOST]
    first.detach(guest)
    first.call("bdev_nvme_detach_controller", name="R")
    assert holders(far) == []


def test_export_holds_the_reservation_through_an_upgrade_until_it_is_removed(far, start_host):
    first, second = start_host(HOST), start_host(OTHER_HOST)
    export, served = Export(first, "Rn1"), second.serve("blk", "Rn1")
    first.upgrade()
    assert is_refused(second, served)
    assert works(export.host().queue())
    export.call("nvmf_delete_subsystem")
    assert round_trips(second.connect(served))


def test_namespace_without_reservations_is_shared_only_if_that_is_asked_for(rig):
    with MockTarget() as mock:
        with pytest.raises(RpcError, match=r"has no reservations.*penstock_allow_unlocked"):
            attach(rig, mock.port, shared=True)
        (bdev,) = attach(rig, mock.port, shared=True, penstock_allow_unlocked=True)
        with pytest.raises(RpcError, match="no writer lock that can be broken"):
            rig.call("penstock_bdev_break_writer_lock", name=bdev)
        assert round_trips(rig.guest("blk", bdev))
