"""What the commands print: tables and JSON on stdout, progress on stderr.

Every value is shown as it is, never read as markup, and never cut short. rich is slow to
load, so a command that prints only JSON does without it.
"""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pydantic_core

from penstock.errors import PenstockError
from penstock.util.progress import Progress

has_printed_json = False
"""A command prints one JSON value at most, so an error after this goes only to stderr."""


def print_json(value: object) -> None:
    """Print models, dataclasses and paths as JSON."""
    global has_printed_json
    print(json.dumps(pydantic_core.to_jsonable_python(value), indent=2))
    has_printed_json = True


def print_result(value: object, *lines: str, json: bool) -> None:
    """Print what a command has done: `value` with --json, and `lines` without it."""
    if json:
        print_json(value)
    else:
        for line in lines:
            print(printable(line))


def printable(text: str) -> str:
    """Text with its control characters written as escapes, so that a terminal obeys none."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def print_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], *, figures_from: int | None = None
) -> None:
    """Print rows, with the columns from `figures_from` on set to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        is_figure = figures_from is not None and index >= figures_from
        table.add_column(column, justify="right" if is_figure else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def print_fault(subject: str, state: str, reason: str | None) -> None:
    """Say why a pool or a disk is down or has failed."""
    print(printable(f"{subject} {'has failed' if state == 'failed' else 'is down'}: {reason}"))


@contextmanager
def reading_back() -> Iterator[None]:
    """Show the result of a change that was made. Another command may have undone it since."""
    try:
        yield
    except PenstockError as error:
        print(printable(f"The change was made, and cannot be shown any more: {error}"))


@contextmanager
def steps() -> Iterator[Progress]:
    """Log each step with the time since the first. A terminal also shows a running clock."""
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    class Unpiped(Console):
        def on_broken_pipe(self) -> None:
            # rich would exit. Ctrl-C ends `tee` too, just before the clean-up is announced.
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    console = Unpiped(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    display = Display(
        SpinnerColumn(),
        TextColumn("elapsed"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
    )
    display.add_task("")
    start = time.monotonic()

    def log(step: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        # A terminal that has hung up must not stop the clean-up that is being announced.
        with suppress(OSError):
            console.print(f"[{minutes}:{seconds:02}] {step}")

    with display:
        yield log
