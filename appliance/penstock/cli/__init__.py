"""The `penstock` command. It parses flags, calls the package's functions and prints.

A failure is one message and status 1. A signal unwinds like an error, so clean-up always runs.
"""

import io
import signal
import sys
from types import FrameType

import libvirt
import typer

from penstock import processes
from penstock.cli import fleet, pool, pool_disk, run, tools
from penstock.errors import PenstockError

app = typer.Typer(
    help="Serve QEMU/KVM guests from a polled storage target, and measure what they get.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(run.demo)
app.command()(run.run)
app.command()(run.report)
app.command()(tools.doctor)
app.command()(tools.image)
app.command()(tools.rpc)
app.add_typer(fleet.app, name="fleet")
app.add_typer(pool.app, name="pool")
app.add_typer(pool_disk.app, name="disk")


def _unwind(number: int, _frame: FrameType | None) -> None:
    # An impatient second signal must not cut the clean-up short.
    for each in processes.STOP_SIGNALS:
        signal.signal(each, lambda _number, _frame: None)
    raise SystemExit(128 + number)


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
    except (PenstockError, libvirt.libvirtError) as error:
        sys.exit(f"penstock: {error}")
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        sys.exit(f"penstock: {subject}{error.strerror or error}")
