"""Moves a running guest of this host to another, whose target is first given the same disks.

libvirt resumes the source whenever it does not hear that the destination has the guest. So the
destination gets it paused, and `departures` has the rules by which one of the two goes on.
"""

import copy
import re
import time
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
from penstock.multihost import disk_recipes, shares
from penstock.multihost.disk_recipes import Blueprint
from penstock.multihost.migrate import destination as arrivals
from penstock.multihost.migrate import sockets, source
from penstock.multihost.migrate.destination import Berth, Standing, Traveller
from penstock.multihost.migrate.source import Departure
from penstock.ssh import connection as remote
from penstock.ssh.connection import Host
from penstock.storage import disk_settings, disks, subsystems
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import locks, processes
from penstock.util.progress import Meter, Progress, silent
from penstock.vm import domains, fleet_state, hypervisor
from penstock.vm.fleet_state import FleetState


@dataclass(frozen=True)
class Terms:
    """How the guest's memory travels."""

    address: str | None = None
    """An address of the destination, to send it to unencrypted. Otherwise it goes through SSH."""
    max_downtime_ms: int = 300
    timeout_s: int = 600


def migrate(
    name: str,
    host: str,
    target: Target,
    *,
    uri: str | None = None,
    terms: Terms | None = None,
    progress: Progress = silent,
) -> None:
    """Migrate a domain. A fleet's guest brings its own target and libvirt, and needs neither.

    An earlier migration of it that was cut short is settled first.
    """
    with locks.held(source.stem(name), f"{name} is being migrated already; let that end"):
        if earlier := source.load(name):
            progress(f"Settling the earlier migration to {earlier.label}")
            if source.settle(earlier, progress) and uri in (None, earlier.uri):
                if host == earlier.host:
                    return
                raise PenstockError(f"{name} has migrated to {earlier.label}; run this there")
        cause = ""
        try:
            _depart(name, host, target, uri, terms or Terms(), progress)
        except PenstockError as error:
            if not source.load(name):
                raise
            cause = f"{error}\n"
        finally:
            record = source.load(name)
            has_moved = record is not None and source.settle(record, progress, cause)
        if not has_moved:
            raise PenstockError(f"{cause}{name} stays here, and has no copy on {host}")


def _depart(
    name: str, host: str, target: Target, uri: str | None, terms: Terms, progress: Progress
) -> None:
    """Whatever this changes is in the guest's `Departure`, which the caller must settle."""
    state = _fleet_with(name, uri)
    if state:
        target, uri = Target(state.rpc_socket), state.uri
    with closing(hypervisor.connect(uri)) as connection:
        with hypervisor.explained(f"cannot migrate {name}, which must be on this host"):
            domain = connection.lookupByName(name)
            if not domain.isActive():
                raise PenstockError(f"{name} is not running; start it first")
            definitions, uri = _definitions(domain), uri or connection.getURI()
        own = [
            disk
            for disk in disks.list_disks(target)
            if any(domains.uses_socket(each, disk.socket) for each in definitions)
        ]
        for each in definitions:
            _check_all_known(name, each, own, target)
        _check_served(name, definitions[0], own)
        guest = Traveller(
            name=name,
            uuid=domain.UUIDString(),
            disks=[
                disk_recipes.describe(target, disk, state.name if state else None) for disk in own
            ],
            qemu_label=definitions[0].findtext("seclabel[@model='dac'][@type='static']/label"),
        )
        if state:
            guest.fleet, guest.has_seed = state.name, (state.folder / name / "seed.raw").exists()
            guest.member = next(member for member in state.members if member.name == name)
        with remote.connected([host], progress) as (there,):
            record = _announce(guest, there, host, uri, target)
            progress(f"Preparing the disks on {there.label}")
            assert record.ticket.socket_folder
            berth = there.call(arrivals.prepare, guest, record.ticket.socket_folder, terms.address)
            changes = _changes(guest, own, state, berth)
            texts = [domains.to_text(_moved(each, changes)) for each in definitions]
            request = _request(berth, texts, state, guest)
            qemu = arrivals.qemu_uid_of(connection, guest), hypervisor.private_gid(connection)
            with sockets.sending(there, berth.listener, *qemu):
                _travel(domain, there, berth, request, terms, progress, record)


def _announce(guest: Traveller, there: Host, host: str, uri: str, target: Target) -> Departure:
    """Have the destination check the guest, save the record, and open our subsystems to it."""
    staying = [
        plan.name
        for plan in guest.disks
        if plan.source.kind == "file" or disk_recipes.is_at_home(target, plan.source)
    ]
    record = Departure(
        ticket=there.call(arrivals.check, guest),
        host=host,
        uri=uri,
        rpc_socket=target.rpc_socket.absolute(),
        leaving={
            plan.name: plan.source.identity for plan in guest.disks if plan.name not in staying
        },
        staying=staying,
    )
    for plan in guest.disks:
        if nqn := plan.source.subsystem:
            record.host_nqn = record.host_nqn or shares.nqn_of(there, guest.fleet, target)
            if subsystems.is_closed_to(target, nqn, record.host_nqn):
                record.admitted[plan.name] = nqn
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


def _definitions(domain: libvirt.virDomain) -> list[ET.Element]:
    """What it runs with, and then what it will start with if it is persistent."""
    live = libvirt.VIR_DOMAIN_XML_MIGRATABLE | libvirt.VIR_DOMAIN_XML_SECURE
    kinds = [live, live | libvirt.VIR_DOMAIN_XML_INACTIVE][: 2 if domain.isPersistent() else 1]
    return [ET.fromstring(domain.XMLDesc(flags)) for flags in kinds]


def _check_all_known(name: str, definition: ET.Element, own: list[Disk], target: Target) -> None:
    """The destination may well have another disk on a socket of the same path."""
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
    """QEMU learns from the target which requests are done. Without it, some would be lost."""
    for disk in own:
        disk_recipes.check_up(disk)
        if domains.uses_socket(live, disk.socket) and not disk.connected:
            raise PenstockError(
                f"{name} is not connected to disk {disk.name}, as after a restart of the target; "
                "try again once `penstock disk list` shows the disk in use"
            )


def _changes(
    guest: Traveller, own: list[Disk], state: FleetState | None, berth: Berth
) -> dict[str, str]:
    """What reads differently in the guest's definition at the other end."""
    changes: dict[str, str] = {}
    for disk in own:
        old, new = str(disk.socket), str(berth.sockets[disk.name])
        changes |= {f"path={old.replace(',', ',,')}": f"path={new.replace(',', ',,')}", old: new}
    if state and berth.fleet and guest.member:
        changes[f"{state.folder}/"] = f"{berth.fleet.folder}/"
        changes[state.id] = berth.fleet.id
    return changes


def _moved(definition: ET.Element, changes: Mapping[str, str]) -> ET.Element:
    # Each is a whole value, or a whole option of QEMU's, unless it ends like a prefix.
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


@dataclass(frozen=True)
class _Request:
    parameters: dict[str, Any]
    flags: int
    disks: list[Blueprint]


def _request(
    berth: Berth, texts: list[str], state: FleetState | None, guest: Traveller
) -> _Request:
    folder = berth.listener.folder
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
        # Its root is an overlay, which is enough by itself only on the same build of the image.
        same = berth.image == arrivals.image_id(state)
        flags |= libvirt.VIR_MIGRATE_NON_SHARED_INC if same else libvirt.VIR_MIGRATE_NON_SHARED_DISK
        parameters[libvirt.VIR_MIGRATE_PARAM_MIGRATE_DISKS] = ["vda"]
        disk_socket = folder / sockets.DISK
        parameters[libvirt.VIR_MIGRATE_PARAM_DISKS_URI] = f"unix://{disk_socket}"
    return _Request(parameters, flags, guest.disks)


def _travel(
    domain: libvirt.virDomain,
    there: Host,
    berth: Berth,
    request: _Request,
    terms: Terms,
    progress: Progress,
    record: Departure,
) -> None:
    """libvirt's call cannot be interrupted, so it runs in a thread while this one watches."""
    name = domain.name()
    [socket] = there.reach([berth.libvirt_socket])
    path = urllib.parse.urlsplit(berth.libvirt_uri).path
    uri = f"qemu+unix://{path}?socket={urllib.parse.quote(str(socket))}"
    meter, deadline = Meter(progress, f"Migrating {name}"), time.monotonic() + terms.timeout_s
    with (
        closing(hypervisor.connect(uri)) as destination,
        hypervisor.explained(f"{name} did not migrate to {there.label}"),
        ThreadPoolExecutor(1) as pool,
    ):
        domain.migrateSetMaxDowntime(terms.max_downtime_ms)
        record.far_uri = berth.libvirt_uri
        record.was_running = domain.state()[0] != libvirt.VIR_DOMAIN_PAUSED
        record.save()
        job = pool.submit(_switch_over, domain, destination, request, record)
        try:
            while not wait([job], timeout=0.5).done and time.monotonic() < deadline:
                there.check_alive()
                _check_unchanged(Target(record.rpc_socket), request.disks)
                with suppress(libvirt.libvirtError):
                    figures = domain.jobStats()
                    if total := figures.get("data_total"):
                        meter.show(1 - figures["data_remaining"] / total)
        finally:
            with processes.uninterrupted():
                called_off = not job.done()
                while not job.done():
                    with suppress(libvirt.libvirtError):  # It may not have begun yet.
                        domain.abortJob()
                    wait([job], timeout=0.5)
        if called_off and job.exception():
            raise PenstockError(
                f"{name} had not migrated after {terms.timeout_s} s; raise --timeout or "
                "--max-downtime, or send its memory by --address"
            )
        job.result()
    if not record.was_running:
        progress(f"{name} was paused, and stays so")


def _check_unchanged(target: Target, plans: list[Blueprint]) -> None:
    """The destination was prepared for the disks as these describe them."""
    now = {disk.name: disk for disk in disks.list_disks(target)}
    for plan in plans:
        if disk := now.get(plan.name):
            disk_recipes.check_up(disk)
            if disk.connected and disk_settings.scsi_state_of(target, disk) != plan.scsi_state:
                raise PenstockError(
                    f"the guest changed the SCSI reservations or mode pages of disk {disk.name} "
                    "while it migrated; try again"
                )


def _switch_over(
    domain: libvirt.virDomain, destination: libvirt.virConnect, request: _Request, record: Departure
) -> None:
    """The guest stands still until this resumes it, so nothing slow may come before that."""
    arrived = domain.migrate3(destination, request.parameters, request.flags)
    # libvirt reports success even if it could not end the source.
    if arrivals.standing(domain.connect(), record.ticket) is Standing.ABSENT:
        record.note_leaving()
        if record.was_running:
            arrived.resume()
        record.conclude("arrived")
