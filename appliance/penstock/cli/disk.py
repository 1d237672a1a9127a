"""`penstock disk create`, `list`, `attach`, `detach` and `delete`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from penstock import attachments, disks, hypervisor, units
from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.specs import Backend, Bus
from penstock.target import DEFAULT_RPC_SOCKET, Target

app = typer.Typer(help="Disks of a running target, for any libvirt domain.", no_args_is_help=True)


@app.command()
def create(
    name: str,
    path: Annotated[Path | None, typer.Option(help="The file or block device behind it.")] = None,
    size: Annotated[str | None, typer.Option(help="Of a new file, or of null or malloc.")] = None,
    backend: Annotated[Backend | None, typer.Option(help="[default: aio]")] = None,
    block_size: Annotated[str | None, typer.Option(help="512 (default) or 4096.")] = None,
    bdev: Annotated[str | None, typer.Option(help="Serve this existing bdev instead.")] = None,
    bus: Annotated[Bus, typer.Option(help="How the guest sees it.")] = "blk",
    serial: Annotated[str | None, typer.Option(help="Up to 20 characters [default: NAME].")] = None,
    readonly: Annotated[bool, typer.Option("--readonly", help="Refuse writes.")] = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Make a disk."""
    target = Target(rpc_socket)
    if bdev and (path or size or backend or block_size):
        raise PenstockError("--bdev settles --path, --size, --backend and --block-size; omit them")
    if bdev:
        disk = disks.export(target, name, bdev, bus=bus, serial=serial, readonly=readonly)
    else:
        disk = disks.create(
            target,
            name,
            path=path,
            size_bytes=None if size is None else _size("--size", size),
            backend=backend or "aio",
            block_size=_size("--block-size", block_size or "512"),
            bus=bus,
            serial=serial,
            readonly=readonly,
        )
    _print_disks([disk])


@app.command("list")
def list_(rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET, json: options.Json = False) -> None:
    """List the target's disks."""
    found = disks.list_disks(Target(rpc_socket))
    if json:
        output.print_json(found)
    elif found:
        _print_disks(found)
    else:
        print("The target has no disks.")


@app.command()
def attach(
    name: str,
    domain: str,
    queues: Annotated[
        int | None, typer.Option(min=1, max=64, help="[default: one for each vCPU]")
    ] = None,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Give a disk to a domain."""
    with closing(hypervisor.connect(connect)) as connection:
        now = attachments.attach(Target(rpc_socket), connection, name, domain, queues=queues)
    print(f"{domain} has disk {name}" + ("." if now else " from its next start."))


@app.command()
def detach(
    name: str,
    domain: str,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Take a disk from a domain."""
    with closing(hypervisor.connect(connect)) as connection:
        now = attachments.detach(Target(rpc_socket), connection, name, domain)
    print(
        f"{domain} no longer has disk {name}." if now else f"{domain} keeps {name} until it stops."
    )


@app.command()
def delete(name: str, rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET) -> None:
    """Stop serving a disk. Its file or device keeps its data."""
    disks.delete(Target(rpc_socket), name)
    print(f"Disk {name} is deleted.")


def _size(flag: str, text: str) -> int:
    try:
        return units.parse_size(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error


def _print_disks(found: list[disks.Disk]) -> None:
    output.print_table(
        ["Disk", "Bus", "Size", "Access", "In use", "Serial", "Bdev", "Socket"],
        [
            [
                disk.name,
                disk.bus,
                units.format_size(disk.size_bytes),
                "ro" if disk.readonly else "rw",
                "yes" if disk.connected else "no",
                disk.serial,
                disk.bdev,
                str(disk.socket),
            ]
            for disk in found
        ],
    )
