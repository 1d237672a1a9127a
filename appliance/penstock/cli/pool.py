"""The `penstock pool` commands."""

from pathlib import Path
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.monitor import health
from penstock.specs import FileBackend
from penstock.storage import files, pools
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import units

app = typer.Typer(help="Pools, for thin disks, snapshots and clones.", no_args_is_help=True)

_RECOVERABLE = 3


@app.command()
def create(
    name: str,
    path: Annotated[Path | None, typer.Option(help="The file or block device to format.")] = None,
    nvme: options.Nvme = None,
    namespace: options.Namespace = None,
    size: Annotated[str | None, typer.Option(help="Of a new file.")] = None,
    backend: Annotated[FileBackend, typer.Option(help="How the target reaches it.")] = "aio",
    block_size: Annotated[
        str | None, typer.Option(help="512 or 4096 [default: 512, or the device's].")
    ] = None,
    cluster_size: Annotated[
        str | None, typer.Option(help="The unit of allocation [default: 1MiB].")
    ] = None,
    force: options.Force = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Make a pool."""
    cluster_bytes = None if cluster_size is None else options.size("--cluster-size", cluster_size)
    if nvme is not None:
        if path or size or block_size or backend != "aio":
            raise PenstockError(
                "--nvme settles --path, --size, --backend and --block-size; omit them"
            )
        pool = pools.create_on_drive(
            Target(rpc_socket),
            name,
            nvme,
            namespace=namespace,
            cluster_bytes=cluster_bytes,
            force=force,
        )
        _print_pools([pool])
        return
    if namespace:
        raise PenstockError("--namespace is for an NVMe drive; add --nvme")
    if path is None:
        raise typer.BadParameter("say where the pool goes, with --path or --nvme")
    pool = pools.create(
        Target(rpc_socket),
        name,
        path,
        size_bytes=None if size is None else options.size("--size", size),
        backend=backend,
        block_size=None if block_size is None else options.size("--block-size", block_size),
        cluster_bytes=cluster_bytes,
        force=force,
    )
    _print_pools([pool])


@app.command("list")
def list_(rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET, json: options.Json = False) -> None:
    """List the target's pools."""
    found = pools.list_pools(Target(rpc_socket))
    if json:
        output.print_json(found)
    elif found:
        _print_pools(found)
    else:
        print("The target has no pools.")


@app.command("set")
def set_(
    name: str,
    warn: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="Used space that warns [at first: 80%].")
    ] = None,
    critical: Annotated[
        str | None, typer.Option(metavar="PERCENT", help="And that is critical [at first: 95%].")
    ] = None,
    full_wait: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long a write waits for room [at first: 60s]."),
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Change a pool's thresholds, or how long a write waits when the pool is full."""
    if warn is None and critical is None and full_wait is None:
        raise PenstockError("say what to change, with --warn, --critical or --full-wait")
    pool = pools.configure(
        Target(rpc_socket),
        name,
        warn_percent=None if warn is None else options.percent("--warn", warn),
        critical_percent=None if critical is None else options.percent("--critical", critical),
        full_wait_s=None if full_wait is None else options.seconds("--full-wait", full_wait),
    )
    _print_pools([pool])


@app.command()
def delete(
    name: str,
    force: Annotated[
        bool, typer.Option("--force", help="Forget a down or failed pool and its disks.")
    ] = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Delete a pool that has no disks and no snapshots. Its file stays."""
    pools.delete(Target(rpc_socket), name, force=force)
    print(f"Pool {name} is deleted.")


@app.command("open")
def open_(
    name: Annotated[str | None, typer.Argument(help="A pool that is listed as down.")] = None,
    bdev: Annotated[str | None, typer.Option(help="Or the bdev of one that is not listed.")] = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Take it from its host, which must be dead.")
    ] = False,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Open a pool that another host or an earlier version had last."""
    target, uuid = Target(rpc_socket), None
    if name is not None and bdev is None:
        pool = pools.find(target, name)
        bdev, uuid = pool.bdev, pool.uuid
    elif name is not None or bdev is None:
        raise typer.BadParameter("give either the pool's name or --bdev")
    is_safe = True
    if take_over:
        is_safe = pools.take_over(target, bdev, uuid=uuid)
    else:
        pools.open_on_bdev(target, bdev, uuid=uuid)
    [found] = target.call("bdev_get_bdevs", name=bdev)
    opened = [each for each in pools.list_pools(target) if each.bdev == found["name"]]
    _print_pools(opened)
    if not is_safe:
        print("This storage cannot shut the former host out, so keep that host switched off.")
    if [each.state for each in opened] != ["up"]:
        raise typer.Exit(1)


@app.command("accept-file")
def accept_file(
    name: str, path: options.AcceptedPath = None, rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET
) -> None:
    """Serve a pool that is down because its file or device was replaced, as by a restored copy."""
    target = Target(rpc_socket)
    if (pool := pools.find(target, name)).state != "down":
        raise PenstockError(f"pool {name} is not down; replace its file while penstockd is stopped")
    files.accept_file(target, pool.bdev, path)
    _print_pools([pool := pools.find(target, name)])
    if pool.state != "up":
        raise typer.Exit(1)


@app.command()
def check(
    path: Annotated[Path, typer.Argument(help="The pool's file or block device.")],
    json: options.Json = False,
) -> None:
    """Check a pool that no target has open. Writes nothing.

    The status is 0 if it is sound, 3 if a copy makes up for damage, and 1 if it cannot be opened.
    """
    found = pools.check(path)
    if json:
        output.print_json(found)
    else:
        free, size = map(units.format_size, (found.free_bytes, found.size_bytes))
        verdict = "is damaged, but has lost nothing" if found.damage else "is sound"
        print(
            f"Pool {found.name} {verdict}. Volumes: {len(found.volumes)}. Free: {free} of {size}."
        )
        for note in found.damage:
            print(f"  {note}")
        if found.damage:
            print("The target uses the other copy, and repairs this one at the pool's next change.")
    if found.damage:
        raise typer.Exit(_RECOVERABLE)


def _print_pools(found: list[pools.Pool]) -> None:
    figures = ["Level", "Size", "Used", "Free", "Promised", "Warn", "Critical", "Full wait"]
    figures += ["Cluster", "Volumes", "Snapshots"]
    output.print_table(
        ["Pool", "On", "State", *figures],
        [
            [pool.name, str(pool.path or pool.bdev), pool.state]
            + (["-"] * len(figures) if pool.state == "down" else _figures(pool))
            for pool in found
        ],
        figures_from=4,
    )
    for pool in found:
        if pool.state != "up":
            output.print_fault(f"Pool {pool.name}", pool.state, pool.reason)
        if pool.waiting_writes or pool.failed_writes:
            print(
                f"Pool {pool.name} has run out of room. Writes that wait now: "
                f"{pool.waiting_writes}. Writes that have failed: {pool.failed_writes}."
            )


def _figures(pool: pools.Pool) -> list[str]:
    return [
        pool.level,
        units.format_size(pool.size_bytes),
        f"{units.format_size(pool.used_bytes)} ({health.used_percent(pool)}%)",
        units.format_size(pool.free_bytes),
        units.format_size(pool.promised_bytes),
        f"{pool.warn_percent}%",
        f"{pool.critical_percent}%",
        f"{pool.full_wait_s} s",
        units.format_size(pool.cluster_bytes),
        str(pool.volumes),
        str(pool.snapshots),
    ]
