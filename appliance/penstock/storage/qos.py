"""Limits in the target, where no guest can lift them: on a disk, on a group, and on a pool.

They nest, so a request must pass all three. The target is the only record of them.
A disk may also have a latency promise, `p99_us`, for which its drive's other disks are held back.
A pool's limit is listed as a group named `pool:NAME`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from penstock.errors import NotFound, PenstockError
from penstock.specs import check_object_name
from penstock.specs.limits import PROMISES_US
from penstock.storage import disks, pools
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import units

POOL_PREFIX = "pool:"

Changes = Mapping[str, int | str | None]
"""New values by key. None clears one, and a key that is left out stays as it is."""

_RATES = {
    "iops": "rw_ios_per_sec",
    "read_iops": "r_ios_per_sec",
    "write_iops": "w_ios_per_sec",
    "bandwidth": "rw_bytes_per_sec",
    "read_bandwidth": "r_bytes_per_sec",
    "write_bandwidth": "w_bytes_per_sec",
    "burst_ms": "burst_ms",
}
DISK_KEYS = _RATES | {
    "group": "group",
    "min_iops": "min_ios_per_sec",
    "weight": "weight",
    "p99_us": "p99_us",
}
GROUP_KEYS = _RATES | {"queue_depth": "queue_depth"}

_NO_LIMIT = ("0", "none", "max", "off", "unlimited")
_MAX_CORES = 8192


def set_disk(target: Target, disk: Disk, changes: Changes) -> None:
    """Change a disk's limits. `iops` and `bandwidth` count reads and writes together."""
    target.change("penstock_disk_set_limit", name=disk.name, **_parameters(changes, DISK_KEYS))


def clear_disk(target: Target, disk: Disk) -> None:
    """Lift a disk's limits and promise, and take it out of its group. Its pool's limit stays."""
    set_disk(target, disk, dict.fromkeys(DISK_KEYS))


def set_group(target: Target, name: str, changes: Changes) -> None:
    """Make a group, or change the limits that its disks share."""
    target.call("penstock_qos_set_group", name=name, **_parameters(changes, GROUP_KEYS))


def delete_group(target: Target, name: str) -> None:
    """Delete a group. Its disks lose their minimums and weights, and keep their own limits."""
    _find_group(target, _groups(target), name)
    if name.startswith(POOL_PREFIX):
        target.change("penstock_qos_clear_pool", name=name.removeprefix(POOL_PREFIX))
    else:
        target.change("penstock_qos_delete_group", name=name, release_members=True)


def set_pool(target: Target, pool: str, changes: Changes) -> None:
    """Limit all volumes of a pool together, whatever groups they are in."""
    _check_not_down(target, pool)
    target.change("penstock_qos_set_pool", name=pool, **_parameters(changes, GROUP_KEYS))


def of_disks(target: Target, chosen: Sequence[Disk] | None = None) -> list[dict[str, Any]]:
    """The limits of these disks, or of every bdev that has any. None is no limit.

    `promise` is None, or has the `state`, `requests`, `late_requests` and `others_depth` of one.
    """
    entries = {entry["name"]: entry for entry in target.call("penstock_qos_get")["bdevs"]}
    if chosen is None:
        names = _disk_names(target)
        # A bdev that a promise may hold back is listed too, with only its counters.
        limited = [bdev for bdev, it in entries.items() if any(map(it.get, DISK_KEYS.values()))]
        return [_row(entries, names.get(bdev), bdev, bdev) for bdev in limited]
    return [
        _row(entries, disk.name, disk.bdev, disk.share.bdev if disk.share else disk.bdev)
        for disk in chosen
    ]


def _row(entries: Mapping[str, Any], name: str | None, bdev: str, data_bdev: str) -> dict[str, Any]:
    """A shared disk has its rates on the bdev that it serves, and its promise on `data_bdev`."""
    own, of_data = entries.get(bdev, {}), entries.get(data_bdev, {})
    return (
        {"disk": name, "bdev": bdev}
        | _values(own, DISK_KEYS)
        | {key: own.get(key, 0) for key in ("throttled_ios", "throttled_us")}
        | {key: of_data.get(key) or None for key in ("p99_us", "promise")}
    )


def of_groups(target: Target, chosen: Sequence[str] = ()) -> list[dict[str, Any]]:
    """The limits and members of these groups, or of all. A member is a disk, or else a bdev."""
    names, groups = _disk_names(target), _groups(target)
    found = [_find_group(target, groups, name) for name in chosen or sorted(groups)]
    return [
        {"group": group["name"]} | _values(group, GROUP_KEYS) | {"disks": _members(group, names)}
        for group in found
    ]


def _members(group: Mapping[str, Any], disk_names: Mapping[str, str]) -> list[str]:
    # A pool's limit also holds for its snapshots and unserved volumes, which are not worth listing.
    is_pool = group["name"].startswith(POOL_PREFIX)
    bdevs = [bdev for bdev in group["bdevs"] if bdev in disk_names or not is_pool]
    return sorted({disk_names.get(bdev, bdev) for bdev in bdevs})


def _groups(target: Target) -> dict[str, Any]:
    limits = target.call("penstock_qos_get")
    of_pools = [pool | {"name": POOL_PREFIX + pool["name"]} for pool in limits["pools"]]
    return {group["name"]: group for group in limits["groups"] + of_pools}


def _find_group(target: Target, groups: Mapping[str, Any], name: str) -> Any:
    if name in groups:
        return groups[name]
    pool = name.removeprefix(POOL_PREFIX)
    if pool != name:
        _check_not_down(target, pool)
    cause = f"there is no group named {name}" if pool == name else f"pool {pool} has no limit"
    raise NotFound(f"{cause}; `penstock limit show` lists the limits")


def _check_not_down(target: Target, pool: str) -> None:
    """A pool that is down keeps its limit, but the target neither lists nor changes that."""
    for each in pools.list_pools(target):
        if (each.name, each.state) == (pool, "down"):
            raise PenstockError(f"pool {pool} is down: {each.reason}")


def _disk_names(target: Target) -> dict[str, str]:
    found = disks.list_disks(target)
    exported = {disk.share.bdev: disk.name for disk in found if disk.share}
    return exported | {disk.bdev: disk.name for disk in found}


def _parameters(changes: Changes, keys: Mapping[str, str]) -> dict[str, int | str]:
    return {keys[key]: value or ("" if key == "group" else 0) for key, value in changes.items()}


def _values(entry: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: entry.get(parameter) or None for key, parameter in keys.items()}


def parse_limit(key: str, value: object) -> Any:
    """Read a typed value of a key such as `read_iops`. None, 0 and "none" give None: no limit."""
    text = str(value).strip().lower()
    if text in _NO_LIMIT and (key, text) != ("cpus", "0"):
        return None
    return _PARSERS[key](value) or None


def _milliseconds(value: object) -> int:
    try:
        milliseconds, rest = divmod(units.parse_latency(value), 1000)
    except ValueError:
        rest = 1
    if rest:
        raise ValueError(f'{value!r} is not a whole number of ms; write it like "500ms" or "2s"')
    return milliseconds


def _promise_us(value: object) -> int:
    if (p99_us := units.parse_latency(value)) and p99_us not in PROMISES_US:
        raise ValueError(f'{value!r} is not from 10us to 10s; write it like "500us" or "2ms"')
    return p99_us


def _cores(value: object) -> list[int]:
    cores: set[int] = set()
    for span in str(value).strip("[] ").split(","):
        match = re.fullmatch(r"\s*([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?\s*", span)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < _MAX_CORES:
            raise ValueError(f'{value!r} is not a list of cores; write it like "2" or "0-3,8"')
        cores.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(cores)


_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(("iops", "read_iops", "write_iops"), units.parse_count),
    **dict.fromkeys(("bandwidth", "read_bandwidth", "write_bandwidth"), units.parse_bandwidth),
    **dict.fromkeys(("min_iops", "weight", "queue_depth"), units.parse_count),
    "burst": _milliseconds,
    "p99": _promise_us,
    "group": lambda value: check_object_name(str(value)),
    "cpus": _cores,
    "cpu_limit": units.parse_percent,
}
