"""`penstock fleet up`, `list`, `migrate` and `down`. The flags of `up` are a plan's keys."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from pydantic import ValidationError

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.host import endpoints
from penstock.multihost import kept_fleets
from penstock.multihost.kept_fleets import Share
from penstock.multihost.migrate import migration
from penstock.plans import loader
from penstock.specs import FleetSpec, Spec, TargetSpec
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import units
from penstock.vm import fleet_state

app = typer.Typer(
    help="Guests that stay up, each with a disk from the target.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="The fleet's name.")]
SpecT = TypeVar("SpecT", bound=Spec)
ValueT = TypeVar("ValueT")


@app.command()
def up(
    name: Name = "fleet",
    vms: Annotated[int | None, typer.Option("--vms", "-n", help="Guests [default: 1].")] = None,
    stack: Annotated[
        list[str] | None,
        typer.Option(
            help="blk/split (default), scsi/split, blk/lvol, scsi/lvol; repeat to mix. "
            "Baselines: kernel/vhost-scsi, qsd/blk, qemu/virtio-blk, spdk/blk/split and so on."
        ),
    ] = None,
    thin: Annotated[
        bool | None, typer.Option("--thin/--thick", help="For lvol disks [default: thick].")
    ] = None,
    packed: Annotated[
        bool | None, typer.Option("--packed", help="Use packed virtqueues for the disks.")
    ] = None,
    boot: Annotated[
        str | None, typer.Option(help="overlay (default), or clone: served by the target.")
    ] = None,
    vcpus: Annotated[int | None, typer.Option(help="For each guest [default: 1].")] = None,
    memory: Annotated[str | None, typer.Option(help="For each guest [default: 320MiB].")] = None,
    disk_size: Annotated[str | None, typer.Option(help="For each guest [default: 256MiB].")] = None,
    accel: Annotated[str | None, typer.Option(help="auto (default), kvm or tcg.")] = None,
    memory_backing: Annotated[
        str | None, typer.Option(help="auto (default), hugepages or memfd.")
    ] = None,
    emulator: Annotated[Path | None, typer.Option(help="QEMU's path [default: libvirt's].")] = None,
    cgroup: Annotated[str | None, typer.Option(help="In the guests: v2 (default) or v1.")] = None,
    setup: Annotated[str | None, typer.Option(help="auto (default), cloud-init or agent.")] = None,
    boot_timeout: Annotated[str | None, typer.Option(help="For each guest [default: 5m].")] = None,
    cores: Annotated[int | None, typer.Option(help="For the target [default: 1].")] = None,
    cpu_limit: Annotated[
        str | None, typer.Option(help="For the target, in percent of one core.")
    ] = None,
    spdk_dir: Annotated[Path | None, typer.Option(help="A built SPDK, for its stacks.")] = None,
    backend: Annotated[str | None, typer.Option(help="aio (default), uring, null, malloc.")] = None,
    path: Annotated[
        Path | None, typer.Option(help="File or device to use [default: a scratch file].")
    ] = None,
    block_size: Annotated[str | None, typer.Option(help="512 (default) or 4096.")] = None,
    nvme: options.Nvme = None,
    namespace: options.Namespace = None,
    rpc_socket: Annotated[
        Path | None, typer.Option("--rpc-socket", "-r", help="Use this target; start none.")
    ] = None,
    bdev: Annotated[str | None, typer.Option(help="That target's bdev to use.")] = None,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--host", metavar="HOST", help="Deal the guests out to hosts; repeat it."),
    ] = None,
    connect: options.Connect = None,
    force: options.Force = False,
) -> None:
    """Start a fleet, with a target and a libvirt of its own unless you name yours."""
    spec = _from_flags(
        FleetSpec,
        vms=vms,
        mix=stack,
        thin=thin,
        packed=packed,
        boot=boot,
        vcpus=vcpus,
        memory=memory,
        disk_size=disk_size,
        accel=accel,
        memory_backing=memory_backing,
        emulator=emulator,
        cgroup=cgroup,
        setup=setup,
        boot_timeout=boot_timeout,
    )
    target_spec = _from_flags(
        TargetSpec,
        cores=cores,
        cpu_limit=cpu_limit,
        spdk_dir=spdk_dir,
        backend=backend,
        path=path,
        block_size=block_size,
        nvme=nvme,
        namespace=namespace,
        rpc_socket=rpc_socket,
        bdev=bdev,
    )
    if hosts:
        if connect:
            raise PenstockError("--connect is for this host alone; give --host as a libvirt URI")
        with output.steps() as progress:
            shares = kept_fleets.up(name, spec, target_spec, hosts, force=force, progress=progress)
        _print_fleets(shares)
        return
    with output.steps() as progress:
        state = lifecycle.up(
            name, spec, target_spec, uri=connect, force=force, progress=progress
        ).state
    _print_fleets([Share(state=state, statuses=lifecycle.statuses(state))])
    print(f"\nexport LIBVIRT_DEFAULT_URI={shlex.quote(state.uri)}")
    if state.rpc_socket.exists():
        print(f"export PENSTOCK_RPC_SOCKET={shlex.quote(str(state.rpc_socket))}")


@app.command("list")
def list_(json: options.Json = False) -> None:
    """List your fleets' guests."""
    shares = [
        share
        for name in kept_fleets.recorded()
        for share in kept_fleets.shares(name, lambda problem: print(problem, file=sys.stderr))
    ]
    for state in fleet_state.load_all().values():
        if all(share.state.id != state.id for share in shares):
            if json:
                lifecycle.follow_penstockd(state)
            shares.append(Share(state=state, statuses=lifecycle.statuses(state)))
    if json:
        output.print_json(
            [
                each.state.model_dump() | {"status": each.statuses, "host": each.host}
                for each in shares
            ]
        )
    elif shares:
        _print_fleets(shares)
    else:
        print("No fleet is up.")


@app.command()
def migrate(
    vm: Annotated[str, typer.Argument(help="A fleet's guest, or any domain, on this host.")],
    host: Annotated[str, typer.Argument(help="Where it goes: [USER@]HOST or a libvirt URI.")],
    address: Annotated[
        str | None,
        typer.Option(metavar="IP", help="Send its memory there unencrypted, not through SSH."),
    ] = None,
    max_downtime: Annotated[str, typer.Option(help="How long it may be paused.")] = "300ms",
    timeout: Annotated[str, typer.Option(help="After this it stays where it is.")] = "10m",
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Move a running guest to another host, with its disks and their limits."""
    terms = migration.Terms(
        address=address and _parsed("--address", endpoints.check_address, address),
        max_downtime_ms=max(
            1, _parsed("--max-downtime", units.parse_latency, max_downtime) // 1000
        ),
        timeout_s=_parsed("--timeout", units.parse_duration, timeout),
    )
    with output.steps() as progress:
        migration.migrate(vm, host, Target(rpc_socket), uri=connect, terms=terms, progress=progress)
    print(f"{vm} is on {host}.")


@app.command()
def down(
    name: Name = "fleet",
    force: Annotated[
        bool,
        typer.Option("--force", help="Also delete disks and snapshots that you added to it."),
    ] = False,
) -> None:
    """Stop a fleet and remove all that `up` made."""
    if name in kept_fleets.recorded():
        with output.steps() as progress:
            kept_fleets.down(name, progress, force=force)
    else:
        lifecycle.down(fleet_state.load(name), force=force)
    print(f"Fleet {name} is down.")


def _parsed(flag: str, parse: Callable[[str], ValueT], text: str) -> ValueT:
    try:
        return parse(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error


def _from_flags(model: type[SpecT], **flags: object) -> SpecT:
    try:
        return model.model_validate({k: v for k, v in flags.items() if v is not None})
    except ValidationError as error:
        (key, *_), cause = loader.explain(error.errors()[0])
        flag = "stack" if key == "mix" else key.replace("_", "-")
        raise PenstockError(f"--{flag}: {cause}") from error


def _print_fleets(shares: list[Share]) -> None:
    rows, spans = [], any(share.host for share in shares)
    for share in shares:
        state, statuses = share.state, share.statuses
        memory = "hugepages" if state.hugepages else "memfd"
        for member in state.members:
            cores = ",".join(map(str, member.cpus))
            status = statuses[member.name]
            rows.append(
                [
                    state.name,
                    member.name,
                    status,
                    member.stack,
                    member.disk,
                    cores,
                    state.accel,
                    memory,
                    *([share.host or "local"] if spans else []),
                ]
            )
    columns = ["Fleet", "VM", "State", "Stack", "Disk", "Cores", "Accel", "Memory"]
    output.print_table(columns + (["Host"] if spans else []), rows)
