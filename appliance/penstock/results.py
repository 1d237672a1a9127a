"""What a run measured, and the JSON file that keeps it.

The file holds everything that the table and the HTML page show, so both can be made again.
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from penstock.errors import PenstockError
from penstock.host.facts import Accel
from penstock.specs import LimitSpec, Plan, PlanName, Stack
from penstock.util import histograms, units
from penstock.util.histograms import Histogram

FILE_NAME = "results.json"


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
    """Seconds since the ramp ended, and the mean IOPS since the point before."""


class Allowance(BaseModel):
    """One rate of a limit, and what a guest got of it."""

    directions: tuple[Literal["read", "write"], ...]
    unit: Literal["IOPS", "B/s"]
    allowed: int
    got: float

    @property
    def deviation_percent(self) -> float:
        return 100 * (self.got / self.allowed - 1)


class Sample(BaseModel):
    """One guest in one case. A direction without I/O is None."""

    vm: str
    stack: Stack
    read: Flow | None
    write: Flow | None
    target_ios: int | None = None
    """Reads and writes that the target counted on this guest's disk, ramp included."""
    dropped: str | None = None
    """Why the guest has no figures, if it dropped out."""
    host: str | None = None
    """Where it ran, in a plan with `hosts`."""

    @property
    def flows(self) -> list[Flow]:
        return [flow for flow in (self.read, self.write) if flow]

    @property
    def iops(self) -> float:
        return sum(flow.iops for flow in self.flows)

    @property
    def histogram(self) -> Histogram:
        return histograms.merge(flow.histogram for flow in self.flows)

    @property
    def busier(self) -> Flow:
        """A guest limits reads and writes apart, so this is the direction that meets the limit."""
        return max(self.flows, key=lambda flow: flow.iops)

    def deviation_percent(self, limit_iops: int) -> float:
        return 100 * (self.busier.iops / limit_iops - 1)


class CpuUse(BaseModel):
    """CPU seconds a second. A polling target counts as busy."""

    host_cores: float
    target_cores: float | None = None


class Case(BaseModel):
    """One load, run once on all guests at the same time."""

    pattern: str
    """A fio pattern, or the name of the user's job file."""
    queue_depth: int
    block_size: int
    limit_iops: int | None = None
    samples: list[Sample]
    control: list[Sample] | None = None
    """The same load with the limit lifted."""
    limit: LimitSpec | None = None
    """The whole limit. Without it, `limit_iops` is a limit in the guest."""
    target_cores: int | None = None
    repeat: int = 1
    cpu: CpuUse | None = None
    """With several hosts, the sum over them."""
    cpu_by_host: dict[str, CpuUse] = {}

    @property
    def stack(self) -> str:
        """The guests' stack, or all those of a mix."""
        return " + ".join(dict.fromkeys(sample.stack for sample in self.samples))

    @property
    def vms(self) -> int:
        return len(self.samples)

    @property
    def iops(self) -> float:
        return sum(sample.iops for sample in self.samples)

    @property
    def bytes_per_s(self) -> float:
        return sum(flow.bytes_per_s for sample in self.samples for flow in sample.flows)

    @property
    def mean_us(self) -> float:
        flows = [flow for sample in self.samples for flow in sample.flows]
        return sum(flow.mean_us * flow.ios for flow in flows) / (sum(f.ios for f in flows) or 1)

    @property
    def histogram(self) -> Histogram:
        return histograms.merge(sample.histogram for sample in self.samples)

    @property
    def dropped(self) -> list[Sample]:
        """The guests that dropped out, of the control too."""
        return [sample for sample in (*self.samples, *(self.control or [])) if sample.dropped]

    def with_control(self) -> list[tuple[Sample, Sample | None]]:
        """Each guest's sample beside its control."""
        controls = {sample.vm: sample for sample in self.control or []}
        return [(sample, controls.get(sample.vm)) for sample in self.samples]

    def allowance(self, sample: Sample) -> Allowance | None:
        """The rate of the limit that the guest used most of, which is the one that held it."""
        rates = self.limit.model_dump() if self.limit else {"iops": self.limit_iops}
        found = []
        for key, unit, field in (("iops", "IOPS", "iops"), ("bandwidth", "B/s", "bytes_per_s")):
            got = {
                "read": getattr(sample.read, field, 0.0),
                "write": getattr(sample.write, field, 0.0),
            }
            # The target's plain rate covers both directions together, and a cgroup's each apart.
            together = rates.get("where") == "target"
            for directions, allowed in {
                ("read",): rates.get(f"read_{key}") or (None if together else rates.get(key)),
                ("write",): rates.get(f"write_{key}") or (None if together else rates.get(key)),
                ("read", "write"): rates.get(key) if together else None,
            }.items():
                if allowed and (total := sum(got[each] for each in directions)):
                    found.append(
                        Allowance(directions=directions, unit=unit, allowed=allowed, got=total)
                    )
        return max(found, key=lambda each: each.deviation_percent, default=None)


class BdevCase(BaseModel):
    """One load, run once without guests. The report draws a curve against whatever varies."""

    engine: str
    """What is compared, such as "bdev", "bare driver", "libaio" or "io_uring + SQPOLL"."""
    pattern: str
    queue_depth: int
    block_size: int
    cores: int = 1
    drives: int = 1
    connections: int | None = None
    """Over a fabric: those of all subsystems together. `drives` then counts the subsystems."""
    repeat: int = 1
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


class Check(BaseModel):
    """One criterion, judged on one case."""

    name: str
    passed: bool
    detail: str = ""
    case: str = ""
    """The case in words, if the name does not say it."""


class Trial(BaseModel):
    """One fleet size that a capacity search tried."""

    vms: int
    passed: bool
    detail: str = ""


class Capacity(BaseModel):
    """The most VMs that met the criteria on one stack."""

    label: str = ""
    """What was searched, such as the stack, if a run has several searches."""
    vms: int
    """0 if not even the fewest did."""
    bounded_by: str = ""
    """What kept it from being more, in words."""
    trials: list[Trial] = []


class Environment(BaseModel):
    """What the run got from the host. One without guests has no acceleration."""

    cpu: str
    cores: int
    kernel: str
    accel: Accel | None = None
    memory_backing: Literal["hugepages", "memfd"] | None = None
    target_cores: list[int] = []
    guest_cores: list[int] = []
    versions: dict[str, str]
    memory_bytes: int | None = None
    hosts: dict[str, "Environment"] = {}
    """Each host's own, in a plan with `hosts`."""
    fabric: str | None = None
    """What was between the initiator and the target, in a plan over a fabric."""

    def summary(self) -> str:
        """The conditions that must be read beside any figure."""
        if self.accel is None:
            return self.fabric or "The load ran on the host, without guests."
        accel = "KVM" if self.accel == "kvm" else "TCG (emulated CPUs, which bound the speed)"
        memory = "hugepages" if self.memory_backing == "hugepages" else "shared memfd memory"
        shared = set(self.target_cores) & set(self.guest_cores)
        sharing = ", sharing a core with the target" if shared else ""
        where = f" on {units.plural(len(self.hosts), 'host')}" if self.hosts else ""
        return f"Guests ran{where} under {accel}, on {memory}{sharing}."


class Title(Plan):
    """What the results keep of a plan without guests."""

    name: PlanName = "plan"


class Results(BaseModel):
    """One run of one plan."""

    format: Literal[1, 2] = 2
    started: datetime
    plan: Annotated[Plan | Title, Field(union_mode="left_to_right")]
    """As it ran, after scaling. Of a plan without guests, only the name and the description."""
    environment: Environment
    cases: list[Case]
    bdev_cases: list[BdevCase] = []
    bdev_plan: dict[str, Any] | None = None
    """The whole of a plan without guests, as it ran."""
    scale: list[str] = []
    """Each change that `--scale` made to the plan."""
    overrides: list[str] = []
    """Each change that the command line made."""
    checks: list[Check] | None = None
    """If given, these decide the verdict, in place of the limit's tolerance."""
    capacity: list[Capacity] = []
    method: dict[str, str] = {}
    """Further lines for the report's Method section, by heading."""

    @property
    def tolerance(self) -> float | None:
        return self.plan.limit.tolerance if self.plan.limit else None

    def failures(self) -> list[str]:
        """Each guest that dropped out, and each way in which the run missed its criteria."""
        failures = [
            f"{_who(case, sample)}: dropped out: {sample.dropped}"
            for case in self.cases
            for sample in case.dropped
        ]
        if self.checks is None:
            return failures + [miss for case in self.cases for miss in self._misses(case)]
        return failures + [
            ": ".join(filter(None, (check.case, check.name, check.detail)))
            for check in self.checks
            if not check.passed
        ]

    def _misses(self, case: Case) -> list[str]:
        misses = []
        for sample, control in case.with_control():
            if self.tolerance is None or not (held := case.allowance(sample)):
                continue
            if abs(off := held.deviation_percent) > self.tolerance:
                misses.append(
                    f"{_who(case, sample)}: {held.got:,.0f} {held.unit} is {off:+.1f}% from its "
                    f"limit of {held.allowed:,}"
                )
            free = case.allowance(control) if control else None
            if free and free.deviation_percent <= self.tolerance:
                misses.append(
                    f"{_who(case, sample)}: only {free.got:,.0f} {free.unit} without the limit, so "
                    "the limit is not what held it; lower the limit"
                )
        return misses

    def verdict(self) -> str | None:
        """One line on whether the run passed, if there was anything to pass."""
        if dropped := {sample.vm for case in self.cases for sample in case.dropped}:
            return f"Failed: {len(dropped)} VM{'s' if len(dropped) > 1 else ''} dropped out."
        if self.checks is not None:
            if failed := len(self.failures()):
                return f"Failed: {failed} of {len(self.checks)} checks did not hold."
            return (
                f"Passed: {len(self.checks)} of {len(self.checks)} checks held."
                if self.checks
                else None
            )
        if self.tolerance is None:
            return None
        if self.failures():
            return f"Failed: not every VM was held within {self.tolerance:g}% by its limit."
        controlled = all(case.control for case in self.cases)
        control = ", and exceeded it once it was lifted" if controlled else ""
        return f"Passed: every VM was within {self.tolerance:g}% of its limit{control}."


def _who(case: Case, sample: Sample) -> str:
    where = f" on {sample.host}" if sample.host else ""
    return f"{sample.vm}{where}, {case.pattern} at depth {case.queue_depth}"


def save(results: Results, file: Path) -> None:
    """Write the JSON file. An interruption leaves the old one whole."""
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(results.model_dump_json() + "\n", encoding="utf-8")
    partial.replace(file)


def load(file: Path) -> Results:
    """Read a JSON file that `save` wrote."""
    try:
        return Results.model_validate_json(file.read_text("utf-8-sig", errors="replace"))
    except OSError as error:
        raise PenstockError(f"cannot read {file}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise PenstockError(
            f"{file} is not the {FILE_NAME} of a run ({where}: {first['msg']})"
        ) from error
