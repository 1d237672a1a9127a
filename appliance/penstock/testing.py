"""The objects behind the pytest fixtures: disks to limit and load, with or without guests.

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
from penstock.fleets import lifecycle
from penstock.fleets.lifecycle import Fleet
from penstock.host import facts, workspace
from penstock.load import fio, fio_jobs, fio_loads, perf
from penstock.plans import mistakes
from penstock.plans.vhost.local import LocalFleet
from penstock.results.models import Totals
from penstock.specs import (
    Backend,
    Bus,
    Conflict,
    FleetSpec,
    GroupSpec,
    LimitSpec,
    LoadSpec,
    Spec,
    TargetSpec,
)
from penstock.storage import disks, qos
from penstock.storage.disks import Disk
from penstock.target import RunningTarget, running_target
from penstock.util import histograms, processes, units

SpecT = TypeVar("SpecT", bound=Spec)

_SLACK_S = 120
_LOAD_DEFAULTS = {"queue_depth": 16, "ramp": 1, "runtime": 5}


@dataclass(frozen=True)
class Figures:
    """One disk's figures, over reads and writes together."""

    iops: float
    bytes_per_s: float
    mean_us: float
    p99_us: float


class TargetUnderTest:
    """A running target. Use `client` for any RPC call that has no method here."""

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
        """Create a disk. Any further keys are limits, as for `limit`."""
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
        chosen.sort(key=lambda disk: disk.bus)  # The report lists blk disks before scsi disks.
        sockets = perf.on_sockets(
            (disk.bus, f"{disk.socket}:{disk.scsi_target}" if disk.bus == "scsi" else disk.socket)
            for disk in chosen
        )
        last_core = facts.usable_cores()[-1:]
        pattern, depth, size = load.pattern[0], load.queue_depth[0], load.block_size[0]
        workload = perf.Workload.of(load, pattern, depth, size, last_core)
        program, *arguments = perf.command(sockets, workload)
        report = perf.find_report(processes.run(str(program), *arguments))
        return {
            disk.name: Figures(
                device["iops"],
                device["iops"] * size,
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
        self._fleet = LocalFleet(fleet)

    def limit(self, **keys: object) -> None:
        """Put one limit on each guest's disk. The keys are those of [limit]. No keys lift it."""
        limit = _spec(LimitSpec, keys) if keys else None
        try:
            if limit:
                limit.check_complete()
        except Conflict as error:
            raise PenstockError(f"{error.key}: {error}") from error
        groups = [GroupSpec(name=limit.group)] if limit and limit.group else []
        self._fleet.set_limits([limit] * len(self.guests), groups)

    def fill(self) -> None:
        """Write each disk once, so that reads find blocks and not holes."""
        job = {**fio_jobs.LIBAIO, **fio_jobs.QUICK_FILL}
        fio.run(self._fleet.servers, job, watch=self._fleet.check_alive)

    def load(self, **keys: object) -> dict[str, Figures]:
        """Run fio in all guests at once. The keys are those of [load]."""
        load = _one_load(keys)
        only = fio_loads.of_pattern(load, load.pattern[0], load.queue_depth[0], load.block_size[0])
        outcomes = fio.measure(
            self._fleet.servers,
            [only] * len(self.guests),
            timeout_s=load.ramp + load.runtime + _SLACK_S,
            watch=self._fleet.tick,
        )
        figures = {}
        for guest, outcome in zip(self.guests, outcomes, strict=True):
            if outcome.dropped:
                raise guest.failure(f"dropped out: {outcome.dropped}")
            totals = Totals.of([flow for flow in (outcome.read, outcome.write) if flow])
            p99_us = histograms.percentile_us(totals.histogram, 99) or 0
            figures[guest.name] = Figures(totals.iops, totals.bytes_per_s, totals.mean_us, p99_us)
        return figures

    def is_alive(self) -> bool:
        """Whether the target and every guest still run."""
        try:
            self._fleet.check_alive()
        except PenstockError:
            return False
        return True


class SharedFleet:
    """Keeps one fleet for as long as tests ask for the same settings and leave it running."""

    def __init__(self) -> None:
        self._teardown = ExitStack()
        self._current: tuple[tuple[FleetSpec, TargetSpec], FleetUnderTest] | None = None

    def get(self, target: Mapping[str, object] | None = None, **keys: object) -> FleetUnderTest:
        """Return a fleet with these keys of [fleet] and [target], and with no limits."""
        wanted = _spec(FleetSpec, keys), _spec(TargetSpec, target or {})
        if self._current and self._current[0] == wanted and self._current[1].is_alive():
            self._current[1].limit()
        else:
            self.close()
            name = f"test-{secrets.token_hex(3)}"
            fleet = self._teardown.enter_context(lifecycle.running_fleet(name, *wanted))
            under_test = FleetUnderTest(fleet)
            # A test that only reads must not destroy what the user's own drives hold.
            if wanted[1].backend != "null" and not wanted[1].drives:
                under_test.fill()
            self._current = wanted, under_test
        return self._current[1]

    def close(self) -> None:
        self._current = None
        self._teardown.close()


def _spec(model: type[SpecT], keys: Mapping[str, object]) -> SpecT:
    if unknown := sorted(keys.keys() - model.model_fields.keys()):
        raise PenstockError(f"{unknown[0]}: unknown key; use {', '.join(model.model_fields)}")
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        key, cause = mistakes.explain(error.errors()[0])
        raise PenstockError(f"{'.'.join(key)}: {cause}") from error


def _one_load(keys: Mapping[str, object]) -> LoadSpec:
    if refused := sorted(keys.keys() & {"job_file", "precondition", "settle"}):
        raise PenstockError(f"{refused[0]}: this is for `penstock run`; leave it out")
    load = _spec(LoadSpec, {**_LOAD_DEFAULTS, **keys})
    if not load.direct:
        raise PenstockError(
            "direct: without direct I/O the guest's page cache would hide a limit; leave it out"
        )
    if any(len(each) > 1 for each in (load.pattern, load.queue_depth, load.block_size)):
        raise PenstockError(
            "a load has one pattern and one depth, and one block size; use pytest.mark.parametrize"
        )
    return load


def _changes(limit: Mapping[str, object], known: Mapping[str, str]) -> dict[str, Any]:
    keys = {key.removesuffix("_ms"): key for key in known}
    changes = {}
    for key, value in limit.items():
        if key not in keys:
            raise PenstockError(f"{key}: unknown key; use {', '.join(keys)}")
        try:
            changes[keys[key]] = qos.parse_limit(key, value)
        except ValueError as error:
            raise PenstockError(f"{key}: {error}") from error
    return changes
