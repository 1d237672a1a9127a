"""A fleet with its fio servers: preconditioning its disks, and measuring one load on it."""

import math
import os
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from penstock import cpu_use, fio, host, hypervisor, limits, preconditioning
from penstock.fleets import Fleet
from penstock.matrix import Load, Setup
from penstock.progress import Progress
from penstock.results import Case, CpuUse, Environment, Sample
from penstock.specs import LimitSpec, Plan

_FIO_SLACK_S = 120
# Guests that share cores take turns to start their jobs and to send their figures.
_FIO_SLACK_PER_VM_S = 5
# Fresh data for every write, or a drive that compresses or deduplicates would stay empty.
_FRESH: fio.Options = {**fio.FILL_OPTIONS, "refill_buffers": 1, "randrepeat": 0}


class Rig:
    """Making one starts the servers and fills the disks, if the plan asks for that."""

    def __init__(self, plan: Plan, setup: Setup, fleet: Fleet, progress: Progress) -> None:
        self.setup, self._plan, self._fleet, self._progress = setup, plan, fleet, progress
        self.steady: bool | None = None
        """Whether random writes became steady, once they have been tried."""
        self._limit: LimitSpec | None = None
        progress("Starting the fio servers")
        self.environment = self._environment()
        self._servers = limits.in_parallel(
            lambda pair: fio.start_server(pair[0], pair[1].fio_port, pair[1].serial),
            list(zip(fleet.guests, fleet.state.members, strict=True)),
        )
        if plan.load.precondition == "steady":
            for number in (1, 2):
                progress(f"Filling the disks, {number} of 2")
                self._write(_FRESH)
        elif plan.load.precondition:
            progress("Filling the disks")
            self._write(fio.FILL_OPTIONS)

    def measure(self, load: Load, vms: int) -> Case:
        """Run a load on the first `vms` guests, and again without the limit if the plan says so."""
        limit = self._plan.limit
        if load.writes and self._plan.load.precondition == "steady" and self.steady is None:
            self._settle()
        samples, cpu = self._sample(load, self._servers[:vms], limit)
        control = None
        if limit and limit.control and not any(sample.dropped for sample in samples):
            control, _ = self._sample(load, self._servers[:vms], None)
        return Case(
            pattern=load.name,
            queue_depth=load.queue_depth,
            block_size=int(load.options["bs"]),
            limit=limit,
            limit_iops=limit.iops if limit else None,
            samples=samples,
            control=control,
            target_cores=len(self._fleet.state.target_cores),
            repeat=load.repeat,
            cpu=cpu,
        )

    def _hold_to(self, limit: LimitSpec | None) -> None:
        if limit != self._limit:
            limits.apply(self._fleet, self._servers, limit)
            self._limit = limit

    def _settle(self) -> None:
        limit_s = self._plan.load.settle
        self._progress(f"Writing at random until IOPS are steady, for up to {limit_s} s")
        self._hold_to(None)
        options = {
            **_FRESH,
            "rw": "randwrite",
            "bs": "4k",
            "iodepth": 32,
            "norandommap": 1,
            "random_generator": "tausworthe64",
            "time_based": 1,
            "runtime": limit_s,
            "steadystate": f"iops:{preconditioning.STEADY_TOLERANCE}",
            "steadystate_duration": max(1, min(preconditioning.STEADY_WINDOW_S, limit_s // 2)),
        }
        reports = self._write(options, self._timeout_s(limit_s))
        self.steady = all(report.get("steadystate", {}).get("attained") for report in reports)

    def _write(self, options: fio.Options, timeout_s: float = math.inf) -> list[Any]:
        watch, folder = self._fleet.check_alive, self._fleet.state.folder
        return fio.run(self._servers, options, timeout_s=timeout_s, watch=watch, scratch=folder)

    def _timeout_s(self, duration_s: int) -> int:
        return duration_s + _FIO_SLACK_S + _FIO_SLACK_PER_VM_S * len(self._servers)

    def _sample(
        self, load: Load, servers: Sequence[fio.Server], limit: LimitSpec | None
    ) -> tuple[list[Sample], CpuUse]:
        fleet, ramp_s, runtime_s = self._fleet, self._plan.load.ramp, self._plan.load.runtime
        self._hold_to(limit)
        self._progress(f"Running {load} for {ramp_s + runtime_s} s, {_in_words(limit)}")
        before = fleet.served_ios()
        sampler = cpu_use.Sampler(fleet.target_cpu_s, ramp_s=ramp_s, runtime_s=runtime_s)

        def watch() -> None:
            fleet.check_target_alive()
            sampler.sample()

        outcomes = fio.measure(
            servers,
            load.options,
            timeout_s=self._timeout_s(ramp_s + runtime_s),
            watch=watch,
            scratch=fleet.state.folder,
        )
        cpu = sampler.use()
        fleet.check_target_alive()
        after = fleet.served_ios()
        served = {disk: after[disk] - before[disk] for disk in after} if before and after else {}
        samples = [
            Sample(
                vm=member.name,
                stack=member.stack,
                read=outcome.read,
                write=outcome.write,
                dropped=outcome.dropped,
                target_ios=served.get(member.disk),
            )
            for member, outcome in zip(fleet.state.members, outcomes, strict=False)
        ]
        return samples, cpu

    def _environment(self) -> Environment:
        fleet, state, emulator = self._fleet, self._fleet.state, self.setup.fleet.emulator
        default_qemu = hypervisor.format_version(fleet.connection.getVersion())
        qemu = str(hypervisor.qemu_of(fleet.connection, emulator)) if emulator else default_qemu
        return Environment(
            cpu=host.cpu_model(),
            cores=len(host.usable_cores()),
            memory_bytes=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            kernel=platform.release(),
            accel=state.accel,
            memory_backing="hugepages" if state.hugepages else "memfd",
            target_cores=state.target_cores,
            guest_cores=sorted({cpu for member in state.members for cpu in member.cpus}),
            versions={
                "penstock": metadata.version("penstock"),
                **fleet.versions(),
                "QEMU": qemu,
                "libvirt": hypervisor.format_version(fleet.connection.getLibVersion()),
                "fio": fio.check_version(fleet.guests[0]).removeprefix("fio-"),
                "guest kernel": fleet.guests[0].run("uname", "-r").strip(),
            },
        )


def _in_words(limit: LimitSpec | None) -> str:
    if limit is None:
        return "without a limit"
    return f"limited to {limit.iops:,} IOPS" if limit.iops else "under its limit"
