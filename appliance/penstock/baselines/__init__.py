"""The storage stacks that Penstock is compared with. Each is a module in the table below."""

from penstock.baselines import kernel, qemu, spdk, storage_daemon
from penstock.baselines.common import Baseline
from penstock.errors import PenstockError
from penstock.host import cgroups
from penstock.host.facts import Obstacle
from penstock.specs import FleetSpec, Stack, TargetSpec
from penstock.vm.fleet_state import FleetState

# The keys are the first word of a stack's name.
_BASELINES: dict[str, Baseline] = {
    "kernel": kernel.KernelVhostScsi(),
    "qsd": storage_daemon.StorageDaemon(),
    "qemu": qemu.QemuVirtioBlk(),
    "spdk": spdk.Spdk(),
}


def of_stack(stack: Stack) -> Baseline | None:
    """The baseline that serves a stack, or None if `penstockd` serves it."""
    return _BASELINES.get(stack.partition("/")[0])


def of(state: FleetState) -> Baseline | None:
    return of_stack(state.members[0].stack) if state.members else None


def obstacle(stack: Stack, target_spec: TargetSpec) -> Obstacle | None:
    """Why this host cannot run a stack on this storage, if it cannot. This changes nothing."""
    if (baseline := of_stack(stack)) and (
        found := storage_obstacle(stack, target_spec) or baseline.obstacle(target_spec)
    ):
        return found
    return cgroups.obstacle() if target_spec.cpu_limit else None


def storage_obstacle(stack: Stack, target_spec: TargetSpec) -> Obstacle | None:
    """Why no host can run a stack on this kind of storage, if none can."""
    if of_stack(stack) and (target_spec.nvme or target_spec.rpc_socket):
        return Obstacle(
            "a baseline cannot use a drive or a bdev of penstockd's",
            "name the drive's block device with `path`",
        )
    return None


def choose(spec: FleetSpec, target_spec: TargetSpec) -> Baseline | None:
    """Choose the baseline for a new fleet, and fail if it cannot run here."""
    stacks = spec.mix or (spec.stack_of(0),)
    if len({of_stack(stack) for stack in stacks}) > 1:
        raise PenstockError(
            f"one fleet has one target, so it cannot mix {', '.join(stacks)}; "
            "compare them with `stack` in a plan's [matrix]"
        )
    if not (baseline := of_stack(stacks[0])):
        return None
    if spec.boot == "clone":
        raise PenstockError(
            f'{stacks[0]} cannot serve a root that is a clone; use boot = "overlay"'
        )
    if spec.packed:
        raise PenstockError(f"{stacks[0]} is run on split virtqueues only; leave out `packed`")
    if found := obstacle(stacks[0], target_spec):
        raise PenstockError(f"cannot run {stacks[0]}: {found.cause}; {found.fix}")
    return baseline
