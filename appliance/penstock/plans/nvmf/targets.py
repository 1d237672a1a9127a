"""The target of a plan over a fabric. These operations run in an agent on the target's host.

The agent undoes everything that they make when its session ends, however it ends.
"""

import platform
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from penstock.baselines import common
from penstock.errors import PenstockError
from penstock.host import facts, kernel_nvmf, workspace
from penstock.host.endpoints import Endpoint
from penstock.host.kernel_nvmf import Tag
from penstock.load import cpu_use, spdk
from penstock.plans.bdev import devices
from penstock.plans.bdev.devices import Device
from penstock.plans.bdev.drives import Drives
from penstock.plans.nvmf.specs import FabricSpec, NvmfPlan, Step, engine_of
from penstock.plans.protocol import why_not
from penstock.results.models import CpuUse, Environment
from penstock.ssh.agent import Session, operation
from penstock.storage import subsystems
from penstock.target import Target, running_target
from penstock.util import processes, units
from penstock.util.daemons import Daemon
from penstock.vm import fleet_storage

SPDK_MEMORY_MIB = 512
_NULL_BYTES = 16 * units.GIB
_RDMA_DEVICES = Path("/sys/class/infiniband")


class Support(BaseModel):
    """What one host can do as an initiator or as a target."""

    host: Environment
    missing: dict[str, str]
    """Each implementation that it cannot run, with the reason."""
    has_rdma: bool
    has_soft_rdma: bool

    @classmethod
    def here(cls, **missing: str | None) -> Self:
        return cls(
            host=Environment.here({}),
            missing={end: why for end, why in missing.items() if why},
            has_rdma=any(_RDMA_DEVICES.glob("*")),
            has_soft_rdma=any(_RDMA_DEVICES.glob("*/parent")),
        )


@dataclass
class _State:
    """What the agent keeps from one operation to the next."""

    plan: NvmfPlan
    workspace: workspace.Workspace
    tag: Tag
    drives: Drives | None = None
    stop_target: ExitStack = field(default_factory=ExitStack)
    server: Daemon | None = None
    client: Target | None = None
    sampler: cpu_use.Sampler | None = None


@operation
def support(_session: Session, plan: NvmfPlan) -> Support:
    """Find out which targets this host can run."""
    modules = [] if plan.drive_plan() else ["null_blk"]
    return Support.here(
        penstock=why_not(lambda: processes.find_own_program("penstockd")),
        kernel=kernel_nvmf.obstacle(f"nvmet_{plan.fabric.transport}", *modules),
        spdk=why_not(lambda: spdk.find_program(plan.fabric.spdk_dir, "nvmf_tgt")),
    )


@operation
def check(_session: Session, plan: NvmfPlan, force: bool) -> None:
    """Refuse an address or drives that this host cannot use."""
    _free_port(plan.fabric)
    if drive_plan := plan.drive_plan():
        devices.check(drive_plan, force=force)


@operation
def prepare(session: Session, plan: NvmfPlan, tag: Tag, force: bool) -> str:
    """Prepare the drives, and describe them for the report."""
    space = session.undo.enter_context(workspace.opened())
    space.claim_fabric(tag.text)
    state = session.hold(_State(plan, space, tag))
    session.undo.push(state.stop_target)
    if drive_plan := plan.drive_plan():
        state.drives = Drives(drive_plan, space, session.progress, force=force)
        return devices.describe(drive_plan)
    return (
        "A null device behind each subsystem, so the figures are the fabric's and the software's."
    )


@operation
def precondition(session: Session, pattern: str) -> str:
    drives = session.held(_State).drives
    return drives.precondition(pattern) if drives else "None."


@operation
def serve(session: Session, step: Step) -> tuple[Endpoint, str]:
    """Start a case's target. Returns where it listens, and its version."""
    state = session.held(_State)
    fabric, count, tag = state.plan.fabric, state.plan.matrix.subsystems, state.tag
    # penstockd picks a port as it listens, so nobody can take it first. The others need one.
    port = fabric.port if step.target == "penstock" else _free_port(fabric)
    endpoint = Endpoint(fabric.transport, fabric.address or "", port)
    drives = state.drives.of(engine_of(step.target), count) if state.drives else []
    state.server = state.client = None
    if step.target == "kernel":
        state.stop_target.callback(kernel_nvmf.remove, tag)
        paths = [drive.path for drive in drives if drive.path]
        kernel_nvmf.serve(tag, paths or kernel_nvmf.null_devices(tag, count, _NULL_BYTES), endpoint)
        return endpoint, platform.release()
    # The target takes the last cores, because an initiator on this host has the first.
    cores = facts.usable_cores()[-step.target_cores :]
    client, pid = _start(state, step.target == "spdk", cores, devices.has_hardware(drives))
    state.workspace.adopt(pid)
    state.server, state.client = Daemon.of(pid), client
    for index in range(count):
        bdev = _create_bdev(client, step.target == "spdk", index, drives[index] if drives else None)
        endpoint = subsystems.create(client, tag.subsystem(index), bdev, endpoint, [tag.host])
    common.set_affinity(pid, cores)
    return endpoint, client.version()


@operation
def start_counting(session: Session) -> None:
    """Sample the CPU use from the first request that the target serves."""
    state = session.held(_State)
    load, server, client = state.plan.load, state.server, state.client
    before = _served_ios(client)
    state.sampler = cpu_use.Sampler(
        lambda: server.cpu_s() if server else None,
        ramp_s=load.ramp,
        runtime_s=load.runtime,
        has_begun=lambda: before is None or _served_ios(client) != before,
    )
    session.tick = state.sampler.sample


@operation
def stop(session: Session) -> CpuUse:
    """Stop the case's target, and return its CPU use."""
    state = session.held(_State)
    assert state.sampler
    use, session.tick = state.sampler.use(), lambda: None
    with processes.uninterrupted():
        state.stop_target.close()
    return use


def _served_ios(client: Target | None) -> int | None:
    """This is None for the kernel's target, and for one that has died, as the initiator reports."""
    if client:
        with suppress(PenstockError):
            return sum(fleet_storage.ios_by_bdev(client).values())
    return None


def _start(
    state: _State, is_spdk: bool, cores: Sequence[int], hardware: bool
) -> tuple[Target, int]:
    """Start `penstockd` or SPDK's target. Returns its client and its pid."""
    folder = state.workspace.folder
    if not is_spdk:
        flags = [] if hardware else ["--no-pci"]
        starting = running_target(folder, cores=cores, hugepages=hardware, extra_args=flags)
        running = state.stop_target.enter_context(starting)
        return running.client, running.process.pid
    program = spdk.find_program(state.plan.fabric.spdk_dir, "nvmf_tgt")
    client, log = Target(folder / "spdk.sock"), folder / "spdk.log"
    memory_mib = None if hardware else SPDK_MEMORY_MIB * len(cores)
    command = spdk.app_command(program, cores, client.rpc_socket, memory_mib, "--wait-for-rpc")
    process = state.stop_target.enter_context(
        processes.background(command, log, env=spdk.environment(folder))
    )
    state.workspace.adopt(process.pid)
    spdk.initialise(process, log, client, len(cores), examine=False)
    return client, process.pid


def _create_bdev(client: Target, is_spdk: bool, index: int, drive: Device | None) -> str:
    call = client.call if is_spdk else client.call_unexamined
    if drive is None:
        size = {"block_size": 512, "num_blocks": _NULL_BYTES // 512}
        return str(call("bdev_null_create", name=f"null{index}", **size))
    if drive.path:
        method = "bdev_aio_create" if is_spdk else "bdev_uring_create"
        block_size = None if drive.path.is_block_device() else 512
        return str(call(method, name=drive.bdev, filename=drive.path, block_size=block_size))
    method, params = drive.attach_call()
    call(method, **params)
    return drive.bdev


def _free_port(fabric: FabricSpec) -> int:
    """Return the plan's port or any free one. Binding also shows that the address is ours."""
    address = fabric.address or ""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((address, fabric.port))
        except OSError as error:
            raise PenstockError(
                f"cannot listen on {address}, port {fabric.port or 'any'}: {error.strerror}; "
                "fabric.address must be one of the target's host"
            ) from error
        return int(probe.getsockname()[1])
