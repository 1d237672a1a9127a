"""Brings a fleet up and takes it down: target, disks, libvirt and guests, in that order.

All checks come before the first change, and a failed or interrupted `up` leaves nothing behind.
"""

import os
import shutil
import socket
import uuid
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import libvirt

from penstock import (
    disks,
    domains,
    drives,
    fleet_state,
    fleet_storage,
    guests,
    host,
    hypervisor,
    images,
    paths,
    processes,
    storage,
    units,
)
from penstock.daemons import Daemon
from penstock.errors import PenstockError
from penstock.fleet_state import FleetState, Member
from penstock.progress import Progress, silent
from penstock.specs import FleetSpec, TargetSpec, check_name
from penstock.target import LOG_NAME, Target, start_target

_TARGET_MEMORY_BYTES = 256 * units.MIB
_BASE_BDEV = "storage"


@dataclass(frozen=True)
class Fleet:
    """A fleet that is up. `guests` is in the order of `state.members`."""

    state: FleetState
    target: Target
    connection: libvirt.virConnect
    guests: list[guests.Guest]

    def check_alive(self) -> None:
        """Fail if the target or a guest has ended. Either leaves I/O waiting for ever."""
        if self.state.penstockd and not follow_penstockd(self.state):
            log = processes.tail_of_file(self.state.folder / LOG_NAME)
            raise PenstockError(f"penstockd has ended. Its log ends:\n{log}")
        for guest in self.guests:
            if not guest.domain.isActive():
                raise guest.failure("has stopped")


def up(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    *,
    uri: str | None = None,
    force: bool = False,
    keep: bool = True,
    progress: Progress = silent,
) -> Fleet:
    """Start a fleet. It stays until `down`; without `keep`, at most as long as this process."""
    sweep(progress)
    state = _lay_out(name, spec, target_spec, hypervisor.users_uri(uri))
    _check_storage(state, spec, target_spec, force=force)
    image = images.ensure(progress=progress)
    try:
        state.folder.mkdir()
    except FileExistsError as error:
        raise PenstockError(f"{state.folder} exists already; choose another name") from error
    try:
        state.folder.chmod(0o711)
        state.save()
        progress("Setting up the target")
        image = image.share(state.folder / "image")
        target = Target(state.rpc_socket)
        base = target_spec.bdev or _start_penstockd(state, spec, target_spec, keep=keep)
        if target_spec.nvme:
            _check_bdev(target, base, spec, force=force)
        fleet_storage.serve(state, spec, base, image.root, force=force)
        progress("Defining the domains")
        if state.uri == hypervisor.private_uri(state.folder):
            _start_libvirtd(state)
        connection = hypervisor.connect(state.uri)
        defined = _define(state, spec, target, connection, image)
        at_once = 2 * len(host.usable_cores())
        guests.boot(defined, at_once=at_once, timeout_s=spec.boot_timeout, progress=progress)
        if keep:
            state.owner = None
            state.save()
    except BaseException:
        down(state)
        raise
    return Fleet(state, target, connection, defined)


@contextmanager
def running_fleet(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    *,
    uri: str | None = None,
    force: bool = False,
    progress: Progress = silent,
) -> Iterator[Fleet]:
    """A fleet for the length of the block."""
    fleet = up(name, spec, target_spec, uri=uri, force=force, keep=False, progress=progress)
    try:
        yield fleet
    except PenstockError:
        fleet.check_alive()  # If that fails too, it is the cause.
        raise
    finally:
        with processes.uninterrupted():
            progress("Taking the fleet down")
            down(fleet.state)


def down(state: FleetState) -> None:
    """Remove everything in a fleet's record, and nothing else."""
    with processes.uninterrupted():
        if state.libvirtd and not state.libvirtd.is_running():
            _start_libvirtd(state)  # Its guests may have outlived it.
        if state.libvirtd or state.uri != hypervisor.private_uri(state.folder):
            _remove_domains(state)
        if state.libvirtd:
            state.libvirtd.stop()
        if state.penstockd:
            if state.pool and follow_penstockd(state):
                with suppress(
                    PenstockError
                ):  # A pool left on a drive makes the next run refuse it.
                    fleet_storage.remove(state)
            state.penstockd.stop()
            Target(state.rpc_socket).stop()  # An upgrade may have replaced it.
        elif (state.split_bdev or state.pool) and processes.accepts_connections(state.rpc_socket):
            fleet_storage.remove(state)
        shutil.rmtree(state.folder)


def follow_penstockd(state: FleetState) -> bool:
    """Whether the fleet's own target runs. After an upgrade, the record gets its new process."""
    if state.penstockd is None:
        return False
    if state.penstockd.is_running():
        return True
    if current := Target(state.rpc_socket).daemon():
        state.penstockd = current
        state.save()
    return current is not None


def sweep(progress: Progress = silent) -> None:
    """Take down the fleets of commands that were killed."""
    for state in fleet_state.load_all().values():
        if state.owner and not state.owner.is_running():
            progress(f"Removing fleet {state.name}, left by a command that was killed")
            try:
                down(state)
            except PenstockError as error:
                progress(f"Fleet {state.name} stays for now: {error}")


def statuses(state: FleetState) -> dict[str, str]:
    """Each guest's "running" or "stopped", by name; "unknown" if its libvirt does not answer."""
    try:
        with closing(hypervisor.connect(state.uri)) as connection:
            running = {each.name() for each in _own_domains(state, connection) if each.isActive()}
    except PenstockError:
        return {member.name: "unknown" for member in state.members}
    return {each.name: "running" if each.name in running else "stopped" for each in state.members}


def _lay_out(name: str, spec: FleetSpec, target_spec: TargetSpec, uri: str | None) -> FleetState:
    """Make every choice about the fleet, and change nothing."""
    try:
        check_name(name)
    except ValueError as error:
        raise PenstockError(f"fleet: {error}") from error
    if name in fleet_state.load_all():
        raise PenstockError(
            f"a fleet named {name} is up already; run `penstock fleet down {name}`, "
            "or choose another name"
        )
    folder = paths.state_dir() / name
    if spec.emulator and not shutil.which(spec.emulator.absolute()):
        raise PenstockError(
            f"emulator {spec.emulator} is not an executable file; give the path of a "
            "qemu-system-x86_64, or leave it out"
        )
    accel = host.choose_accel(spec.accel)
    hugepages = host.choose_hugepages(spec.memory_backing, spec.vms * spec.memory)
    if target_spec.rpc_socket:
        reactors = Target(target_spec.rpc_socket).call("framework_get_reactors")["reactors"]
        target_cores = [reactor["lcore"] for reactor in reactors]
    else:
        target_cores = host.choose_target_cores(target_spec.cores)
        processes.find_own_program("penstockd")
    pins = host.pin_vcpus(host.usable_cores(), target_cores, spec.vms, spec.vcpus)
    fleet_id = uuid.uuid4().hex
    members = [
        Member(
            name=f"{name}-{index}",
            stack=spec.stack_of(index),
            disk=f"vm{index}-{fleet_id[:8]}",
            cpus=pins[index],
            fio_port=port,
            boot_disk=f"boot{index}-{fleet_id[:8]}" if spec.boot == "clone" else None,
        )
        for index, port in enumerate(_free_ports(spec.vms))
    ]
    if uri:
        _check_domain_names(uri, members)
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
        owner=Daemon.of(os.getpid()),
    )


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


def _check_domain_names(uri: str, members: list[Member]) -> None:
    with closing(hypervisor.connect(uri)) as connection:
        taken = {domain.name() for domain in connection.listAllDomains()}
    for member in members:
        if member.name in taken:
            raise PenstockError(
                f"{uri} has a domain named {member.name} already; give the fleet another name"
            )


def _check_storage(
    state: FleetState, spec: FleetSpec, target_spec: TargetSpec, *, force: bool
) -> None:
    path = target_spec.path
    if spec.boot == "clone" and target_spec.backend == "null":
        raise PenstockError("the null backend keeps no data for a clone to boot from; use another")
    if target_spec.bdev:
        _check_bdev(Target(state.rpc_socket), target_spec.bdev, spec, force=force)
    elif target_spec.nvme:
        drives.check_bound(target_spec.nvme)  # Only the target can see the rest.
    elif path:
        size_bytes = storage.size_of(path)
        storage.check_not_in_use(path)
        _check_size(str(path), size_bytes, spec)
        if not force:
            storage.check_holds_no_data(path)


def _check_bdev(target: Target, name: str, spec: FleetSpec, *, force: bool) -> None:
    bdev = target.call("bdev_get_bdevs", name=name)[0]
    _check_size(name, bdev["num_blocks"] * bdev["block_size"], spec)
    if force:
        return
    if path := storage.backing_path(target, name):
        storage.check_holds_no_data(path)
    elif drives.is_on_drive(target, name):
        drives.check_holds_no_data(target, name, "the guests")


def _check_size(name: str, size_bytes: int, spec: FleetSpec) -> None:
    if size_bytes < (needed_bytes := fleet_storage.needed_bytes(spec)):
        raise PenstockError(
            f"{name} is {units.format_size(size_bytes)}, too small for "
            f"{spec.vms} disks of {units.format_size(spec.disk_size)}; lower disk_size "
            f"(this fleet needs {units.format_size(needed_bytes)})"
        )


def _start_penstockd(
    state: FleetState, spec: FleetSpec, target_spec: TargetSpec, *, keep: bool
) -> str:
    """Returns the bdev to cut the disks from."""
    size_bytes = fleet_storage.needed_bytes(spec)
    memory_bytes = _TARGET_MEMORY_BYTES + (size_bytes if target_spec.backend == "malloc" else 0)
    # The guests have first call on the pool.
    spare_bytes = host.free_hugepage_bytes() - spec.vms * spec.memory
    with processes.uninterrupted():
        running = start_target(
            state.folder,
            cores=state.target_cores,
            hugepages=state.hugepages and spare_bytes >= memory_bytes,
            memory_mib=memory_bytes // units.MIB,
            extra_args=["--state-dir", str(state.folder / "target")] if keep else [],
        )
        state.penstockd = Daemon.of(running.process.pid)
        state.save()
    if target_spec.nvme:
        with drives.attaching(running.client, target_spec.nvme, target_spec.namespace) as bdev:
            return bdev
    source: Path | int = size_bytes
    if target_spec.path:
        source = target_spec.path.absolute()
    elif target_spec.backend in ("aio", "uring"):
        source = state.folder / "storage.raw"
        storage.create_file(source, size_bytes)
    storage.create_bdev(
        running.client, _BASE_BDEV, target_spec.backend, target_spec.block_size, source
    )
    return _BASE_BDEV


def _start_libvirtd(state: FleetState) -> None:
    with processes.uninterrupted():
        state.libvirtd = Daemon.of(hypervisor.start_private(state.folder).pid)
        state.save()


def _define(
    state: FleetState,
    spec: FleetSpec,
    target: Target,
    connection: libvirt.virConnect,
    image: images.Image,
) -> list[guests.Guest]:
    qemu_uid = hypervisor.qemu_uid(connection)
    home = hypervisor.private_home(state.folder)
    emulator = spec.emulator.absolute() if spec.emulator else None
    qemu = hypervisor.qemu_of(connection, emulator)
    defined = []
    for member in state.members:
        boot_disk = disks.find(target, member.boot_disk) if member.boot_disk else None
        if boot_disk:
            disks.grant(target, boot_disk, qemu_uid)
        domain_spec = domains.DomainSpec(
            name=member.name,
            fleet_id=state.id,
            folder=state.folder / member.name,
            image=image,
            accel=state.accel,
            hugepages=state.hugepages,
            memory_bytes=spec.memory,
            cpus=member.cpus,
            # The path that a private libvirtd would choose is too long for a socket.
            agent_socket=home / f"{member.name}.agent" if state.libvirtd else None,
            boot_socket=boot_disk.socket if boot_disk else None,
            emulator=emulator,
        )
        domains.write_files(domain_spec, qemu_uid)
        disk = disks.find(target, member.disk)
        disks.grant(target, disk, qemu_uid)
        definition = domains.render(domain_spec)
        domains.add_fio_port(definition, member.fio_port)
        domains.add_disk(definition, disk.bus, disk.socket, qemu=qemu)
        with hypervisor.explained(f"cannot define {member.name}"):
            domain = connection.defineXML(domains.to_text(definition))
        defined.append(guests.Guest(domain, domain_spec.console_log))
    return defined


def _own_domains(state: FleetState, connection: libvirt.virConnect) -> list[libvirt.virDomain]:
    names = {member.name for member in state.members}
    return [
        domain
        for domain in connection.listAllDomains()
        if domain.name() in names and domains.fleet_id(ET.fromstring(domain.XMLDesc())) == state.id
    ]


def _remove_domains(state: FleetState) -> None:
    with (
        closing(hypervisor.connect(state.uri)) as connection,
        hypervisor.explained(f"cannot take fleet {state.name} down"),
    ):
        for domain in _own_domains(state, connection):
            if domain.isActive():
                domain.destroy()
            domain.undefine()
