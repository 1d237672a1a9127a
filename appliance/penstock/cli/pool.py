"""The `penstock pool` commands."""

from collections.abc import Iterator
from pathlib import Path

import typer

from penstock.cli import options
from penstock.cli.options import NEW_PATH, TARGET, argument, option, parse_optional
from penstock.cli.output import Table, print_result
from penstock.errors import PenstockError
from penstock.monitor import health
from penstock.specs import FileBackend
from penstock.storage import files, pools
from penstock.storage.pools import Pool, PoolOptions
from penstock.target import Target
from penstock.util.units import format_size

app = typer.Typer()

NAME = argument("NAME", "The pool's name.")
_RECOVERABLE_STATUS = 3


@app.command()
def create(
    name: str = NAME,
    path: Path | None = option("--path PATH", "Use this file or block device."),
    nvme: str | None = options.NVME,
    namespace: int | None = options.NAMESPACE,
    size: str | None = option("--size SIZE", "Create --path as a sparse file of this size."),
    backend: FileBackend = option("--backend", "The kernel interface for I/O to --path.", "aio"),
    block_size: str | None = option(
        "--block-size SIZE", "512 or 4096 bytes, for all its disks. [default: the device's, or 512]"
    ),
    cluster_size: str | None = option(
        "--cluster-size SIZE", "The unit in which disks take space, a power of two. [default: 1MiB]"
    ),
    force: options.Force = False,
    target: Target = TARGET,
) -> None:
    """Format a file, a block device or an NVMe drive as a pool."""
    cluster_bytes = parse_optional("--cluster-size", options.size, cluster_size)
    common = PoolOptions(cluster_bytes=cluster_bytes, force=force)
    if nvme is not None and (path or size or block_size or backend != "aio"):
        raise PenstockError("--nvme settles --path, --size, --backend and --block-size; omit them")
    if nvme is not None:
        pool = pools.create_on_drive(target, name, nvme, namespace=namespace, **common)
    elif namespace:
        raise PenstockError("--namespace is for an NVMe drive; add --nvme")
    elif path is None:
        raise typer.BadParameter("say where the pool goes, with --path or --nvme")
    else:
        size_bytes = parse_optional("--size", options.size, size)
        block = parse_optional("--block-size", options.size, block_size)
        pool = pools.create(
            target, name, path, size_bytes=size_bytes, backend=backend, block_size=block, **common
        )
    print_result(pool, *_describe(pool))


@app.command("list")
def list_(target: Target = TARGET) -> None:
    """List the target's pools."""
    found = pools.list_pools(target)
    print_result(found, *_describe(*found))


@app.command("set")
def set_(
    name: str = NAME,
    warn: str | None = option("--warn PERCENT", "Warn when this much is used. It starts at 80%."),
    critical: str | None = option(
        "--critical PERCENT", "Report a critical level when this much is used. It starts at 95%."
    ),
    full_wait: str | None = option(
        "--full-wait TIME", "How long a write waits for space before it fails. It starts at 60s."
    ),
    target: Target = TARGET,
) -> None:
    """Change a pool's thresholds, or how long a write waits when the pool is full."""
    if warn is None and critical is None and full_wait is None:
        raise PenstockError("say what to change, with --warn, --critical or --full-wait")
    pool = pools.configure(
        target,
        name,
        warn_percent=parse_optional("--warn", options.percent, warn),
        critical_percent=parse_optional("--critical", options.percent, critical),
        full_wait_s=parse_optional("--full-wait", options.seconds, full_wait),
    )
    print_result(pool, *_describe(pool))


@app.command()
def delete(
    name: str = NAME,
    force: bool = option("--force", "Forget a pool that is down or failed, and its disks.", False),
    target: Target = TARGET,
) -> None:
    """Delete a pool that has no disks and no snapshots. Its file stays."""
    pools.delete(target, name, force=force)
    print_result({"name": name}, f"Pool {name} is deleted.")


@app.command("open")
def open_(
    name: str | None = argument("[NAME]", "The name of a pool that is listed as down.", None),
    bdev: str | None = option("--bdev BDEV", "Open the pool on this bdev, if it is not listed."),
    take_over: bool = option("--take-over", "Take it from a host that died with it open.", False),
    target: Target = TARGET,
) -> None:
    """Open a pool that was last used by another host or by an earlier version."""
    uuid = None
    if name is not None and bdev is None:
        pool = pools.find(target, name)
        bdev, uuid = pool.bdev, pool.uuid
    elif name is not None or bdev is None:
        raise typer.BadParameter("give either the pool's name or --bdev")
    warning = None
    if not take_over:
        pools.open_on_bdev(target, bdev, uuid=uuid)
    elif not pools.take_over(target, bdev, uuid=uuid):
        warning = "This storage cannot shut the former host out, so keep that host switched off."
    [found] = target.call("bdev_get_bdevs", name=bdev)
    opened = [each for each in pools.list_pools(target) if each.bdev == found["name"]]
    result = {"pool": opened[0] if opened else None, "warning": warning}
    print_result(result, *_describe(*opened), warning)
    if [each.state for each in opened] != ["up"]:
        raise typer.Exit(1)


@app.command("accept-file")
def accept_file(name: str = NAME, path: Path | None = NEW_PATH, target: Target = TARGET) -> None:
    """Serve a pool that is down because its file or device was replaced, as by a restored copy."""
    if (pool := pools.find(target, name)).state != "down":
        raise PenstockError(f"pool {name} is not down; replace its file while penstockd is stopped")
    files.accept_file(target, pool.bdev, path)
    print_result(pool := pools.find(target, name), *_describe(pool))
    if pool.state != "up":
        raise typer.Exit(1)


@app.command()
def check(path: Path = argument("PATH", "The pool's file or block device.")) -> None:
    """Check a pool that no target has open. Nothing is written.

    The exit status is 0 if the pool is sound, 3 if some metadata is damaged but its second copy
    is whole, and 1 if the pool cannot be opened.
    """
    found = pools.check(path)
    space = f"{format_size(found.free_bytes)} of {format_size(found.size_bytes)}"
    verdict = "is damaged, but has lost nothing" if found.damage else "is sound"
    lines = [f"Pool {found.name} {verdict}. Volumes: {len(found.volumes)}. Free: {space}."]
    if found.damage:
        lines += [f"  {note}" for note in found.damage]
        lines += ["The target uses the other copy, and repairs this one at the pool's next change."]
    print_result(found, *lines)
    if found.damage:
        raise typer.Exit(_RECOVERABLE_STATUS)


def _describe(*found: Pool) -> Iterator[Table | str]:
    yield Table(list(map(_row, found)), "The target has no pools.", figures_from=4)
    for pool in found:
        if pool.state != "up":
            yield f"Pool {pool.name} {health.fault_of(pool)}"
        if pool.waiting_writes or pool.failed_writes:
            yield (
                f"Pool {pool.name} has run out of room. Writes that wait now: "
                f"{pool.waiting_writes}. Writes that have failed: {pool.failed_writes}."
            )


def _row(pool: Pool) -> dict[str, object]:
    figures = {
        "Level": pool.level,
        "Size": format_size(pool.size_bytes),
        "Used": f"{format_size(pool.used_bytes)} ({health.used_percent(pool)}%)",
        "Free": format_size(pool.free_bytes),
        "Promised": format_size(pool.promised_bytes),
        "Warn": f"{pool.warn_percent}%",
        "Critical": f"{pool.critical_percent}%",
        "Full wait": f"{pool.full_wait_s} s",
        "Cluster": format_size(pool.cluster_bytes),
        "Volumes": pool.volumes,
        "Snapshots": pool.snapshots,
    }
    known = dict.fromkeys(figures) if pool.state == "down" else figures
    return {"Pool": pool.name, "On": pool.path or pool.bdev, "State": pool.state, **known}
