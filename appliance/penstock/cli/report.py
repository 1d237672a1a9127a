"""The command `penstock report`, which also shows the outcome of `penstock run`."""

from pathlib import Path

from penstock import points, results
from penstock.cli import output
from penstock.cli.options import argument, option
from penstock.errors import PenstockError
from penstock.report import comparisons, exports, html, tables, tenants
from penstock.results.models import Results
from penstock.util import units

_MAX_VM_ROWS = 100
_MAX_FAILURES = 30


def report(
    source: Path = argument("RESULTS", "The folder of a run, or its results.json."),
    other: Path | None = argument("[OTHER]", "A second run, to compare with the first.", None),
    page: Path | None = option("--output -o FILE", "The HTML page. [default: beside the last run]"),
) -> None:
    if page and (page.is_dir() or page.suffix.lower() in (".json", ".csv")):
        raise PenstockError(f"--output names the HTML page, and {page} is not one; try report.html")
    file = _file_in(source)
    if other:
        _compare(file, _file_in(other), page)
    else:
        present(results.load(file), file, page)


def present(measured: Results, file: Path, page: Path | None = None) -> None:
    """Write the page and the CSV files of the run saved in `file`, and print its figures."""
    page = page or file.with_name(html.FILE_NAME)
    html.write(measured, page)
    csvs = exports.write_csv_beside(measured, page)
    if output.as_json:
        output.print_json(measured)
        return
    every = points.of(measured)
    shown = tables.worst_repeats(every)
    if sum(case.vms for _, case in shown) <= _MAX_VM_ROWS:
        for point, case in shown:
            _print_table(tables.by_vm(point, case))
    meetings = (each.table() for each in tenants.meetings(measured, every))
    for table in (tables.overview(every), tables.costs(every), *meetings):
        if table.rows:
            _print_table(table)
    print()
    _print_list(measured.environment.summary())
    if measured.scale:
        _print_list("Scaled down:", *measured.scale)
    for found in measured.capacity:
        parts = found.label, units.plural(found.vms, "VM"), found.bounded_by
        _print_list(f"Capacity: {', '.join(filter(None, parts))}")
    _print_verdict(measured)
    output.print_lines(f"Results: {file}\nCSV:     {', '.join(map(str, csvs))}\nReport:  {page}")


def _compare(first: Path, second: Path, page: Path | None) -> None:
    a, b = results.load(first), results.load(second)
    pairs, differences = comparisons.pairs(a, b), comparisons.differences(a, b)
    if not any(pair.a and pair.b for pair in pairs):
        raise PenstockError(
            f"{first} and {second} have no case in common; compare two runs of the same plan"
        )
    page = page or second.with_name(html.COMPARISON_NAME)
    html.write_comparison(a, b, page)
    rows = [pair.row() for pair in pairs]
    exports.write_csv(rows, page.with_suffix(".csv"))
    if output.as_json:
        output.print_json({"cases": rows, "differences": differences})
        return
    for name, file, run in (("A", first, a), ("B", second, b)):
        _print_list(f"{name}: {file}")
        _print_list(run.environment.summary())
        _print_verdict(run)
    _print_table(comparisons.table(pairs))
    for heading, (old, new) in differences.items():
        lines = [
            f"{name}: {line}"
            for name, text in (("A", old), ("B", new))
            for line in text.splitlines()
        ]
        print()
        _print_list(heading, *lines)
    output.print_lines(f"\nCSV:    {page.with_suffix('.csv')}\nReport: {page}")


def _file_in(source: Path) -> Path:
    return source / results.FILE_NAME if source.is_dir() else source


def _print_list(heading: str, *items: str) -> None:
    """Results can come from anywhere, so their text must not control the terminal."""
    print(*map(output.printable, (heading, *items)), sep="\n  ")


def _print_table(table: tables.Table) -> None:
    print(f"\n{output.printable(table.title)}\n")
    output.print_table(table.columns, table.rows, figures_from=2)


def _print_verdict(measured: Results) -> None:
    failures = measured.failures()
    if (more := len(failures) - _MAX_FAILURES) > 0:
        failures[_MAX_FAILURES:] = [f"and {more} more, which the report lists"]
    if verdict := measured.verdict():
        _print_list(verdict, *failures)
    for caveat in measured.caveats():
        _print_list(caveat)
