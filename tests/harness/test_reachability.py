"""QEMU is given no socket that it cannot reach, and a domain's memory is shared only if agreed."""

import os
import pty
import socket
import subprocess
import tempfile
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest

from penstock import doctor
from penstock import target as target_module
from penstock.errors import PenstockError
from penstock.storage import disks
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm import attachments, domains, host_policy, socket_probe, start_hook

from ..framework.mock_libvirt import definition

NOBODY = socket_probe.Credentials(65534, 65534)


@pytest.fixture(scope="module")
def target():
    with tempfile.TemporaryDirectory(prefix="penstock-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o711)
        with running_target(Path(folder)) as running:
            yield running.client


@pytest.fixture
def disk(target):
    return disks.create(target, f"d{os.urandom(4).hex()}", backend="null", size_bytes=MIB)


def stored(domain):
    return ET.fromstring(domain.XMLDesc())


@pytest.mark.root
class TestAnotherUser:
    def test_socket_is_reached_only_between_grant_and_revoke(self, target, disk):
        assert "may not open" in socket_probe.obstacle(disk.socket, NOBODY)
        disks.grant(target, disk, NOBODY.uid)
        assert socket_probe.obstacle(disk.socket, NOBODY) is None
        disks.revoke(target, disk)
        assert "may not open" in socket_probe.obstacle(disk.socket, NOBODY)

    @pytest.mark.parametrize(
        ("mode", "acl"),
        [
            (0o700, None),
            (0o701, None),
            (0o700, "user:65534:x"),
            (0o700, "group:65534:x"),
            (0o701, "user:65534:r"),
            (0o700, "user:65534:x,mask::r"),
        ],
    )
    def test_judging_by_permissions_agrees_with_the_kernel(self, target, mode, acl):
        folder = Path(tempfile.mkdtemp(dir=target.rpc_socket.parent))
        folder.chmod(mode)
        if acl:
            processes.add_acl(folder, acl)
        ids = {"user": NOBODY.uid, "group": NOBODY.gid, "extra_groups": []}
        enters = subprocess.run(["test", "-x", folder], **ids).returncode == 0

        assert socket_probe._closed_folder(folder / "disk", NOBODY) == (None if enters else folder)

    def test_attach_names_the_closed_folder_and_changes_nothing(self, target, disk, hypervisors):
        domain = hypervisors.qemu.defineXML(definition(disk.name, memory=""))
        before, folder = domain.XMLDesc(), disk.socket.parent
        folder.chmod(0o700)
        try:
            with pytest.raises(PenstockError, match=f"nobody may not enter {folder}; run `setfacl"):
                attachments.attach(
                    target, hypervisors.qemu, disk.name, disk.name, share_memory=True
                )
        finally:
            folder.chmod(0o755)

        assert domain.XMLDesc() == before
        assert disks.find(target, disk.name).domain is None


class TestStartHook:
    def with_disk(self, bus, path):
        domain = ET.fromstring(definition("web"))
        domains.add_disk(domain, bus, path)
        return domain

    @pytest.mark.parametrize("bus", ["blk", "scsi"])
    def test_missing_disk_is_named(self, target, disk, bus):
        domain = self.with_disk(bus, disk.socket)
        assert start_hook.obstacle(domain, 0) is None
        disks.await_release(target, disk.name)
        disks.delete(target, disk.name)
        assert f"disk {disk.name} is unreachable: no target" in start_hook.obstacle(domain, 0)

    def test_disk_that_another_vm_has_is_named(self, disk):
        with socket.socket(socket.AF_UNIX) as other:
            other.connect(str(disk.socket))
            found = start_hook.obstacle(self.with_disk("blk", disk.socket), 0)
        assert "another VM is connected" in found

    def test_disk_that_appears_meanwhile_is_waited_for(self, target, disk, monkeypatch):
        def serve(_seconds):
            if not disks.find_or_none(target, "late"):
                disks.create(target, "late", backend="null", size_bytes=MIB)

        monkeypatch.setattr("time.sleep", serve)
        domain = self.with_disk("blk", disk.socket.with_name("late"))
        assert start_hook.obstacle(domain, 60) is None

    def test_other_servers_sockets_are_left_alone(self):
        text = definition("web", sockets=["/run/spdk/vhost.0", "/run/penstock/by-hand"])
        assert start_hook.our_sockets(ET.fromstring(text)) == [Path("/run/penstock/by-hand")]


class TestSharingMemory:
    @pytest.mark.parametrize(
        ("before", "source"),
        [
            ("", "memfd"),
            ("<source type='anonymous'/><access mode='private'/>", "memfd"),
            ("<source type='file'/>", "file"),
            ("<hugepages/>", None),
        ],
    )
    def test_edit_keeps_what_holds_the_memory(self, target, disk, hypervisors, before, source):
        memory = f"<memoryBacking>{before}</memoryBacking><cpu><numa><cell id='0' cpus='0' "
        memory += "memory='128' unit='MiB' memAccess='private'/></numa></cpu>"
        domain = hypervisors.qemu.defineXML(definition(disk.name, memory=memory))

        attachments.attach(target, hypervisors.qemu, disk.name, disk.name, share_memory=True)

        after = stored(domain)
        assert domains.has_shared_memory(after) and domains.uses_socket(after, disk.socket)
        assert [each.get("type") for each in after.iterfind("memoryBacking/source")] == (
            [source] if source else []
        )

    @pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("\n", 1), (None, 1)])
    def test_edit_needs_a_yes_on_a_terminal(self, target, disk, hypervisors, answer, status):
        domain = hypervisors.qemu.defineXML(definition(disk.name, memory=""))
        command = [processes.find_own_program("penstock"), "disk", "attach", disk.name, disk.name]
        command += ["-r", target.rpc_socket, "-c", hypervisors.qemu_uri]
        keyboard, terminal = pty.openpty()
        os.write(keyboard, (answer or "y\n").encode())
        stdin = terminal if answer else subprocess.DEVNULL
        done = subprocess.run(command, stdin=stdin, stdout=terminal, stderr=terminal)
        os.close(terminal)
        with os.fdopen(keyboard, "rb", buffering=0) as screen:
            shown = screen.read(4096).decode()

        assert done.returncode == status, shown
        assert ("[y/N]" in shown) == bool(answer)
        assert ("pass --share-memory" if status else "from its next start") in shown
        assert domains.has_shared_memory(stored(domain)) == (status == 0)


def test_own_target_is_found_unless_the_hosts_may_be_used(tmp_path, monkeypatch):
    hosts, own = tmp_path / "rpc.sock", tmp_path / "penstock/rpc.sock"
    monkeypatch.setattr(target_module, "DEFAULT_RPC_SOCKET", hosts)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    own.parent.mkdir()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(own))
        assert target_module.find_rpc_socket() == hosts
        listener.listen()
        assert target_module.find_rpc_socket() == own
        hosts.touch()
        assert target_module.find_rpc_socket() == hosts


def test_doctor_names_each_missing_part_of_the_hosts_policy(tmp_path, monkeypatch):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def warnings():
        return [it.name for it in doctor.check_host_policy(tmp_path) if it.status != "ok"]

    assert doctor.check_host_policy(tmp_path) == []
    write("etc/libvirt/qemu.conf")
    write("sys/module/apparmor/parameters/enabled", "Y\n")
    write("etc/apparmor.d/abstractions/libvirt-qemu")
    write("sys/fs/selinux/enforce", "1")
    assert warnings() == ["libvirt hook", "AppArmor", "SELinux"]
    write(host_policy.HOOK)
    write("etc/apparmor.d/abstractions/libvirt-qemu.d/penstock")
    assert warnings() == ["AppArmor", "SELinux"]
    write("etc/apparmor.d/abstractions/libvirt-qemu", "include <abstractions/libvirt-qemu.d>\n")
    assert warnings() == ["SELinux"]
    monkeypatch.setattr(os, "getxattr", lambda *_: b"system_u:object_r:penstock_runtime_t:s0\0")
    assert warnings() == []
