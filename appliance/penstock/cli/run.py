"""`penstock demo`, `run` and `report`."""

import os
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from penstock import plans, results, runner, summary
from penstock import report as reports
from penstock.cli import options, output
from penstock.errors import PenstockError

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Folder for the results [default: results/NAME-TIME]."),
]


def demo(
    folder: Output = None, connect: options.Connect = None, json: options.Json = False
) -> None:
    """Boot four guests and show that their IOPS limits hold."""
    run(plans.DEMO, folder, connect, json=json)


def run(
    plan_file: Annotated[Path, typer.Argument(metavar="PLAN.toml")],
    folder: Output = None,
    connect: options.Connect = None,
    force: options.Force = False,
    json: options.Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only read the plan, and print it with its defaults.")
    ] = False,
) -> None:
    """Run a test plan on a fleet of its own, and report."""
    plan = plans.load(plan_file)
    if check:
        output.print_json(plan)
        return
    folder = (folder or Path("results", f"{plan.name}-{datetime.now():%Y%m%d-%H%M%S}")).absolute()
    _check_output_folder(folder)
    with output.steps() as progress:
        measured = runner.run(plan, uri=connect, force=force, progress=progress)
    folder.mkdir(parents=True, exist_ok=True)
    results.save(measured, folder / results.FILE_NAME)
    _present(measured, folder / results.FILE_NAME, folder / reports.FILE_NAME, json=json)
    if measured.failures():
        raise typer.Exit(1)


def report(
    source: Annotated[Path, typer.Argument(metavar="RESULTS", help="A run's folder or JSON file.")],
    page: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML file [default: beside RESULTS].")
    ] = None,
) -> None:
    """Print a saved run's table and write its HTML page again."""
    file = source / results.FILE_NAME if source.is_dir() else source
    _present(results.load(file), file, page or file.with_name(reports.FILE_NAME), json=False)


def _check_output_folder(folder: Path) -> None:
    # Find out now, not after an hour of measuring.
    if (folder / results.FILE_NAME).exists():
        raise PenstockError(f"{folder} holds an earlier run; choose another --output")
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PenstockError(f"cannot write to {folder}; choose another --output")


def _present(measured: results.Results, file: Path, page: Path, *, json: bool) -> None:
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
