"""The near end: an SSH connection to each host, with `penstock agent` at its far end.

The remote command line is fixed. All else travels as JSON, so no shell ever reads a user's text.
"""

import itertools
import os
import queue
import shlex
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter, ValidationError

from penstock.errors import PenstockError
from penstock.host import workspace
from penstock.ssh import wire
from penstock.ssh.agent import Session
from penstock.target import check_socket_path
from penstock.util import host_names, processes, units
from penstock.util.host_names import HostName
from penstock.util.progress import Progress, silent

_SSH_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=30",
    "ControlPersist=no",
    "ForwardAgent=no",
    "RemoteCommand=none",
)
_DEFAULT_TIMEOUT, _LEAST_TIMEOUT_S = "60s", 5
_NOT_FOUND, _USAGE = 127, 2

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class HostLost(PenstockError):
    """A host could not be reached, or has dropped out."""


class Host:
    """A running agent. Its files on this side are named after `stem`."""

    def __init__(self, name: HostName, stem: Path, progress: Progress) -> None:
        self.name, self.label = name, name.label
        self.lost: str | None = None
        """Why it is gone, once it is."""
        self._stem, self._progress, self._timeout_s = stem, progress, _timeout_s()
        self._log, self._control = stem.with_suffix(".log"), f"./{stem.name}.ctl"
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._greeted = self._leaving = self._vanished = False
        command = self._command()
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        with self._log.open("wb") as log:
            # A session of its own: Ctrl-C must not cut the line that the clean-up is watched on.
            self._process = subprocess.Popen(
                command,
                stdin=theirs_in,
                stdout=theirs_out,
                stderr=log,
                cwd=stem.parent if name.ssh_arguments else None,
                start_new_session=True,
            )
        os.close(theirs_in)
        os.close(theirs_out)
        self._wire = wire.Wire(ours_in, ours_out)
        self._wire.send(timeout_s=self._timeout_s, uri=name.uri)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def greet(self) -> None:
        """Wait for the agent, and refuse another release than ours."""
        hello, ours = self._next(), metadata.version("penstock")
        if (hello.get("penstock"), hello.get("protocol")) != (ours, wire.PROTOCOL):
            raise PenstockError(
                f"{self.label} has Penstock {hello.get('penstock')} and this host has {ours}; "
                "install the same release on every host"
            )

    def start(
        self,
        operation: Callable[Concatenate[Session, _Arguments], _Result],
        /,
        *arguments: _Arguments.args,
        **by_name: _Arguments.kwargs,
    ) -> Callable[[], _Result]:
        """Begin an operation there. The function that is returned waits for its result."""
        assert not by_name
        self._wire.send(call=f"{operation.__module__}:{operation.__name__}", arguments=arguments)

        def finish() -> _Result:
            if "error" in (answer := self._next()):
                raise PenstockError(f"{self.label}: {answer['error']}")
            adapter: TypeAdapter[_Result] = TypeAdapter(get_type_hints(operation)["return"])
            try:
                return adapter.validate_python(answer.get("result"))
            except ValidationError as error:
                raise PenstockError(
                    f"{self.label} gave a malformed answer to {operation.__name__}; "
                    "install the same release on every host"
                ) from error

        return finish

    def call(
        self,
        operation: Callable[Concatenate[Session, _Arguments], _Result],
        /,
        *arguments: _Arguments.args,
        **by_name: _Arguments.kwargs,
    ) -> _Result:
        """Run an operation there."""
        return self.start(operation, *arguments, **by_name)()

    def check_alive(self) -> None:
        if self.lost:
            raise HostLost(self.lost)

    def reach(self, places: Sequence[Path]) -> list[Path]:
        """A way to each of these Unix sockets of its own, which only we can use."""
        if not self.name.ssh_arguments:
            return list(places)
        ends = [Path(f"{self._stem}-{next(self._numbers)}") for _ in places]
        forwards = []
        for end, place in zip(ends, places, strict=True):
            check_socket_path(end)
            forwards.append(f"./{end.name}:[{place}]")
        self._forward(forwards)
        return ends

    def hang_up(self) -> None:
        """Tell it to undo what it has made, and to end."""
        self._leaving = True
        self._wire.hang_up()

    def wait(self) -> None:
        """Call this after `hang_up`."""
        self._listener.join()
        if self._vanished:
            self._vanished = False
            # If the agent itself was killed, the next one removes what it left as it starts.
            again = Host(self.name, Path(f"{self._stem}-again"), silent)
            again.hang_up()
            again.wait()

    def _command(self) -> list[str | Path]:
        if not self.name.ssh_arguments:
            return [processes.find_own_program("penstock"), "agent"]
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        master = ["-T", "-M", "-S", self._control]
        return [*_ssh(), *options, *master, *self.name.ssh_arguments, "penstock agent"]

    def _forward(self, forwards: Sequence[str]) -> None:
        words = [word for forward in forwards for word in ("-L", forward)]
        done = subprocess.run(
            [*_ssh(), "-S", self._control, "-O", "forward", *words, *self.name.ssh_arguments],
            cwd=self._stem.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            self.check_alive()
            raise PenstockError(f"cannot forward to {self.label}:\n{processes.tail(done.stderr)}")

    def _next(self) -> dict[str, Any]:
        if not (answer := self._answers.get()):
            self._answers.put(answer)
            raise HostLost(self.lost)
        return answer

    def _receive(self, message: dict[str, Any]) -> None:
        if "step" in message:
            self._progress(f"{self.label}: {message['step']}")
        elif "ending" in message:
            self.lost = f"host {self.label} dropped out: {message['ending']}"
        else:
            self._greeted, self._wire.timeout_s = True, self._timeout_s
            self._answers.put(message)

    def _listen(self) -> None:
        hung_up = self._wire.listen(self._receive)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if hung_up else 0)
        status = self._process.returncode
        self._vanished = hung_up and self._greeted and not (self.lost or self._leaving)
        self.lost = self.lost or self._cause(hung_up, status)
        if self._greeted and not (self._leaving and hung_up):
            self._progress(self.lost[0].upper() + self.lost[1:])
        # Its forwarded connections end with it, so nothing is left waiting for this host.
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if self.name.ssh_arguments:
            self._process.kill()
            self._process.wait()
        self._answers.put({})

    def _cause(self, hung_up: bool, status: int | None) -> str:
        if not hung_up:
            return f"host {self.label} dropped out: it was silent for {self._wire.timeout_s:g} s"
        said = processes.tail_of_file(self._log, 5)
        if self._greeted:
            words = "" if said.strip() == "(empty)" else f":\n{said}"
            return f"host {self.label} dropped out: the connection ended{words}"
        if status in (_NOT_FOUND, _USAGE):
            return (
                f"{self.label} cannot run `penstock agent`; install this release of Penstock "
                f"there, in the PATH that SSH gives a command:\n{said}"
            )
        return f"cannot reach {self.label}; SSH must get in without asking anything:\n{said}"


def gather(started: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """The results of operations that were begun side by side. The first failure is raised."""
    return [finish() for finish in started]


@contextmanager
def connected(texts: Sequence[str], progress: Progress = silent) -> Iterator[list[Host]]:
    """An agent on each host. When the block ends, each has undone what it was not told to keep."""
    try:
        parsed = host_names.parse_all(texts)
    except ValueError as error:
        raise PenstockError(str(error)) from error
    hosts: list[Host] = []
    with workspace.opened() as space:
        try:
            for index, name in enumerate(parsed):
                with processes.uninterrupted():
                    hosts.append(Host(name, space.folder / f"h{index}", progress))
            for host in hosts:
                host.greet()
            yield hosts
        finally:
            dismiss(hosts)


def dismiss(hosts: Sequence[Host]) -> None:
    """End the agents, and wait until they have cleaned up."""
    with processes.uninterrupted():
        for host in hosts:
            host.hang_up()
        for host in hosts:
            host.wait()


def _ssh() -> list[str | Path]:
    try:
        program, *flags = shlex.split(os.environ.get("PENSTOCK_SSH") or "ssh")
    except ValueError as error:
        raise PenstockError(f"$PENSTOCK_SSH is not a command line: {error}") from error
    return [processes.require_program(program), *flags]


def _timeout_s() -> int:
    try:
        seconds = units.parse_duration(os.environ.get("PENSTOCK_HOST_TIMEOUT") or _DEFAULT_TIMEOUT)
    except ValueError as error:
        raise PenstockError(f"$PENSTOCK_HOST_TIMEOUT: {error}") from error
    return max(seconds, _LEAST_TIMEOUT_S)
