"""`penstock disk snapshot`, `rollback`, `clone`, `resize`, `import` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.cli.disk import app as app
from penstock.cli.disk import print_disks
from penstock.errors import PenstockError
from penstock.specs import Bus
from penstock.storage import disks, snapshots, transfers, volumes
from penstock.storage.image_files import Format
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import units
from penstock.vm import attachments

Label = Annotated[
    str | None, typer.Argument(metavar="[SNAPSHOT]", help="Or write the two as NAME@SNAPSHOT.")
]
Freeze = Annotated[bool, typer.Option(help="Freeze a running guest's file systems meanwhile.")]
FormatFlag = Annotated[
    Format | None, typer.Option("--format", help="[default: qcow2 for *.qcow2, else raw]")
]
BusFlag = Annotated[Bus, typer.Option(help="How the guest sees it.")]
Serial = Annotated[str | None, typer.Option(help="Up to 20 characters [default: NAME].")]
Readonly = Annotated[bool, typer.Option("--readonly", help="Refuse writes.")]


@app.command()
def snapshot(
    name: str,
    label: Label = None,
    freeze: Freeze = True,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Keep a pool's disk as it is now. The snapshot's name defaults to the time."""
    name, label = _disk_and_label(name, label)
    with output.steps() as progress:
        taken = snapshots.take(
            Target(rpc_socket), name, label, freeze=freeze, uri=connect, progress=progress
        )
    print(f"Snapshot {taken.name} is taken.")


@app.command()
def rollback(
    name: str,
    label: Label = None,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Put a detached disk back as it was at a snapshot. What was written since is lost."""
    name, label = _disk_and_label(name, label)
    if not label:
        raise PenstockError(
            f"name the snapshot that {name} goes back to; `penstock disk list --snapshots` "
            "shows them"
        )
    target = Target(rpc_socket)
    attachments.check_not_saved(disks.find(target, name), connect)
    snapshots.roll_back(target, name, label)
    print(f"Disk {name} is back at {name}@{label}.")


@app.command()
def clone(
    source: Annotated[str, typer.Argument(metavar="DISK@SNAPSHOT")],
    name: str,
    bus: BusFlag = "blk",
    serial: Serial = None,
    readonly: Readonly = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Make a new disk from a snapshot, without copying."""
    target = Target(rpc_socket)
    print_disks([snapshots.clone(target, source, name, bus=bus, serial=serial, readonly=readonly)])


@app.command()
def resize(
    name: str,
    size: Annotated[str, typer.Argument(help="The new size, or +SIZE to add to it.")],
    shrink: Annotated[bool, typer.Option("--shrink", help="Allow cutting its end off.")] = False,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Change the size of a pool's disk."""
    target = Target(rpc_socket)
    size_bytes = options.size("SIZE", size.removeprefix("+"))
    if size.startswith("+"):
        disk = volumes.grow(target, name, size_bytes)
    else:
        if shrink and size_bytes < (disk := disks.find(target, name)).size_bytes:
            attachments.check_not_saved(disk, connect)
        disk = volumes.resize(target, name, size_bytes, shrink=shrink)
    print(f"Disk {name} is {units.format_size(disk.size_bytes)}.")


@app.command("import")
def import_(
    name: str,
    file: Path,
    pool: Annotated[str, typer.Option(help="The pool to make it in.")],
    image_format: FormatFlag = None,
    thin: Annotated[bool, typer.Option("--thin/--thick", help="Thick reserves its space.")] = True,
    bus: BusFlag = "blk",
    serial: Serial = None,
    readonly: Readonly = False,
    scratch: Annotated[
        Path | None, typer.Option(help="Where qcow2 is unpacked [default: $PENSTOCK_STATE_DIR].")
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Make a disk in a pool from a raw or qcow2 image."""
    with output.steps() as progress:
        transfers.import_image(
            Target(rpc_socket),
            name,
            file,
            pool,
            image_format=image_format,
            thin=thin,
            bus=bus,
            serial=serial,
            readonly=readonly,
            scratch=scratch,
            progress=progress,
        )
    with output.reading_back():
        print_disks([disks.find(Target(rpc_socket), name)])


@app.command()
def export(
    name: Annotated[str, typer.Argument(metavar="NAME[@SNAPSHOT]")],
    file: Path,
    image_format: FormatFlag = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    freeze: Freeze = True,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Write a pool's disk, or a snapshot, as a raw or qcow2 image."""
    with output.steps() as progress:
        transfers.export_image(
            Target(rpc_socket),
            name,
            file,
            image_format=image_format,
            overwrite=force,
            freeze=freeze,
            uri=connect,
            progress=progress,
        )
    print(f"{name} is in {file}.")


def _disk_and_label(name: str, label: str | None) -> tuple[str, str | None]:
    if label is None and "@" in name:
        name, _, label = name.partition("@")
    return name, label if label is None else label.removeprefix(f"{name}@")
