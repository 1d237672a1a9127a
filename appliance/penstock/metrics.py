"""The target's counters as Prometheus metrics, read afresh for each scrape.

The exporter is a process of its own, so the target never opens a network socket.
"""

import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from penstock import readings
from penstock.errors import PenstockError
from penstock.readings import Reading
from penstock.target import Target

DEFAULT_PORT = 9747

_HELP = {
    "up": "Whether the target answered.",
    "target_info": "The target's version.",
    "disk_info": "A disk's bus, pool and limit group.",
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
    "reactor_idle_seconds_total": "Time that the reactor polled in vain or slept.",
    "reactor_queues": "Guests' queues that the reactor serves.",
}

_Value = tuple[str, dict[str, str], float]


class TargetCollector(Collector):
    """A target that does not answer gives only `penstock_up 0`."""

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
    """With the target's metrics and no others."""
    made = CollectorRegistry()
    made.register(TargetCollector(target))
    return made


def parse_address(text: str) -> tuple[str, int]:
    """PORT, HOST or HOST:PORT, with an IPv6 host in brackets. The host defaults to loopback."""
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
    for each in reading.disks:
        disk, limits = each.disk, each.limits
        named = {"disk": disk.name, "bdev": disk.bdev}
        place = {"bus": disk.bus, "pool": disk.pool or "", "group": limits.get("group") or ""}
        yield "disk_info", named | place, 1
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
            if limits.get("group") and limits[key]:
                yield name, named, limits[key]
    for group in reading.groups:
        yield from _limits("group", {"group": group["group"]}, group)
    for reactor in reading.reactors:
        core = {"core": str(reactor.core)}
        yield "reactor_busy_seconds_total", core, reactor.busy_s
        yield "reactor_idle_seconds_total", core, reactor.idle_s
        yield "reactor_queues", core, reactor.queues


def _limits(owner: str, labels: dict[str, str], limits: Mapping[str, Any]) -> Iterator[_Value]:
    for key, unit in (("iops", "iops"), ("bandwidth", "bytes_per_second")):
        for prefix, direction in (("", "both"), ("read_", "read"), ("write_", "write")):
            if rate := limits.get(prefix + key):
                yield f"{owner}_limit_{unit}", labels | {"direction": direction}, rate
