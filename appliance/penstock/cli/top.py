"""`penstock top`: the live screen and its keys, or one interval for a script."""

import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from penstock.cli import options, output
from penstock.cli.options import option
from penstock.errors import NoTarget, PenstockError
from penstock.monitor import activity, readings
from penstock.monitor.activity import Activity
from penstock.monitor.top import Order, screen
from penstock.target import Target
from penstock.vm import disk_owners, fleet_state

_ORDER_OF_KEY = {order.value[0].encode(): order for order in Order}


class _Watcher:
    """Remembers the last reading, and asks for the disks' VMs only when a connection changes."""

    def __init__(self, target: Target, uri: str | None) -> None:
        self._target, self._uri = target, uri
        self._last = readings.take(target)
        self._connected: set[str] = set()
        self._vms: dict[str, str] = {}

    def read_activity(self) -> Activity:
        old, self._last = self._last, readings.take(self._target)
        disks = [each.disk for each in self._last.disks]
        if (connected := {disk.name for disk in disks if disk.connected}) != self._connected:
            self._vms = disk_owners.find(self._target.rpc_socket, disks, self._uri)
            self._connected = connected
        if latest := activity.between(old, self._last, self._vms):
            return latest
        raise PenstockError("the target has just been restarted or upgraded; try again")


def top(
    interval: float = option(
        "--interval -d SECONDS", "The time between two readings.", 1, min=0.1, max=3600
    ),
    sort: Order = option(
        "--sort", "The order of the disks. Press i, l, t or n to change it.", "iops"
    ),
    once: bool = option("--once", "Print one interval and exit, as without a terminal.", False),
    fleet: str | None = option("--fleet NAME", "Watch this fleet's target."),
    target: Target = options.TARGET,
    connect: options.Connect = None,
) -> None:
    target = Target((fleet_state.load(fleet) if fleet else target).rpc_socket, timeout_s=10)
    _check_for_fleets(target.rpc_socket)
    watcher = _Watcher(target, connect)
    if not (once or output.as_json) and sys.stdin.isatty() and sys.stdout.isatty():
        _watch(watcher, interval, sort)
        return
    time.sleep(interval)
    if output.as_json:
        output.print_json(watcher.read_activity())
    else:
        console = Console(width=None if sys.stdout.isatty() else 1000)
        console.print(screen(watcher.read_activity(), sort, console.width))


def _check_for_fleets(rpc_socket: Path) -> None:
    if not os.path.lexists(rpc_socket) and (names := ", ".join(fleet_state.load_all())):
        raise NoTarget(
            f"no target listens on {rpc_socket}; name a socket with --rpc-socket, or with --fleet "
            f"one of these that runs on penstockd: {names}"
        )


def _watch(watcher: _Watcher, interval_s: float, order: Order) -> None:
    console = Console()
    latest: Activity | Text = Text("Reading...")
    due = time.monotonic() + min(interval_s, 1)
    with _unbuffered_input(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            view: RenderableType = (
                latest if isinstance(latest, Text) else screen(latest, order, *console.size)
            )
            live.update(view, refresh=True)
            if select.select([sys.stdin], [], [], max(due - time.monotonic(), 0))[0]:
                if (key := os.read(sys.stdin.fileno(), 1).lower()) in (b"q", b""):
                    return
                order = _ORDER_OF_KEY.get(key, order)
                continue
            try:
                latest = watcher.read_activity()
            except PenstockError as error:
                latest = Text(output.printable_lines(f"{error}\nStill watching. (q)uit."), "red")
            due = time.monotonic() + interval_s


@contextmanager
def _unbuffered_input() -> Iterator[None]:
    saved = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)
