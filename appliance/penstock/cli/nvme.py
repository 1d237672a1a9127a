"""`penstock nvme list`, `bind`, `release`, `restore` and `precondition`."""

import sys
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.host import nvme
from penstock.storage import preconditioning
from penstock.util import units

app = typer.Typer(
    help="The host's NVMe drives, and handing them to the target.", no_args_is_help=True
)

Address = Annotated[str, typer.Argument(help="The drive's PCI address, such as 0000:5e:00.0.")]


@app.command("list")
def list_(json: options.Json = False) -> None:
    """List the drives, and what uses each."""
    found = nvme.list_drives()
    if json:
        output.print_json(found)
    elif found:
        _print_drives(found)
    else:
        print("This host has no NVMe drives.")


@app.command()
def bind(
    address: Address,
    keep: Annotated[bool, typer.Option("--keep", help="Bind it again at every boot.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Take it even if it holds a file system or the like.")
    ] = False,
) -> None:
    """Hand a drive to VFIO, for the target. One that is in use is always refused."""
    drive = nvme.bind(address, force)
    if keep:
        nvme.keep(drive)
    _print_drives([drive])


@app.command()
def release(address: Address) -> None:
    """Give a drive back to the kernel, for later boots too."""
    _print_drives([nvme.release(address)])


@app.command()
def restore() -> None:
    """Bind the drives that were bound with --keep. penstock-nvme.service runs this at boot."""
    failures = nvme.restore()
    for failure in failures:
        print(f"penstock: {failure}", file=sys.stderr)
    if failures:
        raise typer.Exit(1)


@app.command()
def precondition(
    address: Address,
    random: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Then write at random until IOPS are steady, for at most this long.",
        ),
    ] = None,
    force: options.Force = False,
) -> None:
    """Fill a drive twice, so that it performs as a used one. Destroys all data on it."""
    try:
        random_s = 0 if random is None else units.parse_duration(random)
    except ValueError as error:
        raise PenstockError(f"--random: {error}") from error
    with output.steps() as progress:
        steady = preconditioning.run(address, random_s=random_s, force=force, progress=progress)
    if random_s and not steady:
        raise PenstockError(f"{address} is filled, but its IOPS did not settle; raise --random")
    print(f"{address} is filled" + (", and its IOPS are steady." if steady else "."))


def _print_drives(found: list[nvme.Drive]) -> None:
    rows = [
        [
            drive.address,
            drive.model,
            drive.serial,
            None if drive.size_bytes is None else units.format_size(drive.size_bytes),
            drive.numa_node,
            drive.driver,
            drive.iommu_group,
            "; ".join(drive.used_by) or None,
        ]
        for drive in found
    ]
    output.print_table(
        ["Address", "Model", "Serial", "Size", "Node", "Driver", "Group", "In use"],
        [["-" if cell is None else str(cell) for cell in row] for row in rows],
    )
