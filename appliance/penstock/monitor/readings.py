"""The target's state and counters at one moment, which `top`, `doctor` and the metrics show.

Only queries are sent, so watching changes nothing.
"""

from dataclasses import dataclass, field
from typing import Any

from penstock.monitor import latency
from penstock.monitor.latency import Histogram
from penstock.storage import disks, drive_health, jobs, pools, qos
from penstock.storage.disks import Disk
from penstock.storage.drive_health import DriveHealth
from penstock.storage.jobs import Job
from penstock.storage.pools import Pool
from penstock.target import Target


@dataclass(frozen=True)
class Traffic:
    """The successful requests of one direction so far."""

    ios: int
    bytes: int
    latency_s: float
    histogram: Histogram = field(default_factory=Histogram)


@dataclass(frozen=True)
class DiskReading:
    """One disk and its counters, which are 0 while it is down."""

    disk: Disk
    read: Traffic
    write: Traffic
    errors: int
    in_flight: int
    """The requests in flight on the disk's controller, which scsi disks may share."""
    limits: dict[str, Any]
    """Its entry from `qos.of_disks`."""


@dataclass(frozen=True)
class ReactorReading:
    core: int
    busy_s: float
    idle_s: float
    queues: int


@dataclass(frozen=True)
class Reading:
    at_s: float
    """The time on the target's clock."""
    pid: int
    version: str
    disks: list[DiskReading]
    reactors: list[ReactorReading]
    groups: list[dict[str, Any]]
    """The result of `qos.of_groups`, which includes the limits of pools."""
    pools: list[Pool]
    failed_cleanups: list[Job]
    pending: list[dict[str, Any]]
    """The calls of the saved configuration that the target cannot make yet."""
    drives: list[DriveHealth]


def take(target: Target) -> Reading:
    """Read everything. A disk that is created or deleted meanwhile may be left out."""
    every = disks.list_disks(target)
    every_pool, groups = pools.list_pools(target), qos.of_groups(target)
    cleanups = [job for job in jobs.list_jobs(target) if job.kind == "cleanup"]
    pending = target.call("penstock_state_get_pending")
    sessions = {name: each.get("sessions", []) for name, each in target.controllers().items()}
    version, drives = target.version(), drive_health.list_drives(target)
    # The counters come last and together, so that they describe one moment.
    limits = qos.of_disks(target, every)
    stats, framework = target.call("bdev_get_iostat"), target.call("framework_get_reactors")
    rate, counters = stats["tick_rate"], {bdev["name"]: bdev for bdev in stats["bdevs"]}
    return Reading(
        at_s=stats["ticks"] / rate,
        pid=framework["pid"],
        version=version,
        disks=[
            DiskReading(
                disk,
                _traffic(of, "read", of["bytes_read"], rate),
                _traffic(of, "write", of["bytes_written"], rate),
                errors=sum(of.get("io_error", {}).values()),
                in_flight=sum(s["inflight_task_cnt"] for s in sessions.get(disk.controller, [])),
                limits=own,
            )
            if disk.state != "down" and (of := counters.get(disk.bdev))
            else DiskReading(disk, Traffic(0, 0, 0), Traffic(0, 0, 0), 0, 0, own)
            for disk, own in zip(every, limits, strict=True)
            if disk.state != "up" or disk.bdev in counters
        ],
        reactors=[
            ReactorReading(of["lcore"], of["busy"] / rate, of["idle"] / rate, len(of["lw_threads"]))
            for of in framework["reactors"]
        ],
        groups=groups,
        pools=every_pool,
        failed_cleanups=[job for job in cleanups if job.error and job.state != "done"],
        pending=pending,
        drives=drives,
    )


def _traffic(iostat: dict[str, Any], kind: str, moved_bytes: int, tick_rate: int) -> Traffic:
    ios, ticks = iostat[f"num_{kind}_ops"], iostat[f"{kind}_latency_ticks"]
    histogram = latency.from_rpc(iostat.get(f"{kind}_latency_histogram", ()))
    return Traffic(ios, moved_bytes, ticks / tick_rate, histogram)
