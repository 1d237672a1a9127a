"""The source's record of a migration, and the confirm phase, which decides which copy survives.

The destination receives the guest paused. That copy is resumed only once the source has no QEMU for
the guest, and destroyed only while the source has one that can continue. So the guest never runs
twice and is never lost, even if a migration is interrupted and confirmed by a later command.
"""

import shlex
import urllib.parse
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import libvirt
from pydantic import Field

from penstock.errors import PenstockError
from penstock.multihost import portable_disks
from penstock.multihost.migrate import copies, destination, sockets
from penstock.multihost.migrate.copies import Cookie, Status
from penstock.ssh.connection import Host, connected
from penstock.storage import subsystems
from penstock.target import Target
from penstock.util import host_names, paths, processes
from penstock.util.progress import Progress
from penstock.util.undo import Record
from penstock.util.waiting import wait_until
from penstock.vm import hypervisor

Outcome = Literal["stayed", "arrived"]

_JOB_TIMEOUT_S = 60
_GONE = (Status.ABSENT, Status.MIGRATED)
_ALIVE = (Status.RUNNING, Status.PAUSED, Status.MIGRATING)


class _AmbiguousOutcome(PenstockError):
    """Either copy could be the current one, so the user must choose."""


class MigrationRecord(Record):
    """A migration in progress. It exists from before the first change until it is confirmed."""

    IF_DAMAGED = "see that only one host has that guest, and delete that file"

    ticket: Cookie
    """The destination's cookie, under the name that the stored format gives it."""
    host: str
    uri: str
    rpc_socket: Path
    leaving: dict[str, str]
    """The storage identity of each disk that the source deletes after the migration, by name."""
    staying: list[str]
    """The disks that the source keeps, because it exports them or they are shared files."""
    host_nqn: str | None = None
    admitted: dict[str, str] = Field(default_factory=dict)
    """The NQN of each subsystem that this migration opened to `host_nqn`, by disk."""
    far_uri: str | None = None
    """The URI of the destination's libvirt, for use on the destination."""
    was_running: bool = False
    has_left: bool = False
    """Whether this migration was seen to end the guest's QEMU on the source."""
    outcome: Outcome | None = None

    @property
    def label(self) -> str:
        return host_names.parse(self.host).label

    @property
    def file(self) -> Path:
        return _file(self.ticket.name)

    def set_has_left(self) -> None:
        self.has_left = True
        self.save(durable=False)  # The guest is paused, and a flush would add to its downtime.

    def set_outcome(self, outcome: Outcome) -> None:
        self.outcome = outcome
        self.save()


def stem(name: str) -> str:
    """The name, without a suffix, of the record and the lock of a guest's migration."""
    return f"departure@{urllib.parse.quote(name)}"


def load(name: str) -> MigrationRecord | None:
    """The record of a guest's migration that has not been confirmed, if there is one."""
    return MigrationRecord.load(_file(name))


def choose_outcome(here: Status, there: Status, *, has_stayed: bool) -> Outcome | None:
    """Choose between the source's copy (`here`) and the destination's. None if neither is sure.

    `has_stayed` means that the guest may have run on the source since its memory was copied.
    """
    if there in (Status.ABSENT, Status.OTHER_DOMAIN):
        return "stayed"
    if here in _GONE:
        is_stale = has_stayed and there is not Status.RUNNING
        return None if is_stale or there is Status.MIGRATING else "arrived"
    if here is Status.MIGRATING and not has_stayed:
        # The source has not run since the switch-over, so a complete copy is at least as new.
        if there is Status.SHUT_OFF:
            return None
        return "stayed" if there is Status.MIGRATING else "arrived"
    if here is Status.PAUSED and there in (Status.SHUT_OFF, Status.MIGRATED):
        return None  # It may have run on the destination while the source was paused.
    return "stayed" if here in _ALIVE and there is not Status.RUNNING else None


def confirm(record: MigrationRecord, progress: Progress, cause: str = "") -> bool:
    """Leave the guest on one host, and nothing of it on the other. Returns whether it moved.

    On failure the record stays, and the error starts with `cause` and says where the guest is.
    """
    here = None
    try:
        with (
            closing(hypervisor.connect(record.uri)) as connection,
            hypervisor.explained(f"libvirt at {record.uri} failed"),
        ):
            here = _status_when_idle(connection, record.ticket)
            sockets.remove(record.ticket.socket_folder)
            if here is Status.OTHER_DOMAIN or (record.outcome == "arrived" and here not in _GONE):
                record.file.unlink()  # The record is of another guest, or this one has come back.
                return False
            if record.outcome != "arrived":
                if here in (Status.RUNNING, Status.PAUSED):
                    record.set_outcome("stayed")
                with connected([record.host], progress) as (host,):
                    _resolve(record, connection, here, host, progress)
        if record.outcome == "arrived":
            progress("Cleaning up on this host")
            _clean_up_source(record)
    except PenstockError as error:
        advice = "" if isinstance(error, _AmbiguousOutcome) else f"\n{_advice(record, here)}"
        raise PenstockError(f"{cause}{error}{advice}") from error
    record.file.unlink()
    if record.outcome == "stayed" and here is Status.ABSENT:
        raise PenstockError(f"{cause}{record.ticket.name} is neither here nor on {record.label}")
    return record.outcome == "arrived"


def _status_when_idle(connection: libvirt.virConnect, cookie: Cookie) -> Status:
    """Wait for the end of libvirt's job on the guest, which may yet resume or destroy it."""

    def status_if_idle() -> Status | None:
        if (status := copies.status_of(connection, cookie)) not in _ALIVE:
            return status
        with suppress(libvirt.libvirtError):
            if connection.lookupByName(cookie.name).jobInfo()[0] == libvirt.VIR_DOMAIN_JOB_NONE:
                return copies.status_of(connection, cookie)
        return None

    if status := wait_until(status_if_idle, _JOB_TIMEOUT_S, interval_s=0.1):
        return status
    raise PenstockError(f"libvirt still has a job for {cookie.name}; let it end")


def _resolve(
    record: MigrationRecord,
    connection: libvirt.virConnect,
    here: Status,
    host: Host,
    progress: Progress,
) -> None:
    """Ask the destination about its copy, and keep the one that `choose_outcome` chooses."""
    cookie = record.ticket
    there = host.call(destination.status, cookie)
    # The user may have resumed it here, and then ended it or moved it to a third host.
    is_unexplained = here in _GONE and not record.has_left
    outcome = choose_outcome(here, there, has_stayed=record.outcome == "stayed" or is_unexplained)
    if outcome is None and is_unexplained and there is Status.PAUSED:
        raise _AmbiguousOutcome(
            f"{cookie.name} is gone from this host, and paused on {host.label}. Resume that copy "
            "only if the guest has run nowhere since the migration; otherwise remove it with "
            "`virsh destroy` and `virsh undefine`. Then run this again"
        )
    if outcome is None:
        raise _AmbiguousOutcome(
            f"{cookie.name} is {here.value} on this host and {there.value} on {host.label}. Keep "
            "the one that ran last, and remove the other with `virsh destroy` and `virsh "
            f"undefine`. Then run this again, or delete {record.file}"
        )
    if outcome == "arrived":
        with processes.uninterrupted():
            copies.remove(connection, cookie)
            record.set_has_left()
            if record.was_running and there is Status.PAUSED:
                host.call(destination.finish, cookie)
            record.set_outcome("arrived")
        if there is Status.SHUT_OFF:
            progress(f"Warning: {cookie.name} is shut off on {host.label}; start it there")
        return
    record.set_outcome("stayed")
    if record.was_running and here is Status.MIGRATING:
        connection.lookupByName(cookie.name).resume()
    progress(f"Undoing the preparations on {host.label}")
    served = host.call(destination.cancel, cookie, here in _ALIVE)
    for disk, nqn in record.admitted.items():
        if record.host_nqn and disk not in served:
            subsystems.disallow(Target(record.rpc_socket), nqn, record.host_nqn)


def _clean_up_source(record: MigrationRecord) -> None:
    target = Target(record.rpc_socket)
    with processes.uninterrupted():
        if record.ticket.fleet:
            copies.remove_from_fleet(record.ticket.fleet, record.ticket.name)
        for name in record.staying:
            portable_disks.forget_domain(target, name, record.ticket.uuid)
        for name, identity in record.leaving.items():
            portable_disks.delete_copy(target, name, identity, record.ticket.uuid)


def _advice(record: MigrationRecord, here: Status | None) -> str:
    """Where the guest is after `confirm` has failed, and what the user should do."""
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
    elif here is Status.MIGRATING:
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
