"""The `penstock nvme` commands."""

import time
from pathlib import Path

import typer

from penstock.cli import options, output
from penstock.cli.options import argument, option
from penstock.cli.output import Table, print_result
from penstock.errors import PenstockError
from penstock.host import nvme
from penstock.load import preconditioning
from penstock.load.qualify import qualification
from penstock.util import units

app = typer.Typer()

ADDRESS = argument("ADDRESS", "The drive's PCI address, such as 0000:5e:00.0.")


@app.command("list")
def list_() -> None:
    """List the drives, and what uses each. Only root sees other users' processes."""
    found = nvme.list_drives()
    print_result(found, _table(*found))


@app.command()
def bind(
    address: str = ADDRESS,
    keep: bool = option("--keep", "Bind it again at every boot.", False),
    force: bool = option("--force", "Bind it even if it holds a file system or other data.", False),
) -> None:
    """Bind a drive to VFIO, so that the target can use it. A drive in use is always refused."""
    drive = nvme.bind(address, force)
    if keep:
        nvme.keep(drive)
    print_result(drive, _table(drive))


@app.command()
def release(address: str = ADDRESS) -> None:
    """Give a drive back to the kernel's driver, now and at later boots."""
    print_result(drive := nvme.release(address), _table(drive))


@app.command()
def restore() -> None:
    """Bind the drives that were bound with --keep. penstock-nvme.service runs this at boot."""
    if failures := nvme.restore():
        raise PenstockError("\n".join(failures))
    print_result({})


@app.command()
def precondition(
    address: str = ADDRESS,
    random: str | None = option(
        "--random TIME", "Then write at random until IOPS are steady, for at most this long."
    ),
    force: options.Force = False,
) -> None:
    """Fill a drive twice, so that it performs like a used one. This destroys all data on it."""
    random_s = options.parse_optional("--random", units.parse_duration, random) or 0
    with output.steps() as progress:
        steady = preconditioning.run(address, random_s=random_s, force=force, progress=progress)
    if random_s and not steady:
        raise PenstockError(f"{address} is filled, but its IOPS did not settle; raise --random")
    text = f"{address} is filled" + (", and its IOPS are steady." if steady else ".")
    print_result({"address": address, "steady": steady}, text)


@app.command()
def qualify(
    address: str = ADDRESS,
    namespace: int | None = options.NAMESPACE,
    load: str = option("--load TIME", "How long to verify under full load.", "60s"),
    report: Path | None = option(
        "--report FILE", "A new file for the report. [default: qualify-DATE-TIME.json]"
    ),
    force: options.Force = False,
) -> None:
    """Check that a spare drive keeps its data under the target. This destroys all data on it."""
    if not (load_s := options.parse("--load", options.seconds, load)):
        raise PenstockError('--load: the load needs some time; write it like "60s"')
    file = report or Path(time.strftime("qualify-%Y%m%d-%H%M%S.json"))
    with output.steps() as progress:
        found = qualification.run(
            address, file, namespace=namespace, load_s=load_s, force=force, progress=progress
        )
    rows = [
        {"Step": step.name, "Result": step.result, "Detail": step.detail.partition("\n")[0]}
        for step in found.steps
    ]
    send = f"Please send {file} to Penstock's maintainers."
    print_result(found, Table(rows), f"{address} has passed. {send}" if found.passed else None)
    for step in found.steps:
        if step.result == "failed":
            raise PenstockError(f'{address} failed the step "{step.name}": {step.detail}\n{send}')


def _table(*found: nvme.Drive) -> Table:
    rows = [
        {
            "Address": drive.address,
            "Model": drive.model,
            "Serial": drive.serial,
            "Size": None if drive.size_bytes is None else units.format_size(drive.size_bytes),
            "Node": drive.numa_node,
            "Driver": drive.driver,
            "Group": drive.iommu_group,
            "In use": "; ".join(drive.used_by) or None,
        }
        for drive in found
    ]
    return Table(rows, "This host has no NVMe drives.")
