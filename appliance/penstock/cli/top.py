"""`penstock top`."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.monitor import activity, readings
from penstock.monitor import top as screens
from penstock.monitor.activity import Activity
from penstock.monitor.top import Order
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.vm import disk_owners, fleet_state

_ORDER_OF_KEY = {order.value[0].encode(): order for order in Order}


class _Watcher:
    """Remembers the last reading, and asks for the disks' VMs only when a connection changes."""

    def __init__(self, target: Target, uri: str | None) -> None:
        self._target, self._uri = target, uri
        self._last = readings.take(target)
        self._connected: set[str] = set()
        self._vms: dict[str, str] = {}

    def look(self) -> Activity:
        old, self._last = self._last, readings.take(self._target)
        disks = [each.disk for each in self._last.disks]
        if (connected := {disk.name for disk in disks if disk.connected}) != self._connected:
            self._vms = disk_owners.find(self._target.rpc_socket, disks, self._uri)
            self._connected = connected
        if seen := activity.between(old, self._last, self._vms):
            return seen
        raise PenstockError("the target has just been restarted or upgraded; try again")


def top(
    interval: Annotated[
        float, typer.Option("--interval", "-d", min=0.1, max=3600, help="Seconds between readings.")
    ] = 1,
    sort: Annotated[Order, typer.Option(help="What to sort the disks by.")] = Order.IOPS,
    once: Annotated[bool, typer.Option("--once", help="Print one interval, and end.")] = False,
    fleet: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Watch this fleet's target."),
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
    connect: options.Connect = None,
    json: options.Json = False,
) -> None:
    """Watch the target's pools, disks, VMs, reactors, latency and throttling."""
    target = Target(fleet_state.load(fleet).rpc_socket if fleet else rpc_socket, timeout_s=10)
    _check_for_fleets(target.rpc_socket)
    watcher = _Watcher(target, connect)
    if not (once or json) and sys.stdin.isatty() and sys.stdout.isatty():
        _watch(watcher, interval, sort)
        return
    time.sleep(interval)
    if json:
        output.print_json(watcher.look())
    else:
        console = Console(width=None if sys.stdout.isatty() else 1000)
        console.print(screens.screen(watcher.look(), sort, console.width))


def _check_for_fleets(rpc_socket: Path) -> None:
    if not os.path.lexists(rpc_socket) and (names := ", ".join(fleet_state.load_all())):
        raise PenstockError(
            f"no target listens on {rpc_socket}; name a socket with --rpc-socket, or with --fleet "
            f"one of these that runs on penstockd: {names}"
        )


def _watch(watcher: _Watcher, interval_s: float, order: Order) -> None:
    console = Console()
    seen: Activity | Text = Text("Reading...")
    due = time.monotonic() + min(interval_s, 1)
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            view: RenderableType = (
                seen if isinstance(seen, Text) else screens.screen(seen, order, *console.size)
            )
            live.update(view, refresh=True)
            if select.select([sys.stdin], [], [], max(due - time.monotonic(), 0))[0]:
                if (key := os.read(sys.stdin.fileno(), 1).lower()) in (b"q", b""):
                    return
                order = _ORDER_OF_KEY.get(key, order)
                continue
            try:
                seen = watcher.look()
            except PenstockError as error:
                seen = Text(f"{error}\nStill watching. (q)uit.", "red")
            due = time.monotonic() + interval_s


@contextmanager
def _single_keys() -> Iterator[None]:
    saved = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
