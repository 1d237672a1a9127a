"""`penstock disk create`, `list`, `attach`, `detach`, `delete` and `accept-file`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.specs import Backend, Bus
from penstock.storage import disks, files, pools, snapshots, volumes
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import units
from penstock.vm import attachments, hypervisor

app = typer.Typer(help="Disks of a running target, for any libvirt domain.", no_args_is_help=True)


@app.command()
def create(
    name: str,
    path: Annotated[Path | None, typer.Option(help="The file or block device behind it.")] = None,
    pool: Annotated[str | None, typer.Option(help="Make it in this pool instead.")] = None,
    size: Annotated[
        str | None, typer.Option(help="Of a pool's disk, a new file, null or malloc.")
    ] = None,
    thin: Annotated[
        bool | None,
        typer.Option("--thin/--thick", help="Thick reserves its space [default: thin]."),
    ] = None,
    backend: Annotated[Backend | None, typer.Option(help="[default: aio]")] = None,
    block_size: Annotated[str | None, typer.Option(help="512 (default) or 4096.")] = None,
    bdev: Annotated[str | None, typer.Option(help="Serve this existing bdev instead.")] = None,
    rbd: Annotated[
        str | None, typer.Option(metavar="POOL/IMAGE", help="Serve this Ceph image instead.")
    ] = None,
    ceph_conf: Annotated[
        Path | None, typer.Option(help="For --rbd [default: /etc/ceph/ceph.conf].")
    ] = None,
    ceph_user: Annotated[str | None, typer.Option(help="For --rbd [default: admin].")] = None,
    bus: Annotated[Bus, typer.Option(help="How the guest sees it.")] = "blk",
    serial: Annotated[str | None, typer.Option(help="Up to 20 characters [default: NAME].")] = None,
    readonly: Annotated[bool, typer.Option("--readonly", help="Refuse writes.")] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Let another target open --path, for migration.")
    ] = False,
    packed: Annotated[bool, typer.Option("--packed", help="Use packed virtqueues.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Serve --path as raw bytes even if it looks like qcow2."),
    ] = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Make a disk."""
    target = Target(rpc_socket)
    if bdev and (path or size or backend or block_size):
        raise PenstockError("--bdev settles --path, --size, --backend and --block-size; omit them")
    if pool and (path or backend or block_size or bdev):
        raise PenstockError("--pool settles --path, --backend, --block-size and --bdev; omit them")
    if rbd is not None and (path or size or backend or bdev or pool):
        raise PenstockError("--rbd settles --path, --size, --backend, --bdev and --pool; omit them")
    if (ceph_conf or ceph_user) and rbd is None:
        raise PenstockError("--ceph-conf and --ceph-user are for a Ceph image; add --rbd")
    if shared and not (path or rbd):
        raise PenstockError("--shared is for a file or block device; add --path")
    if force and not path:
        raise PenstockError("--force is for a file or block device; add --path")
    if thin is not None and not pool:
        raise PenstockError("--thin and --thick are for a pool's disk; add --pool")
    if pool:
        if size is None:
            raise PenstockError(f"disk {name}: say how large it is, with --size")
        disk = volumes.create(
            target,
            name,
            pool,
            options.size("--size", size),
            thin=thin is not False,
            bus=bus,
            serial=serial,
            readonly=readonly,
            packed=packed,
        )
    elif rbd is not None:
        disk = disks.create_on_rbd(
            target,
            name,
            rbd,
            ceph_conf=ceph_conf,
            ceph_user=ceph_user,
            block_size=options.size("--block-size", block_size or "512"),
            bus=bus,
            serial=serial,
            readonly=readonly,
            packed=packed,
        )
    elif bdev:
        disk = disks.export(
            target, name, bdev, bus=bus, serial=serial, readonly=readonly, packed=packed
        )
    elif path is None and backend not in ("null", "malloc"):
        raise PenstockError(f"disk {name}: say where its data lives, with --path, --pool or --bdev")
    else:
        disk = disks.create(
            target,
            name,
            path=path,
            size_bytes=None if size is None else options.size("--size", size),
            backend=backend or "aio",
            block_size=options.size("--block-size", block_size or "512"),
            bus=bus,
            serial=serial,
            readonly=readonly,
            shared=shared,
            packed=packed,
            force=force,
        )
    print_disks([disk])


@app.command("list")
def list_(
    of_snapshots: Annotated[
        bool, typer.Option("--snapshots", help="List their snapshots instead.")
    ] = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
    json: options.Json = False,
) -> None:
    """List the target's disks."""
    if of_snapshots:
        _print_snapshots(snapshots.list_snapshots(Target(rpc_socket)), json=json)
        return
    found = disks.list_disks(Target(rpc_socket))
    if json:
        output.print_json(found)
    elif found:
        print_disks(found)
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
    target = Target(rpc_socket)
    plugs_blk = (disk := disks.find(target, name)).bus == "blk" and not disk.connected
    with closing(hypervisor.connect(connect)) as connection:
        now = attachments.attach(target, connection, name, domain, queues=queues)
        if now and plugs_blk and (caveat := attachments.hot_plug_caveat(connection, domain)):
            print(caveat, file=sys.stderr)
        with output.reading_back():
            print(attachments.describe_data_path(target, connection, name, domain))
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
def delete(
    name: Annotated[str, typer.Argument(metavar="NAME[@SNAPSHOT]")],
    with_snapshots: Annotated[
        bool, typer.Option("--snapshots", help="Delete the disk's snapshots too.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even if a domain refers to it, or it is down.")
    ] = False,
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Delete a disk or a snapshot. A disk made in a pool loses its data; any other keeps it."""
    target = Target(rpc_socket)
    if "@" in name:
        snapshots.delete(target, name)
        print(f"Snapshot {name} is deleted.")
        return
    disk = disks.find(target, name)
    attachments.check_unattached(target, disk, connect, force=force)
    must_wait = any(it.name == disk.pool and it.state != "up" for it in pools.list_pools(target))
    erased = disks.delete(target, name, with_snapshots=with_snapshots, force=force)
    if disk.imported:
        print(f"Disk {name} is deleted here. Its own host keeps the data.")
    elif erased and must_wait:
        print(f"Disk {name} is deleted. Its data is erased when its pool is up.")
    else:
        print(f"Disk {name} is deleted" + (", with its data." if erased else "."))


@app.command("accept-file")
def accept_file(
    name: str, path: options.AcceptedPath = None, rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET
) -> None:
    """Serve a disk that is down because its file or device was replaced, as by a restored copy."""
    target = Target(rpc_socket)
    if (disk := disks.find(target, name)).state != "down":
        raise PenstockError(f"disk {name} is not down; replace its file while penstockd is stopped")
    if disk.pool:
        raise PenstockError(
            f"disk {name} is in a pool; run `penstock pool accept-file {disk.pool}`"
        )
    files.accept_file(target, disk.share.bdev if disk.share else disk.bdev, path)
    print_disks([disk := disks.find(target, name)])
    if disk.state != "up":
        raise typer.Exit(1)


def _print_snapshots(found: list[snapshots.Snapshot], *, json: bool) -> None:
    if json:
        output.print_json(found)
    elif found:
        rows = [
            [each.name, each.pool, *map(units.format_size, (each.size_bytes, each.used_bytes))]
            for each in found
        ]
        output.print_table(["Snapshot", "Pool", "Size", "Used"], rows, figures_from=2)
    else:
        print("The target has no snapshots.")


def print_disks(found: list[disks.Disk]) -> None:
    """Print a table of disks, and under it why any of them is not up."""
    output.print_table(
        [
            *("Disk", "State", "Bus", "Size", "Used", "Access", "In use", "VM", "Data path"),
            *("Serial", "Bdev", "Socket"),
        ],
        [
            [
                disk.name,
                disk.state,
                disk.bus,
                "-" if disk.state == "down" else units.format_size(disk.size_bytes),
                "-" if disk.used_bytes is None else units.format_size(disk.used_bytes),
                "ro" if disk.readonly else "rw",
                "yes" if disk.connected else "no",
                disk.domain.name if disk.domain else "-",
                disk.data_path or "-",
                disk.serial,
                f"{disk.pool}/{disk.volume}" if disk.pool and disk.volume else disk.bdev,
                str(disk.socket),
            ]
            for disk in found
        ],
    )
    for disk in found:
        if disk.state != "up":
            output.print_fault(f"Disk {disk.name}", disk.state, disk.reason)
