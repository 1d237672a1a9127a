"""Disks of users' domains: who has them, what may be done to them, and freezing their guests."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import libvirt
import pytest

from penstock.errors import PenstockError
from penstock.storage import disks, pools, snapshots
from penstock.target import start_target
from penstock.util.units import MIB
from penstock.vm import attachments, freezing

from ..framework.mock_libvirt import definition, is_frozen
from ..framework.waiting import wait_until

# It freezes the guest as `disk snapshot` does, and then waits as it would for a target that hangs.
SNAPSHOT_THAT_HANGS = """
import sys
from pathlib import Path
from penstock.storage import disks
from penstock.vm import freezing
from penstock.target import Target
target, freezing.LIMIT_S = Target(Path(sys.argv[1])), float(sys.argv[4])
with freezing.frozen(target, disks.find(target, sys.argv[2]), sys.argv[3]):
    print("frozen", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory(prefix="penstock-", dir="/var/tmp") as made:
        Path(made).chmod(0o711)
        yield Path(made)


@pytest.fixture(scope="module")
def target(folder):
    running = start_target(folder)
    try:
        pools.create(running.client, "pool", path=folder / "pool.raw", size_bytes=256 * MIB)
        yield running.client
    finally:
        running.stop()


@pytest.fixture
def name():
    """For the test's own disk, and for its domain."""
    return f"vm{os.urandom(4).hex()}"


@pytest.fixture
def cli(penstock, target):
    def run(*arguments, uri=None, status=0):
        env = {"PENSTOCK_RPC_SOCKET": str(target.rpc_socket), "LIBVIRT_DEFAULT_URI": uri or ""}
        done = penstock("disk", *arguments, status=status, env=env)
        return done.stdout + done.stderr

    return run


def new_disk(target, name, bus="blk"):
    return disks.create_in_pool(target, name, "pool", 8 * MIB, bus=bus)


def arguments_of(domain):
    found = ET.fromstring(domain.XMLDesc()).iterfind("{*}commandline/{*}arg")
    return [each.get("value") for each in found]


class TestDelete:
    @pytest.mark.parametrize("bus", ["blk", "scsi"])
    def test_disk_of_a_domain_that_is_shut_off_is_kept(self, cli, target, hypervisors, name, bus):
        new_disk(target, name, bus)
        hypervisors.qemu.defineXML(definition(f"{name}-web"))
        attachments.attach(target, hypervisors.qemu, name, f"{name}-web")

        assert f"attached to {name}-web" in cli("delete", name, status=1)

        attachments.detach(target, hypervisors.qemu, name, f"{name}-web")
        assert disks.find(target, name).domain is None

    def test_disk_with_no_record_is_kept_too(self, cli, target, hypervisors, name):
        hypervisors.qemu.defineXML(definition(name, sockets=[new_disk(target, name).socket]))

        assert f"attached to {name}" in cli("delete", name, uri=hypervisors.qemu_uri, status=1)

    @pytest.mark.parametrize("change", ["undefined", "edited"])
    def test_record_that_no_longer_holds_is_let_go(self, target, hypervisors, name, change):
        new_disk(target, name)
        domain = hypervisors.qemu.defineXML(definition(name))
        before = domain.XMLDesc()
        attachments.attach(target, hypervisors.qemu, name, name)
        domain.undefine() if change == "undefined" else hypervisors.qemu.defineXML(before)

        attachments.check_unattached(target, disks.find(target, name), None)

        assert disks.delete(target, name)

    @pytest.mark.parametrize(
        "uri", ["qemu+unix:///session?socket={folder}/gone", "qemu:///session#uid=4242"]
    )
    def test_libvirt_that_cannot_be_asked_lets_nothing_go(self, target, folder, name, uri):
        new_disk(target, name)
        record = disks.Domain(
            "web", "6f1d0c2e-0000-4000-8000-000000000001", uri.format(folder=folder)
        )
        disk = disks.set_domain(target, name, record)

        with pytest.raises(PenstockError, match=r"attached to web.* cannot be asked"):
            attachments.check_unattached(target, disk, None)

    @pytest.mark.parametrize("bus", ["blk", "scsi"])
    def test_detach_removes_an_entry_whose_disk_is_gone(self, target, hypervisors, name, bus):
        socket_path = new_disk(target, name, bus).socket
        domain = hypervisors.qemu.defineXML(definition(name))
        attachments.attach(target, hypervisors.qemu, name, name)
        target.call("vhost_delete_controller", ctrlr=name)

        assert attachments.detach(target, hypervisors.qemu, name, name)

        assert str(socket_path) not in domain.XMLDesc()


def test_disk_of_a_saved_guest_is_neither_rolled_back_nor_shrunk(cli, target, hypervisors, name):
    domain = hypervisors.start_guest(name, new_disk(target, name).socket)
    snapshots.take(target, name, "old")
    domain.managedSave()
    uri = hypervisors.fake_uri

    assert f"{name} is saved" in cli("rollback", name, "old", uri=uri, status=1)
    assert f"{name} is saved" in cli("resize", name, "4M", "--shrink", uri=uri, status=1)

    domain.managedSaveRemove()
    attachments.check_not_saved(disks.find(target, name), uri)


class Killed(BaseException):
    """Nothing catches it, so it leaves what `kill -9` would."""


@pytest.mark.parametrize("verb", ["attach", "detach"])
@pytest.mark.parametrize("is_done", [False, True])
def test_record_covers_the_domain_wherever_the_command_is_killed(
    target, hypervisors, name, monkeypatch, verb, is_done
):
    new_disk(target, name)
    domain = hypervisors.qemu.defineXML(definition(name))
    if verb == "detach":
        attachments.attach(target, hypervisors.qemu, name, name)
    command, change = getattr(attachments, verb), getattr(libvirt.virDomain, f"{verb}DeviceFlags")

    def die(*arguments):
        if is_done:
            change(*arguments)
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(libvirt.virDomain, f"{verb}DeviceFlags", die)
        command(target, hypervisors.qemu, name, name)
    assert disks.find(target, name).domain.name == name

    command(target, hypervisors.qemu, name, name)

    is_attached = verb == "attach"
    assert domain.XMLDesc().count("vhostuser") == is_attached
    assert (disks.find(target, name).domain is not None) == is_attached


def test_attaches_to_one_domain_take_turns(target, hypervisors, name):
    made = [new_disk(target, f"{name}-{n}", ("blk", "scsi")[n % 2]) for n in range(6)]
    domain = hypervisors.qemu.defineXML(definition(name))

    with ThreadPoolExecutor(len(made)) as pool:
        list(
            pool.map(
                lambda disk: attachments.attach(target, hypervisors.qemu, disk.name, name), made
            )
        )

    assert [domain.XMLDesc().count(str(disk.socket)) for disk in made] == [1] * len(made)


def test_one_of_two_domains_gets_a_disk(target, hypervisors, name):
    socket_path = new_disk(target, name).socket
    rivals = [hypervisors.qemu.defineXML(definition(f"{name}-{n}")) for n in range(2)]

    with ThreadPoolExecutor() as pool:
        for each in rivals:
            pool.submit(attachments.attach, target, hypervisors.qemu, name, each.name())

    assert sum(str(socket_path) in each.XMLDesc() for each in rivals) == 1


class TestCommandLine:
    @pytest.mark.parametrize(
        "words",
        [
            "-chardev socket,id=d0,path={} -device vhost-user-blk-pci,chardev=d0",
            "-chardev socket,path={},id=d0 -device vhost-user-blk-pci,chardev=d0",
            '--device {{"driver":"vhost-user-blk-pci","chardev":"d0"}} '
            "--chardev id=d0,backend=socket,path={}",
        ],
    )
    def test_disk_is_added_once_and_really_removed(self, target, hypervisors, name, words):
        others = ["-device", "virtio-rng-pci,id=d0x"]
        ours = words.format(new_disk(target, name).socket).split()
        domain = hypervisors.qemu.defineXML(definition(name, arguments=others + ours))
        before = domain.XMLDesc()

        attachments.attach(target, hypervisors.qemu, name, name)
        assert domain.XMLDesc() == before

        assert attachments.detach(target, hypervisors.qemu, name, name)
        assert arguments_of(domain) == others

    def test_memory_that_arguments_share_counts_as_shared(self, target, hypervisors, name):
        disk = new_disk(target, name)
        words = ["-object", "memory-backend-memfd,id=m,size=128M", "-numa", "node,memdev=m"]
        domain = hypervisors.qemu.defineXML(definition(name, memory="", arguments=words))

        attachments.attach(target, hypervisors.qemu, name, name)

        assert f"path={disk.socket}," in arguments_of(domain)[5]
        assert arguments_of(domain)[7].startswith("vhost-user-blk-pci,")
        attachments.detach(target, hypervisors.qemu, name, name)
        assert arguments_of(domain) == words


@pytest.mark.parametrize(
    ("model", "said"), [("virtio", "copied: the VM has a memory balloon"), ("none", "zero-copy")]
)
def test_attach_says_which_way_an_nvme_disk_takes(cli, target, hypervisors, name, model, said):
    drive = {"name": name, "trtype": "memory", "traddr": "size_mib=1"}
    disks.create_on_bdev(target, name, target.call("bdev_nvme_attach_controller", **drive)[0])
    hypervisors.qemu.defineXML(definition(name, devices=f"<memballoon model='{model}'/>"))

    assert f"data path is {said}" in cli("attach", name, name, uri=hypervisors.qemu_uri)


class TestFreezing:
    @pytest.fixture
    def guest(self, target, hypervisors, name):
        disk = new_disk(target, name)
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(str(disk.socket))
            wait_until(lambda: disks.find(target, name).connected)
            yield hypervisors.start_guest(name, disk.socket)

    @pytest.fixture
    def hanging_snapshot(self, target, hypervisors, guest):
        @contextmanager
        def start(limit_s):
            words = [target.rpc_socket, guest.name(), hypervisors.fake_uri, str(limit_s)]
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            command = [sys.executable, "-c", SNAPSHOT_THAT_HANGS, *words]
            with subprocess.Popen(command, start_new_session=True, text=True, **pipes) as process:
                try:
                    assert process.stdout.readline() == "frozen\n", process.stderr.read()
                    yield process
                finally:
                    process.kill()

        return start

    def test_guest_is_thawed_when_the_whole_process_group_is_killed(self, guest, hanging_snapshot):
        with hanging_snapshot(limit_s=3600) as process:
            assert is_frozen(guest)
            os.killpg(process.pid, signal.SIGKILL)
            wait_until(lambda: not is_frozen(guest))

    def test_stopped_command_loses_its_freeze_and_says_so(self, guest, hanging_snapshot):
        with hanging_snapshot(limit_s=0.5) as process:
            os.killpg(process.pid, signal.SIGSTOP)
            wait_until(lambda: not is_frozen(guest))
            os.killpg(process.pid, signal.SIGCONT)
            _, said = process.communicate("\n")

        assert process.returncode and "thawed at the limit of 0.5 s" in said

    def test_guest_is_thawed_when_only_the_freezer_is_killed(self, guest, hanging_snapshot):
        with hanging_snapshot(limit_s=3600) as process:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            os.kill(int(children), signal.SIGKILL)
            _, said = process.communicate("\n")

        assert process.returncode and "take the snapshot again" in said
        assert not is_frozen(guest)

    def test_thaw_by_another_tool_is_noticed(self, target, hypervisors, guest):
        disk = disks.find(target, guest.name())
        with (
            pytest.raises(PenstockError, match="thawed by something else"),
            freezing.frozen(target, disk, hypervisors.fake_uri),
        ):
            guest.fsThaw()

    def test_snapshots_of_one_guest_take_turns(self, target, hypervisors, guest):
        disk, events = disks.find(target, guest.name()), []

        def snapshot(_number):
            with freezing.frozen(target, disk, hypervisors.fake_uri):
                events.append("begin")
                time.sleep(0.3)
                events.append("end" if is_frozen(guest) else "end, but thawed")

        with ThreadPoolExecutor() as pool:
            list(pool.map(snapshot, range(3)))

        assert events == ["begin", "end"] * 3
        assert not is_frozen(guest)
