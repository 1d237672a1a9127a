"""Runs a plan on `fleet.domains`, the guests that the user already runs.

The guests and their disks keep their own settings, so the report says what those were.
"""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import libvirt

from penstock.errors import PenstockError
from penstock.fleets import existing, limits
from penstock.fleets.existing import Access, ExistingMember, Need
from penstock.fleets.existing_undo import ExistingRun, UsedDomain
from penstock.load import cpu_use
from penstock.load.fio import GuestFio
from penstock.load.fio_agent import AgentFio, JobOwner
from penstock.plans.protocol import Cost, Preview, Run, RunOptions, why_not
from penstock.plans.scaler import Scaler
from penstock.plans.vhost import matrix, workloads
from penstock.plans.vhost.local import Counters, PromiseMeter
from penstock.results.models import Environment, Sample
from penstock.results.placement import Placement
from penstock.specs import GroupSpec, LimitSpec, VhostPlan
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import processes, units
from penstock.util.progress import Progress
from penstock.vm import fleet_storage, guest_limits, hypervisor
from penstock.vm.guests import in_parallel

_SET_UP_S = 15
_ROUND_S = 3
_ASSUMED_IOPS, _ASSUMED_BYTES_PER_S = 10_000, 500 * units.MIB


class ExistingFleet:
    """The user's domains, ready to be measured like a `LocalFleet`."""

    def __init__(
        self, record: ExistingRun, members: Sequence[ExistingMember], access: Sequence[Access]
    ) -> None:
        self._record, self._members, self._target = record, members, Target(record.rpc_socket)
        self._served = {each.guest.name: each.served for each in members if each.served}
        self._written = [it for it, may in zip(members, access, strict=True) if may.may_write]
        self._rates = [guest_limits.Rates()] * len(members)
        self._promised: dict[str, Disk] = {}
        self._promises = PromiseMeter(self._target, {}, 0)
        self._served_before: dict[str, int] = {}
        self._sampler: cpu_use.Sampler | None = None
        self.environment = _environment(members, self._target if self._served else None)
        self.scratch, self.target_cores = record.folder, len(self.environment.target_cores)
        self.placements: dict[str, Placement] = {}
        self.largest_disk_bytes = max(each.disk.size_bytes for each in members)
        self.blank_samples = [Sample(vm=each.guest.name, stack=each.stack) for each in members]
        self.servers = [
            AgentFio(
                JobOwner(f"vm{index}", each.guest),
                each.disk,
                each.guest.cgroup(each.system.cgroup),
                may_write=each in self._written,
            )
            for index, each in enumerate(members)
        ]

    def writable(self, servers: Sequence[GuestFio]) -> list[AgentFio]:
        """Those of these servers whose disks may be filled."""
        self._check_still_unused()
        return [each for each in servers if isinstance(each, AgentFio) and each.may_write]

    def set_limits(
        self, wanted: Sequence[LimitSpec | None], groups: Sequence[GroupSpec] = ()
    ) -> None:
        """Give each guest the limit at its index. Without one in the target, its own holds."""
        rates = [guest_limits.Rates(**limits.in_guest(limit)) for limit in wanted]
        in_parallel(
            lambda it: it[0].guest.set_limits(it[0].system.cgroup, it[0].disk, it[1]),
            [it for it in zip(self._members, rates, self._rates, strict=True) if it[1] != it[2]],
        )
        self._rates = rates
        in_target = {
            member.guest.name: (member.served, limit)
            for member, limit in zip(self._members, wanted, strict=True)
            if member.served and limit and limit.where == "target"
        }
        self._promised = {vm: disk for vm, (disk, limit) in in_target.items() if limit.p99}
        self._record.restore_limits()
        if pairs := list(in_target.values()):
            prefix = f"test-{self._record.id[:8]}-"
            self._record.save_limits([it for it, _ in pairs], [prefix + it.name for it in groups])
            limits.set_in_target(self._target, pairs, groups, prefix)

    def check_alive(self) -> None:
        """A guest that stops is noticed through its agent, and the target is not ours to watch."""

    def start_counting(self, ramp_s: int, runtime_s: float) -> None:
        """Call this just before a load, and `tick` about once a second during it."""
        self._check_still_unused()
        self._served_before = self._served_ios()
        daemon = self._target.daemon() if self._served else None
        if existing.is_local(self._members[0].guest.domain.connect()):
            clock = daemon.cpu_s if daemon else lambda: None
            self._sampler = cpu_use.Sampler(clock, ramp_s=ramp_s, runtime_s=runtime_s)
        self._promises = PromiseMeter(self._target, self._promised, ramp_s)

    def tick(self) -> None:
        if self._sampler:
            self._sampler.sample()
            self._promises.tick()

    def stop_counting(self) -> Counters:
        cpu, self._sampler = self._sampler.use() if self._sampler else None, None
        served = {vm: count - self._served_before[vm] for vm, count in self._served_ios().items()}
        return Counters(cpu=cpu, served_ios=served, promises=self._promises.counts())

    def _served_ios(self) -> dict[str, int]:
        counts = fleet_storage.ios_by_bdev(self._target) if self._served else {}
        return {vm: counts.get(disk.bdev, 0) for vm, disk in self._served.items()}

    def _check_still_unused(self) -> None:
        in_parallel(ExistingMember.check_still_unused, self._written)


def obstacles(plan: VhostPlan, options: RunOptions) -> list[str]:
    """List the first reason, if there is any, why the plan cannot run on its domains."""
    return preview(plan, options).obstacles


def preview(plan: VhostPlan, options: RunOptions) -> Preview:
    """Say what would be done to each disk. One that starts with zeroes is taken to be blank."""
    try:
        with closing(hypervisor.connect(options.uri)) as connection:
            target = existing.users_target()
            members = _find(plan, connection, target, secrets.token_hex(8))
            access = existing.decide_access(
                target, members, _needs(plan), force=options.force, quick=True
            )
            notes = list(map(_foretell, members, access))
    except PenstockError as error:
        return Preview(costs(plan), {}, [str(error)])
    sizes = [each.disk.size_bytes for each in members]
    return Preview(costs(plan, sizes, access), {}, [], notes)


def costs(plan: VhostPlan, sizes: Sequence[int] = (), access: Sequence[Access] = ()) -> list[Cost]:
    """The time of the loads, and of reading and filling disks of these sizes on a shared drive."""
    every = workloads.expand(plan)
    speed = (max(sizes, default=plan.fleet.disk_size), _ASSUMED_IOPS, _ASSUMED_BYTES_PER_S)
    rounds = (each for load in every for each in load.rounds())
    seconds = sum(_ROUND_S + max(it.fio.expected_s(*speed) for it in each.parts) for each in rounds)
    for size_bytes, may, fills in zip(sizes, access, _fills(plan), strict=False):
        passes = may.was_blank + may.may_write * fills
        seconds += passes * size_bytes / _ASSUMED_BYTES_PER_S
    if plan.load.precondition == "steady" and any(load.writes for load in every):
        seconds += plan.load.settle
    return [Cost(str(matrix.setups(plan)[0]), len(every), _SET_UP_S + seconds, 0, 0)]


def fit(scaler: Scaler[VhostPlan]) -> None:
    """The guests are given, so only the plan's times can shrink."""
    latest_s = max(tenant.start for tenant in scaler.plan.tenants())
    for key, most in (("load.runtime", latest_s + 30), ("load.ramp", 5), ("matrix.repeats", 1)):
        scaler.cap(key, most, "to finish in minutes")


@contextmanager
def running(plan: VhostPlan, run: Run) -> Iterator[ExistingFleet]:
    """Take up the plan's domains for the length of the block, and then leave them as they were."""
    with ExitStack() as stack:
        connection = stack.enter_context(closing(hypervisor.connect(run.options.uri)))
        run_id, target = secrets.token_hex(8), existing.users_target()
        members = _find(plan, connection, target, run_id)
        used = [
            UsedDomain(
                name=each.guest.name,
                uuid=each.guest.domain.UUIDString(),
                turn_io_off=each.system.io_controller_is_off,
            )
            for each in members
        ]
        record = ExistingRun(
            id=run_id, uri=connection.getURI(), rpc_socket=target.rpc_socket, domains=used
        )
        were_blank: list[ExistingMember] = []
        stack.callback(_make_blank_again, were_blank, run.progress)  # By then fio has ended.
        stack.enter_context(record.watched(run.progress))
        stack.callback(run.progress, "Putting the domains back as they were")
        access = existing.decide_access(
            target, members, _needs(plan), force=run.options.force, progress=run.progress
        )
        were_blank += [each for each, may in zip(members, access, strict=True) if may.was_blank]
        for member, may, fills in zip(members, access, _fills(plan), strict=True):
            run.results.method[f"Disk {member}"] = _describe(member, may, fills, target)
            if may.why_not_filled:
                run.progress(f"{member} {may.why_not_filled}, so it is read without being filled")
        yield ExistingFleet(record, members, access)


def _find(
    plan: VhostPlan, connection: libvirt.virConnect, target: Target, run_id: str
) -> list[ExistingMember]:
    """Look the domains up, and refuse one that cannot take its limit."""
    members = existing.find(connection, target, plan.fleet.domains, run_id)
    for part in (part for load in workloads.expand(plan) for part in load.parts):
        where = part.limit.where if part.limit else None
        for member in members[part.guests]:
            if where == "target" and not member.served:
                raise PenstockError(
                    f"{member} is not a disk of the target on {target.rpc_socket}; set "
                    '$PENSTOCK_RPC_SOCKET, or limit it with where = "guest"'
                )
            if where == "guest" and not member.system.cgroup:
                raise PenstockError(
                    f"{member.guest.name} has no cgroup controller for I/O; limit its disk with "
                    'where = "target"'
                )
    return members


def _fills(plan: VhostPlan) -> list[int]:
    """How often the plan would fill each domain's disk."""
    return [count for guests, count in workloads.fills(plan) for _ in plan.fleet.domains[guests]]


def _needs(plan: VhostPlan) -> list[Need]:
    needs = [Need.FILL if count else Need.READ for count in _fills(plan)]
    for part in (part for load in workloads.expand(plan) for part in load.parts if part.fio.writes):
        needs[part.guests] = [Need.WRITE] * len(needs[part.guests])
    return needs


def _make_blank_again(members: Sequence[ExistingMember], progress: Progress) -> None:
    """Only the run itself does this. By the time of a later command, the data may be the user's."""
    with processes.uninterrupted():
        reasons = in_parallel(lambda member: why_not(member.make_blank_again), members)
    for member, why in zip(members, reasons, strict=True):
        if why:
            progress(f"The test's data stays on {member}: {why}")


def _foretell(member: ExistingMember, access: Access) -> str:
    disk = f"{member} ({units.format_size(member.disk.size_bytes)})"
    if access.was_blank:
        return f"{disk} will be read in full, and written only if it is blank."
    if access.may_write:
        return f"{disk} will be overwritten, whatever it holds."
    why = f", as it {access.why_not_filled}" if access.why_not_filled else ""
    return f"{disk} will only be read{why}."


def _describe(member: ExistingMember, access: Access, fills: int, target: Target) -> str:
    disk, served = member.disk, member.served
    whose = f"disk {served.name} of the target" if served else "not a disk of the target"
    text = f"{units.format_size(disk.size_bytes)}, {whose}, with the {disk.scheduler} scheduler."
    if served and (row := qos.of_disks(target, [served])[0]):
        own = ", ".join(f"{key} {row[key]}" for key in qos.DISK_KEYS if row[key])
        text += f" Its own limits ({own}) held unless the plan replaced them." if own else ""
    if access.may_write and fills:
        return f"{text} It was filled first."
    why = f", because it {access.why_not_filled}" if access.why_not_filled else ""
    return f"{text} It was not filled{why}. Reads of blocks that were never written may be faster."


def _environment(members: Sequence[ExistingMember], target: Target | None) -> Environment:
    connection = members[0].guest.domain.connect()
    definitions = [each.guest.definition for each in members]
    versions = {
        **({"target": target.version()} if target else {}),
        "QEMU": hypervisor.format_version(connection.getVersion()),
        "libvirt": hypervisor.format_version(connection.getLibVersion()),
        "fio": ", ".join(sorted({each.system.fio.removeprefix("fio-") for each in members})),
        "guest kernel": ", ".join(sorted({each.system.kernel for each in members})),
    }
    reactors = target.call("framework_get_reactors")["reactors"] if target else []
    on_hugepages = all(each.find("memoryBacking/hugepages") is not None for each in definitions)
    return Environment.here(
        versions,
        accel="kvm" if all(each.get("type") == "kvm" for each in definitions) else "tcg",
        memory_backing="hugepages" if on_hugepages else "other",
        target_cores=[reactor["lcore"] for reactor in reactors],
    )
