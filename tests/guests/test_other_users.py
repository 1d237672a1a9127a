"""What the other users of a host can reach of a fleet that root has brought up."""

import os
import pwd
import subprocess
from pathlib import Path

import pytest

from penstock import testing
from penstock.fleets import lifecycle
from penstock.specs import FleetSpec, TargetSpec

pytestmark = pytest.mark.slow

TRY_EACH = """
import socket, sys
for place in sys.argv[1:]:
    is_port = place.isdigit()
    with socket.socket(socket.AF_INET if is_port else socket.AF_UNIX) as probe:
        if probe.connect_ex(("127.0.0.1", int(place)) if is_port else place) == 0:
            print(place)
"""


def listeners_of(state):
    """The Unix sockets in the fleet's folder, and the TCP ports on which its QEMU listens."""
    (pid_file,) = state.folder.rglob(f"{state.members[0].name}.pid")
    held = {str(each.readlink()) for each in Path("/proc", pid_file.read_text(), "fd").iterdir()}
    rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ports = [int(row[1][-4:], 16) for row in rows if f"socket:[{row[9]}]" in held]
    return [*map(str, ports), *(str(each) for each in state.folder.rglob("*") if each.is_socket())]


def reached_by(user, places):
    account = pwd.getpwnam(user)
    return subprocess.check_output(
        ["/usr/bin/python3", "-I", "-c", TRY_EACH, *places],
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=[],
        cwd="/",
        text=True,
    ).split()


def test_no_other_user_reaches_fio_or_any_other_listener_of_a_fleet():
    assert os.geteuid() == 0, "this test changes user, so run it as root"
    spec = FleetSpec(setup="agent")
    with lifecycle.running_fleet("own", spec, TargetSpec(backend="null")) as fleet:
        loaded = testing.FleetUnderTest(fleet)
        assert loaded.load(runtime=1)["own-0"].iops > 0
        places = listeners_of(fleet.state)

        assert reached_by("daemon", places) == []
        # QEMU itself runs as this one.
        assert reached_by("nobody", places) == []
        assert any(place.endswith("/fio/sock") for place in reached_by("root", places))
        assert loaded.load(runtime=1)["own-0"].iops > 0
