"""What the target did between two readings: by disk, VM, group and reactor, and its state now."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from penstock.monitor import health, latency
from penstock.monitor.readings import DiskReading, Reading
from penstock.storage import qos
from penstock.storage.pools import Pool


@dataclass(frozen=True)
class DiskActivity:
    """One disk over the interval. A latency is the mean, or None if there were no requests."""

    disk: str
    bdev: str
    vm: str | None
    connected: bool
    state: str
    pool: str | None
    size_bytes: int
    used_bytes: int | None
    data_path: str | None
    read_iops: float
    write_iops: float
    bytes_per_s: float
    read_latency_us: float | None
    write_latency_us: float | None
    p50_us: float | None
    p99_us: float | None
    """Percentiles of reads and writes together. They are up to an eighth too high."""
    latency_histogram: list[tuple[float, int]]
    """The upper bound in µs and the requests of each bucket that has any."""
    promise: str | None
    """The state of its latency promise."""
    in_flight: int
    errors: int
    """The requests that have failed since the target started."""
    limits: dict[str, Any]
    throttled_percent: float
    """The share of requests that a limit or another disk's promise held back."""
    throttled_wait_us: float | None
    """The mean wait of a request that was held back."""

    @property
    def iops(self) -> float:
        return self.read_iops + self.write_iops


@dataclass(frozen=True)
class Total:
    """The disks of one VM or one group together."""

    name: str
    disks: int
    iops: float
    bytes_per_s: float
    limits: dict[str, Any]


@dataclass(frozen=True)
class ReactorActivity:
    core: int
    busy_percent: float
    queues: int


@dataclass(frozen=True)
class Activity:
    version: str
    interval_s: float
    disks: list[DiskActivity]
    vms: list[Total]
    groups: list[Total]
    """This includes each pool that has a limit, as `pool:NAME`."""
    reactors: list[ReactorActivity]
    pools: list[Pool]
    problems: list[health.Check]


def between(old: Reading, new: Reading, vms: Mapping[str, str]) -> Activity | None:
    """The activity between two readings, or None if a restart has reset the counters.

    `vms` names the VMs of connected disks for which the target has recorded none.
    """
    interval_s = new.at_s - old.at_s
    if old.pid != new.pid or interval_s <= 0:
        return None
    before = {each.disk.bdev: each for each in old.disks}
    disks = [
        _of_disk(before.get(each.disk.bdev, each), each, interval_s, vms.get(each.disk.name))
        for each in new.disks
    ]
    names = sorted({disk.vm for disk in disks if disk.vm})
    reactors = []
    for then, now in zip(old.reactors, new.reactors, strict=False):
        busy_s, idle_s = max(now.busy_s - then.busy_s, 0), max(now.idle_s - then.idle_s, 0)
        share = busy_s / (busy_s + idle_s) if busy_s else 0
        reactors.append(ReactorActivity(now.core, 100 * share, now.queues))
    return Activity(
        version=new.version,
        interval_s=interval_s,
        disks=disks,
        vms=[_total(name, [disk for disk in disks if disk.vm == name], {}) for name in names],
        groups=[
            _total(
                group["group"],
                [disk for disk in disks if disk.disk in group["disks"]],
                {key: group[key] for key in qos.GROUP_KEYS if group[key]},
            )
            for group in new.groups
        ],
        reactors=reactors,
        pools=new.pools,
        problems=health.problems(new),
    )


def _of_disk(old: DiskReading, new: DiskReading, interval_s: float, vm: str | None) -> DiskActivity:
    if new.read.ios < old.read.ios or new.write.ios < old.write.ios:
        old = new  # Another disk has taken its name.
    reads, writes = new.read.ios - old.read.ios, new.write.ios - old.write.ios
    held, waited_us = (
        max(new.limits.get(key, 0) - old.limits.get(key, 0), 0)
        for key in ("throttled_ios", "throttled_us")
    )
    moved = new.read.bytes + new.write.bytes - old.read.bytes - old.write.bytes
    read_s = new.read.latency_s - old.read.latency_s
    write_s = new.write.latency_s - old.write.latency_s
    histogram = new.read.histogram + new.write.histogram - old.read.histogram - old.write.histogram
    return DiskActivity(
        disk=new.disk.name,
        bdev=new.disk.bdev,
        vm=new.disk.domain.name if new.disk.domain else vm if new.disk.connected else None,
        connected=new.disk.connected,
        state=new.disk.state,
        pool=new.disk.pool,
        size_bytes=new.disk.size_bytes,
        used_bytes=new.disk.used_bytes,
        data_path=new.disk.data_path,
        read_iops=reads / interval_s,
        write_iops=writes / interval_s,
        bytes_per_s=moved / interval_s,
        read_latency_us=1e6 * read_s / reads if reads else None,
        write_latency_us=1e6 * write_s / writes if writes else None,
        p50_us=latency.percentile_us(histogram, 50),
        p99_us=latency.percentile_us(histogram, 99),
        latency_histogram=[(min(us, latency.LONGEST_US), n) for us, n in sorted(histogram.items())],
        promise=new.limits["promise"] and new.limits["promise"]["state"],
        in_flight=new.in_flight,
        errors=new.errors,
        limits={key: new.limits[key] for key in qos.DISK_KEYS if new.limits.get(key)},
        throttled_percent=100 * held / max(reads + writes, held, 1),
        throttled_wait_us=waited_us / held if held else None,
    )


def _total(name: str, disks: list[DiskActivity], limits: dict[str, Any]) -> Total:
    iops, moved = sum(disk.iops for disk in disks), sum(disk.bytes_per_s for disk in disks)
    return Total(name, len(disks), iops, moved, limits)
