"""What a run measured, for every kind of plan.

These models are the schema of `results.json`, format 2, so their fields must never be renamed.
"""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, computed_field

from penstock.host import facts
from penstock.results.placement import Placement
from penstock.specs import LimitSpec, LongName, Plan, RatesSpec, VhostPlan
from penstock.util import histograms, units
from penstock.util.histograms import Histogram

_MAX_LISTED_MISSES = 5


class Flow(BaseModel):
    """One direction of one guest's I/O, as fio saw it. Latency is from submission to completion."""

    ios: int
    iops: float
    bytes_per_s: float
    mean_us: float
    p50_us: float
    p99_us: float
    p99_9_us: float
    histogram: Histogram = {}
    iops_over_time: list[tuple[float, float]] = []
    """Pairs of the seconds since the ramp ended, and the mean IOPS since the previous pair."""
    time_share: float = 1
    """The part of the load's time in which this direction ran. `iops` is over all of that time."""


class CpuUse(BaseModel):
    """CPU seconds per second. A polling target counts as busy."""

    host_cores: float
    target_cores: float | None = None
    """The target's CPU use, in cores. It is not the number of its reactors."""


class Totals(BaseModel):
    """The figures of one load, over reads and writes together."""

    iops: float
    bytes_per_s: float
    mean_us: float
    histogram: Histogram = {}
    submit_ns: float | None = None
    """The CPU time of one submission."""
    complete_ns: float | None = None
    cpu_ns: float | None = None
    """All the CPU time of one request."""
    cpu: CpuUse | None = None

    @staticmethod
    def of(flows: list[Flow], cpu: CpuUse | None = None) -> "Totals":
        ios = sum(flow.ios for flow in flows)
        return Totals(
            iops=sum(flow.iops for flow in flows),
            bytes_per_s=sum(flow.bytes_per_s for flow in flows),
            mean_us=sum(flow.mean_us * flow.ios for flow in flows) / (ios or 1),
            histogram=histograms.merge(flow.histogram for flow in flows),
            cpu=cpu,
        )


class PromiseCount(BaseModel):
    """What the target counted on a disk with a latency promise."""

    requests: int
    late_requests: int
    state: str
    """The target's own word at the end, such as "kept" or "unkeepable"."""


class Sample(BaseModel):
    """One guest's part of a case. A direction without I/O is None."""

    vm: str
    stack: str
    read: Flow | None = None
    write: Flow | None = None
    trim: Flow | None = None
    target_ios: int | None = None
    """The reads and writes that the target counted on this guest's disk, including the ramp."""
    promise: PromiseCount | None = None
    dropped: str | None = None
    """Why the guest has no figures, if it dropped out."""
    corruption: str | None = None
    """What fio said about data that did not read back as it was written."""
    host: str | None = None
    """Where the guest ran, in a plan with `hosts`."""

    @property
    def directions(self) -> list[str]:
        return [way for way in ("read", "write", "trim") if getattr(self, way)]

    @property
    def flows(self) -> list[Flow]:
        return [flow for flow in (self.read, self.write, self.trim) if flow]

    @property
    def iops(self) -> float:
        return sum(flow.iops for flow in self.flows)

    @property
    def histogram(self) -> Histogram:
        return histograms.merge(flow.histogram for flow in self.flows)


@dataclass(frozen=True)
class LimitedRate:
    """One rate of a limit, beside what a guest reached."""

    directions: tuple[str, ...]
    unit: str
    allowed: int
    measured: float

    @property
    def deviation_percent(self) -> float:
        return 100 * (self.measured / self.allowed - 1)

    @staticmethod
    def binding(limit: RatesSpec, samples: Sequence[Sample]) -> "LimitedRate | None":
        """The rate that these guests together used most of, which is the one that held them."""
        rates, found = limit.rates(), []
        # The target applies a plain rate to both directions together, and a cgroup to each.
        in_guest = isinstance(limit, LimitSpec) and limit.where == "guest"
        for key, unit, field in (("iops", "IOPS", "iops"), ("bandwidth", "B/s", "bytes_per_s")):
            each, together = (rates.get(key), None) if in_guest else (None, rates.get(key))
            writes = ("write", "trim") if key == "iops" else ("write",)
            for directions, allowed in (
                (("read",), rates.get(f"read_{key}", each)),
                (writes, rates.get(f"write_{key}", each)),
                (("read", *writes), together),
            ):
                measured = sum(_rate_of(sample, directions, field) for sample in samples)
                if allowed and measured:
                    found.append(LimitedRate(directions, unit, allowed, measured))
        return max(found, key=lambda rate: rate.deviation_percent, default=None)


def _rate_of(sample: Sample, directions: Sequence[str], field: str) -> float:
    """The sum of some directions, over the time in which any of them ran."""
    flows: list[Flow] = [flow for way in directions if (flow := getattr(sample, way))]
    time_share = min(1, sum(flow.time_share for flow in flows)) or 1
    return float(sum(getattr(flow, field) for flow in flows)) / time_share


class _Case(BaseModel):
    """One load, run once. Each subclass also has `totals`."""

    pattern: str
    """A fio pattern, or the name of a job in the user's job file."""
    queue_depth: int
    block_size: int
    repeat: int = 1


class GuestCase(_Case):
    """A load that ran in all guests at the same time, or one tenant's part of such a load."""

    samples: list[Sample]
    control: list[Sample] | None = None
    """The same load, run again without the limit."""
    limit: LimitSpec | None = None
    target_cores: int = 1
    """The number of reactors."""
    cpu: CpuUse | None = None
    """With several hosts, this is the sum over them."""
    cpu_by_host: dict[str, CpuUse] = {}
    verified: bool = False
    """Whether fio checked the data that it read."""
    tenant: str | None = None
    start_s: int = 0
    """How long after the end of the ramp the tenant began."""
    alone: list[Sample] | None = None
    """The same load and limit, run again while the other tenants were idle."""
    beside: str = ""
    """What the other tenants did, as far as the plan varied it."""
    lost_neighbour: bool = False
    """Whether a guest of another tenant dropped out, which spoils this tenant's figures too."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def limit_iops(self) -> int | None:
        """Format 2 stores this beside `limit`, for scripts that read the file."""
        return self.limit.iops if self.limit else None

    @property
    def totals(self) -> Totals:
        return Totals.of([flow for sample in self.samples for flow in sample.flows], self.cpu)

    @property
    def stack(self) -> str:
        """The guests' stack, or all the stacks of a mix."""
        return " + ".join(dict.fromkeys(sample.stack for sample in self.samples))

    @property
    def vms(self) -> int:
        return len(self.samples)

    @property
    def iops(self) -> float:
        return sum(sample.iops for sample in self.samples)

    @property
    def runs(self) -> dict[str, list[Sample]]:
        """The samples of the load itself, and of each run that it is compared with."""
        return {"measured": self.samples, "alone": self.alone or [], "control": self.control or []}

    @property
    def dropped(self) -> list[Sample]:
        """The guests that dropped out of any of the runs."""
        return [sample for samples in self.runs.values() for sample in samples if sample.dropped]

    @property
    def is_whole(self) -> bool:
        return not (self.dropped or self.lost_neighbour)

    def binding_rate(self, sample: Sample) -> LimitedRate | None:
        """The rate of the limit that the guest used most of, which is the one that held it back."""
        return LimitedRate.binding(self.limit, [sample]) if self.limit else None


class BdevCase(Totals, _Case):
    """A load that ran without guests, on local drives or over a fabric."""

    engine: str
    """What is compared, such as "bdev", "libaio" or "kernel to penstock"."""
    cores: int = 1
    drives: int = 1
    connections: int | None = None
    """Over a fabric, the connections to all subsystems. `drives` then counts the subsystems."""

    @property
    def totals(self) -> Totals:
        return self

    @property
    def dropped(self) -> list[Sample]:
        return []

    @property
    def is_whole(self) -> bool:
        return True


Case = GuestCase | BdevCase


class Check(BaseModel):
    """One criterion, judged on one case."""

    name: str
    passed: bool
    judged: bool = True
    """False for a limit that this case could not test. It then neither holds nor fails."""
    detail: str = ""
    case: str = ""
    """The title of the case. It is empty for a check on the whole run."""

    @classmethod
    def of(cls, name: str, misses: Sequence[str], if_passed: str) -> Self:
        """`misses` describes each VM that failed the check, with the worst first."""
        listed, unlisted = misses[:_MAX_LISTED_MISSES], misses[_MAX_LISTED_MISSES:]
        detail = "; ".join(listed) + (f"; and {len(unlisted)} more" if unlisted else "")
        return cls(name=name, passed=not misses, detail=detail or if_passed)

    @classmethod
    def not_judged(cls, name: str, why: str) -> Self:
        return cls(name=name, passed=True, judged=False, detail=why)


class Trial(BaseModel):
    """One fleet size that a capacity search tried."""

    vms: int
    passed: bool
    detail: str = ""


class Capacity(BaseModel):
    """The outcome of one capacity search."""

    label: str = ""
    """The stack and the cores that were searched."""
    vms: int
    """The most VMs that met the criteria, or 0 if even the fewest did not."""
    bounded_by: str = ""
    """Why the number is not higher."""
    trials: list[Trial] = []


class Environment(BaseModel):
    """The hardware and software that a run used. A run without guests has no `accel`."""

    cpu: str
    cores: int
    kernel: str
    accel: facts.Accel | None = None
    memory_backing: Literal["hugepages", "memfd", "other"] | None = None
    target_cores: list[int] = []
    """The ids of the reactors' cores."""
    guest_cores: list[int] = []
    versions: dict[str, str]
    memory_bytes: int | None = None
    hosts: dict[str, "Environment"] = {}
    """Each host's own environment, in a plan with `hosts`."""
    fabric: str | None = None
    """What connected the initiator to the target, in a plan over a fabric."""

    @classmethod
    def here(cls, versions: dict[str, str], **more: Any) -> Self:
        """Describe this host. `versions` are those of the programs besides `penstock`."""
        return cls(
            cpu=facts.cpu_model(),
            cores=len(facts.usable_cores()),
            kernel=platform.release(),
            memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            versions={"penstock": metadata.version("penstock"), **versions},
            **more,
        )

    def hardware(self) -> str:
        """Describe the host in one line."""
        memory = f", {units.format_size(self.memory_bytes)} of memory" if self.memory_bytes else ""
        return f"{self.cpu}, {units.plural(self.cores, 'core')}{memory}, Linux {self.kernel}"

    def summary(self) -> str:
        """State the conditions that a reader needs beside any figure."""
        if self.accel is None:
            return self.fabric or "The load ran on the host, without guests."
        accel = "KVM" if self.accel == "kvm" else "TCG (emulated CPUs, which bound the speed)"
        memory = "hugepages" if self.memory_backing == "hugepages" else "shared memfd memory"
        backing = "" if self.memory_backing == "other" else f", on {memory}"
        shared = set(self.target_cores) & set(self.guest_cores)
        sharing = ", sharing a core with the target" if shared else ""
        where = f" on {units.plural(len(self.hosts), 'host')}" if self.hosts else ""
        return f"Guests ran{where} under {accel}{backing}{sharing}."


class _StoredPlan(VhostPlan):
    """A plan without guests is stored as a `VhostPlan` with only its name and description set."""

    name: LongName = "plan"


class Results(BaseModel):
    """One run of one plan."""

    format: Literal[2] = 2
    started: datetime
    plan: Annotated[VhostPlan | _StoredPlan, Field(union_mode="left_to_right")]
    """The plan as it ran, after scaling. A plan without guests is in `bdev_plan`."""
    environment: Environment
    cases: list[GuestCase]
    bdev_cases: list[BdevCase] = []
    bdev_plan: dict[str, Any] | None = None
    scale: list[str] = []
    """Each change that `--scale` made to the plan."""
    overrides: list[str] = []
    """Each change that `--set` made."""
    checks: Annotated[list[Check], BeforeValidator(lambda checks: checks or [])] = []
    capacity: list[Capacity] = []
    method: dict[str, str] = {}
    """Further lines for the report's Method section, by heading."""
    unfilled: list[str] = []
    """The VMs whose disks were not filled, because the plan only reads and found data."""
    placements: dict[str, Placement] = {}
    """Where each fleet ran, by its title."""

    @classmethod
    def begin(cls, plan: Plan, scale: list[str]) -> Self:
        """Start the results of a run that has measured nothing yet."""
        title = _StoredPlan(name=plan.name, description=plan.description)
        return cls(
            started=datetime.now().astimezone().replace(microsecond=0),
            plan=plan if isinstance(plan, VhostPlan) else title,
            bdev_plan=None if isinstance(plan, VhostPlan) else plan.model_dump(mode="json"),
            environment=Environment.here({}),
            cases=[],
            scale=scale,
        )

    @property
    def all_cases(self) -> list[Case]:
        """The cases of whichever kind, in the order in which they ran."""
        return [*self.cases, *self.bdev_cases]

    @property
    def cases_per_step(self) -> int:
        """Tenants that ran together have a case each, one after the other."""
        return len(self.plan.tenant) or 1

    def set_cases(self, cases: list[Case]) -> None:
        """Replace the cases. The file keeps those with and without guests in separate lists."""
        self.cases = [case for case in cases if isinstance(case, GuestCase)]
        self.bdev_cases = [case for case in cases if isinstance(case, BdevCase)]

    def failures(self) -> list[str]:
        """Describe each guest that dropped out, and each check that failed."""
        dropped = [
            f"{sample.vm}{f' on {sample.host}' if sample.host else ''}, {case.pattern} at depth "
            f"{case.queue_depth}: dropped out: {sample.dropped}"
            for case in self.cases
            for sample in case.dropped
        ]
        return dropped + [
            ": ".join(filter(None, (check.case, check.name, check.detail)))
            for check in self.checks
            if not check.passed
        ]

    def verdict(self) -> str | None:
        """Say in one line whether the run passed. A run without checks has no verdict."""
        if dropped := {sample.vm for case in self.cases for sample in case.dropped}:
            return f"Failed: {units.plural(len(dropped), 'VM')} dropped out."
        total = sum(check.judged for check in self.checks)
        if failed := len(self.failures()):
            return f"Failed: {failed} of {total} checks did not hold."
        return f"Passed: {total} of {total} checks held." if total else None

    def caveats(self) -> list[str]:
        """Say what the verdict does not cover, and which figures could mislead."""
        unjudged = (check for check in self.checks if not check.judged)
        lines = [f"Not judged: {check.name}: {check.detail}." for check in unjudged]
        reads = any(sample.read for case in self.cases for sample in case.samples)
        plan = self.plan
        if reads and not plan.load.precondition and plan.target.backend != "null":
            lines.append("The disks were not filled first, so reads may have reached no drive.")
        if self.unfilled:
            lines.append(
                f"A plan that only reads overwrites no data, so it did not fill the disks of "
                f"{units.plural(len(self.unfilled), 'VM')}. Reads of any unwritten blocks there "
                "are too fast; load.precondition = true fills them."
            )
        return list(dict.fromkeys(lines))
