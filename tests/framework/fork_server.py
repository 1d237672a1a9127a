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

    `stdout` and `stderr` are descriptors. Its id stays reserved until the block ends, when it is
    killed if it still runs.
    """

    def __init__(self, arguments, *, cwd, stdout, stderr, env=None):
        self.returncode = None
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            request = [list(map(str, arguments)), str(cwd), os.environ | (env or {})]
            streams = [theirs.fileno(), stdout, stderr]
            socket.send_fds(_server(), [json.dumps(request).encode()], streams)
        self.pid = int(self._link.recv(32))

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        with self._link:
            self.kill()
            self.wait()

    def wait(self, timeout_s=None):
        """The exit status, or None if it is still running after the time-out."""
        if self.returncode is None and select.select([self._link], [], [], timeout_s)[0]:
            self.returncode = int(self._link.recv(32))
        return self.returncode

    def poll(self):
        return self.wait(0)

    def send_signal(self, number):
        os.kill(self.pid, number)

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
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 3)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not request:
            return
        if os.fork() == 0:
            try:
                _supervise(json.loads(request), *descriptors)
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _supervise(request, link, stdout, stderr):
    """Fork the command and report its status. It is reaped only once the test has let go of it."""
    if (pid := os.fork()) == 0:
        os.setsid()
        os.write(link, b"%d" % os.getpid())
        for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
            os.dup2(descriptor, number)
        os.closerange(3, max(link, stdout, stderr) + 2)
        os._exit(_run(*request))
    os.close(stdout)
    os.close(stderr)
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with suppress(OSError):
        os.write(link, b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        os.read(link, 1)
    os.waitpid(pid, 0)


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
