"""`penstock appliance check`, `apply` and `status`."""

from pathlib import Path
from typing import Annotated

import typer

from penstock.appliance import boot, config, status
from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.target import Target

app = typer.Typer(help="The appliance image's user data and state.", no_args_is_help=True)


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="cloud-init user data.")], json: options.Json = False
) -> None:
    """Find the mistakes in user data, on any machine and without applying it."""
    section = config.parse(file.read_bytes(), str(file))
    if json:
        output.print_json(section)
        return
    counts = (f"{kind}: {len(getattr(section, kind))}" for kind in ("drives", "pools", "disks"))
    print(f"{file} is valid ({', '.join(counts)}).")


@app.command()
def apply(
    file: Annotated[
        Path | None, typer.Argument(help="User data [default: what cloud-init last read].")
    ] = None,
) -> None:
    """Make the drives, pools, disks and fleet of user data that are missing."""
    status.gather(Target())  # Refuses any other machine.
    user_data = file.read_bytes() if file else boot.read_user_data()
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
    print(status.render(status.gather(Target())), end="")


@app.command("status")
def show_status(json: options.Json = False) -> None:
    """Show the console's status screen."""
    now = status.gather(Target())
    if json:
        output.print_json(now)
    else:
        print(status.render(now), end="")
