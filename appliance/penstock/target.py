"""A JSON-RPC client for the target, and functions that start and stop a `penstockd`.

Method names, parameters and results are SPDK's, so the client also drives an SPDK target.
"""

import errno
import json
import logging
import os
import re
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from penstock.errors import AlreadyExists, NoTarget, NotFound, PenstockError
from penstock.util import processes
from penstock.util.daemons import Daemon

DEFAULT_RPC_SOCKET = Path("/run/penstock/rpc.sock")
LOG_NAME = "penstockd.log"
MAX_SOCKET_PATH_BYTES = 107
# A change may wait for its turn, and then copy or free many clusters.
SLOW_CALL_TIMEOUT_S = 3600
_METHOD_NOT_FOUND = -32601
# The names of parameters that can hold a secret. Ceph's key is an entry of `config`.
_SECRET = re.compile(r"key|secret|psk|passw|token|^config(_param)?$", re.IGNORECASE)

_log = logging.getLogger(__name__)


class RpcError(PenstockError):
    """The target refused a call. `code` is a negated errno, or a code of JSON-RPC."""

    def __init__(self, method: str, code: int, message: str) -> None:
        super().__init__(f"{method}: {message}")
        self.method = method
        self.code = code
        self.message = message


class _RpcNotFound(RpcError, NotFound):
    pass


class _RpcAlreadyExists(RpcError, AlreadyExists):
    pass


# ENOENT is left out, because it means a missing file and not a missing object.
_ERRORS_BY_CODE = {-errno.ENODEV: _RpcNotFound, -errno.EEXIST: _RpcAlreadyExists}


@dataclass(frozen=True)
class Upgrade:
    """The result of an upgrade: the new process, and how long I/O paused."""

    pid: int
    version: str
    paused_us: int


@dataclass(frozen=True)
class Target:
    """A client. Each call makes its own connection, so threads may share one."""

    rpc_socket: Path = DEFAULT_RPC_SOCKET
    timeout_s: float = 60

    def call(self, method: str, /, **params: object) -> Any:
        """Call a method and return its result. Parameters that are None are left out."""
        return self.request(method, {k: v for k, v in params.items() if v is not None})

    def request(self, method: str, params: Mapping[str, object]) -> Any:
        """Call a method with exactly these parameters."""
        return self._exchange(method, [(method, params)])[0]

    def query(self, method: str, /, **params: object) -> Any:
        """`call` a method about pools, disks, snapshots or jobs.

        These word their errors for the user, so the error leaves out the method's name.
        """
        try:
            return self.call(method, **params)
        except RpcError as error:
            if error.code == _METHOD_NOT_FOUND:
                raise PenstockError(
                    f"the target on {self.rpc_socket} has no method {method}; "
                    "if it is an older penstockd, run `penstock upgrade`"
                ) from error
            error.args = (error.message,)
            raise

    def change(self, method: str, /, **params: object) -> Any:
        """Like `query`, for a change: it happens whole or not at all, and may take long."""
        return replace(self, timeout_s=SLOW_CALL_TIMEOUT_S).query(method, **params)

    def call_unexamined(self, method: str, /, **params: object) -> Any:
        """`call` a method that makes bdevs, and keep the target from opening pools found on them.

        Bytes that a guest wrote may look like a pool. This works with `penstockd`, not with SPDK.
        """
        calls: list[tuple[str, Mapping[str, object]]] = [
            ("bdev_set_options", {"bdev_auto_examine": False}),
            (method, {k: v for k, v in params.items() if v is not None}),
            ("bdev_wait_for_examine", {}),
        ]
        return self._exchange(method, calls)[1]

    def _exchange(
        self, method: str, calls: Sequence[tuple[str, Mapping[str, object]]]
    ) -> list[Any]:
        """Make calls on one connection, up to the first that fails."""
        check_socket_path(self.rpc_socket)
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(self.timeout_s)
                connection.connect(str(self.rpc_socket))
                return [_ask(connection, *call) for call in calls]
        except (FileNotFoundError, ConnectionRefusedError) as error:
            raise NoTarget(
                f"no target listens on {self.rpc_socket}; start penstockd, "
                "or name its socket with --rpc-socket"
            ) from error
        except OSError as error:
            raise PenstockError(
                f"{method}: no answer from {self.rpc_socket}: {error.strerror or error}"
            ) from error

    def bdevs(self) -> dict[str, dict[str, Any]]:
        """Every bdev, by name."""
        return {bdev["name"]: bdev for bdev in self.call("bdev_get_bdevs")}

    def controllers(self) -> dict[str, dict[str, Any]]:
        """Every vhost controller, by name."""
        return {entry["ctrlr"]: entry for entry in self.call("vhost_get_controllers")}

    def version(self) -> str:
        """The target's name and version, as it reports them."""
        return str(self.call("spdk_get_version")["version"])

    def upgrade(
        self,
        binary: Path | None = None,
        *,
        timeout_s: float | None = None,
        drain_timeout_s: float | None = None,
    ) -> Upgrade:
        """Hand everything to a new `penstockd`. If that fails, the old one goes on.

        `binary` defaults to the path that the target was started from. `drain_timeout_s` is how
        long the requests in flight may take.
        """
        total_s = self.timeout_s + (timeout_s or 0) + (drain_timeout_s or 0)
        done = replace(self, timeout_s=total_s).call(
            "penstock_upgrade",
            binary=binary and binary.absolute(),
            timeout_ms=timeout_s and round(timeout_s * 1000),
            drain_timeout_ms=drain_timeout_s and round(drain_timeout_s * 1000),
        )
        return Upgrade(done["pid"], done["version"], done["paused_us"])

    def daemon(self) -> Daemon | None:
        """The process that answers on the socket, if any. An upgrade changes it."""
        try:
            current = Daemon.of(self.call("framework_get_reactors")["pid"])
        except PenstockError as error:
            if isinstance(error.__cause__, FileNotFoundError | ConnectionError):
                return None
            raise
        return current if current.is_running() else None

    def stop(self) -> None:
        """Stop whichever process answers on the socket, and any that it hands over to meanwhile."""
        with processes.uninterrupted():
            while current := self.daemon():
                current.stop()


def _ask(connection: socket.socket, method: str, params: Mapping[str, object]) -> Any:
    request: dict[str, object] = {"jsonrpc": "2.0", "id": 1, "method": method}
    if params:
        request["params"] = params
    if _log.isEnabledFor(logging.DEBUG):
        _log.debug("rpc: %s %s", method, json.dumps(_without_secrets(params), default=os.fspath))
    connection.sendall(json.dumps(request, default=os.fspath).encode())
    reply = _read_reply(connection)
    if "error" in reply:
        code, message = reply["error"]["code"], reply["error"]["message"]
        raise _ERRORS_BY_CODE.get(code, RpcError)(method, code, message)
    return reply["result"]


def _without_secrets(value: object) -> object:
    if isinstance(value, Mapping):
        return {k: "***" if _SECRET.search(k) else _without_secrets(v) for k, v in value.items()}
    return [_without_secrets(each) for each in value] if isinstance(value, list) else value


def _read_reply(connection: socket.socket) -> Any:
    # A reply carries no length, so it is complete when it parses.
    received = bytearray()
    while chunk := connection.recv(1 << 20):
        received += chunk
        try:
            return json.loads(received)
        except ValueError:
            continue
    raise ConnectionError("the connection was closed")


def find_rpc_socket() -> Path:
    """The host's usual socket if we may use it, or else that of a `penstockd` of our own."""
    if os.access(DEFAULT_RPC_SOCKET, os.W_OK):
        return DEFAULT_RPC_SOCKET
    # These are the folders that `penstockd` falls back to, in its order.
    runtime, temporary = os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR") or "/tmp"
    folders = [Path(runtime, "penstock")] if runtime else []
    for folder in (*folders, Path(temporary, f"penstock-{os.geteuid()}")):
        # Another user could have made the folder, to pose as our target.
        is_ours = os.path.lexists(folder) and folder.lstat().st_uid == os.geteuid()
        if is_ours and processes.accepts_connections(folder / DEFAULT_RPC_SOCKET.name):
            return folder / DEFAULT_RPC_SOCKET.name
    return DEFAULT_RPC_SOCKET


def check_socket_path(path: Path) -> None:
    """Refuse a path that does not fit in a Unix socket address."""
    length = len(os.fsencode(path))
    if length > MAX_SOCKET_PATH_BYTES:
        raise PenstockError(
            f"socket path {path} is {length} bytes long and the most is "
            f"{MAX_SOCKET_PATH_BYTES}; choose a shorter folder"
        )


@dataclass(frozen=True)
class RunningTarget:
    """A `penstockd` that we started. `process` is the original one, which ends at an upgrade."""

    client: Target
    process: subprocess.Popen[bytes]
    socket_dir: Path
    log: Path

    @property
    def pid(self) -> int:
        """The id of the process that serves now."""
        return int(self.client.call("framework_get_reactors")["pid"])

    def stop(self) -> None:
        """Stop it, upgraded or not."""
        with processes.uninterrupted():
            processes.stop(self.process)
            # A process that was upgraded exits with status 0. After any other exit, whatever
            # answers on the socket is not ours to stop.
            if self.process.returncode == 0:
                self.client.stop()


def start_target(
    folder: Path,
    *,
    cores: Sequence[int] | None = None,
    hugepages: bool = False,
    memory_mib: int | None = None,
    config: Path | None = None,
    extra_args: Sequence[str] = (),
) -> RunningTarget:
    """Start `penstockd` with its sockets and log in `folder`. The caller must stop it.

    `cores` defaults to the first core that we may use. With `hugepages` the target uses the
    host's free hugepages, if there are any.
    """
    rpc_socket, socket_dir, log = folder / "rpc.sock", folder / "vhost", folder / LOG_NAME
    check_socket_path(rpc_socket)
    core_list = ",".join(map(str, cores or [min(os.sched_getaffinity(0))]))
    command: list[str | Path] = [processes.find_own_program("penstockd")]
    command += ["-m", f"[{core_list}]", "-r", rpc_socket, "-S", socket_dir, *extra_args]
    if not hugepages:
        command.append("--no-huge")
    if memory_mib is not None:
        command += ["-s", str(memory_mib)]
    if config is not None:
        command += ["-c", config]
    socket_dir.mkdir(parents=True, exist_ok=True)
    socket_dir.chmod(0o755)
    process = processes.start_server(command, log, rpc_socket)
    return RunningTarget(Target(rpc_socket), process, socket_dir, log)


@contextmanager
def running_target(folder: Path, **options: Any) -> Iterator[RunningTarget]:
    """`start_target`, with the same options, for the length of the block."""
    target = start_target(folder, **options)
    try:
        yield target
    finally:
        target.stop()
