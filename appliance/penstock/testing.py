"""What the pytest fixtures give a test: disks to limit and load, with or without guests.

Values are written as in a plan or on the command line. A load in which a request fails, or from
which a guest drops out, raises `PenstockError`.
"""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from penstock.errors import PenstockError
from penstock.fleets import lifecycle, limits
from penstock.fleets.lifecycle import Fleet
from penstock.host import facts, workspace
from penstock.load import commands, fio
from penstock.plans import loader
from penstock.results import Sample
from penstock.specs import Backend, Bus, FleetSpec, LimitSpec, LoadSpec, Spec, TargetSpec
from penstock.storage import disks, limit_values, qos
from penstock.storage.disks import Disk
from penstock.target import RunningTarget, running_target
from penstock.util import histograms, processes, units

SpecT = TypeVar("SpecT", bound=Spec)

_SLACK_S = 120
_LOAD_DEFAULTS = {"queue_depth": 16, "ramp": 1, "runtime": 5}


@dataclass(frozen=True)
class Figures:
    """What one disk got, in reads and writes together."""

    iops: float
    bytes_per_s: float
    mean_us: float
    p99_us: float


class TargetUnderTest:
    """A running target. `client` makes any call that is missing here."""

    def __init__(self, running: RunningTarget) -> None:
        self.client = running.client

    def disk(
        self,
        name: str,
        *,
        size: int | str = "64MiB",
        backend: Backend = "null",
        bus: Bus = "blk",
        **limit: object,
    ) -> Disk:
        """Make a disk, with the limits of `limit`."""
        path = self.client.rpc_socket.with_name(f"{name}.raw")
        disk = disks.create(
            self.client,
            name,
            path=path if backend in ("aio", "uring") else None,
            size_bytes=units.parse_size(size),
            backend=backend,
            bus=bus,
        )
        if limit:
            self.limit(name, **limit)
        return disk

    def limit(self, disk: str, **limit: object) -> None:
        """Change a disk's limits. The keys are the flags of `penstock limit set disk`."""
        changes = _changes(limit, qos.DISK_KEYS)
        qos.set_disk(self.client, disks.find(self.client, disk), changes)

    def group(self, name: str, **limit: object) -> None:
        """Make or change a group. The keys are the flags of `penstock limit set group`."""
        qos.set_group(self.client, name, _changes(limit, qos.GROUP_KEYS))

    def load(self, *names: str, **keys: object) -> dict[str, Figures]:
        """Load these disks, or all, at once with `penstock-perf`. The keys are those of [load]."""
        load = _one_load(keys)
        chosen = [disks.find(self.client, name) for name in names] or disks.list_disks(self.client)
        if not chosen:
            raise PenstockError("the target has no disk to load; make one with target.disk(NAME)")
        chosen.sort(key=lambda disk: disk.bus)  # The report has blk before scsi.
        flags = commands.perf_load(
            load.pattern[0], load.block_size, load.queue_depth[0], facts.usable_cores()[-1:]
        )
        flags += ["-t", str(load.runtime), "--ramp", str(load.ramp)]
        if load.pattern[0] in ("rw", "randrw"):
            flags += ["-M", str(load.read_percent)]
        for disk in chosen:
            unit = f":{disk.scsi_target}" if disk.bus == "scsi" else ""
            flags += [f"--{disk.bus}", f"{disk.socket}{unit}"]
        perf = str(processes.find_own_program("penstock-perf"))
        report = commands.report_in(processes.run(perf, "vhost", *flags))
        return {
            disk.name: Figures(
                device["iops"],
                device["iops"] * load.block_size,
                device["latency_us"]["mean"],
                device["latency_us"]["p99"],
            )
            for disk, device in zip(chosen, report["devices"], strict=True)
        }


@contextmanager
def own_target(cores: int = 1) -> Iterator[TargetUnderTest]:
    """A target for the length of the block. If we are killed, the next command stops it."""
    workspace.sweep()
    with (
        workspace.opened() as space,
        running_target(
            space.folder, cores=facts.choose_target_cores(cores), extra_args=["--no-pci"]
        ) as running,
    ):
        space.adopt(running.process.pid)
        yield TargetUnderTest(running)


class FleetUnderTest:
    """Guests that each have a disk and a fio server."""

    def __init__(self, fleet: Fleet) -> None:
        self.state, self.guests, self.client = fleet.state, fleet.guests, fleet.target
        self._fleet = fleet
        fio.check_version(fleet.guests[0])
        self._servers = limits.in_parallel(
            lambda pair: fio.start_server(pair[0], pair[1].serial),
            list(zip(fleet.guests, fleet.state.members, strict=True)),
        )

    def limit(self, **keys: object) -> None:
        """Put one limit on each guest's disk. The keys are those of [limit]; none lifts it."""
        limits.apply(self._fleet, self._servers, _spec(LimitSpec, keys) if keys else None)

    def load(self, **keys: object) -> dict[str, Figures]:
        """Run fio in all guests at once. The keys are those of [load]."""
        load = _one_load(keys)
        outcomes = fio.measure(
            self._servers,
            fio.load_options(load, load.pattern[0], load.queue_depth[0]),
            timeout_s=load.ramp + load.runtime + _SLACK_S,
            watch=self._fleet.check_target_alive,
        )
        figures = {}
        for guest, member, got in zip(self.guests, self.state.members, outcomes, strict=True):
            if got.dropped:
                raise guest.failure(f"dropped out: {got.dropped}")
            sample = Sample(vm=member.name, stack=member.stack, read=got.read, write=got.write)
            flows = sample.flows
            figures[member.name] = Figures(
                sample.iops,
                sum(flow.bytes_per_s for flow in flows),
                sum(flow.mean_us * flow.ios for flow in flows) / sum(flow.ios for flow in flows),
                histograms.percentile_us(sample.histogram, 99) or 0,
            )
        return figures

    def is_whole(self) -> bool:
        """Whether the target and every guest still run."""
        try:
            self._fleet.check_alive()
        except PenstockError:
            return False
        return True


class SharedFleet:
    """At most one fleet, kept for as long as tests ask for the same and leave it whole."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._current: tuple[tuple[FleetSpec, TargetSpec], FleetUnderTest] | None = None

    def get(self, target: Mapping[str, object] | None = None, **keys: object) -> FleetUnderTest:
        """A fleet with these keys of [fleet] and [target], and no limits."""
        wanted = _spec(FleetSpec, keys), _spec(TargetSpec, target or {})
        if self._current and self._current[0] == wanted and self._current[1].is_whole():
            self._current[1].limit()
        else:
            self.close()
            name = f"test-{secrets.token_hex(3)}"
            fleet = self._held.enter_context(lifecycle.running_fleet(name, *wanted))
            self._current = wanted, FleetUnderTest(fleet)
        return self._current[1]

    def close(self) -> None:
        self._current = None
        self._held.close()


def _spec(model: type[SpecT], keys: Mapping[str, object]) -> SpecT:
    if unknown := sorted(keys.keys() - model.model_fields.keys()):
        raise PenstockError(f"{unknown[0]}: unknown key; use {', '.join(model.model_fields)}")
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        key, cause = loader.explain(error.errors()[0])
        raise PenstockError(f"{'.'.join(key)}: {cause}") from error


def _one_load(keys: Mapping[str, object]) -> LoadSpec:
    if refused := sorted(keys.keys() & {"job_file", "precondition", "settle"}):
        raise PenstockError(f"{refused[0]}: this is for `penstock run`; leave it out")
    load = _spec(LoadSpec, {**_LOAD_DEFAULTS, **keys})
    if not load.direct:
        raise PenstockError(
            "direct: without direct I/O the guest's page cache would hide a limit; leave it out"
        )
    if len(load.pattern) > 1 or len(load.queue_depth) > 1:
        raise PenstockError("a load has one pattern and one depth; use pytest.mark.parametrize")
    return load


def _changes(limit: Mapping[str, object], known: Mapping[str, str]) -> dict[str, Any]:
    keys = {key.removesuffix("_ms"): key for key in known}
    changes = {}
    for key, value in limit.items():
        if key not in keys:
            raise PenstockError(f"{key}: unknown key; use {', '.join(keys)}")
        try:
            changes[keys[key]] = limit_values.parse(key, value)
        except ValueError as error:
            raise PenstockError(f"{key}: {error}") from error
    return changes
