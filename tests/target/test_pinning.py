"""Guest memory is pinned only where nothing can take pages away.

The daemon judges a peer by its command line, so these tests connect from processes that have
QEMU's. tests/appliance/test_balloon.py has a real balloon and a drive behind an IOMMU.
"""

import mmap
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from penstock.target import RpcError
from penstock.util import processes

from ..framework.mock_guest import protocol
from ..framework.mock_guest.memory import MEMFD_NAME, MIB, PAGE, Memory, Region
from ..framework.mock_guest.ring import Framing
from ..framework.rig import round_trips, run
from ..framework.waiting import wait_until

LIBVIRT = ["-nodefaults", "-mon", "chardev=charmonitor,id=monitor,mode=control"]
BALLOON = ["-device", '{"driver":"virtio-balloon-pci","id":"balloon0","bus":"pci.0"}']
CONNECT = """
import socket, sys
link = socket.socket(fileno=int(sys.argv[1]))
link.connect(sys.argv[2])
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def guest_of(rig, controller, arguments, monkeypatch):
    """A mock guest whose socket was connected by a process with these arguments."""
    link = socket.socket(socket.AF_UNIX)
    command = [sys.executable, "-S", "-c", CONNECT, str(link.fileno()), rig.socket(controller)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def adopt(connection, _path):
        link.settimeout(protocol.DEADLINE_S)
        connection.socket, connection.acknowledged = link, False

    with subprocess.Popen([*command, *arguments], pass_fds=[link.fileno()], **pipes) as peer:
        assert peer.stdout.readline()
        with monkeypatch.context() as patch:
            patch.setattr(protocol.Connection, "__init__", adopt)
            guest = rig.connect(controller)
        yield guest
        guest.close()
    wait_until(lambda: not rig.call("vhost_get_controllers", name=controller)[0]["sessions"])


def copied_commands(rig):
    return rig.call("penstock_nvme_get_stats", name="D")["bounced_commands"]


def path_taken(rig, guest):
    before = copied_commands(rig)
    assert round_trips(guest)
    return "copied" if copied_commands(rig) > before else "zero-copy"


def path_listed(rig, controller):
    (entry,) = rig.call("vhost_get_controllers", name=controller)
    backend = entry["backend_specific"]
    disk = backend.get("block") or backend["scsi"][0]["luns"][0]
    return disk["data_path"], disk["data_path_reason"]


def test_each_connection_is_judged_by_what_can_take_its_pages(rig, kind, monkeypatch):
    controller = rig.serve(kind, rig.drive("", "D")[0])
    for arguments, expected, reason in [
        (LIBVIRT, "zero-copy", "has no balloon"),
        (LIBVIRT + BALLOON, "copied", "has a memory balloon"),
        ([*LIBVIRT, "--device", "hv-balloon"], "copied", "has a memory balloon"),
        ([*LIBVIRT, "-device", "id=m,driver=virtio-mem-pci"], "copied", "has virtio-mem"),
        ([*LIBVIRT, "-m", "size=1G,slots=2,maxmem=4G"], "copied", "hot-plug virtio-mem"),
        ([*LIBVIRT, "-qmp", "unix:/run/qmp,server=on"], "copied", "second monitor"),
        ([*LIBVIRT, "-serial", "mon:stdio"], "copied", "second monitor"),
        ([*LIBVIRT, "-readconfig", "vm.cfg"], "copied", "does not show"),
        (["-m", "1G"], "copied", "not a QEMU that libvirt started"),
        ([*LIBVIRT, "-name", "guest=balloon"], "zero-copy", "has no balloon"),
    ]:
        with guest_of(rig, controller, arguments, monkeypatch) as guest:
            assert path_taken(rig, guest) == expected, arguments
            listed, why = path_listed(rig, controller)
            assert listed == expected and reason in why
        assert path_listed(rig, controller)[0] is None


def test_upgrade_judges_the_guests_that_it_takes_over(rig, monkeypatch):
    safe, ballooning = (rig.serve("blk", bdev) for bdev in rig.drive("namespaces=2", "D"))
    with (
        guest_of(rig, safe, LIBVIRT, monkeypatch) as first,
        guest_of(rig, ballooning, LIBVIRT + BALLOON, monkeypatch) as second,
    ):
        rig.upgrade()
        wait_until(lambda: path_taken(rig, first) == "zero-copy")
        wait_until(lambda: "balloon" in path_listed(rig, ballooning)[1])
        assert path_taken(rig, second) == "copied"


def disks_of_one_guest(rig, modes):
    """A device for each pinning mode, all with the same memory of one region."""
    memory, guests = Memory([Region(0, 16 * MIB)]), []
    for mode, bdev in zip(modes, rig.drive(f"namespaces={len(modes)}", "D"), strict=True):
        controller = rig.serve("blk", bdev)
        rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode=mode)
        guests.append(rig.connect(controller, memory=memory))
        # Closing a device must not close the memory of the others.
        rig.callback(setattr, guests[-1], "memory", memory if len(guests) == 1 else None)
    return guests


def test_disks_of_one_guest_share_the_pinned_memory_until_the_last_leaves(rig):
    *pinned, copied = disks_of_one_guest(rig, ["always"] * 3 + ["never"])
    for _ in range(2):
        wait_until(lambda: all(path_taken(rig, guest) == "zero-copy" for guest in pinned))
        assert path_taken(rig, copied) == "copied"
        wait_until(lambda: rig.guest_mappings() == 2)
        rig.upgrade()
    for guest in pinned:
        wait_until(lambda guest=guest: path_taken(rig, guest) == "zero-copy")
        guest.link.close()
        wait_until(lambda guest=guest: not rig.status(guest)["sessions"])
    wait_until(lambda: rig.guest_mappings() == 1)


def test_all_disks_of_a_guest_leave_pinned_memory_that_has_shrunk(rig):
    guests = disks_of_one_guest(rig, ["always"] * 2)
    request = Framing(table_at=15 * MIB, direct=0)
    guests[1].enable_ring(0, False)
    guests[1].begin_read(0, 512, framing=request)
    os.ftruncate(guests[0].memory.regions[0].fd, 8 * MIB)
    guests[1].enable_ring(0)
    for guest in guests:
        assert guest.link.await_hang_up()
        assert "has shrunk" in rig.status(guest)["last_error"]


def test_memory_is_pinned_again_after_a_failed_upgrade_and_unpinned_before_the_pause(rig):
    """A request that never ends, on a disk that pins nothing, holds an upgrade in its pause."""
    (guest,) = disks_of_one_guest(rig, ["always"])
    stuck = rig.guest("blk", rig.delayed(rig.bdev(), write_s=3600))
    rig.await_taken(stuck, stuck.begin_write(0, bytes(512)))
    with pytest.raises(RpcError, match="the old process goes on"):
        rig.upgrade(drain_timeout_ms=100)
    wait_until(lambda: path_taken(rig, guest) == "zero-copy")

    def mappings():
        lines = map(str.split, (rig.proc / "maps").read_text().splitlines())
        inode = str(os.fstat(guest.memory.regions[0].fd).st_ino)
        return {line[0] for line in lines if line[4] == inode and MEMFD_NAME in line[5]}

    (pinned,) = wait_until(lambda: len(found := mappings()) == 1 and found)
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(rig.upgrade)
        wait_until(lambda: pinned not in mappings() or upgrade.done())
        is_in_pause = not upgrade.done()
        rig.stop(signal.SIGKILL)
    assert is_in_pause


def test_registered_buffers_do_not_keep_pages_that_the_guest_gave_back(rig):
    guest = rig.guest(
        "blk", rig.bdev("uring+registered_buffers"), memory=Memory([Region(0, 2 * MIB)])
    )
    region = guest.memory.regions[-1]
    last_page = Framing(data_at=region.end - PAGE)
    assert round_trips(guest, framing=last_page)
    # This is what QEMU does to a page that goes into the balloon.
    with mmap.mmap(region.fd, 0) as memory:
        memory.madvise(mmap.MADV_REMOVE, len(memory) - PAGE, PAGE)
    assert round_trips(guest, framing=last_page)


def test_mode_is_each_controllers_own_and_lasts(rig):
    forced, plain = (rig.serve("blk", bdev) for bdev in rig.drive("namespaces=2", "D"))
    rig.call("penstock_vhost_set_pinning", ctrlr=forced, mode="always")
    rig.upgrade()
    guests = [rig.connect(each) for each in (forced, plain)]
    assert [path_taken(rig, guest) for guest in guests] == ["zero-copy", "copied"]
    assert path_listed(rig, forced) == ("zero-copy", "the controller's pinning is set to always")
    with pytest.raises(RpcError, match="use auto, always or never"):
        rig.call("penstock_vhost_set_pinning", ctrlr=plain, mode="on")


def test_copying_holds_even_for_a_guest_that_could_be_pinned(rig, monkeypatch):
    controller = rig.serve("blk", rig.drive("", "D")[0])
    rig.call("penstock_vhost_set_copying", ctrlr=controller, enable=True)
    with guest_of(rig, controller, LIBVIRT, monkeypatch) as guest:
        assert path_taken(rig, guest) == path_listed(rig, controller)[0] == "copied"


def test_pinning_is_not_switched_off_under_memory_that_is_still_pinned(rig):
    controller = rig.serve("scsi", rig.drive("", "D")[0])
    rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="always")
    rig.connect(controller)
    rig.call("vhost_scsi_controller_remove_target", ctrlr=controller, scsi_target_num=0)
    with pytest.raises(RpcError, match="a VM is connected"):
        rig.call("penstock_vhost_set_copying", ctrlr=controller, enable=True)


def test_memory_that_cannot_be_pinned_is_listed_as_copied(rig):
    controller = rig.serve("blk", rig.drive("", "D")[0])
    rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="always")
    guest = rig.connect(controller, memory=Memory([Region(0, 1 << 42)]))
    path, reason = path_listed(rig, controller)
    assert path == path_taken(rig, guest) == "copied" and "too little memory" in reason


def test_load_generator_measures_the_path_without_copies(rig):
    socket_path = rig.socket(rig.serve("blk", rig.drive("", "D")[0]))
    before = rig.call("penstock_nvme_get_stats", name="D")
    perf = processes.find_own_program("penstock-perf")
    run(perf, "vhost", "--blk", socket_path, "-w", "randread", "-t", "0.1")
    after = rig.call("penstock_nvme_get_stats", name="D")
    assert after["commands"] > before["commands"]
    assert after["bounced_commands"] == before["bounced_commands"]
