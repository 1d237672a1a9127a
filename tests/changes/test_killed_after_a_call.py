"""Kills a command after its first call to the target, then after its second, and so on.

It looks at the target through SPDK's methods alone, so it also sees what no list would show.
"""

import itertools
import json
import os
import signal
import socket
import struct
import tempfile
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import pytest

from penstock.target import running_target

from ..framework.rig import noise
from ..framework.waiting import wait_until
from .launcher import Launcher
from .model import HOST_NQN

COMMANDS = [
    "disk create new --pool tank --size 2M",
    "disk create new --path {folder}/new.img --size 2M",
    "disk import new {folder}/image --pool tank",
    "disk rollback data one",
    "disk resize data 2M --shrink",
    f"disk share data --address 127.0.0.1:0 --allow {HOST_NQN}",
    "disk delete data --snapshots",
]


def read_message(connection):
    received = b""
    while chunk := connection.recv(1 << 20):
        with suppress(ValueError):
            json.loads(received := received + chunk)
            return received
    return None


@contextmanager
def killing_relay(path, rpc_socket, calls):
    """Passes so many calls on. The client is killed in place of getting the last one's reply."""

    def relay(client):
        with socket.socket(socket.AF_UNIX) as target:
            target.connect(str(rpc_socket))
            while request := read_message(client):
                target.sendall(request)
                reply = read_message(target)
                if next(counter) == calls:
                    peer = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    os.kill(struct.unpack("3i", peer)[0], signal.SIGKILL)
                    return
                client.sendall(reply)

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    relay(client)

    counter = itertools.count(1)
    with socket.create_server(str(path), family=socket.AF_UNIX) as listener:
        (thread := threading.Thread(target=serve)).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def contents(target, folder):
    bdevs = target.bdevs().values()
    return (
        sorted(target.controllers()),
        sorted((bdev["product_name"], bdev["num_blocks"], bdev["claimed"]) for bdev in bdevs),
        sorted(volume["name"] for volume in target.call("bdev_lvol_get_lvols")),
        sum(each["subtype"] == "NVMe" for each in target.call("nvmf_get_subsystems")),
        sorted(path.name for path in folder.glob("*.img")),
    )


@pytest.fixture(scope="module")
def launcher():
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as scratch,
        closing(Launcher({"PENSTOCK_STATE_DIR": scratch})) as launcher,
    ):
        yield launcher


def attempt(launcher, command, calls, done):
    """Returns what the target holds afterwards, or None if the command made fewer calls."""

    def penstock(text, rpc_socket):
        launcher.begin([*text.format(folder=folder).split(), "-r", rpc_socket])
        outcome = launcher.result()
        assert outcome.status == 0 or outcome.was_killed, outcome.output
        return outcome

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        target = stack.enter_context(running_target(folder)).client
        (folder / "image").write_bytes(noise(1 << 20))
        penstock("pool create tank --path {folder}/tank --size 32M", target.rpc_socket)
        penstock("disk create data --pool tank --size 3M", target.rpc_socket)
        penstock("disk snapshot data one", target.rpc_socket)
        penstock("disk resize data 4M", target.rpc_socket)
        before = contents(target, folder)
        with killing_relay(folder / "relay", target.rpc_socket, calls):
            if not penstock(command, folder / "relay").was_killed and done:
                return None
        # An import goes on without its client.
        wait_until(lambda: not done or contents(target, folder) in (before, done))
        if contents(target, folder) == before:
            penstock(command, target.rpc_socket)
        assert contents(target, folder) != before
        return contents(target, folder)


@pytest.mark.parametrize("command", COMMANDS)
def test_command_that_is_killed_is_done_or_can_be_run_again(launcher, command):
    done = attempt(launcher, command, None, None)
    for calls in itertools.count(1):
        if not (found := attempt(launcher, command, calls, done)):
            break
        assert found == done
    assert calls > 1
