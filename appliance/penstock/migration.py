"""Moves a running guest of this host to another, whose target is first given the same disks.

Until libvirt says that the guest has arrived, any failure leaves both hosts as they were.
"""

import re
import time
import urllib.parse
import xml.etree.ElementTree as ET
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import libvirt

from penstock import (
    arrivals,
    blueprints,
    disks,
    domains,
    fleet_state,
    hypervisor,
    limits,
    processes,
    shares,
    subsystems,
)
from penstock.arrivals import Berth, Traveller
from penstock.disks import Disk
from penstock.errors import PenstockError
from penstock.fleet_state import FleetState
from penstock.hosts import remote
from penstock.hosts.remote import Host
from penstock.progress import Meter, Progress, silent
from penstock.target import Target

_LOOPBACK = "127.0.0.1"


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
    """Migrate a domain. A fleet's guest brings its own target and libvirt, and needs neither."""
    state = _fleet_with(name, uri)
    if state:
        target, uri = Target(state.rpc_socket), state.uri
    with closing(hypervisor.connect(uri)) as connection:
        with hypervisor.explained(f"cannot migrate {name}, which must be on this host"):
            domain = connection.lookupByName(name)
            if not domain.isActive():
                raise PenstockError(f"{name} is not running; start it first")
            definitions = _definitions(domain)
        own = [
            disk
            for disk in disks.list_disks(target)
            if any(domains.uses_socket(each, disk.socket) for each in definitions)
        ]
        _check_all_known(name, definitions[0], own, target)
        guest = Traveller(name=name, disks=[blueprints.describe(target, disk) for disk in own])
        if state:
            guest.fleet, guest.has_seed = state.name, (state.folder / name / "seed.raw").exists()
            guest.member = next(member for member in state.members if member.name == name)
        with ExitStack() as undo, remote.connected([host], progress) as (there,):
            there.call(arrivals.check, guest)
            for nqn in filter(None, (plan.source.subsystem for plan in guest.disks)):
                subsystems.allow(target, nqn, shares.nqn_of(there, guest.fleet, target), undo)
            progress(f"Preparing the disks on {there.label}")
            berth = there.call(arrivals.prepare, guest)
            changes = _changes(guest, own, state, berth)
            texts = [domains.to_text(_moved(each, changes)) for each in definitions]
            request = _request(there, berth, texts, terms or Terms(), state, guest)

            def arrived() -> None:
                undo.pop_all()
                progress("Tidying up")
                _tidy(target, guest)

            _travel(domain, there, berth, request, terms or Terms(), progress, arrived)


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
    known = {str(disk.socket) for disk in own}
    for source in definition.iterfind("devices/disk[@type='vhostuser']/source"):
        if source.get("path") not in known:
            raise PenstockError(
                f"{name} has a disk on {source.get('path')}, which the target on "
                f"{target.rpc_socket} does not serve; name its target with --rpc-socket"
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
        forward = "hostfwd=tcp:127.0.0.1:{}-".format
        changes[forward(guest.member.fio_port)] = forward(berth.fio_port)
    return changes


def _moved(definition: ET.Element, changes: Mapping[str, str]) -> ET.Element:
    pattern = re.compile("|".join(map(re.escape, sorted(changes, key=len, reverse=True))))
    for element in definition.iter() if changes else ():
        element.text = element.text and pattern.sub(lambda old: changes[old[0]], element.text)
        for key, value in element.items():
            element.set(key, pattern.sub(lambda old: changes[old[0]], value))
    return definition


@dataclass(frozen=True)
class _Request:
    parameters: dict[str, Any]
    flags: int


def _request(
    there: Host,
    berth: Berth,
    texts: list[str],
    terms: Terms,
    state: FleetState | None,
    guest: Traveller,
) -> _Request:
    address = terms.address or _LOOPBACK
    if not terms.address:
        there.mirror([berth.memory_port, berth.disk_port])
    spelt = f"[{address}]" if ":" in address else address
    parameters: dict[str, Any] = {
        libvirt.VIR_MIGRATE_PARAM_URI: f"tcp://{spelt}:{berth.memory_port}",
        libvirt.VIR_MIGRATE_PARAM_LISTEN_ADDRESS: address,
        libvirt.VIR_MIGRATE_PARAM_DEST_XML: texts[0],
    }
    flags = libvirt.VIR_MIGRATE_LIVE | libvirt.VIR_MIGRATE_AUTO_CONVERGE
    if len(texts) > 1:
        parameters[libvirt.VIR_MIGRATE_PARAM_PERSIST_XML] = texts[1]
        flags |= libvirt.VIR_MIGRATE_PERSIST_DEST | libvirt.VIR_MIGRATE_UNDEFINE_SOURCE
    if state and guest.member and not guest.member.boot_disk:
        # Its root is an overlay, which is enough by itself only on the same build of the image.
        same = berth.image == arrivals.image_id(state)
        flags |= libvirt.VIR_MIGRATE_NON_SHARED_INC if same else libvirt.VIR_MIGRATE_NON_SHARED_DISK
        parameters[libvirt.VIR_MIGRATE_PARAM_MIGRATE_DISKS] = ["vda"]
        parameters[libvirt.VIR_MIGRATE_PARAM_DISKS_PORT] = berth.disk_port
    return _Request(parameters, flags)


def _travel(
    domain: libvirt.virDomain,
    there: Host,
    berth: Berth,
    request: _Request,
    terms: Terms,
    progress: Progress,
    arrived: Callable[[], None],
) -> None:
    """libvirt's call cannot be interrupted, so it runs in a thread while this one watches."""
    name = domain.name()
    [socket] = there.reach([berth.libvirt_socket])
    uri = f"qemu+unix://{berth.libvirt_path}?socket={urllib.parse.quote(str(socket))}"
    meter, deadline = Meter(progress, f"Migrating {name}"), time.monotonic() + terms.timeout_s
    with (
        closing(hypervisor.connect(uri)) as destination,
        hypervisor.explained(f"{name} did not migrate to {there.label}"),
        ThreadPoolExecutor(1) as pool,
    ):
        domain.migrateSetMaxDowntime(terms.max_downtime_ms)
        job = pool.submit(domain.migrate3, destination, request.parameters, request.flags)
        try:
            while not wait([job], timeout=0.5).done and time.monotonic() < deadline:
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
                if not job.exception():
                    arrived()
        if called_off and job.exception():
            raise PenstockError(
                f"{name} had not migrated after {terms.timeout_s} s, and stays here; raise "
                "--timeout or --max-downtime, or send its memory by --address"
            )
        job.result()


def _tidy(target: Target, guest: Traveller) -> None:
    if guest.fleet:
        arrivals.strike_off(guest.fleet, guest.name)
    for plan in guest.disks:
        if plan.source.kind != "file" and not blueprints.is_at_home(target, plan.source):
            try:
                blueprints.dismantle(target, plan.name)
            except PenstockError as error:
                raise PenstockError(
                    f"{guest.name} has migrated, but its disk {plan.name} is still here: {error}"
                ) from error
        else:
            blueprints.await_release(target, plan.name)
