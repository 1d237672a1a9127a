"""The target's end of a plan, which runs in an agent on the target's host.

Each case gets a new target. It lets only the run's own host NQN in.
"""

import os
import platform
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from penstock.baselines import common, spdk
from penstock.errors import PenstockError
from penstock.host import facts, kernel_nvmf, workspace
from penstock.host.endpoints import Endpoint
from penstock.host.kernel_nvmf import Tag
from penstock.host.workspace import Workspace
from penstock.load import commands, cpu_use
from penstock.plans.bdev import devices, engines, runner
from penstock.plans.bdev.devices import Device, Devices
from penstock.plans.nvmf.specs import End, FabricSpec, NvmfPlan, Point, engine_of
from penstock.results import CpuUse, Environment
from penstock.ssh.agent import Session, operation
from penstock.storage import subsystems
from penstock.target import Target, running_target
from penstock.util import processes, units
from penstock.util.daemons import Daemon

NULL_BYTES = 16 * units.GIB
SPDK_MEMORY_MIB = 512
_RDMA_DEVICES = Path("/sys/class/infiniband")


class Offer(BaseModel):
    """What the host of one end has."""

    environment: Environment
    missing: dict[End, str]
    """Why it cannot be that end."""
    rdma: list[str]
    soft_rdma: bool


def offer_here(fabric: FabricSpec, missing: dict[End, str | None]) -> Offer:
    """This host's."""
    rdma = sorted(each.name for each in _RDMA_DEVICES.glob("*"))
    return Offer(
        environment=Environment(
            cpu=facts.cpu_model(),
            cores=len(facts.usable_cores()),
            kernel=platform.release(),
            versions={},
        ),
        missing={end: why for end, why in missing.items() if why},
        rdma=rdma,
        soft_rdma=fabric.transport == "rdma"
        and any((_RDMA_DEVICES / name / "parent").exists() for name in rdma),
    )


def spdk_program(fabric: FabricSpec, name: str) -> Path:
    """In a built tree, or where `make install` puts it."""
    if not fabric.spdk_dir:
        raise PenstockError("no SPDK is named in fabric.spdk_dir")
    for folder in ("build/bin", "bin"):
        if os.access(program := fabric.spdk_dir / folder / name, os.X_OK):
            return program
    raise PenstockError(f"{fabric.spdk_dir} has no {name}")


def why_not(attempt: Callable[[], object]) -> str | None:
    """The text of its failure, if it fails."""
    try:
        attempt()
    except PenstockError as error:
        return str(error)
    return None


@dataclass
class _Bench:
    plan: NvmfPlan
    space: Workspace
    tag: Tag
    drives: Devices | None
    case: ExitStack = field(default_factory=ExitStack)
    server: Daemon | None = None
    client: Target | None = None
    sampler: cpu_use.Sampler | None = None


@operation
def offer(_session: Session, plan: NvmfPlan) -> Offer:
    """What this host has as a target."""
    fabric, modules = plan.fabric, [] if plan.on_drives() else ["null_blk"]
    missing: dict[End, str | None] = {
        "penstock": why_not(lambda: processes.find_own_program("penstockd")),
        "kernel": kernel_nvmf.obstacle(f"nvmet_{fabric.transport}", *modules),
        "spdk": why_not(lambda: spdk_program(fabric, "nvmf_tgt")),
    }
    return offer_here(fabric, missing)


@operation
def check(_session: Session, plan: NvmfPlan, force: bool) -> str:
    """Refuse an address or drives that will not do. Returns the storage in words."""
    _free_port(plan.fabric)
    if on_drives := plan.on_drives():
        runner.check(on_drives, force=force)
        return devices.describe(on_drives)
    return (
        "A null device behind each subsystem, so the figures are the fabric's and the software's."
    )


@operation
def prepare(session: Session, plan: NvmfPlan, tag: Tag, force: bool) -> bool:
    """Make the drives ready. Returns whether they were filled."""
    space, on_drives = session.undo.enter_context(workspace.opened()), plan.on_drives()
    space.claim_fabric(tag.text)
    ready = devices.prepare(on_drives, space, force=force) if on_drives else None
    session.undo.push(session.hold(_Bench(plan, space, tag, ready)).case)
    groups = runner.lasting(ready) if ready and plan.load.precondition else []
    for group in groups:
        session.progress("Filling the drives twice")
        engines.fill(group, space)
    return bool(groups)


@operation
def settle(session: Session) -> bool:
    """Write at random until IOPS are steady. Returns whether they were."""
    bench = session.held(_Bench)
    groups = runner.lasting(bench.drives) if bench.drives else []
    steady = [engines.settle(group, bench.space, bench.plan.load.settle) for group in groups]
    return all(steady)


@operation
def serve(session: Session, point: Point) -> tuple[Endpoint, str]:
    """Start the case's target. Returns where it listens, and its version."""
    bench = session.held(_Bench)
    fabric, count, tag = bench.plan.fabric, bench.plan.matrix.subsystems, bench.tag
    # Ours picks a port as it listens, so nobody can take it first. The others must be told one.
    port = fabric.port if point.target == "penstock" else _free_port(fabric)
    where = Endpoint(fabric.transport, fabric.address or "", port)
    drives = bench.drives.of(engine_of(point.target), count) if bench.drives else []
    bench.server = bench.client = None
    if point.target == "kernel":
        bench.case.callback(kernel_nvmf.remove, tag)
        paths = [drive.path for drive in drives if drive.path]
        kernel_nvmf.serve(tag, paths or kernel_nvmf.null_devices(tag, count, NULL_BYTES), where)
        return where, platform.release()
    # The initiator has the first cores, if it is on this host too.
    cores = facts.usable_cores()[-point.target_cores :]
    start = _start_spdk if point.target == "spdk" else _start_penstockd
    client, pid = start(bench, cores, engines.has_hardware(drives))
    bench.space.adopt(pid)
    bench.server, bench.client = Daemon.of(pid), client
    for index in range(count):
        bdev = _open(client, point.target, index, drives[index] if drives else None)
        where = subsystems.create(client, tag.subsystem(index), bdev, where, [tag.host])
    common.set_affinity(pid, cores)
    return where, client.version()


@operation
def begin(session: Session) -> None:
    """The initiator starts now."""
    bench = session.held(_Bench)
    load, server, client = bench.plan.load, bench.server, bench.client
    before = _served_ios(client)
    bench.sampler = cpu_use.Sampler(
        lambda: server.cpu_s() if server else None,
        ramp_s=load.ramp,
        runtime_s=load.runtime,
        has_begun=lambda: before is None or _served_ios(client) != before,
    )
    session.tick = bench.sampler.sample


@operation
def end(session: Session) -> CpuUse:
    """Stop the case's target, and return what it took."""
    bench = session.held(_Bench)
    assert bench.sampler
    use, session.tick = bench.sampler.use(), lambda: None
    with processes.uninterrupted():
        bench.case.close()
    return use


def _served_ios(client: Target | None) -> int | None:
    """None for the kernel's target, and for one that has ended, which its initiator will report."""
    if client:
        with suppress(PenstockError):
            bdevs = client.call("bdev_get_iostat")["bdevs"]
            return sum(each["num_read_ops"] + each["num_write_ops"] for each in bdevs)
    return None


def _start_penstockd(bench: _Bench, cores: Sequence[int], hardware: bool) -> tuple[Target, int]:
    flags = [] if hardware else ["--no-pci"]
    running = bench.case.enter_context(
        running_target(bench.space.folder, cores=cores, hugepages=hardware, extra_args=flags)
    )
    return running.client, running.process.pid


def _start_spdk(bench: _Bench, cores: Sequence[int], hardware: bool) -> tuple[Target, int]:
    folder = bench.space.folder
    client, log = Target(folder / "spdk.sock"), folder / "spdk.log"
    memory = [] if hardware else ["--no-huge", "-s", str(SPDK_MEMORY_MIB * len(cores)), "-u"]
    command: commands.Command = [spdk_program(bench.plan.fabric, "nvmf_tgt"), *memory]
    command += ["-m", f"[{','.join(map(str, cores))}]", "-r", client.rpc_socket]
    command += ["--num-trace-entries", "0", "--disable-cpumask-locks", "--wait-for-rpc"]
    process = bench.case.enter_context(
        processes.background(command, log, env=spdk.environment(folder))
    )
    bench.space.adopt(process.pid)
    spdk.initialise(process, log, client, len(cores), examine=False)
    return client, process.pid


def _open(client: Target, end: End, index: int, drive: Device | None) -> str:
    call = client.call if end == "spdk" else client.call_unexamined
    if drive is None:
        size = {"block_size": 512, "num_blocks": NULL_BYTES // 512}
        return str(call("bdev_null_create", name=f"null{index}", **size))
    if drive.path:
        method = "bdev_aio_create" if end == "spdk" else "bdev_uring_create"
        block_size = None if drive.path.is_block_device() else 512
        return str(call(method, name=drive.bdev, filename=drive.path, block_size=block_size))
    method, params = commands.attach_call(drive.bdev.rpartition("n")[0], drive.transport)
    call(method, **params)
    return drive.bdev


def _free_port(fabric: FabricSpec) -> int:
    """The plan's port, or any. Either way this shows that the address is this host's."""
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
