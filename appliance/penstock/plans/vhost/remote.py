"""A plan's fleet on several hosts. Each host's agent runs a `LocalFleet` with its own target.

One fio client on this host drives all the guests. If a host drops out, only its own guests do.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from penstock.errors import PenstockError
from penstock.fleets.layout import Setup, per_host
from penstock.host import workspace
from penstock.load import fio_jobs, fio_servers
from penstock.multihost import distributed_fleets
from penstock.plans.protocol import RunOptions
from penstock.plans.vhost import matrix, preflight
from penstock.plans.vhost.local import Counters, LocalFleet
from penstock.plans.vhost.scaling import Resources
from penstock.results.models import CpuUse, Environment, Sample
from penstock.results.placement import Placement
from penstock.specs import GroupSpec, LimitSpec, VhostPlan
from penstock.ssh import connection
from penstock.ssh.agent import Session, operation
from penstock.ssh.connection import Host, HostLost
from penstock.util.progress import Progress
from penstock.vm.guests import GuestDisk


class _BootedPart(BaseModel):
    """One host's part of the fleet, once its fio servers listen."""

    environment: Environment
    blank_samples: list[Sample]
    placement: Placement | None = None
    sockets: list[Path]
    disks: list[GuestDisk]

    def guests_on(self, host: Host) -> Iterator[tuple[Sample, fio_servers.RemoteServer]]:
        sockets = host.reach(self.sockets)
        for blank, socket, disk in zip(self.blank_samples, sockets, self.disks, strict=True):
            server = fio_servers.RemoteServer(
                fio_servers.RemoteGuest(blank.vm, host.label), socket, disk
            )
            yield blank.model_copy(update={"host": host.label}), server


class RemoteFleet:
    """The attributes and methods of `LocalFleet`, for the guests of all hosts together."""

    def __init__(self, parts: dict[Host, _BootedPart], scratch: Path) -> None:
        self._hosts, self.scratch = list(parts), scratch
        self.environment = _combine({host.label: part.environment for host, part in parts.items()})
        self.target_cores = len(parts[self._hosts[0]].environment.target_cores)
        self.placements = {host.label: it.placement for host, it in parts.items() if it.placement}
        by_host = [part.guests_on(host) for host, part in parts.items()]
        # The guests went to the hosts in turn, so this puts them back in their own order.
        guests = [each for turn in itertools.zip_longest(*by_host) for each in turn if each]
        self.blank_samples = [blank for blank, _ in guests]
        self.servers = [server for _, server in guests]

    def set_limits(
        self, wanted: Sequence[LimitSpec | None], groups: Sequence[GroupSpec] = ()
    ) -> None:
        """Each host's target has its own copy of each group."""
        started = [
            host.start(_set_limits, list(wanted[first :: len(self._hosts)]), list(groups))
            for first, host in enumerate(self._hosts)
        ]
        _await_live_hosts(started)

    def check_alive(self) -> None:
        for host in self._hosts:
            host.check_alive()

    def start_counting(self, ramp_s: int, runtime_s: float) -> None:
        finite_s = runtime_s if math.isfinite(runtime_s) else None  # JSON has no infinity.
        _await_live_hosts([host.start(_start_counting, ramp_s, finite_s) for host in self._hosts])

    def tick(self) -> None:
        """There is nothing to do here, because each agent calls its own fleet's `tick`."""

    def stop_counting(self) -> Counters:
        total = Counters()
        for host, finish in [(host, host.start(_stop_counting)) for host in self._hosts]:
            try:
                counters = finish()
            except HostLost as error:
                total.lost_hosts[host.label] = str(error)
                continue
            total.served_ios |= counters.served_ios
            total.promises |= counters.promises
            if counters.cpu:
                total.cpu_by_host[host.label] = counters.cpu
        if uses := list(total.cpu_by_host.values()):
            targets = [use.target_cores for use in uses if use.target_cores is not None]
            total.cpu = CpuUse(
                host_cores=sum(use.host_cores for use in uses),
                target_cores=sum(targets) if len(targets) == len(uses) else None,
            )
        return total


@contextmanager
def running(
    plan: VhostPlan, setup: Setup, used: int, force: bool, progress: Progress
) -> Iterator[RemoteFleet]:
    """Keep the fleet up for the length of the block. A host without a guest is not contacted.

    The first `used` hosts had guests earlier in this run, so any signature there is our own.
    """
    parts = distributed_fleets.place(plan.name, setup, len(plan.hosts), force=force, used=used)
    with (
        connection.connected(plan.hosts[: len(parts)], progress) as hosts,
        workspace.opened() as space,
    ):
        started = [host.start(_boot, plan, part) for host, part in zip(hosts, parts, strict=True)]
        yield RemoteFleet(dict(zip(hosts, connection.gather(started), strict=True)), space.folder)


def fio_mismatches(hosts: Sequence[Host]) -> list[str]:
    ours, versions = fio_jobs.version(), connection.gather([h.start(_fio_version) for h in hosts])
    return [
        f"{host.label} has {theirs} and this host has {ours}, but fio talks only to its own "
        "version; install the same on every host"
        for host, theirs in zip(hosts, versions, strict=True)
        if theirs != ours
    ]


def refusals(
    hosts: Sequence[Host], plan: VhostPlan, options: RunOptions, count_memory: bool, setup: Setup
) -> list[str]:
    """Run `preflight.refusals` on each host, for its part of the fleet."""
    started = [
        (host, host.start(_refusals, plan, options.force, count_memory, part))
        for host, (part, _) in zip(hosts, per_host(setup, len(hosts)), strict=False)
    ]
    return [f"{host.label}: {why}" for host, finish in started for why in finish()]


def resources(plan: VhostPlan) -> Resources:
    """The least that any of the plan's hosts has of each resource."""
    with connection.connected(plan.hosts) as hosts:
        every = connection.gather([host.start(_resources, plan) for host in hosts])
    amounts = Resources.model_fields.keys() - {"obstacles"}
    return Resources(
        **{name: min(getattr(each, name) for each in every) for name in amounts},
        obstacles={stack: why for each in every for stack, why in each.obstacles.items()},
    )


def _await_live_hosts(started: Sequence[Callable[[], None]]) -> None:
    for finish in started:
        with suppress(HostLost):  # `stop_counting` reports it, beside the other hosts' figures.
            finish()


def _combine(hosts: dict[str, Environment]) -> Environment:
    """Sum the hosts' cores and memory, and take the least favourable conditions of any."""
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


# The functions below run in the agent of each host.


@operation
def _fio_version(_session: Session) -> str:
    return fio_jobs.version()


@operation
def _refusals(
    session: Session, plan: VhostPlan, force: bool, count_memory: bool, part: Setup
) -> list[str]:
    if missing := [path for path in part.target.path if not path.exists()]:
        return [f"{missing[0]} does not exist; create it, or remove target.path"]
    options = RunOptions(session.uri, force)
    return preflight.refusals(plan, options, count_memory, matrix.divide_path(plan, part))


@operation
def _resources(_session: Session, plan: VhostPlan) -> Resources:
    return Resources.here(plan)


@operation
def _boot(session: Session, plan: VhostPlan, part: distributed_fleets.Placement) -> _BootedPart:
    setup = matrix.divide_path(plan, part.setup)
    preflight.before_boot(plan, setup, session.progress)
    fleet = replace(part, setup=setup).bring_up(session, keep=False)
    try:
        session.progress("Starting the fio servers")
        may_oversleep = fio_servers.may_oversleep(plan)
        local = session.hold(LocalFleet(fleet, setup.fleet.emulator, may_oversleep=may_oversleep))
    except PenstockError:
        fleet.check_alive()  # If a guest or the target has ended, report that as the cause.
        raise
    session.tick = local.tick
    return _BootedPart(
        environment=local.environment,
        blank_samples=local.blank_samples,
        placement=fleet.state.placement,
        sockets=[server.socket for server in local.servers],
        disks=[server.disk for server in local.servers],
    )


@operation
def _set_limits(session: Session, wanted: list[LimitSpec | None], groups: list[GroupSpec]) -> None:
    session.held(LocalFleet).set_limits(wanted, groups)


@operation
def _start_counting(session: Session, ramp_s: int, runtime_s: float | None) -> None:
    session.held(LocalFleet).start_counting(ramp_s, runtime_s or math.inf)


@operation
def _stop_counting(session: Session) -> Counters:
    return session.held(LocalFleet).stop_counting()
