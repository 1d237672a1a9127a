"""`penstock report`, and how a finished run is shown."""

from pathlib import Path
from typing import Annotated

import typer

from penstock import points, results
from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.report import comparisons, csv_files, html
from penstock.report import tables as summary
from penstock.util import units

_MOST_VM_ROWS = 100
_MOST_FAILURES = 30


def report(
    source: Annotated[Path, typer.Argument(metavar="RESULTS", help="A run's folder or JSON file.")],
    page: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The HTML file [default: beside the last run named]."),
    ] = None,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="A run to compare with the first.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Report on a saved run again, or compare two."""
    if page and (page.is_dir() or page.suffix.lower() in (".json", ".csv")):
        raise PenstockError(f"--output names the HTML page, and {page} is not one; try report.html")
    file = _file_in(source)
    if other:
        _compare(file, _file_in(other), page, json=json)
    else:
        present(results.load(file), file, page, json=json)


def present(
    measured: results.Results, file: Path, page: Path | None = None, *, json: bool = False
) -> None:
    """Write the page and the CSV files of the run saved in `file`, and print its figures."""
    page = page or file.with_name(html.FILE_NAME)
    html.write(measured, page)
    tables = html.write_csv(measured, page)
    if json:
        output.print_json(measured)
        return
    every = points.of(measured)
    shown = [(point, case) for point in every for case in summary.telling_repeats(point)]
    if sum(case.vms for _, case in shown) <= _MOST_VM_ROWS:
        for point, case in shown:
            _print(summary.repeat_title(point, case), summary.summarise(case))
    for table in (summary.overview(every), summary.costs(every)):
        if table.rows:
            _print(table.title, table)
    print(f"\n{measured.environment.summary()}")
    if measured.scale:
        print("Scaled down:", *measured.scale, sep="\n  ")
    for found in measured.capacity:
        parts = found.label, units.plural(found.vms, "VM"), found.bounded_by
        print("Capacity:", ", ".join(filter(None, parts)))
    _print_verdict(measured)
    print(f"Results: {file}\nCSV:     {', '.join(map(str, tables))}\nReport:  {page}")


def _compare(first: Path, second: Path, page: Path | None, *, json: bool) -> None:
    a, b = results.load(first), results.load(second)
    pairs, differences = comparisons.pairs(a, b), comparisons.differences(a, b)
    if not any(pair.a and pair.b for pair in pairs):
        raise PenstockError(
            f"{first} and {second} have no case in common; compare two runs of the same plan"
        )
    page = page or second.with_name(html.COMPARISON_NAME)
    html.write_comparison(a, b, page)
    rows = [pair.row() for pair in pairs]
    csv_files.write(rows, page.with_suffix(".csv"))
    if json:
        output.print_json({"cases": rows, "differences": differences})
        return
    for name, file, run in (("A", first, a), ("B", second, b)):
        print(f"{name}: {file}\n{run.environment.summary()}")
        _print_verdict(run)
    _print("A against B", comparisons.table(pairs))
    for heading, (old, new) in differences.items():
        lines = [
            f"{name}: {line}"
            for name, text in (("A", old), ("B", new))
            for line in text.splitlines()
        ]
        print(f"\n{heading}", *lines, sep="\n  ")
    print(f"\nCSV:    {page.with_suffix('.csv')}\nReport: {page}")


def _file_in(source: Path) -> Path:
    return source / results.FILE_NAME if source.is_dir() else source


def _print(title: str, table: summary.Summary) -> None:
    print(f"\n{title}\n")
    output.print_table(table.columns, table.rows, figures_from=2)


def _print_verdict(measured: results.Results) -> None:
    failures = measured.failures()
    if (more := len(failures) - _MOST_FAILURES) > 0:
        failures[_MOST_FAILURES:] = [f"and {more} more, which the report lists"]
    if verdict := measured.verdict():
        print(verdict, *failures, sep="\n  ")
