"""What the daemon gives up: capabilities, its user, system calls, and who may connect."""

import grp
import json
import os
import pwd
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from penstock.errors import PenstockError
from penstock.target import RpcError, Target
from penstock.util import processes

from ..framework.rig import AS_NOBODY, AS_ROOT, NOBODY, make_file, round_trips, run
from ..framework.waiting import wait_until
from .test_sockets import nobody_can_connect

CHOWN, DAC_OVERRIDE, FOWNER, IPC_LOCK, SYS_NICE = (1 << bit for bit in (0, 1, 3, 14, 23))
STRANGER = 54321

# Each call is harmless where it is allowed: it makes nothing that lasts, or names nothing.
PROBE = """#!/usr/bin/python3
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
calls = {
    "unix": lambda: libc.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0),
    "inet": lambda: libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0),
    "packet": lambda: libc.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0),
    "ptrace": lambda: libc.ptrace(2, 0, 0, 0),
    "mount": lambda: libc.mount(None, b"", None, 0, None),
    "unshare": lambda: libc.unshare(0),
    "TIOCSTI": lambda: libc.ioctl(-1, 0x5412, None),
    "VFIO": lambda: libc.ioctl(-1, 0x3B64, None),
}
refused = [key for key, call in calls.items() if call() < 0 and ctypes.get_errno() == errno.ENOSYS]
open(__file__ + ".out", "w").write(" ".join(refused))
"""


def of_each_thread(pid, key):
    """The set of values that a process's threads have on a line of their status."""
    text = run("sh", "-c", f"cat /proc/{pid}/task/*/status", check=False).stdout
    return {line.split()[1] for line in text.splitlines() if line.startswith(f"{key}:")}


def capabilities(pid, key):
    (bits,) = of_each_thread(pid, key)
    return int(bits, 16)


@contextmanager
def started_as_root(folder, *flags):
    """Yields a function that calls it. Any user can reach the program and `folder`."""
    folder.chmod(0o777)
    program = shutil.copy(processes.find_own_program("penstockd"), folder)
    rpc = folder / "rpc.sock"
    launcher = subprocess.Popen([*AS_ROOT, program, "--no-huge", "-r", rpc, *flags], cwd=folder)

    def call(method, **params):
        script = (
            "import json, sys; from pathlib import Path; from penstock.target import Target;"
            "_, rpc, method, params = sys.argv;"
            "print(json.dumps(Target(Path(rpc)).call(method, **json.loads(params))))"
        )
        if not AS_ROOT:
            return Target(rpc).call(method, **params)
        return json.loads(
            run(*AS_ROOT, sys.executable, "-c", script, rpc, method, json.dumps(params)).stdout
        )

    def answers():
        # The socket's file is there before the daemon listens on it.
        with suppress(PenstockError, AssertionError):
            return call("spdk_get_version")

    try:
        wait_until(lambda: (rpc.exists() and answers()) or launcher.poll() is not None)
        yield call
    finally:
        if rpc.exists():
            call("spdk_kill_instance", sig_name="SIGTERM")
        wait_until(lambda: not rpc.exists())
        launcher.wait()


def pid_of(call):
    return call("framework_get_reactors")["pid"]


def serve_file(call, folder, name):
    image = make_file(folder / f"{name}.img")
    image.chmod(0o666)
    call("bdev_uring_create", name=name, filename=str(image))
    call("vhost_create_blk_controller", ctrlr=name, dev_name=name)
    return folder / name


def test_every_thread_is_filtered_and_can_gain_nothing(rig):
    assert round_trips(rig.guest("blk", rig.bdev("thin-aio")))
    assert of_each_thread(rig.process.pid, "Seccomp") == {"2"}
    assert of_each_thread(rig.process.pid, "NoNewPrivs") == {"1"}


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ([], "packet ptrace mount unshare TIOCSTI"),
        (["--no-network"], "inet packet ptrace mount unshare TIOCSTI"),
        (["--seccomp=log"], ""),
        (["--seccomp=off"], ""),
    ],
)
def test_unlisted_system_calls_fail(start, flags, refused):
    """An upgrade is the one way to run a program of ours under the daemon's filter."""
    rig = start(extra_args=flags)
    probe = rig.folder / "probe"
    probe.write_text(PROBE)
    probe.chmod(0o755)
    with pytest.raises(RpcError):
        rig.call("penstock_upgrade", binary=probe)
    assert Path(f"{probe}.out").read_text() == refused


@pytest.mark.root
def test_root_keeps_only_what_it_needs_to_open_files_and_give_sockets_away(folder):
    with started_as_root(folder, "--socket-owner=nobody", "--socket-mode=600") as call:
        kept = (CHOWN | DAC_OVERRIDE | FOWNER | IPC_LOCK | SYS_NICE) & capabilities(
            os.getpid(), "CapBnd"
        )
        assert {capabilities(pid_of(call), key) for key in ("CapEff", "CapPrm", "CapBnd")} == {kept}
        private = make_file(folder / "private.img")
        private.chmod(0o600)
        run(*AS_ROOT, "chown", STRANGER, private)
        call("bdev_aio_create", name="private", filename=str(private))
        socket = serve_file(call, folder, "disk")
        assert (socket.stat().st_uid, stat.S_IMODE(socket.stat().st_mode)) == (NOBODY, 0o600)
        assert nobody_can_connect(socket) and not nobody_can_connect(folder / "rpc.sock")


@pytest.mark.parametrize(("mode", "connects"), [("660", True), ("600", False)])
@pytest.mark.root
def test_socket_group_and_mode_decide_who_connects(folder, mode, connects):
    group = grp.getgrgid(NOBODY).gr_name
    with started_as_root(folder, f"--socket-group={group}", f"--socket-mode={mode}") as call:
        assert nobody_can_connect(serve_file(call, folder, "disk")) == connects


@pytest.mark.root
def test_other_user_stays_so_through_upgrades_and_gains_no_filter(folder):
    flags = ["--user=daemon", f"--socket-group={NOBODY}"]
    with started_as_root(folder, *flags) as call:

        def standing():
            keys = ("Uid", "Gid", "Seccomp_filters", "CapEff", "CapPrm", "CapAmb")
            return {key: of_each_thread(pid_of(call), key) for key in keys}

        before = standing()
        assert before["Uid"] == {str(pwd.getpwnam("daemon").pw_uid)}
        assert capabilities(pid_of(call), "CapPrm") == IPC_LOCK & capabilities(
            os.getpid(), "CapBnd"
        )
        first = serve_file(call, folder, "first")
        for _ in range(2):
            call("penstock_upgrade")
        assert standing() == before
        assert nobody_can_connect(first) and nobody_can_connect(serve_file(call, folder, "second"))


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("--user=root", "start as root"),
        ("--socket-owner=root", "cannot give sockets"),
        ("--socket-group=root", "cannot give sockets"),
        ("--user=no-such-user", "no such user"),
        ("--socket-group=no-such-group", "no such group"),
        ("--socket-mode=1777", "octal"),
    ],
)
@pytest.mark.root
def test_what_cannot_be_granted_is_refused_at_start(folder, flag, reason):
    folder.chmod(0o777)
    program = shutil.copy(processes.find_own_program("penstockd"), folder)
    done = run(*AS_NOBODY, program, "--no-huge", "-r", folder / "rpc.sock", flag, check=False)
    assert done.returncode != 0 and reason in done.stderr
