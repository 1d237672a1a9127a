"""Brings a fleet up and takes it down: target, disks, libvirt and guests, in that order.

All checks come before the first change, and a failed or interrupted `up` leaves nothing behind.
"""

import resource
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import libvirt

from penstock import baselines
from penstock.errors import AlreadyExists, PenstockError
from penstock.fleets import domains, drives, layout, placement, removal
from penstock.fleets.removal import UserDataError
from penstock.host import affinity, cgroups, facts, topology
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage.drives import attaching
from penstock.target import LOG_NAME, Target, start_target
from penstock.util import daemons, processes, units
from penstock.util.daemons import Daemon
from penstock.util.progress import Progress, silent
from penstock.util.undo import UndoRecord
from penstock.vm import fleet_storage, guest_image, guests, hypervisor
from penstock.vm.fleet_state import FleetState

_TARGET_MEMORY_BYTES = 256 * units.MIB
_QUEUE_PAIR_BYTES = 8 * units.MIB
_TARGET_STATE_DIR = "target"


@dataclass(frozen=True)
class Fleet:
    """A fleet that is up. `guests` is in the order of `state.members`.

    On a baseline other than SPDK, nothing answers `target`.
    """

    state: FleetState
    target: Target
    connection: libvirt.virConnect
    guests: list[guests.Guest]

    def check_alive(self) -> None:
        """Fail if the target or a guest has stopped, since I/O would then wait for ever."""
        self.check_target_alive()
        for guest in self.guests:
            if not guest.domain.isActive():
                raise guest.failure("has stopped")

    def check_target_alive(self) -> None:
        """Fail if the process that the fleet started to serve its disks has ended."""
        state = self.state
        if state.penstockd and not follow_penstockd(state):
            log = processes.tail_of_file(state.folder / LOG_NAME)
            raise PenstockError(f"penstockd has ended. Its log ends:\n{log}")
        if state.baseline and not state.baseline.is_serving():
            log = processes.tail_of_file(state.baseline_log)
            raise PenstockError(f"the baseline has ended. Its log ends:\n{log}")

    def served_ios(self) -> dict[str, int] | None:
        """The number of requests served so far for each disk, or None if the stack counts none."""
        if baseline := baselines.of(self.state):
            return baseline.served_ios(self.state, self.guests)
        return fleet_storage.served_ios(self.state)

    def target_cpu_s(self) -> float | None:
        """The CPU time spent so far on serving the disks, or None if it cannot be measured."""
        if self.state.workers:
            return sum(worker.cpu_s(thread=True) for worker in self.state.workers)
        server = server_of(self.state)
        return server.cpu_s() if server else None

    def versions(self) -> dict[str, str]:
        """The version of each program that serves the disks, by its name in a report."""
        if baseline := baselines.of(self.state):
            return baseline.versions(self.state)
        return {"target": self.target.version()}


def check(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    *,
    uri: str | None = None,
    force: bool = False,
) -> None:
    """Fail as `up` would before its first change, and change nothing."""
    layout.lay_out(name, spec, target_spec, hypervisor.users_uri(uri))
    drives.check(spec, target_spec, force=force)


def up(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    *,
    uri: str | None = None,
    force: bool = False,
    keep: bool = True,
    progress: Progress = silent,
    numbers: Sequence[int] = (),
) -> Fleet:
    """Start a fleet. It stays up until `down` or, without `keep`, until this process ends.

    `numbers` number its guests, if it is one host's part of a larger fleet.
    """
    sweep(progress)
    # The daemons inherit this limit, and each guest costs them up to a dozen descriptors.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    state = layout.lay_out(name, spec, target_spec, hypervisor.users_uri(uri), numbers)
    drives.check(spec, target_spec, force=force)
    image = guest_image.ensure(progress=progress)
    try:
        state.folder.mkdir()
    except FileExistsError as error:
        raise AlreadyExists(f"{state.folder} exists already; choose another name") from error
    try:
        state.folder.chmod(0o711)
        state.save()
        progress("Setting up the target")
        image = image.share(state.folder / "image")
        _serve(state, spec, target_spec, image, force=force)
        progress("Defining the domains")
        if state.uri == hypervisor.private_uri(state.folder):
            _start_libvirtd(state)
        connection = hypervisor.connect(state.uri)
        defined = domains.define(state, spec, connection, image, progress)
        with affinity.kept(server_of(state)):
            guests.boot(defined, timeout_s=spec.boot_timeout, progress=progress)
        _check_cgroup(defined[0], spec.cgroup)
        _confine(state, defined, target_spec.cpu_limit)
        if keep:
            state.owner = None
            state.save()
    except BaseException:
        clean_up(state, progress)
        raise
    return Fleet(state, Target(state.rpc_socket), connection, defined)


def attach(state: FleetState) -> Fleet:
    """Connect to a fleet that another command brought up."""
    connection = hypervisor.connect(state.uri)
    with hypervisor.explained(f"cannot find the guests of fleet {state.name}"):
        found = [connection.lookupByName(member.name) for member in state.members]
    running = [guests.Guest(each, state.folder / each.name() / "console.log") for each in found]
    return Fleet(state, Target(state.rpc_socket), connection, running)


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
    """Keep a fleet up for the length of the block."""
    fleet = up(name, spec, target_spec, uri=uri, force=force, keep=False, progress=progress)
    try:
        yield fleet
    except PenstockError:
        fleet.check_alive()  # A target or guest that has stopped is the real cause.
        raise
    finally:
        with processes.uninterrupted():
            progress("Taking the fleet down")
            clean_up(fleet.state, progress)


def check_down(state: FleetState) -> None:
    """Fail if `down` would lose disks, snapshots or pools that the user has added."""
    try:
        if baseline := baselines.of(state):
            removal.refuse(state, baseline.additions(state))
        elif _reach_target(state):
            removal.check(state)
        elif state.image_bdev and not state.penstockd:
            # Clones of the boot disks would need the image in the fleet's folder.
            raise PenstockError(f"no target listens on {state.rpc_socket}")
    except UserDataError:
        raise
    except PenstockError as error:
        raise UserDataError(
            f"cannot tell whether disks of yours would be lost with fleet {state.name}: {error}. "
            f"To take it down in any case, run `penstock fleet down {state.name} --force`"
        ) from error


def clean_up(state: FleetState, progress: Progress = silent) -> None:
    """Take a fleet down after a failure or a run. Storage with the user's own disks stays up."""
    with processes.uninterrupted():
        try:
            down(state)
        except UserDataError as error:
            state.owner = None
            state.save()
            _remove_guests(state)
            progress(f"The guests are gone, but the storage stays: {error}")


def down(state: FleetState, *, force: bool = False) -> None:
    """Remove what a fleet created. With `force`, also what the user has added to its storage."""
    with processes.uninterrupted():
        if not force:
            check_down(state)
        _remove_guests(state)
        if not force:
            check_down(state)  # The user may have added a disk while the guests stopped.
        if state.libvirtd:
            state.libvirtd.stop()
        if baseline := baselines.of(state):
            baseline.remove(state)
        elif state.penstockd:
            with suppress(PenstockError):
                # A pool that is left on a drive makes the next run refuse it.
                if state.pools and _reach_target(state):
                    removal.remove(state)
            state.penstockd.stop()
            Target(state.rpc_socket).stop()  # An upgrade may have replaced it.
        elif _reach_target(state):
            removal.remove(state)
        # A daemon is not in the record if its command was killed while it started.
        for daemon in daemons.writing_to(list(state.folder.glob("*.log"))):
            daemon.stop()
        cgroups.release(state.cgroup)
        cgroups.sweep()
        shutil.rmtree(state.folder)


def _remove_guests(state: FleetState) -> None:
    if state.libvirtd and not state.libvirtd.is_running():
        _start_libvirtd(state)  # Its guests may have outlived it.
    if state.libvirtd or state.uri != hypervisor.private_uri(state.folder):
        domains.remove(state)


def _reach_target(state: FleetState) -> bool:
    """Whether the fleet has created storage in a target, and that target answers.

    Only a target can list what is in the storage, so the fleet's own is restarted if it has ended,
    and upgraded if it is of the release dd5b2cc, which cannot list disks.
    """
    if not (state.split_bdevs or state.pools or state.image_bdev):
        return False
    if not state.penstockd:
        return processes.accepts_connections(state.rpc_socket)
    target, saved = Target(state.rpc_socket), state.folder / _TARGET_STATE_DIR
    if not follow_penstockd(state):
        if not saved.exists():
            return False
        running = start_target(state.folder, extra_args=["--state-dir", str(saved)])
        state.penstockd = Daemon.of(running.process.pid)
        state.save()
    elif "penstock_disk_list" not in target.call("rpc_get_methods"):
        target.upgrade(processes.find_own_program("penstockd"))
        follow_penstockd(state)
    return True


def server_of(state: FleetState) -> Daemon | None:
    """The process that serves a fleet's disks. The kernel's and QEMU's own stacks have none."""
    if baselines.of(state):
        return state.baseline
    if state.penstockd:
        return state.penstockd if follow_penstockd(state) else None
    pid = Target(state.rpc_socket).call("framework_get_reactors").get("pid")
    return Daemon.of(pid) if pid else None


def follow_penstockd(state: FleetState) -> bool:
    """Whether the fleet's own target runs. After an upgrade, this records its new process."""
    if state.penstockd is None:
        return False
    if state.penstockd.is_serving():
        return True
    if current := Target(state.rpc_socket).daemon():
        state.penstockd = current
        state.save()
    return current is not None


class _FleetUndo(FleetState, UndoRecord):
    """A fleet's record, with the undo that `vm.fleet_state` is too low a layer to import."""

    @property
    def description(self) -> str:
        return f"fleet {self.name}"

    def undo(self, progress: Progress) -> None:
        clean_up(self, progress)


def sweep(progress: Progress = silent) -> None:
    """Take down the fleets of commands that were killed."""
    _FleetUndo.sweep(progress)
    cgroups.sweep()


def statuses(state: FleetState) -> dict[str, str]:
    """Each guest's "running" or "stopped", by name; "unknown" if its libvirt does not answer."""
    try:
        with closing(hypervisor.connect(state.uri)) as connection:
            defined = domains.list_defined(state, connection)
            running = {domain.name() for domain in defined if domain.isActive()}
    except PenstockError:
        return {member.name: "unknown" for member in state.members}
    return {each.name: "running" if each.name in running else "stopped" for each in state.members}


def _serve(
    state: FleetState,
    spec: FleetSpec,
    target_spec: TargetSpec,
    image: guest_image.Image,
    *,
    force: bool,
) -> None:
    if baseline := baselines.of(state):
        baseline.serve(state, spec, target_spec)
        state.save()
        return
    bases = target_spec.bdev or _start_penstockd(state, spec, target_spec)
    if target_spec.nvme:
        drives.check_bdevs(Target(state.rpc_socket), bases, spec, target_spec, force=force)
    fleet_storage.serve(state, spec, bases, image.root, force=force)


def _check_cgroup(guest: guests.Guest, wanted: str) -> None:
    """Reports name the version that was asked for, and systemd boots with the one that it has."""
    found = "v1" if "blkio" in guest.run("ls", "/sys/fs/cgroup").split() else "v2"
    if found != wanted:
        raise PenstockError(
            f'cgroup is "{wanted}", but {guest.name} came up with {found}, since its image does '
            f'not offer {wanted}; set cgroup to "{found}"'
        )


def _confine(state: FleetState, booted: list[guests.Guest], cpu_percent: float | None) -> None:
    if baseline := baselines.of(state):
        baseline.confine(state, booted, cpu_percent)
    elif cpu_percent:
        if not (server := server_of(state)):
            raise PenstockError(
                f"the target on {state.rpc_socket} reports no pid; remove cpu_limit"
            )
        cgroups.confine(state.cgroup, server.pid, None, cpu_percent)


def _start_penstockd(state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> list[str]:
    """Start the fleet's own target, and return the names of its drives' bdevs."""
    memory_bytes = _TARGET_MEMORY_BYTES
    memory_bytes += _QUEUE_PAIR_BYTES * len(target_spec.nvme) * len(state.target_cores)
    if target_spec.backend == "malloc":
        memory_bytes += fleet_storage.needed_bytes(spec)
    with processes.uninterrupted():
        running = start_target(
            state.folder,
            cores=state.target_cores,
            hugepages=state.hugepages and _spare_hugepage_bytes(state) >= memory_bytes,
            # A target that is given a size may take pages of 1 GiB, which the guests need.
            memory_mib=None if spec.page_size == units.GIB else memory_bytes // units.MIB,
            extra_args=["--state-dir", str(state.folder / _TARGET_STATE_DIR)],
        )
        state.penstockd = Daemon.of(running.process.pid)
        state.save()
    bases = []
    for address in target_spec.nvme:
        with attaching(running.client, address, target_spec.namespace, is_new=True) as bdev:
            bases.append(bdev)
    return bases or fleet_storage.create_bases(state, spec, target_spec)


def _spare_hugepage_bytes(state: FleetState) -> int:
    """The 2 MiB pages that the guests leave over, on whichever of their nodes has the fewest."""
    host, placed = topology.here(), state.placement
    if placed and placed.page_bytes == facts.HUGEPAGE_BYTES:
        return min(placement.spare_bytes(host, placed).values())
    return facts.free_hugepage_bytes()


def _start_libvirtd(state: FleetState) -> None:
    with processes.uninterrupted():
        state.libvirtd = Daemon.of(hypervisor.start_private(state.folder).pid)
        state.save()
