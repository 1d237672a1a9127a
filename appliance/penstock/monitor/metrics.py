"""The target's counters as Prometheus metrics, read afresh for each scrape.

The exporter is a process of its own, so the target needs no HTTP server.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from penstock.errors import PenstockError
from penstock.monitor import readings
from penstock.monitor.readings import Reading
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.storage.pools import Pool
from penstock.target import Target

DEFAULT_PORT = 9747

_HELP = {
    "up": "Whether the target answered.",
    "target_info": "The target's version.",
    "pending_calls": "Calls of the saved configuration that the target cannot make yet.",
    "cleanup_problem_info": "Why a clean-up job has failed. The target tries it again.",
    "pool_up": "Whether the pool is neither down nor failed.",
    "pool_problem_info": "Why the pool is down or has failed.",
    "pool_size_bytes": "The pool's room for data.",
    "pool_used_bytes": "How much of that is used.",
    "pool_free_bytes": "How much can still be written.",
    "pool_promised_bytes": "The sizes of the pool's volumes, added up.",
    "pool_metadata_bytes": "What the pool's metadata takes.",
    "pool_warning_ratio": "The used share at which the pool's level becomes warning.",
    "pool_critical_ratio": "The used share at which it becomes critical.",
    "pool_level": "0 for ok, 1 for warning, 2 for critical and 3 for full.",
    "pool_waiting_writes": "Writes that wait for room in the pool.",
    "pool_failed_writes_total": "Writes that failed because no room came.",
    "pool_limit_iops": "The limit on requests a second that a pool's volumes share.",
    "pool_limit_bytes_per_second": "The limit on bandwidth that a pool's volumes share.",
    "disk_info": "A disk's bus, pool, limit group, VM and data path.",
    "disk_up": "Whether the disk is neither down nor failed.",
    "disk_problem_info": "Why the disk is down or has failed.",
    "disk_size_bytes": "The disk's size.",
    "disk_used_bytes": "What the disk takes of its pool, or of its file's file system.",
    "disk_connected": "Whether a VM is connected to the disk's controller.",
    "disk_in_flight_requests": "Requests in flight on the disk's controller.",
    "disk_requests_total": "Requests that succeeded.",
    "disk_bytes_total": "Bytes moved by requests that succeeded.",
    "disk_latency_seconds_total": "Time that those requests spent in the target, added up.",
    "disk_errors_total": "Requests that failed.",
    "disk_throttled_requests_total": "Requests that a limit held back.",
    "disk_throttled_seconds_total": "Time that they were held back, added up.",
    "disk_limit_iops": "The disk's limit on requests a second.",
    "disk_limit_bytes_per_second": "The disk's limit on bandwidth.",
    "disk_minimum_iops": "Requests a second that the disk is guaranteed in its group.",
    "disk_weight": "The disk's share of its group.",
    "group_limit_iops": "The limit on requests a second that a group's disks share.",
    "group_limit_bytes_per_second": "The limit on bandwidth that a group's disks share.",
    "reactor_busy_seconds_total": "Time that the reactor had work.",
    "reactor_idle_seconds_total": "Time that the reactor slept, or polled and found no work.",
    "reactor_queues": "Guests' queues that the reactor serves.",
}

_LEVELS = ("ok", "warning", "critical", "full")

_Value = tuple[str, dict[str, str], float]


class TargetCollector(Collector):
    """Reads the target at each scrape. If it does not answer, the only metric is `penstock_up`."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def collect(self) -> Iterator[Metric]:
        try:
            values = [("up", {}, 1.0), *_values(readings.take(self._target))]
        except PenstockError as error:
            logging.getLogger(__name__).warning("%s", error)
            values = [("up", {}, 0.0)]
        for name, text in _HELP.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"penstock_{name}", text)
            # One controller can serve a read-only bdev twice, and a series must be unique.
            unique = {tuple(labels.items()): value for of, labels, value in values if of == name}
            for labels, value in unique.items():
                family.add_sample(f"penstock_{name}", dict(labels), value)
            if unique:
                yield family


def registry(target: Target) -> CollectorRegistry:
    """A registry with the target's metrics and no others."""
    made = CollectorRegistry()
    made.register(TargetCollector(target))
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


def _values(reading: Reading) -> Iterator[_Value]:
    yield "target_info", {"version": reading.version}, 1
    yield "pending_calls", {}, len(reading.pending)
    for job in reading.failed_cleanups:
        labels = {"id": job.id, "disk": job.disk or "", "reason": job.error or ""}
        yield "cleanup_problem_info", labels, 1
    for pool in reading.pools:
        yield from _of_pool(pool)
    for each in reading.disks:
        disk, limits = each.disk, each.limits
        named = {"disk": disk.name, "bdev": disk.bdev}
        place = {"bus": disk.bus, "pool": disk.pool or "", "group": limits.get("group") or ""}
        use = {"vm": disk.domain.name if disk.domain else "", "data_path": disk.data_path or ""}
        yield "disk_info", named | place | use, 1
        yield from _state("disk", named, disk)
        if disk.state == "down":
            continue
        yield "disk_size_bytes", named, disk.size_bytes
        if disk.used_bytes is not None:
            yield "disk_used_bytes", named, disk.used_bytes
        yield "disk_connected", named, int(disk.connected)
        yield "disk_in_flight_requests", named, each.in_flight
        yield "disk_errors_total", named, each.errors
        for direction, traffic in (("read", each.read), ("write", each.write)):
            labels = named | {"direction": direction}
            yield "disk_requests_total", labels, traffic.ios
            yield "disk_bytes_total", labels, traffic.bytes
            yield "disk_latency_seconds_total", labels, traffic.latency_s
        yield "disk_throttled_requests_total", named, limits.get("throttled_ios", 0)
        yield "disk_throttled_seconds_total", named, limits.get("throttled_us", 0) / 1e6
        yield from _limits("disk", named, limits)
        for name, key in (("disk_minimum_iops", "min_iops"), ("disk_weight", "weight")):
            if limits[key]:
                yield name, named, limits[key]
    for group in reading.groups:
        yield from _limits("group", {"group": group["group"]}, group)
        if (name := group["group"].removeprefix(qos.POOL_PREFIX)) != group["group"]:
            yield from _limits("pool", {"pool": name}, group)
    for reactor in reading.reactors:
        core = {"core": str(reactor.core)}
        yield "reactor_busy_seconds_total", core, reactor.busy_s
        yield "reactor_idle_seconds_total", core, reactor.idle_s
        yield "reactor_queues", core, reactor.queues


def _of_pool(pool: Pool) -> Iterator[_Value]:
    named = {"pool": pool.name}
    yield from _state("pool", named, pool)
    yield "pool_warning_ratio", named, pool.warn_percent / 100
    yield "pool_critical_ratio", named, pool.critical_percent / 100
    if pool.state == "down":
        return  # Its figures are unknown, which is not the same as 0.
    for field in ("size_bytes", "used_bytes", "free_bytes", "promised_bytes", "metadata_bytes"):
        yield f"pool_{field}", named, getattr(pool, field)
    yield "pool_level", named, _LEVELS.index(pool.level)
    yield "pool_waiting_writes", named, pool.waiting_writes
    yield "pool_failed_writes_total", named, pool.failed_writes


def _state(kind: str, labels: dict[str, str], subject: Pool | Disk) -> Iterator[_Value]:
    yield f"{kind}_up", labels, int(subject.state == "up")
    if subject.state != "up":
        problem = {"state": subject.state, "reason": subject.reason or ""}
        yield f"{kind}_problem_info", labels | problem, 1


def _limits(owner: str, labels: dict[str, str], limits: Mapping[str, Any]) -> Iterator[_Value]:
    for key, unit in (("iops", "iops"), ("bandwidth", "bytes_per_second")):
        for prefix, direction in (("", "both"), ("read_", "read"), ("write_", "write")):
            if rate := limits.get(prefix + key):
                yield f"{owner}_limit_{unit}", labels | {"direction": direction}, rate
