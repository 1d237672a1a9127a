"""What the commands print: tables and JSON on stdout, progress on stderr.

Every value is shown as it is, never read as markup, and never cut short. rich is slow to
load, so it is imported only when it is used.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO, TypeVar

import pydantic_core

from penstock.errors import PenstockError
from penstock.util.progress import Progress

_Value = TypeVar("_Value")

as_json = False
"""Whether the command was given --json."""
has_printed_json = False
"""A command prints one JSON value at most, so an error after this goes only to stderr."""


@dataclass(frozen=True)
class Table:
    """Each row maps the columns' headings to its cells. A cell that is None shows as "-"."""

    rows: Sequence[Mapping[str, object]]
    if_empty: str = ""
    figures_from: int | None = None


def print_json(value: object) -> None:
    """Print models, dataclasses and paths as JSON."""
    global has_printed_json
    print(json.dumps(pydantic_core.to_jsonable_python(value), indent=2))
    has_printed_json = True


def print_result(value: object, *text: Table | str | None) -> None:
    """Print a command's result: `value` with --json, and otherwise the lines and tables."""
    if as_json:
        print_json(value)
        return
    for part in text:
        if isinstance(part, Table) and part.rows:
            rows = [["-" if it is None else str(it) for it in row.values()] for row in part.rows]
            print_table(list(part.rows[0]), rows, figures_from=part.figures_from)
        elif part is not None:
            print(printable(part.if_empty if isinstance(part, Table) else part))


def printable(text: str) -> str:
    """Text with its control characters written as escapes, so that a terminal obeys none."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    """Like `printable`, for a message of several lines."""
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def print_lines(*lines: object, file: TextIO | None = None) -> None:
    """Print text that may quote a user's names or paths."""
    for line in lines:
        print(printable_lines(str(line)), file=file)


def print_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], *, figures_from: int | None = None
) -> None:
    """Print rows, with the columns from `figures_from` on aligned to the right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        is_figure = figures_from is not None and index >= figures_from
        table.add_column(printable(column), justify="right" if is_figure else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(table)


def read_back(read: Callable[..., _Value], *arguments: object) -> _Value | None:
    """Read the result of a change, or return None if another command has undone it since."""
    try:
        return read(*arguments)
    except PenstockError as error:
        print(printable(f"The change was made, but cannot be shown: {error}"), file=sys.stderr)
        return None


@contextmanager
def steps() -> Iterator[Progress]:
    """Log each step with the time since the first. A terminal also shows a running clock."""
    from rich.console import Console
    from rich.progress import Progress as Display
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    class PipeSafeConsole(Console):
        def on_broken_pipe(self) -> None:
            # rich would exit here. Ctrl-C also ends a `tee` that reads our output, and the
            # clean-up must still run.
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    console = PipeSafeConsole(
        stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True
    )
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
            console.print(f"[{minutes}:{seconds:02}] {printable_lines(step)}")

    with display:
        yield log
