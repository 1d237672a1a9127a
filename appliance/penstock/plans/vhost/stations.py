"""What a measurement needs of the host that its guests are on: fio servers, limits and counts.

`Station` is that for a fleet on this host, and `hosts.spread.Spread` for one on several.
"""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel

from penstock.fleets import limits
from penstock.fleets.lifecycle import Fleet
from penstock.host import facts as host
from penstock.load import cpu_use, fio
from penstock.results import CpuUse, Environment
from penstock.specs import LimitSpec, Stack
from penstock.vm import hypervisor


@dataclass(frozen=True)
class Seat:
    """One guest."""

    vm: str
    stack: Stack
    host: str | None = None


class Tally(BaseModel):
    """What the hosts saw of one load."""

    cpu: CpuUse | None
    served: dict[str, int]
    """The requests that the target counted, by VM."""
    cpu_by_host: dict[str, CpuUse] = {}
    lost: dict[str, str] = {}
    """Why, by each host that has dropped out."""


class Ground(Protocol):
    """A fleet with its fio servers running. `seats` and `servers` are in the same order."""

    environment: Environment
    scratch: Path
    target_cores: int

    @property
    def seats(self) -> Sequence[Seat]: ...

    @property
    def servers(self) -> Sequence[fio.AnyServer]: ...

    def hold_to(self, limit: LimitSpec | None) -> None:
        """Put this limit on every disk."""

    def check_alive(self) -> None:
        """Fail if a target, a guest or a host has ended."""

    def begin(self, ramp_s: int, runtime_s: int) -> None:
        """Call this just before a load, `tick` about once a second during it, and then `end`."""

    def tick(self) -> None: ...

    def end(self) -> Tally: ...


class Station:
    """The `Ground` of a fleet on this host. Making one starts the fio servers."""

    def __init__(self, fleet: Fleet, emulator: Path | None) -> None:
        self._fleet, members = fleet, fleet.state.members
        self.environment = _environment(fleet, emulator)
        self.scratch, self.target_cores = fleet.state.folder, len(fleet.state.target_cores)
        self.seats = [Seat(member.name, member.stack) for member in members]
        self.servers = limits.in_parallel(
            lambda pair: fio.start_server(pair[0], pair[1].serial),
            list(zip(fleet.guests, members, strict=True)),
        )
        self._before: dict[str, int] | None = None
        self._sampler: cpu_use.Sampler | None = None

    def hold_to(self, limit: LimitSpec | None) -> None:
        limits.apply(self._fleet, self.servers, limit)

    def check_alive(self) -> None:
        self._fleet.check_alive()

    def begin(self, ramp_s: int, runtime_s: int) -> None:
        self._before = self._fleet.served_ios()
        clock = self._fleet.target_cpu_s
        self._sampler = cpu_use.Sampler(clock, ramp_s=ramp_s, runtime_s=runtime_s)

    def tick(self) -> None:
        self._fleet.check_target_alive()
        if self._sampler:
            self._sampler.sample()

    def end(self) -> Tally:
        cpu = self._sampler.use() if self._sampler else None
        self._sampler = None
        self._fleet.check_target_alive()
        before, after = self._before or {}, self._fleet.served_ios() or {}
        served = {
            member.name: after[member.disk] - before[member.disk]
            for member in self._fleet.state.members
            if member.disk in before and member.disk in after
        }
        return Tally(cpu=cpu, served=served)


def _environment(fleet: Fleet, emulator: Path | None) -> Environment:
    state = fleet.state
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
