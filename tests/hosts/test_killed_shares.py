"""`disk share` and `unshare` after the command or its agent was killed at each change it makes."""

import itertools
import os
import re
import select
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from penstock.target import Target
from penstock.util.units import MIB

from ..framework.waiting import wait_until
from .lan import configuration

# These only read, or hold for one connection.
HARMLESS = re.compile(r"_get|_list|_examine|bdev_set_options")


class Trigger:
    """Does `accident` once so many changes have been sent to the targets, before the reply."""

    def __init__(self):
        self.changes_left, self.accident = 0, None

    def note(self, request):
        method = re.search(r'"method": *"(\w+)"', request.decode())
        if method and self.changes_left and not HARMLESS.search(method[1]):
            self.changes_left -= 1
            if not self.changes_left:
                self.accident()


class RpcTap(ExitStack):
    """Takes the place of a host's RPC socket. `target` reaches the daemon without it."""

    def __init__(self, host, trigger):
        super().__init__()
        self.target, self._trigger = Target(host.folder / "real.sock"), trigger
        host.target.rpc_socket.rename(self.target.rpc_socket)
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(host.target.rpc_socket))
        self._listener.listen()
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=(near,), daemon=True).start()

    def _carry(self, near):
        with suppress(OSError), near, socket.socket(socket.AF_UNIX) as far:
            far.connect(str(self.target.rpc_socket))
            while data := (source := select.select([near, far], [], [])[0][0]).recv(MIB):
                (far if source is near else near).sendall(data)
                if source is near:
                    self._trigger.note(data)


@pytest.mark.parametrize(
    ("victim", "moments"),
    [
        ("command", [1]),
        pytest.param("command", itertools.count(1), marks=pytest.mark.slow),
        pytest.param("agent", itertools.count(1), marks=pytest.mark.slow),
    ],
    ids=["command once", "command", "agent"],
)
def test_command_that_was_cut_short_works_when_it_is_run_again(lan, victim, moments):
    a, b, trigger = lan.a, lan.b, Trigger()
    for host in lan.hosts:
        host.start_target()
    here, there = (lan.enter_context(RpcTap(host, trigger)).target for host in lan.hosts)
    here.call("bdev_malloc_create", name="ram", num_blocks=2048, block_size=512)
    here.call("penstock_qos_set", name="ram", rw_ios_per_sec=5000)
    empty = configuration(there)
    share = ["disk", "share", "data", "--bdev", "ram", "--address", a.address, "--to", "b"]
    unshare = ["disk", "unshare", "data", "--from", "b"]

    def cut_short_and_repeat(words, moment):
        """Returns whether the command made that many changes."""

        def kill():
            for pid in [command.pid] if victim == "command" else b.agents():
                os.kill(pid, signal.SIGKILL)

        trigger.changes_left, trigger.accident = moment, kill
        command = a.start(*words)
        said = "".join(command.communicate())
        was_killed, trigger.changes_left = not trigger.changes_left, 0
        assert "Traceback" not in said and (was_killed or command.returncode == 0), said
        if was_killed:
            a.penstock(*words)
        wait_until(lambda: not b.agents(), "the agents to end")
        return was_killed

    def served(target):
        """The bdev of the disk, and its limit."""
        bdev = target.controllers()["data"]["backend_specific"]["block"]["bdev"]
        limits = {each["name"]: each for each in target.call("penstock_qos_get")["bdevs"]}
        return bdev, limits[bdev]["rw_ios_per_sec"]

    kills = 0
    for moment in moments:
        in_share = cut_short_and_repeat(share, moment)
        assert served(here) == served(there) == ("share-datan1", 5000)
        [subsystem] = configuration(here)[2]
        assert len(here.call("nvmf_subsystem_get_controllers", nqn=subsystem["nqn"])) == 2

        in_unshare = cut_short_and_repeat(unshare, moment)
        assert served(here) == ("ram", 5000) and list(here.bdevs()) == ["ram"]
        assert not configuration(here)[2] and configuration(there) == empty

        kills += in_share + in_unshare
        if not (in_share or in_unshare):
            break
        a.penstock("disk", "delete", "data")
    assert kills >= 2
