"""The remote end: `penstock agent` runs operations for a command on another host.

Their changes are undone when that command disconnects or times out, unless it has called `keep`.
"""

import os
import pkgutil
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import metadata
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, validate_call

from penstock.errors import PenstockError
from penstock.ssh import wire
from penstock.util import processes

_TICK_S = 0.5
_OPERATIONS: set[Callable[..., Any]] = set()

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Held = TypeVar("_Held")


def operation(function: _Function) -> _Function:
    """Let another host call this function. It takes a `Session`, then JSON-compatible values."""
    _OPERATIONS.add(function)
    return function


class Session:
    """The state that lasts from one operation to the next."""

    def __init__(self, link: wire.Wire) -> None:
        self.uri: str | None = None
        """The libvirt URI that was part of the user's name for this host, if any."""
        self.undo = ExitStack()
        self.locks = ExitStack()
        """These are released when the session ends, after `undo` has run."""
        self.tick: Callable[[], None] = lambda: None
        """This runs twice a second between operations. If it fails, the agent ends."""
        self._link = link
        self._held: dict[type, object] = {}

    def progress(self, step: str) -> None:
        self._link.send(step=step)

    def hold(self, thing: _Held) -> _Held:
        """Store an object for later operations, which fetch it by its type with `held`."""
        self._held[type(thing)] = thing
        return thing

    def held(self, kind: type[_Held]) -> _Held:
        return cast(_Held, self._held[kind])


@operation
def keep(session: Session) -> None:
    """Let the changes made so far outlast the session."""
    session.undo.pop_all()


def serve() -> None:
    """Answer requests on stdin and stdout. The caller must make SIGTERM raise an exception."""
    link = wire.Wire(os.dup(0), os.dup(1))
    os.dup2(2, 1)  # Stray output must not be taken for an answer.
    session = Session(link)
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
    link.send(penstock=metadata.version("penstock"), protocol=wire.PROTOCOL)
    try:
        threading.Thread(target=_listen, args=(link, session, requests), daemon=True).start()
        while True:
            try:
                request = requests.get(timeout=_TICK_S)
            except queue.Empty:
                session.tick()
            else:
                link.send(**_answer(session, request))
    except PenstockError as error:
        link.send(ending=str(error))
    finally:
        with processes.uninterrupted(), session.locks:
            try:
                session.undo.close()
            except PenstockError as error:
                session.progress(f"Not all could be removed: {error}")


def _listen(link: wire.Wire, session: Session, requests: queue.SimpleQueue[dict[str, Any]]) -> None:
    def receive(message: dict[str, Any]) -> None:
        if "timeout_s" in message:
            link.timeout_s, session.uri = message["timeout_s"], message["uri"]
        else:
            requests.put(message)

    link.listen(receive)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    while True:  # The caller may be waiting for our clean-up, and must not time out.
        time.sleep(wire.HEARTBEAT_S)
        link.heartbeat()


def _answer(session: Session, request: dict[str, Any]) -> dict[str, object]:
    import libvirt

    name = str(request.get("call"))
    try:
        function = pkgutil.resolve_name(name) if name.startswith("penstock.") else None
    except (ImportError, AttributeError, ValueError):
        function = None
    if function is None or function not in _OPERATIONS:
        return {"error": f"its Penstock lacks {name}; install the same release on every host"}
    checked = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    try:
        return {"result": checked(session, *request["arguments"])}
    except (PenstockError, OSError, libvirt.libvirtError) as error:
        return {"error": str(error), "kind": getattr(error, "kind", None)}
