"""The local end: an SSH connection to each host, with `penstock agent` at its remote end.

The remote command line is fixed. All else is sent as JSON, so no shell ever reads a user's text.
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

from penstock.errors import AlreadyExists, NoTarget, NotFound, PenstockError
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
_DEFAULT_TIMEOUT, _MIN_TIMEOUT_S = "60s", 5
_STATUS_NOT_FOUND, _STATUS_USAGE = 127, 2
_ERROR_KINDS = {error.kind: error for error in (NotFound, AlreadyExists, NoTarget)}

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class HostLost(PenstockError):
    """A host could not be reached, or has dropped out."""


class Host:
    """The connection to one host's agent. Its local files are named after `stem`."""

    def __init__(self, name: HostName, stem: Path, progress: Progress) -> None:
        self.name, self.label = name, name.label
        self.lost: str | None = None
        """Why the connection has ended, or None while it lasts."""
        self._stem, self._progress, self._timeout_s = stem, progress, _timeout_s()
        self._log, self._control = stem.with_suffix(".log"), f"./{stem.name}.ctl"
        self._answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._has_answered = self._closing = self._agent_died = False
        command = self._command()
        (agent_stdin, writing), (reading, agent_stdout) = os.pipe(), os.pipe()
        with self._log.open("wb") as log:
            # ssh gets its own session, so that after Ctrl-C we can still watch the clean-up.
            self._process = processes.start(
                command,
                stdin=agent_stdin,
                stdout=agent_stdout,
                stderr=log,
                cwd=stem.parent if name.ssh_arguments else None,
                start_new_session=True,
            )
        os.close(agent_stdin)
        os.close(agent_stdout)
        self._wire = wire.Wire(reading, writing)
        self._wire.send(timeout_s=self._timeout_s, uri=name.uri)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def check_release(self) -> None:
        """Wait for the agent's first message, and refuse another release than ours."""
        hello = self._next()
        theirs, ours = str(hello.get("penstock")), metadata.version("penstock")
        if theirs == ours:  # Builds with the same version can still differ in their protocol.
            theirs += f" with agent protocol {hello.get('protocol')}"
            ours += f" with agent protocol {wire.PROTOCOL}"
        if theirs != ours:
            raise PenstockError(
                f"{self.label} has Penstock {theirs} and this host has {ours}; "
                "install the same release on every host"
            )

    def start(
        self,
        operation: Callable[Concatenate[Session, _Arguments], _Result],
        /,
        *arguments: _Arguments.args,
        **by_name: _Arguments.kwargs,
    ) -> Callable[[], _Result]:
        """Start an operation on the host. The function that is returned waits for its result."""
        assert not by_name
        self._wire.send(call=f"{operation.__module__}:{operation.__name__}", arguments=arguments)

        def finish() -> _Result:
            if "error" in (answer := self._next()):
                kind = _ERROR_KINDS.get(answer.get("kind", ""), PenstockError)
                raise kind(f"{self.label}: {answer['error']}")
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
        """Run an operation on the host, and return its result."""
        return self.start(operation, *arguments, **by_name)()

    def check_alive(self) -> None:
        if self.lost:
            raise HostLost(self.lost)

    def reach(self, remote_sockets: Sequence[Path]) -> list[Path]:
        """Forward local Unix sockets, which only this user can open, to those of the host."""
        if not self.name.ssh_arguments:
            return list(remote_sockets)
        local_sockets = [Path(f"{self._stem}-{next(self._numbers)}") for _ in remote_sockets]
        command = [*_ssh(), "-S", self._control, "-O", "forward"]
        for local, remote in zip(local_sockets, remote_sockets, strict=True):
            check_socket_path(local)
            command += ["-L", f"./{local.name}:[{remote}]"]
        done = processes.capture([*command, *self.name.ssh_arguments], cwd=self._stem.parent)
        if done.returncode:
            self.check_alive()
            raise PenstockError(f"cannot forward to {self.label}:\n{processes.tail(done.stderr)}")
        return local_sockets

    def hang_up(self) -> None:
        """Tell the agent to undo its changes and exit."""
        self._closing = True
        self._wire.hang_up()

    def wait(self) -> None:
        """Wait, after `hang_up`, until the agent has exited."""
        self._listener.join()
        if self._agent_died:
            self._agent_died = False
            # The agent was killed. A new one undoes its changes as it starts.
            again = Host(self.name, Path(f"{self._stem}-again"), silent)
            again.hang_up()
            again.wait()

    def _command(self) -> list[str | Path]:
        if not self.name.ssh_arguments:
            return [processes.find_own_program("penstock"), "agent"]
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        master = ["-T", "-M", "-S", self._control]
        return [*_ssh(), *options, *master, *self.name.ssh_arguments, "penstock agent"]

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
            self._has_answered, self._wire.timeout_s = True, self._timeout_s
            self._answers.put(message)

    def _listen(self) -> None:
        hung_up = self._wire.listen(self._receive)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 if hung_up else 0)
        status = self._process.returncode
        self._agent_died = hung_up and self._has_answered and not (self.lost or self._closing)
        self.lost = self.lost or self._describe_loss(hung_up, status)
        if self._has_answered and not (self._closing and hung_up):
            self._progress(self.lost[0].upper() + self.lost[1:])
        # Ending ssh closes its forwarded connections, so nothing keeps waiting for this host.
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        if self.name.ssh_arguments:
            self._process.kill()
            self._process.wait()
        self._answers.put({})

    def _describe_loss(self, hung_up: bool, status: int | None) -> str:
        if not hung_up:
            return f"host {self.label} dropped out: it was silent for {self._wire.timeout_s:g} s"
        log_tail = processes.tail_of_file(self._log, 5)
        if self._has_answered:
            words = "" if log_tail.strip() == "(empty)" else f":\n{log_tail}"
            return f"host {self.label} dropped out: the connection ended{words}"
        if status in (_STATUS_NOT_FOUND, _STATUS_USAGE):
            return (
                f"{self.label} cannot run `penstock agent`; install this release of Penstock "
                f"there, in the PATH that SSH gives a command:\n{log_tail}"
            )
        return f"cannot reach {self.label}; SSH must get in without asking anything:\n{log_tail}"


def gather(started: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """Wait for operations that were started in parallel. The first failure is raised."""
    return [finish() for finish in started]


@contextmanager
def connected(texts: Sequence[str], progress: Progress = silent) -> Iterator[list[Host]]:
    """Start an agent on each host. After the block, each undoes what it was not told to keep."""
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
                host.check_release()
            yield hosts
        finally:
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
    return max(seconds, _MIN_TIMEOUT_S)
