"""The target's counters as Prometheus metrics, read afresh for each scrape.

The exporter is a process of its own, so the target needs no HTTP server.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from penstock.errors import PenstockError
from penstock.monitor import latency, readings
from penstock.monitor.readings import DiskReading, Reading, Traffic
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.storage.drive_health import WARNINGS, DriveHealth
from penstock.storage.pools import Pool
from penstock.target import Target

DEFAULT_PORT = 9747
_LEVELS = ("ok", "warning", "critical", "full")
_PROMISE_STATES = ("idle", "kept", "missed", "limited", "unkeepable")
# From 31.25 µs to 16 s. The target's own buckets end at each of these.
_BUCKET_BOUNDS_US = [1000 * 2.0**power for power in range(-5, 15)]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Series:
    """Adds samples that have the same labels to the metrics of one scrape."""

    families: dict[str, Metric]
    labels: dict[str, str]

    def about(self, **labels: str | None) -> "_Series":
        """The series that also have these labels."""
        return _Series(self.families, self.labels | {k: v or "" for k, v in labels.items()})

    def add(self, name: str, value: float | None, meaning: str) -> None:
        """Add a sample, unless its value is None. A name that ends in `_total` is a counter's."""
        if value is not None:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = self.families.setdefault(name, kind(f"penstock_{name}", meaning))
            family.add_sample(f"penstock_{name}", self.labels, value)

    def add_latencies(self, name: str, traffic: Traffic, meaning: str) -> None:
        """Add the samples of a histogram in seconds."""
        name, total = f"penstock_{name}", traffic.histogram.total()
        family = self.families.setdefault(name, Metric(name, meaning, "histogram"))
        for bound_us in _BUCKET_BOUNDS_US:
            count = latency.count_within(traffic.histogram, bound_us)
            family.add_sample(f"{name}_bucket", self.labels | {"le": str(bound_us / 1e6)}, count)
        family.add_sample(f"{name}_bucket", self.labels | {"le": "+Inf"}, total)
        family.add_sample(f"{name}_count", self.labels, total)
        family.add_sample(f"{name}_sum", self.labels, traffic.latency_s)


@dataclass(eq=False)
class _TargetCollector(Collector):
    target: Target
    on_failure: Callable[[PenstockError], None]

    def collect(self) -> Iterable[Metric]:
        series, reading = _Series({}, {}), None
        try:
            reading = readings.take(self.target)
        except PenstockError as error:
            self.on_failure(error)
        series.add("up", reading is not None, "Whether the target answered.")
        if reading:
            _add_target(series, reading)
        return series.families.values()


def registry(
    target: Target, on_failure: Callable[[PenstockError], None] = _log.warning
) -> CollectorRegistry:
    """The target's metrics and no others. If it does not answer, there is only `penstock_up`."""
    made = CollectorRegistry()
    made.register(_TargetCollector(target, on_failure))
    return made


def parse_address(text: str) -> tuple[str, int]:
    """Parse PORT, HOST or HOST:PORT, with an IPv6 host in brackets."""
    match = re.fullmatch(
        r"(?:\[(.+)\]|([^:\[\]]*))(?::([0-9]{1,5}))?", f":{text}" if text.isdigit() else text
    )
    if not match or int(match[3] or 0) > 65535:
        raise PenstockError(
            f"{text!r} is not an address; write it like {DEFAULT_PORT}, 0.0.0.0:{DEFAULT_PORT} "
            f"or [::1]:{DEFAULT_PORT}"
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3] or DEFAULT_PORT)


def _add_target(series: _Series, reading: Reading) -> None:
    series.about(version=reading.version).add("target_info", 1, "The target's version.")
    series.add("pending_calls", len(reading.pending), "Saved calls that cannot be made yet.")
    for job in reading.failed_cleanups:
        failure = series.about(id=job.id, disk=job.disk, reason=job.error)
        failure.add("cleanup_problem_info", 1, "Why a clean-up job has failed. It is tried again.")
    for drive in reading.drives:
        _add_drive(series.about(drive=drive.name), drive)
    for pool in reading.pools:
        _add_pool(series.about(pool=pool.name), pool)
    # One controller can serve a read-only bdev twice, and a series must be unique.
    for (name, bdev), disk in {(it.disk.name, it.disk.bdev): it for it in reading.disks}.items():
        _add_disk(series.about(disk=name, bdev=bdev), disk)
    for group in reading.groups:
        _add_limits(series.about(group=group["group"]), "group", group)
        if (name := group["group"].removeprefix(qos.POOL_PREFIX)) != group["group"]:
            _add_limits(series.about(pool=name), "pool", group)
    for reactor in reading.reactors:
        add = series.about(core=str(reactor.core)).add
        add("reactor_busy_seconds_total", reactor.busy_s, "Time that the reactor had work.")
        add("reactor_idle_seconds_total", reactor.idle_s, "Time that it slept, or polled in vain.")
        add("reactor_queues", reactor.queues, "Guests' queues that the reactor serves.")


def _add_drive(series: _Series, drive: DriveHealth) -> None:
    add = series.add
    kind = series.about(model=drive.model_number, firmware=drive.firmware_revision)
    kind.about(address=drive.traddr).add("drive_info", 1, "A drive's model, firmware and address.")
    add("drive_up", drive.state != "failed", "Whether the drive has neither failed nor gone.")
    for name in WARNINGS:
        warning = series.about(warning=name)
        warning.add("drive_warning", name in drive.warnings, "Whether the drive warns of this.")
    for each in drive.namespace_changes:
        change = series.about(nsid=str(each.nsid), change=each.change)
        change.add("drive_namespace_change_info", 1, "How a namespace changed since the attach.")
    if log := drive.log:
        add("drive_temperature_celsius", log.temperature_celsius, "Its composite temperature.")
        add("drive_wear_ratio", log.percentage_used / 100, "The used share of its endurance.")
        add("drive_spare_ratio", log.available_spare_percentage / 100, "Its spare blocks left.")
        add("drive_media_errors_total", log.media_errors, "Data errors that it could not correct.")
        add("drive_unsafe_shutdowns_total", log.unsafe_shutdowns, "Power losses without warning.")


def _add_pool(series: _Series, pool: Pool) -> None:
    add = series.add
    _add_state(series, "pool", pool)
    add("pool_warning_ratio", pool.warn_percent / 100, "The used share that is a warning.")
    add("pool_critical_ratio", pool.critical_percent / 100, "The used share that is critical.")
    if pool.state == "down":
        return  # Its figures are unknown, which is not the same as 0.
    add("pool_size_bytes", pool.size_bytes, "The pool's room for data.")
    add("pool_used_bytes", pool.used_bytes, "How much of the pool is used.")
    add("pool_free_bytes", pool.free_bytes, "How much can still be written.")
    add("pool_promised_bytes", pool.promised_bytes, "The sizes of the pool's volumes, added up.")
    add("pool_metadata_bytes", pool.metadata_bytes, "What the pool's metadata takes.")
    add("pool_level", _LEVELS.index(pool.level), "0 is ok, 1 warning, 2 critical and 3 full.")
    add("pool_waiting_writes", pool.waiting_writes, "Writes that wait for room in the pool.")
    add("pool_failed_writes_total", pool.failed_writes, "Writes that failed because no room came.")


def _add_disk(series: _Series, reading: DiskReading) -> None:
    disk, limits, add = reading.disk, reading.limits, series.add
    place = series.about(bus=disk.bus, pool=disk.pool, group=limits["group"])
    info = place.about(vm=disk.domain.name if disk.domain else None, data_path=disk.data_path)
    info.add("disk_info", 1, "A disk's bus, pool, limit group, VM and data path.")
    _add_state(series, "disk", disk)
    if disk.state == "down":
        return
    add("disk_size_bytes", disk.size_bytes, "The disk's size.")
    add("disk_used_bytes", disk.used_bytes, "What it takes of its pool or its file's file system.")
    add("disk_connected", disk.connected, "Whether a VM is connected to the disk's controller.")
    add("disk_in_flight_requests", reading.in_flight, "Requests in flight on its controller.")
    add("disk_errors_total", reading.errors, "Requests that failed.")
    add("disk_throttled_requests_total", limits["throttled_ios"], "Requests held by a limit.")
    add("disk_throttled_seconds_total", limits["throttled_us"] / 1e6, "Time held by a limit.")
    add("disk_minimum_iops", limits["min_iops"], "Requests a second guaranteed in its group.")
    add("disk_weight", limits["weight"], "The disk's share of its group.")
    _add_limits(series, "disk", limits)
    if limits["promise"]:
        _add_promise(series, limits["p99_us"], limits["promise"])
    for direction, traffic in (("read", reading.read), ("write", reading.write)):
        one_way = series.about(direction=direction)
        add = one_way.add
        add("disk_requests_total", traffic.ios, "Requests that succeeded.")
        add("disk_bytes_total", traffic.bytes, "Bytes moved by requests that succeeded.")
        add("disk_latency_seconds_total", traffic.latency_s, "Requests' total time in the target.")
        one_way.add_latencies("disk_request_duration_seconds", traffic, "Time in the target.")


def _add_promise(series: _Series, p99_us: int, promise: Mapping[str, Any]) -> None:
    add = series.add
    add("disk_promise_seconds", p99_us / 1e6, "The latency promised for 99% of its requests.")
    add("disk_promise_requests_total", promise["requests"], "Requests under the promise.")
    add("disk_promise_late_requests_total", promise["late_requests"], "Those that took longer.")
    add("disk_promise_others_depth", promise["others_depth"], "Requests that others may have out.")
    for state in _PROMISE_STATES:
        add = series.about(state=state).add
        add("disk_promise_state", state == promise["state"], "1 for the promise's present state.")


def _add_state(series: _Series, kind: str, subject: Pool | Disk) -> None:
    is_up = subject.state == "up"
    series.add(f"{kind}_up", is_up, f"Whether the {kind} is neither down nor failed.")
    if not is_up:
        problem = series.about(state=subject.state, reason=subject.reason)
        problem.add(f"{kind}_problem_info", 1, f"Why the {kind} is down or has failed.")


def _add_limits(series: _Series, kind: str, limits: Mapping[str, Any]) -> None:
    for prefix, direction in (("", "both"), ("read_", "read"), ("write_", "write")):
        add, limit = series.about(direction=direction).add, f"The {kind}'s limit on"
        add(f"{kind}_limit_iops", limits[f"{prefix}iops"], f"{limit} requests a second.")
        add(f"{kind}_limit_bytes_per_second", limits[f"{prefix}bandwidth"], f"{limit} bandwidth.")
