"""`fleet migrate` on a user's own domain between two system libvirts, whole and cut short."""

import itertools
import os
import re
import signal
import subprocess
import sys

import pytest

from penstock.multihost.migrate import source
from penstock.multihost.migrate.copies import Status
from penstock.storage import disks, qos
from penstock.util import processes
from penstock.util.units import MIB

from ..framework.waiting import wait_until
from .lan import configuration
from .travel import (
    CALL,
    CONFIRM,
    DOMAIN,
    FINISH,
    NAME,
    PREPARE,
    REPLY,
    RESUME,
    Tap,
    boot_sector,
    counts_on,
    start_guest,
    state_on,
)

MIGRATE = ["fleet", "migrate", NAME]
WRITE_THROUGH = {"write_through": True}
# As a user with no rights, it connects to the sockets in a folder, or sends zeroes to a port.
OTHER_USER = """
import os, socket, sys, encodings.idna
os.setgroups([]), os.setgid(12345), os.setuid(12345)
try:
    if sys.argv[1].startswith("/"):
        socket.socket(socket.AF_UNIX).connect(sys.argv[1])
    else:
        client = socket.create_connection((sys.argv[1], int(sys.argv[2])), 60)
        client.sendall(bytes(64))
        while client.recv(4096):
            pass
    print("connected")
except PermissionError:
    print("denied")
"""


class Scene:
    """Two hosts, and a file that the guest boots from and counts in."""

    def __init__(self, lan):
        self.a, self.b, self.file = lan.a, lan.b, lan.folder / "data.raw"
        for host in lan.hosts:
            host.start_target()
            host.start_libvirt()
        self.file.write_bytes(boot_sector(lan.folder).ljust(MIB, b"\0"))
        self.tap = lan.enter_context(Tap(self.b))
        self.tapped = f"qemu+ssh://root@b/system?socket={self.tap.path}"

    def start_on_a_share(self, bus="blk", to=None):
        """Unless it is shared `to` b, `migrate` must admit b and make the disk there."""
        disks.create(self.a.target, "data", path=self.file, bus=bus)
        where = ["--address", self.a.address, "--allow", "nqn.2014-08.org.example:other"]
        self.a.penstock("disk", "share", "data", *where, *(["--to", to] if to else []))
        qos.set_group(self.a.target, "gold", {"iops": 9000})
        qos.set_disk(self.a.target, disks.find(self.a.target, "data"), {"group": "gold"})
        self.domain = start_guest(self.a, "data")
        self.counts_on()
        self.before = self.configurations()

    def counts_on(self):
        with self.file.open("rb") as file:
            counts_on(lambda offset, length: os.pread(file.fileno(), length, offset))

    def configurations(self):
        targets = self.a.target, self.b.target
        return [(configuration(each), qos.of_groups(each)) for each in targets]

    def states(self):
        return state_on(self.a), state_on(self.b)

    def writes_on_b(self):
        return sum(each["num_write_ops"] for each in self.b.target.call("bdev_get_iostat")["bdevs"])

    def requests_on(self, host):
        """Those of its guests. On a, other hosts' requests count on another bdev."""
        [figures] = host.target.call("bdev_get_iostat", name="share-datan1")["bdevs"]
        return figures["num_read_ops"] + figures["num_write_ops"]

    def check_arrived(self):
        assert self.states() == (None, "running")
        assert self.b.libvirt.lookupByName(NAME).isPersistent()
        self.counts_on()
        assert disks.find(self.b.target, "data").domain.name == NAME
        assert disks.find(self.a.target, "data").domain is None
        assert not list(self.a.state.glob("departure*"))
        assert not self.a.shm_files() + self.b.shm_files()


@pytest.fixture
def scene(lan):
    return Scene(lan)


@pytest.mark.parametrize("has_stayed", [False, True])
def test_no_verdict_runs_a_stale_copy_or_ends_the_only_one(has_stayed):
    for here, there in itertools.product(Status, repeat=2):
        outcome = source.choose_outcome(here, there, has_stayed=has_stayed)
        if outcome == "arrived":
            assert here in (Status.ABSENT, Status.MIGRATED, Status.MIGRATING)
            assert there not in (Status.ABSENT, Status.OTHER_DOMAIN, Status.MIGRATING)
            assert not has_stayed or there is Status.RUNNING
        if outcome == "stayed" and there not in (Status.ABSENT, Status.OTHER_DOMAIN):
            assert here in (Status.RUNNING, Status.PAUSED, Status.MIGRATING)
            assert there is not Status.RUNNING
            assert (here, there) != (Status.PAUSED, Status.SHUT_OFF)


@pytest.mark.slow
@pytest.mark.parametrize("is_direct", [False, True], ids=["ssh", "address"])
def test_other_users_cannot_reach_the_qemu_that_waits_for_the_guest(scene, is_direct):
    a, b = scene.a, scene.b
    scene.start_on_a_share()
    before, ports, answers = {host: host.tcp_listeners() for host in (a, b)}, {}, []

    def as_other_user(host, *where):
        command = host.inside(sys.executable, "-c", OTHER_USER, *where)
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    def visit():
        for host in (a, b):
            ports[host] = host.tcp_listeners() - before[host]
            for folder in host.shm_files():
                for each in folder.iterdir():
                    answers.append(as_other_user(host, f"/dev/shm/{folder.name}/{each.name}"))
        if is_direct:
            answers.extend(as_other_user(b, b.address, port) for port in ports[b])

    scene.tap.pause(PREPARE, REPLY, visit)

    # A QEMU that got the zeroes would take them for the guest, and exit.
    a.penstock(*MIGRATE, scene.tapped, *(["--address", b.address] if is_direct else []))

    assert (len(ports[a]), len(ports[b])) == (0, is_direct)
    assert answers == ["denied"] * 3 + ["connected"] * is_direct
    scene.check_arrived()


@pytest.mark.slow
def test_guest_runs_only_at_its_source_if_the_reply_to_finish_is_lost(scene):
    scene.start_on_a_share()
    rivals = []
    scene.tap.lose(FINISH, REPLY, lambda: rivals.append(scene.a.start(*MIGRATE, "b").communicate()))

    said = scene.a.penstock(*MIGRATE, scene.tapped, status=1)

    assert scene.states() == ("running", None)
    assert f"{NAME} stays here" in said and "is being migrated already" in rivals[0][1]
    assert scene.configurations() == scene.before
    scene.counts_on()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "states", "advice"),
    [
        ((FINISH, REPLY), ("running", "paused"), "has not left this host. Never resume"),
        ((RESUME, CALL), (None, "paused"), f"resume '{NAME}'` there"),
    ],
    ids=["finish", "resume"],
)
def test_network_that_fails_at_the_switch_over_leaves_a_paused_copy(scene, message, states, advice):
    a, b = scene.a, scene.b
    scene.start_on_a_share()
    scene.tap.lose(*message, lambda: a.ip(f"route add unreachable {b.address}"))

    said = a.penstock(*MIGRATE, scene.tapped, status=1, env={"PENSTOCK_HOST_TIMEOUT": "15s"})

    wait_until(lambda: not b.agents(), "the agent to give up")
    assert scene.states() == states and scene.writes_on_b() == 0
    assert advice in said and f"Run `penstock fleet migrate '{NAME}' " in said
    a.ip(f"route del unreachable {b.address}")
    a.penstock(*MIGRATE, scene.tapped)
    scene.check_arrived()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "states"),
    [
        ((PREPARE, REPLY), ("running", None)),
        ((FINISH, CALL), ("paused", None)),
        ((FINISH, REPLY), ("paused", "paused")),
        ((RESUME, CALL), (None, "paused")),
    ],
    ids=["prepared", "copied", "finished", "confirmed"],
)
def test_killed_command_leaves_one_guest_that_the_next_one_moves(scene, message, states):
    command = kill_at(scene, message)

    assert command.returncode == -9 and scene.states() == states
    assert scene.writes_on_b() == 0
    assert (scene.configurations()[1] == scene.before[1]) == (states[1] is None)
    scene.a.penstock(*MIGRATE, scene.tapped)
    scene.check_arrived()


def kill_at(scene, message):
    scene.start_on_a_share()
    scene.tap.lose(*message, lambda: (command.kill(), command.wait()))
    command = scene.a.start(*MIGRATE, scene.tapped)
    command.communicate()
    wait_until(lambda: not scene.b.agents(), "the agent to end")
    return command


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ("off", "is shut off on this host and paused on b. Keep the one that ran last"),
        (None, "only if the guest has run nowhere since"),
    ],
    ids=["shut off", "undefined"],
)
def test_copy_is_left_alone_while_only_the_user_can_tell_whether_it_is_stale(
    scene, state, complaint
):
    kill_at(scene, (FINISH, REPLY))
    scene.domain.resume()
    scene.counts_on()
    scene.domain.destroy()
    if state is None:
        scene.domain.undefine()

    said = scene.a.penstock(*MIGRATE, scene.tapped, status=1)

    assert complaint in said
    assert scene.states() == (state, "paused") and scene.writes_on_b() == 0


@pytest.mark.slow
def test_source_that_libvirt_failed_to_end_is_ended_before_the_copy_runs(scene, lan):
    scene.start_on_a_share()
    tap = lan.enter_context(Tap(scene.a))
    tap.lose(CONFIRM, CALL)

    scene.a.penstock(*MIGRATE, "b", "--connect", f"qemu+unix:///system?socket={tap.path}")

    assert tap.has_sprung
    scene.check_arrived()


@pytest.mark.slow
def test_paused_guest_stays_paused_whether_or_not_it_moves(scene, lan):
    scene.start_on_a_share()
    scene.domain.suspend()
    tap = lan.enter_context(Tap(scene.a))
    tap.lose(FINISH, REPLY)

    assert "was paused, and stays so" in scene.a.penstock(*MIGRATE, "b")
    assert scene.states() == (None, "paused")
    scene.b.penstock(*MIGRATE, f"qemu+ssh://a/system?socket={tap.path}", status=1)
    assert scene.states() == (None, "paused") and tap.has_sprung and scene.writes_on_b() == 0

    scene.b.libvirt.lookupByName(NAME).resume()
    scene.check_arrived()


def test_scsi_disk_goes_there_and_back_with_its_settings(scene):
    a, b = scene.a, scene.b
    scene.start_on_a_share("scsi")
    stranger = ["--rpc-socket", b.target.rpc_socket]
    assert "has a disk on vhost-user-scsi" in a.penstock(*MIGRATE, "b", *stranger, status=1)
    a.target.call("penstock_vhost_set_pinning", ctrlr="data", mode="never")
    a.target.call("penstock_scsi_set_state", bdev_name="share-datan1", state=WRITE_THROUGH)

    a.penstock(*MIGRATE, "qemu+ssh://b/system", "--connect", "qemu:///system")

    scene.check_arrived()
    assert b.target.controllers()["data"]["pinning"] == "never"
    state = b.target.call("penstock_scsi_get_state", bdev_name="share-datan1")
    assert state.items() >= WRITE_THROUGH.items()
    assert [each["disks"] for each in qos.of_groups(b.target)] == [["data"]]

    b.penstock(*MIGRATE, "a", "--address", a.address)

    assert scene.states() == ("running", None) and not b.target.bdevs()
    assert disks.find(a.target, "data").domain.name == NAME
    scene.counts_on()


@pytest.mark.slow
def test_second_guest_on_a_shared_disk_is_refused_wherever_the_first_has_moved(scene):
    a, b = scene.a, scene.b
    scene.start_on_a_share(to="b")

    def check_refused(host):
        """No request of its guest may reach the disk."""
        rival = host.libvirt.defineXML(DOMAIN.replace(NAME, "rival"))
        host.penstock("disk", "attach", "data", "rival")
        before = scene.requests_on(host)
        rival.create()
        wait_until(lambda: last_error(host) or scene.requests_on(host) > before, "its first read")
        scene.counts_on()
        assert scene.requests_on(host) == before and "another writer" in last_error(host)
        rival.destroy()
        wait_until(lambda: not disks.find(host.target, "data").connected, "the disk's release")

    def last_error(host):
        error = host.target.controllers()["data"].get("last_error")
        return error or ""

    check_refused(b)
    assert "b: disk data is attached to rival" in a.penstock(*MIGRATE, "b", status=1)
    b.libvirt.lookupByName("rival").undefine()
    a.penstock(*MIGRATE, "b")
    scene.check_arrived()
    check_refused(a)
    a.libvirt.lookupByName("rival").undefine()
    b.penstock(*MIGRATE, "a")

    assert scene.states() == ("running", None)
    scene.counts_on()


@pytest.mark.slow
def test_disk_that_the_destination_had_gets_its_own_settings_back(scene):
    a, b = scene.a, scene.b
    label = "<seclabel type='static' model='dac' relabel='yes'><label>+1:+1</label></seclabel>"
    for host in (a, b):
        host.penstock("disk", "create", "data", "--path", scene.file, "--shared")
    a.penstock("limit", "set", "group", "gold", "--iops", "9000")
    a.penstock("limit", "set", "disk", "data", "--iops", "800", "--group", "gold")
    b.penstock("limit", "set", "disk", "data", "--iops", "50")
    start_guest(a, "data", DOMAIN.replace("</domain>", f"{label}</domain>"))
    scene.counts_on()

    def settings():
        disk = disks.find(b.target, "data")
        limits = qos.of_disks(b.target)
        return scene.configurations()[1], limits, disk, disk.socket.stat().st_uid

    before = settings()
    # The agent, which would put all back by itself, is killed.
    scene.tap.lose(PREPARE, REPLY, lambda: [os.kill(pid, signal.SIGKILL) for pid in b.agents()])

    a.penstock(*MIGRATE, scene.tapped, status=1)

    assert scene.states() == ("running", None) and settings() == before
    assert not a.shm_files() + b.shm_files()


@pytest.mark.slow
def test_migration_does_not_begin_while_the_guests_disk_is_not_served(scene):
    a, b, away = scene.a, scene.b, scene.file.with_suffix(".away")
    for host in (a, b):
        host.penstock("disk", "create", "data", "--path", scene.file, "--shared", "--bus=scsi")
    # Without reconnect, its QEMU stays cut off once the target has restarted.
    domain = a.libvirt.defineXML(DOMAIN)
    a.penstock("disk", "attach", "data", NAME)
    a.libvirt.defineXML(re.sub(r",reconnect(-ms)?=\d+", "", domain.XMLDesc())).create()
    scene.counts_on()
    before = scene.configurations()[1]

    processes.stop(a.penstockd)
    assert "no target listens" in a.penstock(*MIGRATE, "b", status=6)
    scene.file.rename(away)
    a.start_target()
    said_when_down = a.penstock(*MIGRATE, "b", status=1)
    away.rename(scene.file)
    processes.stop(a.penstockd)
    a.start_target()
    assert "is not connected to disk data" in a.penstock(*MIGRATE, "b", status=1)

    assert "disk data is down" in said_when_down
    assert scene.states() == ("running", None) and scene.configurations()[1] == before


@pytest.mark.slow
def test_guest_on_a_shared_block_device_moves_only_to_that_same_device(scene, lan):
    a, b, path = scene.a, scene.b, "/run/lun"
    (other := b.folder / "other.raw").write_bytes(scene.file.read_bytes())

    def create(host, file):
        losetup = processes.require_program("losetup")
        loop = processes.run(losetup, "--find", "--show", "--direct-io=on", file).strip()
        lan.callback(processes.run, losetup, "--detach", loop)
        subprocess.run(host.inside("ln", "-sf", loop, path), check=True)
        host.penstock("disk", "create", "data", "--path", path, "--shared")

    create(a, scene.file)
    create(b, other)
    start_guest(a, "data")
    scene.counts_on()
    assert "is another file here than at its source" in a.penstock(*MIGRATE, "b", status=1)
    disks.delete(b.target, "data")
    create(b, scene.file)

    a.penstock(*MIGRATE, "b")

    scene.check_arrived()


@pytest.mark.slow
def test_transient_guest_on_a_shared_file_moves_only_to_that_same_file(scene):
    a, b = scene.a, scene.b
    create = ["disk", "create", "data", "--path", scene.file, "--shared"]
    a.penstock(*create)
    # Its description begins as its socket's path does, and its QEMU has a user of its own.
    note = f"<description>{disks.find(a.target, 'data').socket}.txt</description>"
    label = "<seclabel type='static' model='dac' relabel='yes'><label>+1:+1</label></seclabel>"
    start_guest(a, "data", DOMAIN.replace("</domain>", f"{note}{label}</domain>")).undefine()
    scene.counts_on()
    assert "b: there is no disk named data" in a.penstock(*MIGRATE, "b", status=1)
    (other := b.folder / "other.raw").write_bytes(bytes(MIB))
    subprocess.run(b.inside("mount", "--bind", other, scene.file), check=True)
    b.penstock(*create)
    assert "is another file here than at its source" in a.penstock(*MIGRATE, "b", status=1)
    disks.delete(b.target, "data")
    subprocess.run(b.inside(processes.require_program("umount"), "-l", scene.file), check=True)
    b.penstock(*create)

    a.penstock(*MIGRATE, "b")

    assert scene.states() == (None, "running")
    scene.counts_on()
    domain = b.libvirt.lookupByName(NAME)
    assert note in domain.XMLDesc() and not domain.isPersistent()
    assert not disks.find(a.target, "data").connected
