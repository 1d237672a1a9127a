"""The `penstock` command. It parses flags, calls the package's functions and prints.

A failure is one message and the exit status of its kind. A signal unwinds the stack like an error,
so clean-up always runs.
"""

import io
import itertools
import logging
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import typer

from penstock.cli import output
from penstock.cli.commands import LazyGroup
from penstock.cli.options import option
from penstock.errors import PenstockError
from penstock.util import paths, processes
from penstock.util.progress import Progress

app = typer.Typer(
    cls=LazyGroup,
    help="Serve QEMU/KVM guests from a polled storage target, and measure what they get.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class _LogFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return output.printable(f"[{record.relativeCreated / 1000:.3f}] {record.getMessage()}")


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib import metadata

        print(f"penstock {metadata.version('penstock')}")
        raise typer.Exit


def _sweep_leftovers(progress: Progress) -> None:
    """Undo what killed commands left. A failure here does not stop the current command."""
    # Each of these modules is slow to load, and most commands need none of them.
    folder = paths.state_dir_name()
    with suppress(PenstockError, OSError):
        if any(folder.glob("*/fleet.json")):
            from penstock.vm import fleet_state

            owners = [state.owner for state in fleet_state.load_all().values()]
            if any(owner and not owner.is_running() for owner in owners):
                from penstock.fleets import lifecycle

                lifecycle.sweep(progress)
        if any(folder.glob(".bdev-*/run.json")):
            from penstock.host import workspace

            workspace.sweep(progress)
        if any(folder.glob(".domains-*/run.json")):
            from penstock.fleets.existing_undo import ExistingRun

            ExistingRun.sweep(progress)
        if any(folder.glob("cgroup@*.json")):
            from penstock.host import cgroups

            cgroups.sweep()


@app.callback()
def _before_any_command(
    verbose: bool = option(
        "--verbose -v", "Log each RPC call, outside command and libvirt change to stderr.", False
    ),
    version: bool = option("--version", "Print the version.", False, callback=_print_version),
) -> None:
    if verbose:
        handler = logging.StreamHandler()
        handler.setFormatter(_LogFormatter())
        logging.getLogger("penstock").addHandler(handler)
        logging.getLogger("penstock").setLevel(logging.DEBUG)
    _sweep_leftovers(lambda step: print(output.printable_lines(step), file=sys.stderr))


def _unwind(number: int, _frame: FrameType | None) -> None:
    # A second signal must not cut the clean-up short.
    for each in processes.STOP_SIGNALS:
        signal.signal(each, lambda _number, _frame: None)
    raise SystemExit(128 + number)


def _libvirt_errors() -> tuple[type[Exception], ...]:
    """libvirt is slow to load, and cannot have failed unless the command has loaded it."""
    libvirt = sys.modules.get("libvirt")
    return (libvirt.libvirtError,) if libvirt else ()


def _print_json_error(kind: str, message: str) -> None:
    # This reads the raw arguments, since a usage error comes before they are parsed.
    words = list(itertools.takewhile("--".__ne__, sys.argv[1:]))
    command = next((word for word in words if not word.startswith("-")), None)
    # The --json of `bench` names a file.
    if "--json" in words and command != "bench" and not output.has_printed_json:
        with suppress(OSError):  # The terminal may have hung up.
            output.print_json({"error": {"kind": kind, "message": message}})


def _fail(error: PenstockError) -> NoReturn:
    # A message may quote a domain's name, a path or a log, and the terminal must not obey those.
    print("penstock:", output.printable_lines(str(error)), file=sys.stderr)
    _print_json_error(error.kind, str(error))
    sys.exit(error.exit_status)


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
    except PenstockError as error:
        _fail(error)
    except _libvirt_errors() as error:
        from penstock.vm import hypervisor

        _fail(hypervisor.error_for(error, str(error)))
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        _fail(PenstockError(f"{subject}{error.strerror or error}"))
    except SystemExit as end:
        # typer prints a usage error itself, and exits while it handles the exception.
        if isinstance(end.__context__, typer.TyperException) and end.code == 2:
            _print_json_error("usage", end.__context__.format_message())
        elif isinstance(end.code, int) and end.code > 128:
            _print_json_error("interrupted", f"stopped by {signal.Signals(end.code - 128).name}")
        raise
