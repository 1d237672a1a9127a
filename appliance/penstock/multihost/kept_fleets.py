"""Fleets that span hosts and stay up. On each host, the share is an ordinary fleet of that name.

This host records only where they are, and does so first, so that `down` can always find them.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from penstock.errors import AlreadyExists, PenstockError
from penstock.fleets import lifecycle
from penstock.fleets.setups import Setup
from penstock.multihost import fleet_parts
from penstock.multihost.fleet_parts import Part
from penstock.specs import FleetSpec, TargetSpec, check_name
from penstock.ssh import agent, connection
from penstock.ssh.agent import Session, operation
from penstock.util import host_names, paths
from penstock.util.progress import Progress, silent
from penstock.vm import fleet_state
from penstock.vm.fleet_state import FleetState

_PREFIX = "hosts@"


class Share(BaseModel):
    """One host's part of a fleet."""

    host: str | None = None
    state: FleetState
    statuses: dict[str, str]


class _Record(BaseModel):
    hosts: list[str]


def up(
    name: str,
    spec: FleetSpec,
    target_spec: TargetSpec,
    hosts: Sequence[str],
    *,
    force: bool = False,
    progress: Progress = silent,
) -> list[Share]:
    """Deal the guests out to the hosts in turn. If any host fails, none keeps anything."""
    if (record := _file(name)).exists():
        raise AlreadyExists(
            f"a fleet named {name} is up already; run `penstock fleet down {name}`, "
            "or choose another name"
        )
    if spec.vms < len(hosts):
        raise PenstockError(f"each of {len(hosts)} hosts needs a guest; raise --vms")
    with connection.connected(hosts, progress) as team:
        every = fleet_parts.deal(name, Setup(spec, target_spec), len(team), force=force)
        dealt = list(zip(team, every, strict=True))
        connection.gather([each.start(_check, part) for each, part in dealt])
        record.write_text(_Record(hosts=list(hosts)).model_dump_json())
        try:
            made = connection.gather([each.start(_up, part) for each, part in dealt])
        except BaseException:
            if not any(each.lost for each in team):
                record.unlink()
            raise
        connection.gather([each.start(agent.keep) for each in team])
    return [
        share.model_copy(update={"host": each.label})
        for each, share in zip(team, made, strict=True)
    ]


def recorded() -> list[str]:
    """The names of the fleets that were brought up from this host."""
    files = paths.state_dir().glob(f"{_PREFIX}*.json")
    return sorted(file.stem.removeprefix(_PREFIX) for file in files)


def shares(name: str, progress: Progress = silent) -> list[Share]:
    """Ask each host for its part. One that cannot be reached is reported, and left out."""
    found = []
    for text in _hosts(name):
        try:
            with connection.connected([text]) as (host,):
                if share := host.call(_share, name):
                    found.append(share.model_copy(update={"host": host.label}))
        except PenstockError as error:
            progress(f"Fleet {name}: {error}")
    return found


def down(name: str, progress: Progress = silent, *, force: bool = False) -> None:
    """Take it down wherever that can be done. The other hosts stay in the record.

    Unless forced, no host is touched if any would lose a disk that the user added.
    """
    for text in [] if force else _hosts(name):
        with suppress(connection.HostLost), connection.connected([text]) as (host,):
            host.call(_check_down, name)
    failures = {}
    for text in _hosts(name):
        progress(f"Taking fleet {name} down on {host_names.parse(text).label}")
        try:
            with connection.connected([text], progress) as (host,):
                host.call(_down, name, force)
        except PenstockError as error:
            failures[text] = str(error)
    if not failures:
        _file(name).unlink()
        return
    _file(name).write_text(_Record(hosts=list(failures)).model_dump_json())
    raise PenstockError(
        "\n".join(failures.values())
        + f"\nFleet {name} stays there. Run this again later, or delete {_file(name)} to forget it"
    )


def _file(name: str) -> Path:
    try:
        return paths.state_dir() / f"{_PREFIX}{check_name(name)}.json"
    except ValueError as error:
        raise PenstockError(f"fleet: {error}") from error


def _hosts(name: str) -> list[str]:
    try:
        return _Record.model_validate_json(_file(name).read_bytes()).hosts
    except ValidationError as error:
        raise PenstockError(
            f"{_file(name)} is damaged; take the fleet down on each host, and delete that file"
        ) from error


@operation
def _check(session: Session, part: Part) -> None:
    lifecycle.check(
        part.fleet, part.setup.fleet, part.setup.target, uri=session.uri, force=part.force
    )


@operation
def _up(session: Session, part: Part) -> Share:
    state = part.bring_up(session, keep=True).state
    return Share(state=state, statuses=lifecycle.statuses(state))


@operation
def _share(_session: Session, name: str) -> Share | None:
    state = fleet_state.load_all().get(name)
    return Share(state=state, statuses=lifecycle.statuses(state)) if state else None


@operation
def _check_down(_session: Session, name: str) -> None:
    if state := fleet_state.load_all().get(name):
        lifecycle.check_down(state)


@operation
def _down(_session: Session, name: str, force: bool) -> None:
    if state := fleet_state.load_all().get(name):
        lifecycle.down(state, force=force)
