"""Fleets that span several hosts. Each host runs an ordinary fleet of that name.

Plans place their guests as `up` does. For a fleet that stays up, this host records only which hosts
it is on. It does so first, so that `down` can always find them.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from penstock.errors import NotFound, PenstockError
from penstock.fleets import layout, lifecycle
from penstock.fleets.layout import Setup, per_host
from penstock.specs import FleetSpec, TargetSpec
from penstock.ssh import agent, connection
from penstock.ssh.agent import Session, operation
from penstock.util import host_names, paths
from penstock.util.progress import Progress, silent
from penstock.util.undo import Record
from penstock.vm import fleet_state
from penstock.vm.fleet_state import FleetState


@dataclass(frozen=True)
class Placement:
    """The guests of a fleet that one host runs, with all that it needs to start them."""

    fleet: str
    setup: Setup
    numbers: list[int]
    """The numbers in the guests' names."""
    force: bool

    def bring_up(self, session: Session, *, keep: bool) -> lifecycle.Fleet:
        """Start the guests until the session's undo. Without `keep`, they end with the agent."""
        fleet = lifecycle.up(
            self.fleet,
            self.setup.fleet,
            self.setup.target,
            uri=session.uri,
            force=self.force,
            keep=keep,
            progress=session.progress,
            numbers=self.numbers,
        )
        session.undo.callback(lifecycle.clean_up, fleet.state, session.progress)
        session.undo.callback(session.progress, "Taking the fleet down")
        return fleet


def place(fleet: str, setup: Setup, hosts: int, *, force: bool, used: int = 0) -> list[Placement]:
    """Assign guests round-robin. The first `used` hosts are forced, as they hold our own data."""
    return [
        Placement(fleet, part, numbers, force or index < used)
        for index, (part, numbers) in enumerate(per_host(setup, hosts))
    ]


class FleetStatus(BaseModel):
    """A fleet on one host, with the status of each of its guests."""

    host: str | None = None
    state: FleetState
    statuses: dict[str, str]

    @classmethod
    def of(cls, state: FleetState) -> Self:
        return cls(state=state, statuses=lifecycle.statuses(state))


class _Record(Record):
    PATTERN = "hosts@*.json"
    IF_DAMAGED = "take the fleet down on each host, and delete that file"

    name: str = Field("", exclude=True)
    hosts: list[str]

    @property
    def file(self) -> Path:
        return _file(self.name)


def up(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    hosts: Sequence[str],
    *,
    force: bool = False,
    progress: Progress = silent,
) -> list[FleetStatus]:
    """Spread the guests over the hosts round-robin. If any host fails, all are rolled back."""
    layout.check_new_name(name, names())
    if spec.vms < len(hosts):
        raise PenstockError(f"each of {len(hosts)} hosts needs a guest; raise --vms")
    record = _Record(name=name, hosts=list(hosts))
    with connection.connected(hosts, progress) as remotes:
        placements = place(name, Setup(spec, target_spec), len(remotes), force=force)
        pairs = list(zip(remotes, placements, strict=True))
        connection.gather([host.start(_check, placement) for host, placement in pairs])
        record.save()
        try:
            started = connection.gather([host.start(_up, placement) for host, placement in pairs])
        except BaseException:
            if not any(host.lost for host in remotes):
                record.file.unlink()
            raise
        connection.gather([host.start(agent.keep) for host in remotes])
    for host, status in zip(remotes, started, strict=True):
        status.host = host.label
    return started


def names() -> list[str]:
    """The names of the distributed fleets that were started from this host."""
    return [file.stem.partition("@")[2] for file in _Record.files()]


def statuses(name: str, progress: Progress = silent) -> list[FleetStatus]:
    """Ask each host for its part of a fleet. An unreachable host is reported, and left out."""
    found = []
    for text in _load(name).hosts:
        try:
            with connection.connected([text]) as (host,):
                if status := host.call(_status, name):
                    found.append(status.model_copy(update={"host": host.label}))
        except PenstockError as error:
            progress(f"Fleet {name}: {error}")
    return found


def down(name: str, progress: Progress = silent, *, force: bool = False) -> None:
    """Take a fleet down on each host that allows it. The other hosts stay in the record.

    Unless forced, no host is touched if any of them would lose a disk that the user added.
    """
    record = _load(name)
    for text in [] if force else record.hosts:
        with suppress(connection.HostLost), connection.connected([text]) as (host,):
            host.call(_check_down, name)
    failures = {}
    for text in record.hosts:
        progress(f"Taking fleet {name} down on {host_names.parse(text).label}")
        try:
            with connection.connected([text], progress) as (host,):
                host.call(_down, name, force)
        except PenstockError as error:
            failures[text] = str(error)
    if not failures:
        record.file.unlink()
        return
    record.hosts = list(failures)
    record.save()
    raise PenstockError(
        "\n".join(failures.values())
        + f"\nFleet {name} stays there. Run this again later, or delete {record.file} to forget it"
    )


def _file(name: str) -> Path:
    return paths.state_dir() / f"hosts@{name}.json"


def _load(name: str) -> _Record:
    if record := _Record.load(_file(name)):
        return record.model_copy(update={"name": name})
    raise NotFound(f"there is no fleet named {name}; `penstock fleet list` shows them")


@operation
def _check(session: Session, placement: Placement) -> None:
    spec, target_spec = placement.setup.fleet, placement.setup.target
    lifecycle.check(placement.fleet, spec, target_spec, uri=session.uri, force=placement.force)


@operation
def _up(session: Session, placement: Placement) -> FleetStatus:
    return FleetStatus.of(placement.bring_up(session, keep=True).state)


@operation
def _status(_session: Session, name: str) -> FleetStatus | None:
    state = fleet_state.load_all().get(name)
    return FleetStatus.of(state) if state else None


@operation
def _check_down(_session: Session, name: str) -> None:
    if state := fleet_state.load_all().get(name):
        lifecycle.check_down(state)


@operation
def _down(_session: Session, name: str, force: bool) -> None:
    if state := fleet_state.load_all().get(name):
        lifecycle.down(state, force=force)
