"""The `penstock disk` commands."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path

import typer

from penstock.cli import options, output
from penstock.cli.options import NEW_PATH, TARGET, Connect, argument, option
from penstock.cli.output import Table, print_result
from penstock.errors import PenstockError
from penstock.host.endpoints import Endpoint, Transport
from penstock.monitor import health
from penstock.multihost import shares
from penstock.specs import Backend, Bus
from penstock.storage import disks, files, pools, snapshots, subsystems, transfers
from penstock.storage.disks import Disk, DiskOptions
from penstock.storage.image_files import Format
from penstock.target import Target
from penstock.util.units import format_size
from penstock.vm import attachments, freezing, hypervisor

app = typer.Typer()

NAME = argument("NAME", "The disk's name.")
NAME_OR_SNAPSHOT = argument("NAME[@SNAPSHOT]", "The name of a disk, or of one of its snapshots.")
DOMAIN = argument("DOMAIN", "The name of a libvirt domain.")
LABEL = argument("[SNAPSHOT]", "The snapshot's name. You may also write NAME@SNAPSHOT.", None)
BUS = option("--bus", "Whether the guest sees a virtio-blk or a virtio-scsi disk.", "blk")
SERIAL = option("--serial TEXT", "The serial number, of up to 20 characters. [default: NAME]")
READONLY = option("--readonly", "Refuse all writes to the disk.", False)
FORMAT = option("--format", "The format of FILE. [default: qcow2 for *.qcow2, otherwise raw]")
FREEZE = option(
    "--freeze/--no-freeze", "Briefly freeze a running guest's file systems, by its agent.", True
)
# Each option that says where a new disk's data is, with the others that may go with it.
_SOURCES = {
    "rbd": ("block_size", "shared"),
    "pool": ("size", "thin", "thick"),
    "bdev": (),
    "path": ("size", "backend", "block_size", "shared", "force"),
    "backend": ("size", "block_size"),
}
_THIN_HELP = "A thin disk takes space in its pool as it is written. A thick one reserves it all."


@app.command()
def create(
    name: str = NAME,
    path: Path | None = option("--path PATH", "Keep the data in this file or block device."),
    pool: str | None = option("--pool POOL", "Keep the data in a new volume of this pool."),
    bdev: str | None = option("--bdev BDEV", "Serve a bdev that the target already has."),
    rbd: str | None = option("--rbd POOL/IMAGE", "Serve this Ceph image."),
    size: str | None = option(
        "--size SIZE", "The size of a new volume, a new sparse file, or a null or malloc disk."
    ),
    thin: bool | None = option("--thin/--thick", f"{_THIN_HELP} [default: thin]"),
    backend: Backend | None = option(
        "--backend", "aio and uring open --path. malloc uses RAM; null drops writes. [default: aio]"
    ),
    block_size: str | None = option("--block-size SIZE", "512 or 4096 bytes. [default: 512]"),
    ceph_conf: Path | None = option(
        "--ceph-conf FILE", "Ceph's configuration, for --rbd. [default: /etc/ceph/ceph.conf]"
    ),
    ceph_user: str | None = option("--ceph-user NAME", "Ceph's user, for --rbd. [default: admin]"),
    bus: Bus = BUS,
    serial: str | None = SERIAL,
    readonly: bool = READONLY,
    shared: bool = option("--shared", "Let another target open --path, for live migration.", False),
    packed: bool = option("--packed", "Offer packed virtqueues to the guest.", False),
    force: bool = option("--force", "Serve --path even if it holds qcow2 or a pool.", False),
    target: Target = TARGET,
) -> None:
    """Create a disk. Say where its data goes with one of --path, --pool, --bdev and --rbd."""
    _check_one_source(locals())
    if (ceph_conf or ceph_user) and rbd is None:
        raise PenstockError("--ceph-conf and --ceph-user are for a Ceph image; add --rbd")
    common = DiskOptions(bus=bus, serial=serial, readonly=readonly, packed=packed)
    block = options.parse("--block-size", options.size, block_size or "512")
    if rbd is not None:
        disk = disks.create_on_rbd(
            target, name, rbd, ceph_conf=ceph_conf, ceph_user=ceph_user, block_size=block, **common
        )
    else:
        params = {"path": path and path.absolute(), "pool": pool, "bdev": bdev, "backend": backend}
        sizes = {
            "size_bytes": options.parse_optional("--size", options.size, size),
            "block_size": None if pool or bdev else block,
        }
        flags = {"thin": thin, "shared": shared, "force": force}
        disk = disks.create_from(target, name, **params, **sizes, **flags, **common)
    print_result(disk, *_describe(disk))


@app.command("list")
def list_(
    of_snapshots: bool = option("--snapshots", "List the snapshots instead.", False),
    target: Target = TARGET,
) -> None:
    """List the target's disks."""
    if not of_snapshots:
        found = disks.list_disks(target)
        print_result(found, *_describe(*found))
        return
    taken = snapshots.list_snapshots(target)
    rows = [
        {"Snapshot": each.name, "Pool": each.pool}
        | {"Size": format_size(each.size_bytes), "Used": format_size(each.used_bytes)}
        for each in taken
    ]
    print_result(taken, Table(rows, "The target has no snapshots.", figures_from=2))


@app.command()
def attach(
    name: str = NAME,
    domain: str = DOMAIN,
    queues: int | None = option(
        "--queues N", "How many virtqueues. [default: one for each vCPU, up to 128]", min=1, max=128
    ),
    share_memory: bool = option(
        "--share-memory", "If need be, edit the domain to share its memory, without asking.", False
    ),
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Add a disk to a domain, and hot-plug it if the domain is running."""
    plugs_blk = (disk := disks.find(target, name)).bus == "blk" and not disk.connected
    with closing(hypervisor.connect(connect)) as connection:
        edits = attachments.needs_memory_edit(connection, domain) and (
            share_memory or _agrees_to_share_memory(domain)
        )
        now = attachments.attach(
            target, connection, name, domain, queues=queues, share_memory=edits
        )
        advice = None if now else attachments.next_start(connection, domain)
        if now and plugs_blk and (caveat := attachments.hot_plug_caveat(connection, domain)):
            print(output.printable(caveat), file=sys.stderr)
        path = output.read_back(attachments.describe_data_path, target, connection, name, domain)
    text = f"{domain} has disk {name}" + ("." if now else " from its next start.")
    edit = f"The definition of {domain} now shares its memory." if edits else None
    print_result({"disk": name, "domain": domain, "in_effect": now}, edit, path, text, advice)


def _agrees_to_share_memory(domain: str) -> bool:
    if output.as_json or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    question = (
        f"{domain} does not share its memory, which the target needs. "
        "Edit its <memoryBacking>, with effect from its next start? [y/N] "
    )
    print(output.printable(question), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@app.command()
def detach(
    name: str = NAME, domain: str = DOMAIN, connect: Connect = None, target: Target = TARGET
) -> None:
    """Remove a disk from a domain, and unplug it if the domain is running."""
    with closing(hypervisor.connect(connect)) as connection:
        now = attachments.detach(target, connection, name, domain)
    text = f"no longer has disk {name}." if now else f"keeps {name} until it stops."
    print_result({"disk": name, "domain": domain, "in_effect": now}, f"{domain} {text}")


@app.command()
def delete(
    name: str = NAME_OR_SNAPSHOT,
    with_snapshots: bool = option("--snapshots", "Delete the disk's snapshots too.", False),
    force: bool = option("--force", "Delete it even if it is down or a domain has it.", False),
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Delete a disk or a snapshot. Only a disk that was created in a pool loses its data."""
    if "@" in name:
        snapshots.delete(target, name)
        print_result({"name": name, "erased": True}, f"Snapshot {name} is deleted.")
        return
    disk = disks.find(target, name)
    attachments.check_unattached(target, disk, connect, force=force)
    must_wait = any(it.name == disk.pool and it.state != "up" for it in pools.list_pools(target))
    erased = disks.delete(target, name, with_snapshots=with_snapshots, force=force)
    if disk.imported:
        ending = " here. Its own host keeps the data."
    elif erased:
        ending = ". Its data is erased when its pool is up." if must_wait else ", with its data."
    else:
        ending = "."
    print_result({"name": name, "erased": erased}, f"Disk {name} is deleted{ending}")


@app.command("accept-file")
def accept_file(name: str = NAME, path: Path | None = NEW_PATH, target: Target = TARGET) -> None:
    """Serve a disk that is down because its file or device was replaced, as by a restored copy."""
    if (disk := disks.find(target, name)).state != "down":
        raise PenstockError(f"disk {name} is not down; replace its file while penstockd is stopped")
    if pool := disk.pool:
        raise PenstockError(f"disk {name} is in a pool; run `penstock pool accept-file {pool}`")
    files.accept_file(target, disk.data_bdev, path)
    print_result(disk := disks.find(target, name), *_describe(disk))
    if disk.state != "up":
        raise typer.Exit(1)


@app.command()
def snapshot(
    name: str = NAME,
    label: str | None = LABEL,
    freeze: bool = FREEZE,
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Take a snapshot of a disk in a pool. The snapshot's name defaults to the time."""
    name, label = _disk_and_label(name, label)
    with output.steps() as progress:
        guest = freezing.guest_of(target, name, freeze=freeze, uri=connect, progress=progress)
        taken = snapshots.take(target, name, label, quiesce=guest, progress=progress)
    print_result(taken, f"Snapshot {taken.name} is taken.")


@app.command()
def rollback(
    name: str = NAME, label: str | None = LABEL, connect: Connect = None, target: Target = TARGET
) -> None:
    """Restore a disk that no guest is using to a snapshot. What was written since is lost."""
    name, label = _disk_and_label(name, label)
    if not label:
        fix = "`penstock disk list --snapshots` shows them"
        raise PenstockError(f"name the snapshot that {name} goes back to; {fix}")
    attachments.check_not_saved(disks.find(target, name), connect)
    disk = snapshots.roll_back(target, name, label)
    print_result(disk, f"Disk {name} is back at {name}@{label}.")


@app.command()
def clone(
    source: str = argument("DISK@SNAPSHOT", "The snapshot to clone."),
    name: str = NAME,
    bus: Bus = BUS,
    serial: str | None = SERIAL,
    readonly: bool = READONLY,
    target: Target = TARGET,
) -> None:
    """Create a thin disk from a snapshot, without copying its data."""
    disk = snapshots.clone(target, source, name, bus=bus, serial=serial, readonly=readonly)
    print_result(disk, *_describe(disk))


@app.command()
def resize(
    name: str = NAME,
    size: str = argument("SIZE", "The new size, such as 20G, or +SIZE to add to the size."),
    shrink: bool = option("--shrink", "Allow a smaller size. The data past it is lost.", False),
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Change the size of a disk in a pool. A disk may grow while a guest uses it."""
    size_bytes = options.parse("SIZE", options.size, size.removeprefix("+"))
    if size.startswith("+"):
        disk = disks.grow(target, name, size_bytes)
    else:
        if shrink and size_bytes < (disk := disks.find(target, name)).size_bytes:
            attachments.check_not_saved(disk, connect)
        disk = disks.resize(target, name, size_bytes, shrink=shrink)
    print_result(disk, f"Disk {name} is {format_size(disk.size_bytes)}.")


@app.command("import")
def import_(
    name: str = NAME,
    file: Path = argument("FILE", "The image file or block device to copy."),
    pool: str = option("--pool POOL", "The pool to create the disk in.", ...),
    image_format: Format | None = FORMAT,
    thin: bool = option("--thin/--thick", _THIN_HELP, True),
    bus: Bus = BUS,
    serial: str | None = SERIAL,
    readonly: bool = READONLY,
    scratch: Path | None = option(
        "--scratch DIR", "The folder to unpack a qcow2 image in. [default: $PENSTOCK_STATE_DIR]"
    ),
    target: Target = TARGET,
) -> None:
    """Create a disk in a pool from a raw or qcow2 image."""
    with output.steps() as progress:
        transfers.import_image(
            target,
            name,
            file,
            pool,
            image_format=image_format,
            thin=thin,
            scratch_dir=scratch,
            progress=progress,
            **DiskOptions(bus=bus, serial=serial, readonly=readonly),
        )
    disk = output.read_back(disks.find, target, name)
    print_result(disk, *(_describe(disk) if disk else ()))


@app.command()
def export(
    name: str = NAME_OR_SNAPSHOT,
    file: Path = argument("FILE", "The image file to create."),
    image_format: Format | None = FORMAT,
    force: bool = option("--force", "Replace FILE if it exists.", False),
    freeze: bool = FREEZE,
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Copy a disk in a pool, or a snapshot, to a raw or qcow2 image."""
    with output.steps() as progress:
        transfers.export_image(
            target,
            name,
            file,
            image_format=image_format,
            overwrite=force,
            quiesce=freezing.guest_of(target, name, freeze=freeze, uri=connect, progress=progress),
            progress=progress,
        )
    print_result({"name": name, "path": file.absolute()}, f"{name} is in {file}.")


@app.command()
def share(
    name: str = NAME,
    address: str = option(
        "--address IP[:PORT]", "This host's address to listen on. The port defaults to 4420.", ...
    ),
    hosts: list[str] | None = option(
        "--to HOST", "Allow this host, and create the disk there over SSH. May be repeated."
    ),
    nqns: list[str] | None = option(
        "--allow NQN", "Allow a host that connects by itself, as by nvme-cli. May be repeated."
    ),
    transport: Transport = option("--transport", "The NVMe-oF transport.", "tcp"),
    bdev: str | None = option("--bdev BDEV", "Create the disk from this volume or bdev first."),
    target: Target = TARGET,
) -> None:
    """Share a disk over NVMe-oF, with the hosts that you name and no others."""
    if not (hosts or nqns):
        raise PenstockError("say who gets the disk, with --to HOST or --allow NQN")
    where = Endpoint.parse(address, transport)
    with output.steps() as progress:
        made = shares.share(
            target, name, where, hosts or (), nqns=nqns or (), bdev=bdev, progress=progress
        )
    where = subsystems.endpoint_of(made.listen_address)
    print_result(made, f"Disk {name} is shared on {where}, as {made.nqn}.")


@app.command()
def unshare(
    name: str = NAME,
    hosts: list[str] | None = option("--from HOST", "Delete the disk there. May be repeated."),
    target: Target = TARGET,
) -> None:
    """Stop sharing a disk over NVMe-oF, and serve it directly again."""
    with output.steps() as progress:
        was_shared = shares.unshare(target, name, hosts or (), progress=progress)
    text = f"Disk {name} is this host's alone." if was_shared else f"Disk {name} is not shared."
    print_result({"name": name, "was_shared": was_shared}, text)


def _check_one_source(values: Mapping[str, object]) -> None:
    """Refuse the options of `create` that conflict. The target would name its RPC's parameters."""
    given = [key for key, value in values.items() if value not in (None, False)]
    given += ["thick"] if values["thin"] is False else []
    source = next((key for key in _SOURCES if key in given), None)
    about_data = set(_SOURCES).union(*_SOURCES.values())
    for key in given:
        if source and key in about_data and key not in (source, *_SOURCES[source]):
            flag = key.replace("_", "-")
            raise PenstockError(f"--{flag} does not go with --{source}; leave one of them out")


def _disk_and_label(name: str, label: str | None) -> tuple[str, str | None]:
    if label is None and "@" in name:
        name, _, label = name.partition("@")
    return name, label if label is None else label.removeprefix(f"{name}@")


def _describe(*found: Disk) -> Iterator[Table | str]:
    yield Table(list(map(_row, found)), "The target has no disks.")
    yield from (f"Disk {it.name} {health.fault_of(it)}" for it in found if it.state != "up")


def _row(disk: Disk) -> dict[str, object]:
    return {
        "Disk": disk.name,
        "State": disk.state,
        "Bus": disk.bus,
        "Size": None if disk.state == "down" else format_size(disk.size_bytes),
        "Used": None if disk.used_bytes is None else format_size(disk.used_bytes),
        "Access": "ro" if disk.readonly else "rw",
        "In use": "yes" if disk.connected else "no",
        "VM": disk.domain and disk.domain.name,
        "Data path": disk.data_path,
        "Serial": disk.serial,
        "Bdev": f"{disk.pool}/{disk.volume}" if disk.pool and disk.volume else disk.bdev,
        "Socket": disk.socket,
    }
