"""The `penstock fleet` commands. The options of `up` are named after a plan's keys."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

import typer
from pydantic import ValidationError

from penstock.cli import options, output
from penstock.cli.options import TARGET, Connect, argument, option
from penstock.cli.output import Table, print_result
from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.host import endpoints
from penstock.multihost import distributed_fleets
from penstock.multihost.distributed_fleets import FleetStatus
from penstock.multihost.migrate import migration
from penstock.plans import mistakes
from penstock.specs import FleetSpec, Spec, TargetSpec
from penstock.target import Target
from penstock.util import units
from penstock.vm import fleet_state

app = typer.Typer()

NAME = argument("[NAME]", "The fleet's name.", "fleet")
_Spec = TypeVar("_Spec", bound=Spec)


@app.command()
def up(
    name: str = NAME,
    vms: int | None = option("--vms -n N", "The number of guests. [default: 1]"),
    stack: list[str] | None = option(
        "--stack STACK",
        "How the disks are served: blk/split, scsi/split, blk/lvol, scsi/lvol, or a baseline such "
        "as kernel/vhost-scsi, qsd/blk, qemu/virtio-blk or spdk/blk/split. If it is repeated, the "
        "guests take the stacks in turn. [default: blk/split]",
    ),
    thin: bool | None = option("--thin/--thick", "Whether lvol disks are thin. [default: thick]"),
    packed: bool | None = option("--packed", "Use packed virtqueues for the disks."),
    boot: str | None = option(
        "--boot overlay|clone",
        "Boot from a qcow2 overlay on the image, or from a clone in the target. [default: overlay]",
    ),
    vcpus: int | None = option("--vcpus N", "The vCPUs of each guest. [default: 1]"),
    memory: str | None = option(
        "--memory SIZE", "The memory of each guest. [default: 320MiB, or 1GiB with --image]"
    ),
    disk_size: str | None = option("--disk-size SIZE", "The size of each disk. [default: 256MiB]"),
    accel: str | None = option("--accel auto|kvm|tcg", "QEMU's accelerator. [default: auto]"),
    memory_backing: str | None = option(
        "--memory-backing auto|hugepages|memfd", "What backs the guests' memory. [default: auto]"
    ),
    page_size: str | None = option(
        "--page-size 2MiB|1GiB", "The size of the guests' hugepages. [default: 2MiB]"
    ),
    cpuset: str | None = option("--cpuset CPUS", "Keep the guests on these CPUs, as in 4-9,12."),
    nodeset: str | None = option("--nodeset NODES", "Keep the guests on these NUMA nodes."),
    image: Path | None = option(
        "--image FILE", "Boot this cloud image, qcow2 or raw. [default: Penstock's own image]"
    ),
    emulator: Path | None = option("--emulator FILE", "The QEMU to run. [default: libvirt's]"),
    cgroup: str | None = option("--cgroup v1|v2", "The guests' version of cgroups. [default: v2]"),
    setup: str | None = option(
        "--setup auto|cloud-init|agent", "What configures each guest at boot. [default: auto]"
    ),
    boot_timeout: str | None = option(
        "--boot-timeout TIME",
        "How long each guest may take to boot. [default: 5m, or 20m with --image]",
    ),
    cores: int | None = option("--cores N", "The number of the target's cores. [default: 1]"),
    target_cpuset: str | None = option("--target-cpuset CPUS", "Put the reactors on these CPUs."),
    target_nodeset: str | None = option("--target-nodeset NODES", "Put them on these NUMA nodes."),
    cpu_limit: str | None = option(
        "--cpu-limit PERCENT", "Limit the target's CPU time, where 100% is one core."
    ),
    spdk_dir: Path | None = option("--spdk-dir DIR", "A built SPDK tree, for the spdk/ stacks."),
    backend: str | None = option(
        "--backend aio|uring|null|malloc", "The kind of bdev under the disks. [default: aio]"
    ),
    path: list[Path] | None = option(
        "--path PATH",
        "A file or block device to put the disks on. If this, --nvme or --bdev is repeated, the "
        "guests take the drives in turn. [default: a scratch file]",
    ),
    block_size: str | None = option("--block-size SIZE", "512 or 4096 bytes. [default: 512]"),
    nvme: list[str] | None = options.NVME,
    namespace: int | None = options.NAMESPACE,
    rpc_socket: Path | None = option("--rpc-socket -r PATH", "Use this target, and start none."),
    bdev: list[str] | None = option(
        "--bdev BDEV", "With --rpc-socket, a bdev to put the disks on."
    ),
    hosts: list[str] | None = option(
        "--host HOST", "Spread the guests over these hosts, by SSH. Repeat it for each host."
    ),
    connect: Connect = None,
    force: options.Force = False,
) -> None:
    """Start a fleet. It gets a target and a libvirt of its own, unless you name yours."""
    given = {key: value for key, value in locals().items() if value is not None}
    spec = _from_options(FleetSpec, given, {"mix": "stack"})
    target_spec = _from_options(
        TargetSpec, given, {"cpuset": "target_cpuset", "nodeset": "target_nodeset"}
    )
    if hosts and connect:
        raise PenstockError("--connect is for this host alone; give --host as a libvirt URI")
    exports = []
    with output.steps() as progress:
        if hosts:
            found = distributed_fleets.up(
                name, spec, target_spec, hosts, force=force, progress=progress
            )
        else:
            fleet = lifecycle.up(
                name, spec, target_spec, uri=connect, force=force, progress=progress
            )
            found = [FleetStatus.of(fleet.state)]
            exports = ["", f"export LIBVIRT_DEFAULT_URI={shlex.quote(fleet.state.uri)}"]
            if (socket := fleet.state.rpc_socket).exists():
                exports.append(f"export PENSTOCK_RPC_SOCKET={shlex.quote(str(socket))}")
    _print_fleets(found, *exports)


@app.command("list")
def list_() -> None:
    """List the guests of your fleets."""
    found = [
        fleet
        for name in distributed_fleets.names()
        for fleet in distributed_fleets.statuses(
            name, lambda problem: output.print_lines(problem, file=sys.stderr)
        )
    ]
    for state in fleet_state.load_all().values():
        if all(fleet.state.id != state.id for fleet in found):
            if output.as_json:
                lifecycle.follow_penstockd(state)
            found.append(FleetStatus.of(state))
    _print_fleets(found)


@app.command()
def migrate(
    vm: str = argument("VM", "The name of a fleet's guest, or of any domain, on this host."),
    host: str = argument("HOST", "The destination, as [USER@]HOST[:PORT] or a libvirt URI."),
    address: str | None = option(
        "--address IP", "Send memory unencrypted to this address of HOST, and not through SSH."
    ),
    max_downtime: str = option("--max-downtime TIME", "The longest pause to aim for.", "300ms"),
    timeout: str = option("--timeout TIME", "Give up after this, and keep the guest here.", "10m"),
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    """Move a running guest to another host, with its disks and their limits."""
    downtime_us = options.parse("--max-downtime", units.parse_latency, max_downtime)
    chosen = migration.Options(
        address=address and options.parse("--address", endpoints.check_address, address),
        max_downtime_ms=max(1, downtime_us // 1000),
        timeout_s=options.parse("--timeout", units.parse_duration, timeout),
    )
    with output.steps() as progress:
        migration.migrate(vm, host, target, uri=connect, options=chosen, progress=progress)
    print_result({"vm": vm, "host": host}, f"{vm} is on {host}.")


@app.command()
def down(
    name: str = NAME,
    force: bool = option("--force", "Also delete the disks and snapshots that you added.", False),
) -> None:
    """Stop a fleet, and remove everything that `fleet up` created."""
    if name in distributed_fleets.names():
        with output.steps() as progress:
            distributed_fleets.down(name, progress, force=force)
    else:
        lifecycle.down(fleet_state.load(name), force=force)
    print_result({"name": name}, f"Fleet {name} is down.")


def _from_options(
    model: type[_Spec], given: Mapping[str, object], renamed: dict[str, str]
) -> _Spec:
    """Fill a table from the options. `renamed` has those that are not named after their keys."""
    names = {
        key: renamed.get(key, key) for key in model.model_fields if key not in renamed.values()
    }
    try:
        return model.model_validate({key: given[it] for key, it in names.items() if it in given})
    except ValidationError as error:
        (key, *_), cause = mistakes.explain(error.errors()[0])
        raise PenstockError(f"--{names.get(key, key).replace('_', '-')}: {cause}") from error


def _print_fleets(found: list[FleetStatus], *lines: str) -> None:
    has_hosts = any(fleet.host for fleet in found)
    rows = [
        {
            "Fleet": fleet.state.name,
            "VM": member.name,
            "State": fleet.statuses[member.name],
            "Stack": member.stack,
            "Disk": member.disk,
            "Cores": ",".join(map(str, member.cpus)),
            "Accel": fleet.state.accel,
            "Memory": "hugepages" if fleet.state.hugepages else "memfd",
            **({"Host": fleet.host or "local"} if has_hosts else {}),
        }
        for fleet in found
        for member in fleet.state.members
    ]
    fleets = [it.state.model_dump() | {"status": it.statuses, "host": it.host} for it in found]
    print_result(fleets, Table(rows, "No fleet is up."), *lines)
