"""Child processes: finding programs, running them to the end, and keeping daemons.

Every outside command starts here, so that --verbose logs it. Arguments are always passed as a
list, never through a shell.
"""

import logging
import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from penstock.errors import PenstockError
from penstock.util.waiting import wait_until

Command = Sequence[str | Path]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_log = logging.getLogger(__name__)


def find_program(name: str) -> Path | None:
    """Look in PATH, then in the sbin folders that an ordinary user's PATH leaves out."""
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    return Path(found) if found else None


def require_program(name: str) -> Path:
    """Like `find_program`, but a missing program is an error."""
    if found := find_program(name):
        return found
    raise PenstockError(f"{name} is not installed; `penstock doctor` prints how to install it")


def find_own_program(name: str) -> Path:
    """Find `penstockd` or `penstock-perf`.

    The order is $PENSTOCKD (or $PENSTOCK_PERF), the folder of the running command, the
    checkout's build/bin, then PATH.
    """
    variable = name.upper().replace("-", "_")
    if chosen := os.environ.get(variable):
        if found := shutil.which(chosen):
            return Path(found).absolute()
        raise PenstockError(f"${variable} is {chosen}, which is not an executable file")
    checkout = Path(__file__).resolve().parents[3]
    for folder in (Path(sys.argv[0]).absolute().parent, checkout / "build" / "bin"):
        if found := shutil.which(folder / name):
            return Path(found)
    if installed := find_program(name):
        return installed
    raise PenstockError(f"{name} was not found; run `make build`, or set ${variable} to its path")


def tail(text: str, lines: int = 15) -> str:
    """The last lines of some output, indented to sit under an error message."""
    kept = [line.rstrip() for line in text.splitlines() if line.strip()][-lines:]
    return "\n".join(f"    {line}" for line in kept) or "    (empty)"


def tail_of_file(path: Path, lines: int = 15) -> str:
    """`tail` of a log file, or the reason why it cannot be read."""
    try:
        return tail(path.read_text(errors="replace"), lines)
    except OSError as error:
        return f"    ({path}: {error.strerror})"


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM until the block ends, so that clean-up is never half done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _frame: pending.append(number))
        for number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if pending:
            signal.raise_signal(pending[0])


def stop(process: subprocess.Popen[bytes], grace_s: float = 30) -> None:
    """Ask a child's process group to end, and kill it if the child has not ended in time."""
    with uninterrupted():
        if process.poll() is not None:
            return
        os.killpg(process.pid, signal.SIGTERM)
        try:
            process.wait(grace_s)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def start(command: Command, **options: Any) -> subprocess.Popen[Any]:
    """`subprocess.Popen`, logged. Unless `options` say otherwise, the child has no input."""
    _log.debug("run: %s", shlex.join(map(str, command)))
    return subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, **options})


def capture(command: Command, **options: Any) -> subprocess.CompletedProcess[str]:
    """`subprocess.run`, logged. It collects the output as text, and returns any status."""
    _log.debug("run: %s", shlex.join(map(str, command)))
    options = {"stdin": subprocess.DEVNULL, "text": True, "errors": "replace", **options}
    return subprocess.run(command, capture_output=True, check=False, **options)


def start_module(module: str, *arguments: str | Path, **options: Any) -> subprocess.Popen[bytes]:
    """Run one of our modules as a helper, which cleans up once its input is closed.

    Its own session keeps it alive when our whole process group is killed.
    """
    return start(
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        # The .deb keeps the package in a folder that Python does not search by itself.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        **options,
    )


def spawn(
    command: Command,
    log: Path,
    *,
    user: pwd.struct_passwd | None = None,
    groups: Sequence[int] = (),
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start a process with its output appended to `log`. The caller must stop it.

    It gets a session of its own, so that Ctrl-C reaches only us and we can stop things in order.
    """
    if user:
        options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}
    with log.open("ab") as output:
        return start(command, stdout=output, stderr=output, start_new_session=True, **options)


@contextmanager
def background(
    command: Command, log: Path, *, grace_s: float = 30, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """`spawn` a process for the length of the block."""
    process = spawn(command, log, **options)
    try:
        yield process
    finally:
        stop(process, grace_s)


def start_server(
    command: Command, log: Path, listens_on: Path, *, timeout_s: float = 60, **options: Any
) -> subprocess.Popen[bytes]:
    """`spawn` a server, and wait until its Unix socket accepts connections."""
    process = spawn(command, log, **options)
    try:
        await_ready(process, lambda: accepts_connections(listens_on), log, timeout_s)
    except BaseException:
        stop(process)
        raise
    return process


def await_ready(
    process: subprocess.Popen[bytes], is_ready: Callable[[], object], log: Path, timeout_s: float
) -> None:
    """Wait until a child is ready. If it ends first or takes too long, the error quotes its log."""

    def outcome() -> str | None:
        return "ready" if is_ready() else None if process.poll() is None else "ended"

    if wait_until(outcome, timeout_s, interval_s=0.02) != "ready":
        program = Path(cast(Command, process.args)[0]).name
        raise PenstockError(f"{program} did not start:\n{tail_of_file(log)}")


def accepts_connections(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def run(program: str, *arguments: str | Path) -> str:
    """Run a host tool and return its output. If it fails, the error quotes its last lines."""
    done = capture([require_program(program), *arguments])
    if done.returncode != 0:
        raise PenstockError(
            f"{program} failed with status {done.returncode}:\n{tail(done.stderr or done.stdout)}"
        )
    return done.stdout


def add_acl(path: Path, *entries: str) -> None:
    """Add entries such as "user:1000:rw" to a file's access control list."""
    run("setfacl", "-m", ",".join(entries), path)


def load_module(name: str, *options: str) -> None:
    if not Path("/sys/module", name).exists():
        run("modprobe", name, *options)


def has_module(name: str) -> bool:
    """Whether a kernel module is loaded, or could be."""
    try:
        load_module(name, "--dry-run")
    except PenstockError:
        return False
    return True
