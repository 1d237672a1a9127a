"""`penstock fleet up`, `list` and `down`. The flags of `up` are a plan's keys."""

import shlex
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from pydantic import ValidationError

from penstock import fleet_state, fleets, plans
from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.specs import FleetSpec, Spec, TargetSpec

app = typer.Typer(
    help="Guests that stay up, each with a disk from the target.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(help="The fleet's name.")]
SpecT = TypeVar("SpecT", bound=Spec)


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
    with output.steps() as progress:
        state = fleets.up(
            name, spec, target_spec, uri=connect, force=force, progress=progress
        ).state
    _print_fleets([state])
    print(f"\nexport LIBVIRT_DEFAULT_URI={shlex.quote(state.uri)}")
    if state.rpc_socket.exists():
        print(f"export PENSTOCK_RPC_SOCKET={shlex.quote(str(state.rpc_socket))}")


@app.command("list")
def list_(json: options.Json = False) -> None:
    """List your fleets' guests."""
    states = list(fleet_state.load_all().values())
    if json:
        for state in states:
            fleets.follow_penstockd(state)
        output.print_json(
            [state.model_dump() | {"status": fleets.statuses(state)} for state in states]
        )
    elif states:
        _print_fleets(states)
    else:
        print("No fleet is up.")


@app.command()
def down(name: Name = "fleet") -> None:
    """Stop a fleet and remove all that `up` made."""
    fleets.down(fleet_state.load(name))
    print(f"Fleet {name} is down.")


def _from_flags(model: type[SpecT], **flags: object) -> SpecT:
    try:
        return model.model_validate({k: v for k, v in flags.items() if v is not None})
    except ValidationError as error:
        (key, *_), cause = plans.explain(error.errors()[0])
        flag = "stack" if key == "mix" else key.replace("_", "-")
        raise PenstockError(f"--{flag}: {cause}") from error


def _print_fleets(states: list[fleet_state.FleetState]) -> None:
    rows = []
    for state in states:
        statuses = fleets.statuses(state)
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
                ]
            )
    output.print_table(["Fleet", "VM", "State", "Stack", "Disk", "Cores", "Accel", "Memory"], rows)
