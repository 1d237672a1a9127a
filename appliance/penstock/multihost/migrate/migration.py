"""Begins and performs the migration of a running guest, once the destination has its disks.

libvirt resumes the source unless it hears that the destination has the guest. So the destination
receives it paused, and `source.confirm` has the rules that decide which copy continues.
"""

import copy
import re
import urllib.parse
import xml.etree.ElementTree as ET
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import libvirt

from penstock.errors import PenstockError
from penstock.fleets import limits
from penstock.multihost import portable_disks, shares
from penstock.multihost.migrate import destination, sockets, source
from penstock.multihost.migrate.copies import MigratingGuest, Status, image_id, status_of
from penstock.multihost.migrate.destination import Prepared
from penstock.multihost.migrate.source import MigrationRecord
from penstock.multihost.portable_disks import PortableDisk
from penstock.ssh.connection import Host, connected
from penstock.storage import disk_settings, disks, subsystems
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import locks, processes
from penstock.util.progress import Meter, Progress, silent
from penstock.util.waiting import wait_until
from penstock.vm import (
    cloud_images,
    disk_owners,
    domains,
    fleet_state,
    guest_definition,
    hypervisor,
)
from penstock.vm.fleet_state import FleetState

_XML_FLAGS = libvirt.VIR_DOMAIN_XML_MIGRATABLE | libvirt.VIR_DOMAIN_XML_SECURE


@dataclass(frozen=True)
class Options:
    """How the guest's memory is sent."""

    address: str | None = None
    """An address of the destination to send it to unencrypted. With None it goes through SSH."""
    max_downtime_ms: int = 300
    timeout_s: int = 600


def migrate(
    name: str,
    host: str,
    target: Target,
    *,
    uri: str | None = None,
    options: Options | None = None,
    progress: Progress = silent,
) -> None:
    """Migrate a domain. For a fleet's guest, the fleet's own target and libvirt are used.

    If an earlier migration of the domain was interrupted, that one is confirmed first.
    """
    with locks.held(source.stem(name), f"{name} is being migrated already; let that end"):
        if earlier := source.load(name):
            progress(f"Resolving the interrupted migration to {earlier.label}")
            if source.confirm(earlier, progress) and uri in (None, earlier.uri):
                if host == earlier.host:
                    return
                raise PenstockError(f"{name} has migrated to {earlier.label}; run this there")
        cause = ""
        try:
            _attempt(name, host, target, uri, options or Options(), progress)
        except PenstockError as error:
            if not source.load(name):
                raise
            cause = f"{error}\n"
        finally:
            record = source.load(name)
            has_moved = record is not None and source.confirm(record, progress, cause)
        if not has_moved:
            raise PenstockError(f"{cause}{name} stays here, and has no copy on {host}")


def _attempt(
    name: str, host: str, target: Target, uri: str | None, options: Options, progress: Progress
) -> None:
    """Run every phase but the last. All changes are in the record, for the caller to confirm."""
    fleet = None
    if state := _fleet_with(name, uri):
        fleet, target, uri = state.name, Target(state.rpc_socket), state.uri
    with closing(hypervisor.connect(uri)) as connection:
        with hypervisor.explained(f"cannot migrate {name}, which must be on this host"):
            domain = connection.lookupByName(name)
            if not domain.isActive():
                raise PenstockError(f"{name} is not running; start it first")
            definitions = disk_owners.definitions(domain, _XML_FLAGS)
            uri = uri or connection.getURI()
        own = [
            disk
            for disk in disks.list_disks(target)
            if any(domains.uses_socket(each, disk.socket) for each in definitions)
        ]
        for each in definitions:
            _check_all_known(name, each, own, target)
        _check_served(name, definitions[0], own)
        guest = MigratingGuest(
            name=name,
            uuid=domain.UUIDString(),
            disks=[portable_disks.describe(target, disk, fleet) for disk in own],
            fleet=fleet,
            qemu_label=definitions[0].findtext("seclabel[@model='dac'][@type='static']/label"),
        )
        if state:
            if (state.folder / cloud_images.COPY_NAME).exists():
                raise PenstockError(
                    f"{name} boots a cloud image of yours, and only Penstock's own image migrates; "
                    "start the fleet without --image"
                )
            guest.has_seed = (state.folder / name / "seed.raw").exists()
            guest.member = next(member for member in state.members if member.name == name)
        with connected([host], progress) as (remote,):
            record = _begin(guest, remote, host, uri, target)
            progress(f"Preparing the disks on {remote.label}")
            prepared = remote.call(destination.prepare, guest, record.ticket, options.address)
            for each in definitions if state else ():
                guest_definition.drop_host_placement(each)
            changes = _replacements(own, state, prepared)
            texts = [domains.to_text(_replace_values(each, changes)) for each in definitions]
            request = _request(prepared, texts, state, guest)
            qemu = guest.qemu_uid(connection), hypervisor.private_gid(connection)
            with sockets.sending(remote, prepared.listener, *qemu):
                _perform(domain, remote, prepared, request, guest, options, progress, record)


def _begin(
    guest: MigratingGuest, remote: Host, host: str, uri: str, target: Target
) -> MigrationRecord:
    """Have the destination check the guest, save the record, and open our subsystems to it."""
    staying = [
        disk.name
        for disk in guest.disks
        if disk.backing.kind == "file" or portable_disks.is_exported_by(target, disk.backing)
    ]
    record = MigrationRecord(
        ticket=remote.call(destination.check, guest),
        host=host,
        uri=uri,
        rpc_socket=target.rpc_socket.absolute(),
        leaving={it.name: it.backing.identity for it in guest.disks if it.name not in staying},
        staying=staying,
    )
    for portable in guest.disks:
        if nqn := portable.backing.subsystem:
            record.host_nqn = record.host_nqn or shares.nqn_of(remote, guest.fleet, target)
            if subsystems.is_closed_to(target, nqn, record.host_nqn):
                record.admitted[portable.name] = nqn
    record.save()
    for nqn in record.admitted.values():
        subsystems.allow(target, nqn, record.host_nqn or "")
    return record


def _fleet_with(name: str, uri: str | None) -> FleetState | None:
    for state in fleet_state.load_all().values():
        if uri in (None, state.uri) and any(member.name == name for member in state.members):
            if state.owner:
                raise PenstockError(f"{name} belongs to a run that is under way; let it finish")
            if not limits.has_target(state):
                raise PenstockError(f"{name} is on a baseline, whose disks only this host has")
            return state
    return None


def _check_all_known(name: str, definition: ET.Element, own: list[Disk], target: Target) -> None:
    """Refuse a disk of another target. On the destination its path may be another disk's."""
    known, rest = {str(disk.socket) for disk in own}, copy.deepcopy(definition)
    for disk in own:
        domains.remove_scsi_disk(rest, disk.socket)
    sources = rest.iterfind("devices/disk[@type='vhostuser']/source")
    others = [each.get("path") for each in sources if each.get("path") not in known]
    arguments = (each.get("value", "") for each in rest.iterfind("{*}commandline/{*}arg"))
    others += [each for each in arguments if re.search("vhost-user-(scsi|blk)", each)]
    if others:
        raise PenstockError(
            f"{name} has a disk on {others[0]}, which the target on {target.rpc_socket} does "
            "not serve; name its target with --rpc-socket"
        )


def _check_served(name: str, live: ET.Element, own: list[Disk]) -> None:
    """Refuse a disconnected disk, for which QEMU cannot learn which requests have completed."""
    for disk in own:
        portable_disks.check_up(disk)
        if domains.uses_socket(live, disk.socket) and not disk.connected:
            raise PenstockError(
                f"{name} is not connected to disk {disk.name}, as after a restart of the target; "
                "try again once `penstock disk list` shows the disk in use"
            )


def _replacements(own: list[Disk], state: FleetState | None, prepared: Prepared) -> dict[str, str]:
    """The paths and ids in the guest's definition that differ on the destination."""
    changes: dict[str, str] = {}
    for disk in own:
        old, new = str(disk.socket), str(prepared.disk_sockets[disk.name])
        changes |= {f"path={old.replace(',', ',,')}": f"path={new.replace(',', ',,')}", old: new}
    if state and prepared.fleet:
        changes[f"{state.folder}/"] = f"{prepared.fleet.folder}/"
        changes[state.id] = prepared.fleet.id
    return changes


def _replace_values(definition: ET.Element, changes: Mapping[str, str]) -> ET.Element:
    # Match only a whole value or a whole QEMU option, or a prefix if it ends with a slash.
    olds = [
        re.escape(old) + ("" if old.endswith("/") else "(?![^,])")
        for old in sorted(changes, key=len, reverse=True)
    ]
    pattern = re.compile(f"(?<![^=,])(?:{'|'.join(olds)})")
    for element in definition.iter() if changes else ():
        element.text = element.text and pattern.sub(lambda old: changes[old[0]], element.text)
        for key, value in element.items():
            element.set(key, pattern.sub(lambda old: changes[old[0]], value))
    return definition


def _request(
    prepared: Prepared, texts: list[str], state: FleetState | None, guest: MigratingGuest
) -> tuple[dict[str, Any], int]:
    """The parameters and flags of libvirt's migration call."""
    folder = prepared.listener.folder
    parameters: dict[str, Any] = {
        libvirt.VIR_MIGRATE_PARAM_URI: f"unix://{folder / sockets.MEMORY}",
        libvirt.VIR_MIGRATE_PARAM_DEST_XML: texts[0],
    }
    flags = (
        libvirt.VIR_MIGRATE_LIVE | libvirt.VIR_MIGRATE_AUTO_CONVERGE | libvirt.VIR_MIGRATE_PAUSED
    )
    if len(texts) > 1:
        parameters[libvirt.VIR_MIGRATE_PARAM_PERSIST_XML] = texts[1]
        flags |= libvirt.VIR_MIGRATE_PERSIST_DEST | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    if state and guest.member and not guest.member.boot_disk:
        # The root is an overlay. Sending only that works if both hosts have the same image.
        same = prepared.image_id == image_id(state)
        flags |= libvirt.VIR_MIGRATE_NON_SHARED_INC if same else libvirt.VIR_MIGRATE_NON_SHARED_DISK
        parameters[libvirt.VIR_MIGRATE_PARAM_MIGRATE_DISKS] = ["vda"]
        parameters[libvirt.VIR_MIGRATE_PARAM_DISKS_URI] = f"unix://{folder / sockets.DISK}"
    return parameters, flags


def _perform(
    domain: libvirt.virDomain,
    remote: Host,
    prepared: Prepared,
    request: tuple[dict[str, Any], int],
    guest: MigratingGuest,
    options: Options,
    progress: Progress,
    record: MigrationRecord,
) -> None:
    """Run libvirt's call in a thread, since it cannot be interrupted, and watch it from here."""
    name = domain.name()
    [socket] = remote.reach([prepared.libvirt_socket])
    path = urllib.parse.urlsplit(prepared.libvirt_uri).path
    uri = f"qemu+unix://{path}?socket={urllib.parse.quote(str(socket))}"
    meter = Meter(progress, f"Migrating {name}")

    def switch_over() -> None:
        # The guest is paused until this resumes it, so nothing slow may come before that.
        received = domain.migrate3(peer, *request)
        # libvirt reports success even if it could not end the source's QEMU.
        if status_of(domain.connect(), record.ticket) is Status.ABSENT:
            record.set_has_left()
            if record.was_running:
                received.resume()
            record.set_outcome("arrived")

    def has_ended() -> bool:
        if wait([job], timeout=0.5).done:
            return True
        remote.check_alive()
        _check_unchanged(Target(record.rpc_socket), guest.disks)
        with suppress(libvirt.libvirtError):
            figures = domain.jobStats()
            if total := figures.get("data_total"):
                meter.show(1 - figures["data_remaining"] / total)
        return False

    with (
        closing(hypervisor.connect(uri)) as peer,
        hypervisor.explained(f"{name} did not migrate to {remote.label}"),
        ThreadPoolExecutor(1) as pool,
    ):
        domain.migrateSetMaxDowntime(options.max_downtime_ms)
        record.far_uri = prepared.libvirt_uri
        record.was_running = domain.state()[0] != libvirt.VIR_DOMAIN_PAUSED
        record.save()
        job = pool.submit(switch_over)
        try:
            wait_until(has_ended, options.timeout_s, interval_s=0)
        finally:
            with processes.uninterrupted():
                was_aborted = not job.done()
                while not job.done():
                    with suppress(libvirt.libvirtError):  # The job may not have begun yet.
                        domain.abortJob()
                    wait([job], timeout=0.5)
        if was_aborted and job.exception():
            raise PenstockError(
                f"{name} had not migrated after {options.timeout_s} s; raise --timeout or "
                "--max-downtime, or send its memory by --address"
            )
        job.result()
    if not record.was_running:
        progress(f"{name} was paused, and stays so")


def _check_unchanged(target: Target, described: list[PortableDisk]) -> None:
    """Fail if a disk no longer matches the description that the destination prepared for."""
    now = {disk.name: disk for disk in disks.list_disks(target)}
    for portable in described:
        if disk := now.get(portable.name):
            portable_disks.check_up(disk)
            if disk.connected and disk_settings.scsi_state_of(target, disk) != portable.scsi_state:
                raise PenstockError(
                    f"the guest changed the SCSI reservations or mode pages of disk {disk.name} "
                    "while it migrated; try again"
                )
