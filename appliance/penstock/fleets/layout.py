"""Makes every choice about a fleet, and every check that can come before the first change."""

import bisect
import shutil
import socket
import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from penstock import baselines
from penstock.errors import AlreadyExists, PenstockError
from penstock.fleets import drives, placement
from penstock.host import cgroups, facts, topology
from penstock.host.topology import Topology
from penstock.results.placement import Placement
from penstock.specs import FleetSpec, TargetSpec, check_name
from penstock.specs.host import HostSpec
from penstock.target import Target, check_socket_path
from penstock.util import paths, processes, units
from penstock.util.daemons import Daemon
from penstock.vm import cloud_images, fleet_state, fleet_storage, guest_definition, hypervisor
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
        if self.fleet.domains:
            return "your domains"
        if self.target.bdev:
            return self.stacks
        return f"{self.stacks}, {units.plural(self.target.cores, 'core')}"

    def __str__(self) -> str:
        return f"{self.series}, {units.plural(self.fleet.vms, 'VM')}"

    def with_vms(self, vms: int) -> "Setup":
        return Setup(self.fleet.model_copy(update={"vms": vms}), self.target)


def per_host(setup: Setup, hosts: int) -> list[tuple[Setup, list[int]]]:
    """Assign guests round-robin. Returns a setup and guests' numbers for each host with any."""
    return [
        (Setup(share, setup.target), list(range(first, setup.fleet.vms, hosts)))
        for first, share in enumerate(setup.fleet.dealt(hosts))
    ]


def divide(setup: Setup, host: HostSpec | None = None) -> Setup:
    """Give a fleet the largest equal disks that fit on its drives, if their sizes are known."""
    named = drives.describe(setup.target, host)

    def most_mib(share: FleetSpec, drive_bytes: int) -> int:
        def needed_bytes(mib: int) -> int:
            return fleet_storage.needed_bytes(
                share.model_copy(update={"disk_size": mib * units.MIB})
            )

        return bisect.bisect(range(1, drive_bytes // units.MIB + 1), drive_bytes, key=needed_bytes)

    sizes = [drive.size_bytes for drive in named if drive.size_bytes is not None]
    if not sizes or len(sizes) < len(named):
        return setup
    mib = max(1, min(map(most_mib, setup.fleet.dealt(len(sizes)), sizes)))
    return Setup(setup.fleet.model_copy(update={"disk_size": mib * units.MIB}), setup.target)


def place(setup: Setup, host: Topology, described: HostSpec | None = None) -> Placement:
    """Place a fleet near its drives, and beside the reactors of its target if that runs already."""
    target, running = setup.target, []
    if target.rpc_socket:
        reactors = Target(target.rpc_socket).call("framework_get_reactors")["reactors"]
        running = [reactor["lcore"] for reactor in reactors]
    storage = drives.or_scratch(drives.describe(target, described), target)
    return placement.place(host, storage, setup.fleet, target, running)


def check_memory(host: Topology, placed: Placement, *, is_here: bool = True) -> None:
    """Refuse guests for which the host, or a node that they are bound to, has too little memory."""
    spare, page_bytes, size = (
        placement.spare_bytes(host, placed),
        placed.page_bytes,
        units.format_size,
    )
    short = {node: -left for node, left in spare.items() if left < 0}
    if not short:
        return
    if not page_bytes:
        needed = len(placed.guests) * placed.guest_memory_bytes
        raise PenstockError(
            f"too little memory: the guests need {size(needed)} and {size(needed - short[None])} "
            "are available; use fewer or smaller guests"
        )
    if len(short) > 1:  # What the nodes lack explains what the whole host lacks.
        short.pop(None, None)
    causes = []
    for node, missing in short.items():
        needed = placed.guest_memory_bytes * sum(
            node in (None, it.memory_node) for it in placed.guests
        )
        where = "" if node is None else f" on node {node}"
        causes.append(
            f"the guests need {size(needed)}{where} and {size(needed - missing)} are free"
        )
    cause, fix = f"{', '.join(causes)} in pages of {size(page_bytes)}", "reserve more"
    if is_here:
        commands = (
            facts.hugepage_fix(missing, page_bytes, node) for node, missing in short.items()
        )
        fix = f"run `{'; '.join(commands)}`"
        if others := facts.other_hugepages(page_bytes):
            cause += f" (another `page_size` could use the {others})"
    raise PenstockError(f'too few hugepages: {cause}; {fix}, or set memory_backing to "auto"')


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
    if spec.domains:
        raise PenstockError("`domains` are running already; test them with `penstock run`")
    if spec.image:
        cloud_images.check(spec.image)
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
    host = topology.here()
    placed = place(Setup(spec, target_spec), host)
    check_memory(host, placed)
    if not (baseline or target_spec.rpc_socket):
        processes.find_own_program("penstockd")
    fleet_id = uuid.uuid4().hex
    members = [
        Member(
            name=f"{name}-{number}",
            stack=spec.stack_of(index),
            disk=f"vm{number}-{fleet_id[:8]}",
            cpus=guest.vcpus,
            drive=guest.drive,
            reactors=placed.drives[guest.drive].reactors,
            boot_disk=f"boot{number}-{fleet_id[:8]}" if spec.boot == "clone" else None,
        )
        for index, (number, guest) in enumerate(
            zip(numbers or range(spec.vms), placed.guests, strict=True)
        )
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
        hugepages=placed.page_bytes is not None,
        target_cores=placed.reactors,
        placement=placed,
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
