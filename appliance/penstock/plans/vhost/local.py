"""A fleet on this host, ready to be measured: its fio servers, its limits and its counters."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from penstock.fleets import limits
from penstock.fleets.lifecycle import Fleet
from penstock.load import cpu_use, fio_jobs, fio_servers
from penstock.results.models import CpuUse, Environment, PromiseCount, Sample
from penstock.specs import GroupSpec, LimitSpec
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.vm import guests, hypervisor


class Counters(BaseModel):
    """What the hosts counted during one load."""

    cpu: CpuUse | None = None
    cpu_by_host: dict[str, CpuUse] = {}
    served_ios: dict[str, int] = {}
    """The requests that the target counted, by VM."""
    promises: dict[str, PromiseCount] = {}
    """By VM, for those with a latency promise."""
    lost_hosts: dict[str, str] = {}
    """Each host that has dropped out, with the reason."""


class PromiseMeter:
    """Counts the requests and the late requests of disks with a promise, from the ramp's end."""

    def __init__(self, target: Target, disks_by_vm: Mapping[str, Disk], ramp_s: float) -> None:
        self._target, self._disks = target, disks_by_vm
        self._ramp_end: float | None = time.monotonic() + ramp_s
        self._before = self._read()

    def tick(self) -> None:
        if self._ramp_end is not None and time.monotonic() >= self._ramp_end:
            self._before, self._ramp_end = self._read(), None

    def counts(self) -> dict[str, PromiseCount]:
        found = self._read()
        for vm in found.keys() & self._before.keys():
            found[vm].requests -= self._before[vm].requests
            found[vm].late_requests -= self._before[vm].late_requests
        return found

    def _read(self) -> dict[str, PromiseCount]:
        rows = qos.of_disks(self._target, list(self._disks.values())) if self._disks else []
        return {
            vm: PromiseCount.model_validate(row["promise"])
            for vm, row in zip(self._disks, rows, strict=True)
            if row["promise"]
        }


class LocalFleet:
    """Creating one starts the fio servers. `blank_samples` has an empty `Sample` for each."""

    def __init__(
        self, fleet: Fleet, emulator: Path | None = None, *, may_oversleep: bool = False
    ) -> None:
        self._fleet, members = fleet, fleet.state.members
        self.environment = _environment(fleet, emulator)
        self.placements = {"": fleet.state.placement} if fleet.state.placement else {}
        """By host, where this one has no name."""
        self.scratch, self.target_cores = fleet.state.folder, len(fleet.state.target_cores)
        self.blank_samples = [Sample(vm=member.name, stack=member.stack) for member in members]
        oversleep = may_oversleep and fleet.state.is_crowded
        self.servers = guests.in_parallel(
            lambda pair: fio_servers.start_server(pair[0], pair[1].serial, oversleep=oversleep),
            list(zip(fleet.guests, members, strict=True)),
        )
        self._served_before: dict[str, int] = {}
        self._sampler: cpu_use.Sampler | None = None
        self._promised: dict[str, Disk] = {}
        self._promises = PromiseMeter(fleet.target, {}, 0)

    def set_limits(
        self, wanted: Sequence[LimitSpec | None], groups: Sequence[GroupSpec] = ()
    ) -> None:
        """Give each guest the limit at its index."""
        limits.apply(self._fleet, self.servers, wanted, groups)
        state = self._fleet.state
        members = [
            it for it, limit in zip(state.members, wanted, strict=True) if limit and limit.p99
        ]
        disks = {it.name: it for it in limits.target_disks(state, members)} if members else {}
        self._promised = {member.name: disks[member.disk] for member in members}

    def check_alive(self) -> None:
        """Fail if the target or a guest has ended."""
        self._fleet.check_alive()

    def start_counting(self, ramp_s: int, runtime_s: float) -> None:
        """Call this just before a load, and `tick` about once a second during it."""
        self._served_before = self._fleet.served_ios() or {}
        clock = self._fleet.target_cpu_s
        self._sampler = cpu_use.Sampler(clock, ramp_s=ramp_s, runtime_s=runtime_s)
        self._promises = PromiseMeter(self._fleet.target, self._promised, ramp_s)

    def tick(self) -> None:
        self._fleet.check_target_alive()
        if self._sampler:
            self._sampler.sample()
            self._promises.tick()

    def stop_counting(self) -> Counters:
        cpu = self._sampler.use() if self._sampler else None
        self._sampler = None
        self._fleet.check_target_alive()
        before, after = self._served_before, self._fleet.served_ios() or {}
        served = {
            member.name: after[member.disk] - before[member.disk]
            for member in self._fleet.state.members
            if member.disk in before and member.disk in after
        }
        return Counters(cpu=cpu, served_ios=served, promises=self._promises.counts())


def _environment(fleet: Fleet, emulator: Path | None) -> Environment:
    state, guest = fleet.state, fleet.guests[0]
    fio_jobs.check_version(fio_version := guest.run("fio", "--version").strip(), guest.name)
    default_qemu = hypervisor.format_version(fleet.connection.getVersion())
    versions = {
        **fleet.versions(),
        "QEMU": str(hypervisor.qemu_of(fleet.connection, emulator)) if emulator else default_qemu,
        "libvirt": hypervisor.format_version(fleet.connection.getLibVersion()),
        "fio": fio_version.removeprefix("fio-"),
        "guest kernel": guest.run("uname", "-r").strip(),
    }
    return Environment.here(
        versions,
        accel=state.accel,
        memory_backing="hugepages" if state.hugepages else "memfd",
        target_cores=state.target_cores,
        guest_cores=sorted({cpu for member in state.members for cpu in member.cpus}),
    )
