"""The `penstock appliance` commands."""

import sys
from pathlib import Path

import typer

from penstock.appliance import boot, status
from penstock.appliance import check as checker
from penstock.cli import output
from penstock.cli.options import argument
from penstock.errors import PenstockError
from penstock.target import Target

app = typer.Typer()


@app.command()
def check(file: Path = argument("FILE", "A file of cloud-init user data.")) -> None:
    """Find the mistakes in user data, on any machine and without applying it."""
    checked = checker.check(file)
    section = checked.section
    output.print_lines(*checked.warnings, file=sys.stderr)
    counts = (f"{kind}: {len(getattr(section, kind))}" for kind in ("drives", "pools", "disks"))
    output.print_result(section, f"{file} is valid ({', '.join(counts)}).")


@app.command()
def apply(
    file: Path | None = argument("[FILE]", "The user data. [default: cloud-init's latest]", None),
) -> None:
    """Set up whichever of the user data's drives, pools, disks and fleet are missing."""
    status.gather(Target())  # This fails on a machine that is not the appliance.
    user_data = checker.text_to_apply(file) if file else boot.read_user_data()
    if user_data is None:
        raise PenstockError("cloud-init has found no user data; name a file")
    with output.steps() as progress:
        setup = boot.Setup(progress)
        setup.load(user_data, str(file or "user-data"))
        if setup.config and setup.config.hugepages is not None:
            setup.reserve_hugepages()
        setup.finish()
    status.report(setup.problems)
    if setup.problems:
        raise PenstockError("\n".join(setup.problems))
    show_status()


@app.command("status")
def show_status() -> None:
    """Print the status screen of the appliance's console."""
    now = status.gather(Target())
    if output.as_json:
        output.print_json(now)
    else:
        print(status.render(now), end="")
