"""A fleet on this host, ready to be measured: its fio servers, its limits and its counters."""

from pathlib import Path

from pydantic import BaseModel

from penstock.fleets import limits
from penstock.fleets.lifecycle import Fleet
from penstock.load import cpu_use, fio_jobs, fio_servers
from penstock.results.models import CpuUse, Environment, Sample
from penstock.specs import LimitSpec
from penstock.vm import guests, hypervisor


class Counters(BaseModel):
    """What the hosts counted during one load."""

    cpu: CpuUse | None = None
    cpu_by_host: dict[str, CpuUse] = {}
    served_ios: dict[str, int] = {}
    """The requests that the target counted, by VM."""
    lost_hosts: dict[str, str] = {}
    """Each host that has dropped out, with the reason."""


class LocalFleet:
    """Creating one starts the fio servers. `blank_samples` has an empty `Sample` for each."""

    def __init__(self, fleet: Fleet, emulator: Path | None = None) -> None:
        self._fleet, members = fleet, fleet.state.members
        self.environment = _environment(fleet, emulator)
        self.scratch, self.target_cores = fleet.state.folder, len(fleet.state.target_cores)
        self.blank_samples = [Sample(vm=member.name, stack=member.stack) for member in members]
        self.servers = guests.in_parallel(
            lambda pair: fio_servers.start_server(pair[0], pair[1].serial),
            list(zip(fleet.guests, members, strict=True)),
        )
        self._served_before: dict[str, int] = {}
        self._sampler: cpu_use.Sampler | None = None

    def set_limit(self, limit: LimitSpec | None) -> None:
        limits.apply(self._fleet, self.servers, limit)

    def check_alive(self) -> None:
        """Fail if the target or a guest has ended."""
        self._fleet.check_alive()

    def start_counting(self, ramp_s: int, runtime_s: int) -> None:
        """Call this just before a load, and `tick` about once a second during it."""
        self._served_before = self._fleet.served_ios() or {}
        clock = self._fleet.target_cpu_s
        self._sampler = cpu_use.Sampler(clock, ramp_s=ramp_s, runtime_s=runtime_s)

    def tick(self) -> None:
        self._fleet.check_target_alive()
        if self._sampler:
            self._sampler.sample()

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
        return Counters(cpu=cpu, served_ios=served)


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
