"""A plan's fleet on several hosts. Each runs its own target and its share of the guests.

One fio client on this host drives them all. A host that drops out takes only its own guests along.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from penstock import baselines
from penstock.errors import PenstockError
from penstock.fleets.setups import Setup, per_host
from penstock.host import facts, workspace
from penstock.host.facts import Obstacle
from penstock.load import fio
from penstock.multihost import fleet_parts
from penstock.multihost.fleet_parts import Part
from penstock.plans.vhost import matrix, preflight
from penstock.plans.vhost.scaling import Means
from penstock.plans.vhost.stations import Seat, Station, Tally
from penstock.results import CpuUse, Environment
from penstock.specs import LimitSpec, Plan, Stack
from penstock.ssh import connection
from penstock.ssh.agent import Session, operation
from penstock.ssh.connection import Host, HostLost
from penstock.storage import files
from penstock.util import paths, processes
from penstock.util.progress import Progress, silent
from penstock.vm import guest_image
from penstock.vm.guests import GuestDisk


class _Ready(BaseModel):
    """A host's share, once its fio servers listen."""

    environment: Environment
    seats: list[Seat]
    sockets: list[Path]
    disks: list[GuestDisk]


class _Offer(BaseModel):
    """What one host has for `--scale`."""

    cores: int
    kvm: bool
    memory_bytes: int
    hugepage_bytes: int
    scratch_bytes: int
    path_bytes: int | None
    obstacles: dict[Stack, Obstacle]


class Spread:
    """The `stations.Ground` of a fleet whose guests were dealt out to hosts in turn."""

    def __init__(self, shares: Sequence[tuple[Host, _Ready]], scratch: Path) -> None:
        self._hosts, self.scratch = [each for each, _ in shares], scratch
        self.environment = _joined({each.label: ready.environment for each, ready in shares})
        self.target_cores = len(shares[0][1].environment.target_cores)
        dealt = sorted(
            (
                (turn, place, replace(seat, host=each.label), way, disk)
                for place, (each, ready) in enumerate(shares)
                for turn, (seat, way, disk) in enumerate(
                    zip(ready.seats, each.reach(ready.sockets), ready.disks, strict=True)
                )
            ),
            key=lambda entry: entry[:2],
        )
        self.seats = [seat for _, _, seat, _, _ in dealt]
        self.servers = [
            fio.FarServer(fio.FarGuest(seat.vm, seat.host or ""), way, disk)
            for _, _, seat, way, disk in dealt
        ]

    def hold_to(self, limit: LimitSpec | None) -> None:
        _of_the_living([each.start(_hold_to, limit) for each in self._hosts])

    def check_alive(self) -> None:
        for each in self._hosts:
            each.check_alive()

    def begin(self, ramp_s: int, runtime_s: int) -> None:
        _of_the_living([each.start(_begin, ramp_s, runtime_s) for each in self._hosts])

    def tick(self) -> None:
        """Each agent watches its own target, and reads its own clocks."""

    def end(self) -> Tally:
        tally = Tally(cpu=None, served={})
        for each, finish in [(each, each.start(_end)) for each in self._hosts]:
            try:
                own = finish()
            except HostLost as error:
                tally.lost[each.label] = str(error)
                continue
            tally.served |= own.served
            if own.cpu:
                tally.cpu_by_host[each.label] = own.cpu
        if uses := list(tally.cpu_by_host.values()):
            targets = [use.target_cores for use in uses if use.target_cores is not None]
            tally.cpu = CpuUse(
                host_cores=sum(use.host_cores for use in uses),
                target_cores=sum(targets) if len(targets) == len(uses) else None,
            )
        return tally


@contextmanager
def running(
    plan: Plan, setup: Setup, *, used: int, force: bool, progress: Progress
) -> Iterator[Spread]:
    """The fleet for the length of the block. With fewer guests than hosts, the first have one.

    The first `used` hosts had guests earlier in this run, so any signature there is theirs.
    """
    dealt = fleet_parts.deal(plan.name, setup, len(plan.hosts), force=force, used=used)
    with (
        connection.connected(plan.hosts[: len(dealt)], progress) as hosts,
        workspace.opened() as space,
    ):
        started = [
            each.start(_bring_up, plan, part) for each, part in zip(hosts, dealt, strict=True)
        ]
        yield Spread(list(zip(hosts, connection.gather(started), strict=True)), space.folder)


def obstacles(plan: Plan, *, uri: str | None, force: bool) -> list[str]:
    """Why a host would refuse its share of one of the plan's fleets. This changes nothing."""
    if uri:
        return ["--connect is for a plan on this host alone; give each of `hosts` as a libvirt URI"]
    setups = matrix.setups(plan)
    if plan.capacity:
        setups = [setup.with_vms(plan.capacity.min_vms) for setup in setups]
    ours = processes.run("fio", "--version").strip()
    with connection.connected(plan.hosts) as hosts:
        versions = connection.gather([each.start(_fio_version) for each in hosts])
        found = [
            f"{each.label} has {theirs} and this host has {ours}, but fio talks only to its own "
            "version; install the same on every host"
            for each, theirs in zip(hosts, versions, strict=True)
            if theirs != ours
        ]
        for setup in setups:
            found += _refusals(hosts, plan, setup, force, count_memory=False)
    return list(dict.fromkeys(found))


def most_vms(plan: Plan, *, force: bool) -> tuple[int, str | None]:
    """`preflight.most_vms` over all hosts."""
    with connection.connected(plan.hosts) as hosts:

        def refusal(setup: Setup) -> str | None:
            return next(iter(_refusals(hosts, plan, setup, force, count_memory=True)), None)

        return preflight.most_that_fit(plan, refusal)


def means(plan: Plan) -> Means:
    """What every one of the plan's hosts has to offer, at the least."""
    with connection.connected(plan.hosts, silent) as hosts:
        offers = connection.gather([each.start(_offer, plan) for each in hosts])
    blocked = {stack: why for offer in offers for stack, why in offer.obstacles.items()}
    return Means(
        cores=min(offer.cores for offer in offers),
        kvm=all(offer.kvm for offer in offers),
        memory_bytes=min(offer.memory_bytes for offer in offers),
        hugepage_bytes=min(offer.hugepage_bytes for offer in offers),
        scratch_bytes=min(offer.scratch_bytes for offer in offers),
        obstacle=lambda stack, _target: blocked.get(stack),
        path_bytes=min((offer.path_bytes for offer in offers if offer.path_bytes), default=None),
    )


def _refusals(
    hosts: Sequence[Host], plan: Plan, setup: Setup, force: bool, *, count_memory: bool
) -> list[str]:
    started = [
        (each, each.start(_refusal, plan, share, force, count_memory))
        for each, (share, _) in zip(hosts, per_host(setup, len(hosts)), strict=False)
    ]
    return [f"{each.label}: {why}" for each, finish in started if (why := finish())]


def _of_the_living(started: Sequence[Callable[[], None]]) -> None:
    for finish in started:
        with suppress(HostLost):  # `end` reports it, beside the others' figures.
            finish()


def _joined(hosts: dict[str, Environment]) -> Environment:
    """The least favourable conditions of any host, and the cores and memory of all."""
    every = list(hosts.values())

    def distinct(values: Iterator[str]) -> str:
        return " / ".join(dict.fromkeys(values))

    programs = dict.fromkeys(name for each in every for name in each.versions)
    return Environment(
        cpu=distinct(each.cpu for each in every),
        cores=sum(each.cores for each in every),
        memory_bytes=sum(each.memory_bytes or 0 for each in every),
        kernel=distinct(each.kernel for each in every),
        accel="kvm" if all(each.accel == "kvm" for each in every) else "tcg",
        memory_backing="memfd" if any(e.memory_backing == "memfd" for e in every) else "hugepages",
        target_cores=sorted({core for each in every for core in each.target_cores}),
        guest_cores=sorted({core for each in every for core in each.guest_cores}),
        versions={
            name: distinct(each.versions[name] for each in every if name in each.versions)
            for name in programs
        },
        hosts=hosts,
    )


@operation
def _fio_version(_session: Session) -> str:
    return processes.run("fio", "--version").strip()


@operation
def _refusal(
    session: Session, plan: Plan, share: Setup, force: bool, count_memory: bool
) -> str | None:
    if share.target.path and not share.target.path.exists():
        return f"{share.target.path} does not exist; create it, or remove target.path"
    share = matrix.divided(plan, share)
    found = preflight.obstacle(plan, share, session.uri, force)
    return found or (preflight.memory_shortage(plan, share) if count_memory else None)


@operation
def _offer(_session: Session, plan: Plan) -> _Offer:
    found = {stack: baselines.obstacle(stack, plan.target) for stack in plan.matrix.stack}
    return _Offer(
        cores=len(facts.usable_cores()),
        kvm=facts.kvm_obstacle() is None,
        memory_bytes=facts.available_memory_bytes(),
        hugepage_bytes=facts.free_hugepage_bytes(),
        scratch_bytes=shutil.disk_usage(paths.state_dir()).free,
        path_bytes=files.size_of(plan.target.path) if plan.target.path else None,
        obstacles={stack: why for stack, why in found.items() if why},
    )


@operation
def _bring_up(session: Session, plan: Plan, part: Part) -> _Ready:
    share = matrix.divided(plan, part.setup)
    preflight.check_fio(guest_image.ensure(progress=session.progress))
    if shortage := preflight.memory_shortage(plan, share):
        session.progress(f"Warning: {shortage}")
    fleet = replace(part, setup=share).bring_up(session, keep=False)
    try:
        station = session.hold(Station(fleet, share.fleet.emulator))
    except PenstockError:
        fleet.check_alive()  # If that fails too, it is the cause.
        raise
    session.tick = station.tick
    return _Ready(
        environment=station.environment,
        seats=station.seats,
        sockets=[server.socket for server in station.servers],
        disks=[server.disk for server in station.servers],
    )


@operation
def _hold_to(session: Session, limit: LimitSpec | None) -> None:
    session.held(Station).hold_to(limit)


@operation
def _begin(session: Session, ramp_s: int, runtime_s: int) -> None:
    session.held(Station).begin(ramp_s, runtime_s)


@operation
def _end(session: Session) -> Tally:
    return session.held(Station).end()
