"""The commands `penstock run` and `penstock demo`."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import typer

from penstock import results
from penstock.cli import options, output
from penstock.cli.options import argument, option
from penstock.cli.report import present
from penstock.errors import PenstockError
from penstock.host import facts, topology
from penstock.plans import described_hosts, loader, runner, scaler
from penstock.plans.protocol import Preview, RunOptions
from penstock.plans.runner import Checkpoint
from penstock.report import exports, placement
from penstock.specs import Plan, VhostPlan
from penstock.util import units

_OUTPUT = option("--output -o DIR", "Put the results in this folder. [default: results/NAME-TIME]")
_RESULTS = Path("results")


def demo(folder: Path | None = _OUTPUT, connect: options.Connect = None) -> None:
    plan = loader.demo()
    _measure(plan, RunOptions(connect), _checkpoint(plan, folder))


def run(
    plan_file: str | None = argument("PLAN", "A TOML file, or the name of a shipped plan.", None),
    folder: Path | None = _OUTPUT,
    connect: options.Connect = None,
    force: options.Force = False,
    check: bool = option("--check", "Only read the plan, and print it with its defaults.", False),
    settings: list[str] | None = option("--set KEY=VALUE", "Change one key, as in fleet.vms=24."),
    scale: bool = option("--scale", "Shrink the plan to this host, except what is --set.", False),
    dry_run: bool = option("--dry-run", "Only show the cost and the placement.", False),
    on: Path | None = option("--on FILE", "With --dry-run, use the host that this file describes."),
    resume: bool = option("--resume", "Continue the run in --output, or else the latest.", False),
    listing: bool = option("--list", "List the shipped plans.", False),
) -> None:
    if listing:
        _print_shipped()
        return
    if plan_file is None:
        raise typer.BadParameter("give a plan; --list names the shipped ones", param_hint="PLAN")
    changes = loader.parse_overrides(settings or [])
    if on and (scale or not dry_run):
        raise PenstockError(
            "--on only describes a host; use it with --dry-run, and without --scale"
        )
    host = described_hosts.read(on) if on else None
    plan = loader.load(loader.find(plan_file), changes, is_here=not host)
    run_options, asked_for = RunOptions(connect, force), plan
    plan, scaled = scaler.shrink(plan, loader.kind_of(plan).fit, changes) if scale else (plan, [])
    if scale and not resume:
        heading = "Scaled to this host:" if scaled else "Nothing to scale."
        output.print_lines("\n  ".join([heading, *scaled]), file=sys.stderr)
    if check:
        output.print_json(plan)
    elif dry_run:
        _print_preview(plan, loader.kind_of(plan).preview(plan, run_options, host), scaled, on)
    else:
        saved = _checkpoint(asked_for, folder, scale=scale, resume=resume)
        _measure(plan, run_options, saved, scaled, settings or [])


def _checkpoint(
    plan: Plan, folder: Path | None, *, scale: bool = False, resume: bool = False
) -> Checkpoint:
    """Choose the run's folder, and check it now instead of after an hour of measuring."""
    folder = (folder or _default_folder(plan.name, resume=resume)).absolute()
    if (folder / results.FILE_NAME).exists():
        raise PenstockError(f"{folder} holds an earlier run; choose another --output")
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise PenstockError(f"cannot write to {folder}; choose another --output")
    request = plan.model_dump(mode="json", exclude={"description"}) | {"--scale": scale}
    return Checkpoint(folder, request | loader.kind_of(plan).inputs(plan), resume=resume)


def _measure(
    plan: Plan,
    run_options: RunOptions,
    saved: Checkpoint,
    scaled: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> None:
    folder = saved.file.parent
    try:
        with output.steps() as progress:
            measured = runner.run(
                plan,
                run_options,
                progress=progress,
                scale=scaled,
                earlier=saved.latest,
                save=saved.save,
            )
    except BaseException as error:
        _report_unfinished(plan, saved, error)
        raise
    measured.overrides = list(settings)
    folder.mkdir(parents=True, exist_ok=True)
    results.save(measured, folder / results.FILE_NAME)
    saved.file.unlink(missing_ok=True)
    exports.write_junit(folder / exports.JUNIT_FILE, plan.name, measured.checks)
    present(measured, folder / results.FILE_NAME)
    if measured.failures():
        raise typer.Exit(1)


def _report_unfinished(plan: Plan, saved: Checkpoint, error: BaseException) -> None:
    if (folder := saved.file.parent).is_dir():
        cause = str(error) if isinstance(error, Exception) else "interrupted"
        checks = saved.latest.checks if saved.latest else []
        exports.write_junit(folder / exports.JUNIT_FILE, plan.name, checks, cause)
    if saved.latest:
        with suppress(OSError):  # Ctrl-C may also have ended the program that reads our stderr.
            kept = f"The finished cases are kept in {folder}; add --resume to carry on."
            output.print_lines(kept, file=sys.stderr)


def _default_folder(name: str, *, resume: bool) -> Path:
    if not resume:
        return _RESULTS / f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    stamp = f"{'[0-9]' * 8}-{'[0-9]' * 6}"
    if unfinished := sorted(_RESULTS.glob(f"{name}-{stamp}/{runner.CHECKPOINT_FILE}")):
        return unfinished[-1].parent
    raise PenstockError(
        f"{_RESULTS}/ has no unfinished run of {name}; name its folder with --output"
    )


def _print_shipped() -> None:
    files = loader.shipped()
    texts = {name: loader.load(file).description for name, file in files.items()}
    if output.as_json:
        output.print_json([{"name": n, "description": texts[n], "file": files[n]} for n in files])
        return
    output.print_table(["Plan", "Measures"], list(texts.items()))
    print(f"\nThe files are in {loader.SHIPPED.resolve()}.")


def _print_preview(plan: Plan, preview: Preview, scaled: list[str], described: Path | None) -> None:
    costs, obstacles = preview.costs, preview.obstacles
    cases, seconds = sum(cost.cases for cost in costs), sum(cost.seconds for cost in costs)
    memory_bytes = max(cost.memory_bytes for cost in costs)
    if output.as_json:
        totals = {"cases": cases, "seconds": round(seconds), "memory_bytes": memory_bytes}
        lists = {"fleets": costs, "scale": scaled, "obstacles": obstacles, "notes": preview.notes}
        output.print_json(totals | lists | {"placements": preview.placements})
    else:
        size, time = units.format_size, units.format_duration
        rows = [
            [c.fleet, str(c.cases), time(c.seconds), size(c.memory_bytes), size(c.storage_bytes)]
            for c in costs
        ]
        output.print_table(["Set-up", "Cases", "Time", "Memory", "Storage"], rows, figures_from=1)
        output.print_lines(*placement.as_text(placement.drawings(preview.placements)))
        where: str | None
        if described:
            where, refusal = "", f"The host of {described} cannot run it."
        elif isinstance(plan, VhostPlan) and plan.hosts:
            where, refusal = " on each host", "The hosts cannot run it; --scale may help."
        elif isinstance(plan, VhostPlan) and plan.fleet.domains:
            where, refusal = None, "The domains cannot run it."
        else:
            available = facts.available_memory_bytes()
            available += sum(map(facts.free_hugepage_bytes, topology.PAGE_SIZES))
            where = f"; {size(available)} are available"
            refusal = "This host cannot run it; --scale may help."
        memory = "" if where is None else f", with up to {size(memory_bytes)} of memory{where}"
        total = f"{units.plural(cases, 'case')} in about {time(seconds)}{memory}."
        output.print_lines("", *preview.notes, total)
        if obstacles:
            output.print_lines("\n  ".join([refusal, *obstacles]))
    if obstacles:
        raise typer.Exit(1)
