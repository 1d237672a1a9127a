"""`penstock demo` and `run`."""

import os
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from penstock import results
from penstock.cli import options, output
from penstock.cli.report import present
from penstock.errors import PenstockError
from penstock.host import facts
from penstock.plans import journal, kinds, loader, overrides
from penstock.plans.kinds import Runnable, Setting
from penstock.report import junit
from penstock.util import units

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Folder for the results [default: results/NAME-TIME]."),
]

_RESULTS = Path("results")


def demo(
    folder: Output = None, connect: options.Connect = None, json: options.Json = False
) -> None:
    """Boot four guests and show that their IOPS limits hold."""
    run(str(loader.DEMO), folder, connect, json=json)


def run(
    plan_file: Annotated[
        str | None, typer.Argument(metavar="PLAN", help="A TOML file, or a shipped plan's name.")
    ] = None,
    folder: Output = None,
    connect: options.Connect = None,
    force: options.Force = False,
    json: options.Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="Only read the plan, and print it with its defaults.")
    ] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change one key, such as fleet.vms=24."),
    ] = None,
    scale: Annotated[
        bool, typer.Option("--scale", help="Shrink the plan to this host, except what is --set.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only estimate time and memory, and check the host.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Carry on the run in --output, or else the latest.")
    ] = False,
    listing: Annotated[bool, typer.Option("--list", help="Name the shipped plans.")] = False,
) -> None:
    """Run a test plan on a fleet of its own, and report."""
    if listing:
        _print_shipped(json=json)
        return
    if plan_file is None:
        raise typer.BadParameter("give a plan; --list names the shipped ones", param_hint="PLAN")
    changes = overrides.parse(settings or [])
    plan = kinds.load(loader.find(str(plan_file)), changes)
    request = plan.identity() | {"--scale": scale}
    if scale:
        plan.shrink(changes)
    if scale and not resume:
        lines = ["Scaled to this host:", *plan.scale] if plan.scale else ["Nothing to scale."]
        print(*lines, sep="\n  ", file=sys.stderr)
    if check:
        output.print_json(plan.plan)
    elif dry_run:
        _print_estimate(plan, Setting(connect, force), json=json)
    else:
        folder = (folder or _default_folder(plan.name, resume=resume)).absolute()
        _check_output_folder(folder, resume=resume)
        record = journal.Journal(folder, request)
        measured = _measure(plan, Setting(connect, force), record, resume=resume)
        measured.overrides = settings or []
        folder.mkdir(parents=True, exist_ok=True)
        results.save(measured, folder / results.FILE_NAME)
        record.file.unlink(missing_ok=True)
        junit.write(folder / junit.FILE_NAME, plan.name, measured.checks or [])
        present(measured, folder / results.FILE_NAME, json=json)
        if measured.failures():
            raise typer.Exit(1)


def _measure(
    plan: Runnable, setting: Setting, record: journal.Journal, *, resume: bool
) -> results.Results:
    earlier = record.resume() if resume else None
    try:
        with output.steps() as progress:
            return plan.run(setting, progress, earlier, record.save)
    except BaseException as error:
        folder, so_far = record.file.parent, record.latest
        if folder.is_dir():
            cause = str(error) if isinstance(error, Exception) else "interrupted"
            checks = so_far.checks if so_far else None
            junit.write(folder / junit.FILE_NAME, plan.name, checks or [], cause)
        if so_far:
            kept = f"The finished cases are kept in {folder}; add --resume to carry on."
            with suppress(OSError):
                print(kept, file=sys.stderr)
        raise


def _default_folder(name: str, *, resume: bool) -> Path:
    if not resume:
        return _RESULTS / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    stamp = f"{'[0-9]' * 8}-{'[0-9]' * 6}"
    if unfinished := sorted(_RESULTS.glob(f"{name}-{stamp}/{journal.FILE_NAME}")):
        return unfinished[-1].parent
    raise PenstockError(
        f"{_RESULTS}/ has no unfinished run of {name}; name its folder with --output"
    )


def _check_output_folder(folder: Path, *, resume: bool) -> None:
    # Find out now, not after an hour of measuring.
    if (folder / results.FILE_NAME).exists():
        raise PenstockError(f"{folder} holds an earlier run; choose another --output")
    if (folder / journal.FILE_NAME).exists() and not resume:
        raise PenstockError(
            f"{folder} holds an unfinished run; add --resume, or choose another --output"
        )
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PenstockError(f"cannot write to {folder}; choose another --output")


def _print_shipped(*, json: bool) -> None:
    shipped = [
        {"name": name, "description": loader.Source(file).document["description"], "file": file}
        for name, file in loader.shipped().items()
    ]
    if json:
        output.print_json(shipped)
        return
    output.print_table(["Plan", "Measures"], [[p["name"], p["description"]] for p in shipped])
    print(f"\nThe files are in {loader.SHIPPED.resolve()}.")


def _print_estimate(plan: Runnable, setting: Setting, *, json: bool) -> None:
    costs, obstacles = plan.costs(), plan.obstacles(setting)
    cases, seconds = sum(cost.cases for cost in costs), sum(cost.seconds for cost in costs)
    memory_bytes = max(cost.memory_bytes for cost in costs)
    if json:
        totals = {"cases": cases, "seconds": round(seconds), "memory_bytes": memory_bytes}
        output.print_json(totals | {"fleets": costs, "scale": plan.scale, "obstacles": obstacles})
    else:
        size, time = units.format_size, units.format_duration
        rows = [
            [c.fleet, str(c.cases), time(c.seconds), size(c.memory_bytes), size(c.storage_bytes)]
            for c in costs
        ]
        output.print_table(["Set-up", "Cases", "Time", "Memory", "Storage"], rows, figures_from=1)
        available = facts.available_memory_bytes() + facts.free_hugepage_bytes()
        spans = getattr(plan.plan, "hosts", ())
        where = " on each host" if spans else f"; {size(available)} are available"
        print(
            f"\n{units.plural(cases, 'case')} in about {time(seconds)}, with up to "
            f"{size(memory_bytes)} of memory{where}."
        )
        if obstacles:
            who = "The hosts" if spans else "This host"
            print(f"{who} cannot run it; --scale may help.", *obstacles, sep="\n  ")
    if obstacles:
        raise typer.Exit(1)
