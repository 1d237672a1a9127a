"""Starts `penstock` commands without the half second that each would spend on its imports.

As a program, this module loads the package once and then forks for each command. The command is a
real process, with its own session, environment, folder and streams.
"""

import atexit
import functools
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("penstock")


class Command:
    """A running command, with the parts of `subprocess.Popen` that the tests use.

    `stdout` and `stderr` are descriptors. It is killed if it outlasts the block.
    """

    def __init__(self, arguments, *, cwd, stdout, stderr, env=None):
        self.returncode = None
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = [list(map(str, arguments)), str(cwd), os.environ | (env or {})]
            streams = [theirs.fileno(), stdout, stderr]
            socket.send_fds(_server(), [json.dumps(request).encode()], streams)
        pid, [self._pidfd], *_ = socket.recv_fds(self._link, 32, 1)
        self.pid = int(pid)

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        with self._link:
            self.kill()
            self.wait()
        os.close(self._pidfd)

    def wait(self, timeout_s=None):
        """The exit status, or None if it is still running after the time-out."""
        if self.returncode is None and select.select([self._link], [], [], timeout_s)[0]:
            self.returncode = int(self._link.recv(32))
        return self.returncode

    def poll(self):
        return self.wait(0)

    def send_signal(self, number):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs)
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


def _serve():
    import rich.progress
    import rich.table  # noqa: F401
    import typer

    from penstock import cli

    typer.main.get_command(cli.app).load()
    gc.freeze()  # Otherwise each child's collector would copy all of these objects' pages.
    requests = socket.socket(fileno=0)
    running = {}  # The id of each command and the link to its test, by its pidfd.
    while True:
        ready = select.select([requests, *running], [], [])[0][0]
        if ready is not requests:
            pid, link = running.pop(ready)
            with link, suppress(ConnectionError):
                link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(ready)
            continue
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 3)
        if not request:
            return
        link, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        if (pid := os.fork()) == 0:
            status = 1
            try:
                _detach(link, streams)
                status = _run(*json.loads(request))
            finally:
                os._exit(status)
        running[os.pidfd_open(pid)] = pid, link
        for descriptor in streams:
            os.close(descriptor)


def _detach(link, streams):
    """Give the child its own session and streams. The test may signal it once it has its id."""
    os.setsid()
    socket.send_fds(link, [b"%d" % os.getpid()], [os.pidfd_open(os.getpid())])
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(descriptor, number)
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))


def _run(arguments, cwd, environment):
    from penstock import cli

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [str(PROGRAM), *arguments]
    sys.stdout = os.fdopen(1, "w")
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace")
    try:
        cli.main()
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


if __name__ == "__main__":
    _serve()
