"""Runs `penstock` for a test, and can pause it at a chosen call so that a race has one outcome."""

import json
import os
import re
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress

from .fork_server import Command
from .waiting import wait_until

_QUERY = re.compile(r"_get_|_get$|_list$|^bdev_set_options$")


def is_change(method):
    return not _QUERY.search(method)


def run(*arguments, cwd, env=None):
    """Run a command to its end, as `subprocess.run` would."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        with Command(arguments, cwd=cwd, env=env, stdout=out.fileno(), stderr=err.fileno()) as it:
            status = it.wait()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


@contextmanager
def started(*arguments, cwd):
    """The command's process, which leads a process group. It is killed if it outlasts the block."""
    reading, writing = os.pipe()
    with (
        os.fdopen(reading) as output,
        Command(arguments, cwd=cwd, stdout=writing, stderr=writing) as process,
    ):
        os.close(writing)
        process.stdout = output
        yield process


def finish(process):
    """The status and the output of a command, which must have printed no traceback."""
    output = process.stdout.read()
    assert "Traceback" not in output
    return process.wait(), output


@contextmanager
def paused(target, *arguments, cwd, before=is_change):
    """Run a command up to its first call for which `before` is true.

    Yields the command's process, and a function that lets it go on.
    """
    arrived, resumed = threading.Event(), threading.Event()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as onward, suppress(ConnectionError):
                onward.connect(str(target.rpc_socket))
                while call := _receive(self.request):
                    if before(json.loads(call)["method"]):
                        arrived.set()
                        resumed.wait()
                    onward.sendall(call)
                    self.request.sendall(_receive(onward))

    with (
        tempfile.TemporaryDirectory(dir=target.rpc_socket.parent) as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/rpc", Relay) as relay,
    ):
        threading.Thread(target=relay.serve_forever, args=[0.02]).start()
        try:
            with started(*arguments, "--rpc-socket", f"{folder}/rpc", cwd=cwd) as process:
                wait_until(lambda: arrived.is_set() or process.poll() is not None)
                assert arrived.is_set(), finish(process)
                yield process, resumed.set
        finally:
            resumed.set()
            relay.shutdown()


def _receive(connection):
    """One whole JSON value, or nothing once the connection has closed."""
    received = b""
    while chunk := connection.recv(1 << 20):
        received += chunk
        with suppress(ValueError):
            json.loads(received)
            return received
    return b""
