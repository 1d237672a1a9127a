"""What a run measured, and the JSON file that keeps it.

The file holds everything that the table and the HTML page show, so both can be made again.
"""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from penstock.errors import PenstockError
from penstock.host import Accel
from penstock.specs import Pattern, Plan, Stack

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


class Sample(BaseModel):
    """One guest in one case. A direction without I/O is None."""

    vm: str
    stack: Stack
    read: Flow | None
    write: Flow | None
    target_ios: int
    """Reads and writes that the target counted on this guest's disk, ramp included."""

    @property
    def flows(self) -> list[Flow]:
        return [flow for flow in (self.read, self.write) if flow]

    @property
    def busier(self) -> Flow:
        """Reads and writes are limited apart, so this is the direction that meets the limit."""
        return max(self.flows, key=lambda flow: flow.iops)

    def deviation_percent(self, limit_iops: int) -> float:
        return 100 * (self.busier.iops / limit_iops - 1)


class Case(BaseModel):
    """One load, run on all guests at once."""

    pattern: Pattern
    queue_depth: int
    block_size: int
    limit_iops: int | None
    samples: list[Sample]
    control: list[Sample] | None = None
    """The same load with the limit lifted."""

    def with_control(self) -> list[tuple[Sample, Sample | None]]:
        """Each guest's sample beside its control."""
        controls = {sample.vm: sample for sample in self.control or []}
        return [(sample, controls.get(sample.vm)) for sample in self.samples]


class Environment(BaseModel):
    """What the run got from the host."""

    cpu: str
    cores: int
    kernel: str
    accel: Accel
    memory_backing: Literal["hugepages", "memfd"]
    target_cores: list[int]
    guest_cores: list[int]
    versions: dict[str, str]

    def summary(self) -> str:
        """The conditions that must be read beside any figure."""
        accel = "KVM" if self.accel == "kvm" else "TCG (emulated CPUs, which bound the speed)"
        memory = "hugepages" if self.memory_backing == "hugepages" else "shared memfd memory"
        shared = set(self.target_cores) & set(self.guest_cores)
        sharing = ", sharing a core with the target" if shared else ""
        return f"Guests ran under {accel}, on {memory}{sharing}."


class Results(BaseModel):
    """One run of one plan."""

    format: Literal[1] = 1
    started: datetime
    plan: Plan
    environment: Environment
    cases: list[Case]

    @property
    def tolerance(self) -> float | None:
        return self.plan.limit.tolerance if self.plan.limit else None

    def failures(self) -> list[str]:
        """Each way in which the run missed its plan's tolerance. Without one, there are none."""
        failures = []
        for case in self.cases:
            if self.tolerance is None or case.limit_iops is None:
                continue
            for sample, control in case.with_control():
                who = f"{sample.vm}, {case.pattern} at depth {case.queue_depth}"
                if abs(off := sample.deviation_percent(case.limit_iops)) > self.tolerance:
                    failures.append(
                        f"{who}: {sample.busier.iops:,.0f} IOPS is {off:+.1f}% from its limit "
                        f"of {case.limit_iops:,}"
                    )
                if control and control.deviation_percent(case.limit_iops) <= self.tolerance:
                    failures.append(
                        f"{who}: only {control.busier.iops:,.0f} IOPS without the limit, so the "
                        "limit is not what held it; lower the limit"
                    )
        return failures

    def verdict(self) -> str | None:
        """One line on whether the limits held, if the plan gave a tolerance."""
        if self.tolerance is None:
            return None
        if self.failures():
            return f"Failed: not every VM was held within {self.tolerance:g}% by its limit."
        controlled = all(case.control for case in self.cases)
        control = ", and exceeded it once it was lifted" if controlled else ""
        return f"Passed: every VM was within {self.tolerance:g}% of its limit{control}."


def save(results: Results, file: Path) -> None:
    """Write the JSON file."""
    file.write_text(results.model_dump_json(indent=2) + "\n", encoding="utf-8")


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
