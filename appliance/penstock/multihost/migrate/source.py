"""The source's record of a migration, and how one that was cut short is brought to an end.

A guest arrives paused. Its copy is resumed only once the source has no QEMU for it, and destroyed
only while the source has one that can go on. So it never runs twice, and is never lost.
"""

import shlex
import time
import urllib.parse
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import libvirt
from pydantic import BaseModel, ValidationError

from penstock.errors import PenstockError
from penstock.multihost import disk_recipes
from penstock.multihost.migrate import destination, sockets
from penstock.multihost.migrate.destination import Standing, Ticket
from penstock.ssh import connection as remote
from penstock.ssh.connection import Host
from penstock.storage import subsystems
from penstock.target import Target
from penstock.util import host_names, paths, processes
from penstock.util.progress import Progress
from penstock.vm import hypervisor

Outcome = Literal["stayed", "arrived"]

_REST_S = 60
_GONE = (Standing.ABSENT, Standing.LEFT)
_ALIVE = (Standing.RUNNING, Standing.PAUSED, Standing.MIGRATING)


class _Unclear(PenstockError):
    """Either copy could be the guest."""


class Departure(BaseModel):
    """It is saved before the first change, and deleted once both hosts are in order."""

    ticket: Ticket
    host: str
    uri: str
    rpc_socket: Path
    leaving: dict[str, str]
    """The identity of each disk that goes from this host with the guest, by name."""
    staying: list[str]
    host_nqn: str | None = None
    admitted: dict[str, str] = {}
    """The subsystems that are opened to `host_nqn` for this, by disk."""
    far_uri: str | None = None
    """The destination's libvirt, as it is reached there."""
    was_running: bool = False
    has_left: bool = False
    """Whether this migration was seen to end the guest's QEMU here."""
    outcome: Outcome | None = None

    @property
    def label(self) -> str:
        return host_names.parse(self.host).label

    @property
    def file(self) -> Path:
        return _file(self.ticket.name)

    def save(self) -> None:
        draft = self.file.with_suffix(".new")
        draft.touch(0o600)
        draft.write_text(self.model_dump_json(indent=2))
        draft.replace(self.file)

    def note_leaving(self) -> None:
        self.has_left = True
        self.save()

    def conclude(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.save()


def stem(name: str) -> str:
    """What this host's files about a guest's departure are named after."""
    return f"departure@{urllib.parse.quote(name)}"


def load(name: str) -> Departure | None:
    """The record of a migration that has not been settled."""
    try:
        return Departure.model_validate_json(_file(name).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise PenstockError(
            f"{_file(name)} is damaged; see that only one host has {name}, and delete that file"
        ) from error


def verdict(here: Standing, there: Standing, *, has_stayed: bool) -> Outcome | None:
    """Which copy is the guest, or None if only the user can tell.

    `has_stayed` says that it may have run here since its memory was copied.
    """
    if there in (Standing.ABSENT, Standing.STRANGER):
        return "stayed"
    if here in _GONE:
        is_stale = has_stayed and there is not Standing.RUNNING
        return None if is_stale or there is Standing.MIGRATING else "arrived"
    if here is Standing.MIGRATING and not has_stayed:
        # It has not run here since the switch-over, so a whole copy is at least as new.
        if there is Standing.OFF:
            return None
        return "stayed" if there is Standing.MIGRATING else "arrived"
    if here is Standing.PAUSED and there in (Standing.OFF, Standing.LEFT):
        return None  # It may have run there while this one stood still.
    return "stayed" if here in _ALIVE and there is not Standing.RUNNING else None


def settle(record: Departure, progress: Progress, cause: str = "") -> bool:
    """Leave the guest on one host, and nothing of it on the other. Returns whether it moved.

    If that cannot be done the record stays, and the error says, after `cause`, where the guest is.
    """
    here = None
    try:
        with (
            closing(hypervisor.connect(record.uri)) as connection,
            hypervisor.explained(f"libvirt at {record.uri} failed"),
        ):
            here = _at_rest(connection, record.ticket)
            sockets.remove(record.ticket.socket_folder)
            if here is Standing.STRANGER or (record.outcome == "arrived" and here not in _GONE):
                record.file.unlink()  # It tells of an earlier guest, or an earlier stay.
                return False
            if record.outcome != "arrived":
                if here in (Standing.RUNNING, Standing.PAUSED):
                    record.conclude("stayed")
                with remote.connected([record.host], progress) as (host,):
                    _decide(record, connection, here, host, progress)
        if record.outcome == "arrived":
            progress("Tidying up")
            _tidy(record)
    except PenstockError as error:
        advice = "" if isinstance(error, _Unclear) else f"\n{_advice(record, here)}"
        raise PenstockError(f"{cause}{error}{advice}") from error
    record.file.unlink()
    if record.outcome == "stayed" and here is Standing.ABSENT:
        raise PenstockError(f"{cause}{record.ticket.name} is neither here nor on {record.label}")
    return record.outcome == "arrived"


def _at_rest(connection: libvirt.virConnect, ticket: Ticket) -> Standing:
    """While libvirt has a job for the guest, that job may yet resume it or end it."""
    deadline = time.monotonic() + _REST_S
    while (here := destination.standing(connection, ticket)) in _ALIVE:
        with suppress(libvirt.libvirtError):
            if connection.lookupByName(ticket.name).jobInfo()[0] == libvirt.VIR_DOMAIN_JOB_NONE:
                return destination.standing(connection, ticket)
        if time.monotonic() > deadline:
            raise PenstockError(f"libvirt still has a job for {ticket.name}; let it end")
        time.sleep(0.1)
    return here


def _decide(
    record: Departure,
    connection: libvirt.virConnect,
    here: Standing,
    host: Host,
    progress: Progress,
) -> None:
    ticket = record.ticket
    there = host.call(destination.look, ticket)
    # The user may have resumed it here, and then ended it or moved it to a third host.
    is_unexplained = here in _GONE and not record.has_left
    outcome = verdict(here, there, has_stayed=record.outcome == "stayed" or is_unexplained)
    if outcome is None and is_unexplained and there is Standing.PAUSED:
        raise _Unclear(
            f"{ticket.name} is gone from this host, and paused on {host.label}. Resume that copy "
            "only if the guest has run nowhere since the migration; otherwise remove it with "
            "`virsh destroy` and `virsh undefine`. Then run this again"
        )
    if outcome is None:
        raise _Unclear(
            f"{ticket.name} is {here.value} on this host and {there.value} on {host.label}. Keep "
            "the one that ran last, and remove the other with `virsh destroy` and `virsh "
            f"undefine`. Then run this again, or delete {record.file}"
        )
    if outcome == "arrived":
        with processes.uninterrupted():
            destination.remove(connection, ticket)
            record.note_leaving()
            if record.was_running and there is Standing.PAUSED:
                host.call(destination.resume, ticket)
            record.conclude("arrived")
        if there is Standing.OFF:
            progress(f"Warning: {ticket.name} is shut off on {host.label}; start it there")
        return
    record.conclude("stayed")
    if record.was_running and here is Standing.MIGRATING:
        connection.lookupByName(ticket.name).resume()
    progress(f"Putting {host.label} back as it was")
    served = host.call(destination.evict, ticket, here in _ALIVE)
    for disk, nqn in record.admitted.items():
        if record.host_nqn and disk not in served:
            subsystems.disallow(Target(record.rpc_socket), nqn, record.host_nqn)


def _tidy(record: Departure) -> None:
    target = Target(record.rpc_socket)
    with processes.uninterrupted():
        if record.ticket.fleet:
            destination.strike_off(record.ticket.fleet, record.ticket.name)
        for name in record.staying:
            disk_recipes.forget_domain(target, name, record.ticket.uuid)
        for name, identity in record.leaving.items():
            disk_recipes.retire(target, name, identity, record.ticket.uuid)


def _advice(record: Departure, here: Standing | None) -> str:
    name, label = record.ticket.name, record.label

    def resume(uri: str | None) -> str:
        return shlex.join(["virsh", *(["-c", uri] if uri else []), "resume", name])

    if record.outcome == "arrived":
        where = f"{name} is on {label}, but this host still has its disks."
    elif record.outcome == "stayed":
        where = f"{name} has not left this host. Never resume a paused copy of it on {label}."
    elif here in _GONE and record.has_left:
        where = f"{name} has left this host, and may be paused on {label}."
        if record.was_running:
            where += f" To let it go on at once, run `{resume(record.far_uri)}` there."
    elif here is Standing.MIGRATING:
        where = (
            f"{name} is paused on this host, and may be paused on {label} too. Only if it has not "
            f"been resumed there, `{resume(record.uri)}` lets it go on here."
        )
    else:
        where = f"{name} may be on this host, or paused on {label}. Start or resume neither."
    again = shlex.join(["penstock", "fleet", "migrate", name, record.host])
    return (
        f"{where}\nRun `{again}` again, with the same flags, to put both hosts in order. "
        f"If you do that yourself, delete {record.file}"
    )


def _file(name: str) -> Path:
    return paths.state_dir() / f"{stem(name)}.json"
