"""Makes every choice about a fleet, and every check that can come before the first change."""

import shutil
import socket
import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from penstock import baselines
from penstock.errors import AlreadyExists, PenstockError
from penstock.host import cgroups, device_users, facts
from penstock.specs import FleetSpec, TargetSpec, check_name
from penstock.storage import drives, files
from penstock.target import Target, check_socket_path
from penstock.util import paths, processes, units
from penstock.util.daemons import Daemon
from penstock.vm import fleet_state, fleet_storage, guest_definition, hypervisor
from penstock.vm.fleet_state import FleetState, Member


@dataclass(frozen=True)
class Setup:
    fleet: FleetSpec
    target: TargetSpec

    @property
    def stacks(self) -> str:
        return " + ".join(dict.fromkeys(self.fleet.mix or [self.fleet.stack_of(0)]))

    @property
    def series(self) -> str:
        """A description of everything but the number of guests, such as "blk/lvol, 2 cores"."""
        if self.target.bdev:
            return self.stacks
        return f"{self.stacks}, {units.plural(self.target.cores, 'core')}"

    def __str__(self) -> str:
        return f"{self.series}, {units.plural(self.fleet.vms, 'VM')}"

    def with_vms(self, vms: int) -> "Setup":
        return Setup(self.fleet.model_copy(update={"vms": vms}), self.target)


def per_host(setup: Setup, hosts: int) -> list[tuple[Setup, list[int]]]:
    """Assign guests round-robin. Returns a setup and guests' numbers for each host with any."""
    fleet, found = setup.fleet, []
    for first in range(min(hosts, fleet.vms)):
        numbers = list(range(first, fleet.vms, hosts))
        stacks = tuple(map(fleet.stack_of, numbers))
        thin = fleet.thin and any(stack.endswith("/lvol") for stack in stacks)
        own = {"vms": len(numbers), "stack": None, "mix": stacks, "thin": thin}
        found.append((Setup(fleet.model_copy(update=own), setup.target), numbers))
    return found


def check_new_name(name: str, taken: Container[str]) -> None:
    """Refuse a name for a fleet that is invalid or taken."""
    try:
        check_name(name)
    except ValueError as error:
        raise PenstockError(f"fleet: {error}") from error
    if name in taken:
        raise AlreadyExists(
            f"a fleet named {name} is up already; run `penstock fleet down {name}`, "
            "or choose another name"
        )


def lay_out(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    uri: str | None,
    numbers: Sequence[int] = (),
) -> FleetState:
    """Make every choice about the fleet, and change nothing. `numbers` end its guests' names."""
    check_new_name(name, fleet_state.load_all())
    folder = paths.state_dir() / name
    if spec.emulator and not shutil.which(spec.emulator.absolute()):
        raise PenstockError(
            f"emulator {spec.emulator} is not an executable file; give the path of a "
            "qemu-system-x86_64, or leave it out"
        )
    baseline = baselines.choose(spec, target_spec)
    if baseline:
        uri = uri or baseline.default_uri
    if target_spec.cpu_limit:
        cgroups.check(cpu_percent=target_spec.cpu_limit)
    accel = facts.choose_accel(spec.accel)
    hugepages = facts.choose_hugepages(spec.memory_backing, spec.vms * spec.memory)
    if target_spec.rpc_socket:
        reactors = Target(target_spec.rpc_socket).call("framework_get_reactors")["reactors"]
        target_cores = [reactor["lcore"] for reactor in reactors]
    else:
        target_cores = facts.choose_target_cores(target_spec.cores)
        if not baseline:
            processes.find_own_program("penstockd")
    pins = facts.pin_vcpus(facts.usable_cores(), target_cores, spec.vms, spec.vcpus)
    fleet_id = uuid.uuid4().hex
    members = [
        Member(
            name=f"{name}-{number}",
            stack=spec.stack_of(index),
            disk=f"vm{number}-{fleet_id[:8]}",
            cpus=pins[index],
            boot_disk=f"boot{number}-{fleet_id[:8]}" if spec.boot == "clone" else None,
        )
        for index, number in enumerate(numbers or range(spec.vms))
    ]
    check_socket_path(guest_definition.fio_socket_in(folder / members[-1].name))
    if uri:
        with closing(hypervisor.connect(uri)) as connection:
            taken = {domain.name() for domain in connection.listAllDomains()}
        if clash := next((member.name for member in members if member.name in taken), None):
            raise AlreadyExists(
                f"{uri} has a domain named {clash} already; give the fleet another name"
            )
    else:
        hypervisor.check_private_folder(folder)
    return FleetState(
        name=name,
        id=fleet_id,
        folder=folder,
        uri=uri or hypervisor.private_uri(folder),
        rpc_socket=(target_spec.rpc_socket or folder / "rpc.sock").absolute(),
        accel=accel,
        hugepages=hugepages,
        target_cores=target_cores,
        members=members,
        owner=Daemon.current(),
    )


@contextmanager
def reserved_ports(count: int) -> Iterator[list[int]]:
    """Reserve loopback ports, which the kernel assigns to nobody else during the block.

    A server that sets SO_REUSEADDR can still listen on one, because we only bind them.
    """
    with ExitStack() as held:
        holders = [held.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.bind(("127.0.0.1", 0))
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield [holder.getsockname()[1] for holder in holders]


def check_storage(
    state: FleetState, spec: FleetSpec, target_spec: TargetSpec, *, force: bool
) -> None:
    """Refuse storage that is too small, is in use or holds data."""
    path = target_spec.path
    if spec.boot == "clone" and target_spec.backend == "null":
        raise PenstockError("the null backend keeps no data for a clone to boot from; use another")
    if target_spec.bdev:
        check_bdev(Target(state.rpc_socket), target_spec.bdev, spec, force=force)
    elif target_spec.nvme:
        drives.check_bound(target_spec.nvme)  # Its size and data are checked once it is attached.
    elif path:
        size_bytes = files.size_of(path)
        files.check_not_in_use(path)
        if device_users.is_locked(path):
            raise PenstockError(f"{path} is open in a target or in QEMU; choose another path")
        _check_size(str(path), size_bytes, spec)
        if not force:
            files.check_holds_no_data(path)


def check_bdev(target: Target, name: str, spec: FleetSpec, *, force: bool) -> None:
    """Refuse a running target's bdev that is too small or holds data."""
    bdev = target.call("bdev_get_bdevs", name=name)[0]
    _check_size(name, bdev["num_blocks"] * bdev["block_size"], spec)
    if not force:
        drives.check_holds_no_data(target, name, "the guests")


def _check_size(name: str, size_bytes: int, spec: FleetSpec) -> None:
    if size_bytes < (needed_bytes := fleet_storage.needed_bytes(spec)):
        raise PenstockError(
            f"{name} is {units.format_size(size_bytes)}, too small for "
            f"{spec.vms} disks of {units.format_size(spec.disk_size)}; lower disk_size "
            f"(this fleet needs {units.format_size(needed_bytes)})"
        )
