"""The `penstock` command. It parses flags, calls the package's functions and prints.

A failure is one message and status 1. A signal unwinds like an error, so clean-up always runs.
"""

import io
import signal
import sys
from types import FrameType
from typing import NoReturn

import typer

from penstock.cli import leftovers
from penstock.cli.lazy import LazyGroup
from penstock.errors import PenstockError
from penstock.util import processes

_COMMANDS = {
    "demo": ("run:demo", "Boot four guests and show that their IOPS limits hold."),
    "run": ("run:run", "Run a test plan on a fleet of its own, and report."),
    "report": ("report:report", "Report on a saved run again, or compare two."),
    "top": ("top:top", "Watch the target's pools, disks, VMs, reactors, latency and throttling."),
    "metrics": ("metrics:metrics", "Print the target's Prometheus metrics, or serve them."),
    "bench": ("bench:bench", "Compare the target's speed on one core with SPDK's, on this host."),
    "doctor": (
        "tools:doctor",
        "Check this host and its target, and print the fix for each problem.",
    ),
    "image": ("tools:image", "Build the guest image if need be, and print its folder."),
    "rpc": ("tools:rpc", "Call one of the target's methods and print the result."),
    "appliance": ("appliance:app", "The appliance image's user data and state."),
    "upgrade": ("upgrade:upgrade", "Replace the running target, and keep its guests connected."),
    "agent": ("agent:agent", "Work for a penstock command on another host, which starts this."),
    "fleet": ("fleet:app", "Guests that stay up, each with a disk from the target."),
    "nvme": ("nvme:app", "The host's NVMe drives, and handing them to the target."),
    "pool": ("pool:app", "Pools, for thin disks, snapshots and clones."),
    "job": ("job:app", "The target's imports, exports and cleanups."),
    "limit": ("limit:app", "Limits in a guest, in the target and on the host."),
    "disk": ("shared_disk:app", "Disks of a running target, for any libvirt domain."),
}


class _Commands(LazyGroup):
    package, table = __name__, _COMMANDS


app = typer.Typer(
    cls=_Commands,
    help="Serve QEMU/KVM guests from a polled storage target, and measure what they get.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _before_any_command() -> None:
    leftovers.sweep(lambda step: print(step, file=sys.stderr))


def _unwind(number: int, _frame: FrameType | None) -> None:
    # An impatient second signal must not cut the clean-up short.
    for each in processes.STOP_SIGNALS:
        signal.signal(each, lambda _number, _frame: None)
    raise SystemExit(128 + number)


def _expected_errors() -> tuple[type[Exception], ...]:
    libvirt = sys.modules.get("libvirt")
    return (PenstockError, libvirt.libvirtError) if libvirt else (PenstockError,)


def _fail(message: str) -> NoReturn:
    from penstock.cli.output import printable

    # A message may quote a domain's name, a path or a log, and the terminal must not obey those.
    sys.exit("penstock: " + "\n".join(map(printable, message.expandtabs().split("\n"))))


def main() -> None:
    """The entry point."""
    for number in processes.STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, _unwind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For locales without "µ".
    try:
        app()
    except _expected_errors() as error:
        _fail(str(error))
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        _fail(f"{subject}{error.strerror or error}")
