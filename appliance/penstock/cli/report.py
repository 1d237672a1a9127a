"""`penstock report`, and how a finished run is shown."""

from pathlib import Path
from typing import Annotated

import typer

from penstock import report as reports
from penstock import results, summary
from penstock.cli import output


def report(
    source: Annotated[Path, typer.Argument(metavar="RESULTS", help="A run's folder or JSON file.")],
    page: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file [default: beside RESULTS].")
    ] = None,
) -> None:
    """Print a saved run's table and write its HTML page again."""
    file = source / results.FILE_NAME if source.is_dir() else source
    present(results.load(file), file, page)


def present(
    measured: results.Results, file: Path, page: Path | None = None, *, json: bool = False
) -> None:
    """Write the report of the run that is saved in `file`, and print its figures."""
    page = page or file.with_name(reports.FILE_NAME)
    reports.write(measured, page)
    if json:
        output.print_json(measured)
        return
    for table in map(summary.summarise, measured.cases):
        print(f"\n{table.title}\n")
        output.print_table(table.columns, table.rows, figures_from=2)
    print(f"\n{measured.environment.summary()}")
    if verdict := measured.verdict():
        print(verdict, *measured.failures(), sep="\n  ")
    print(f"Results: {file}\nReport:  {page}")
