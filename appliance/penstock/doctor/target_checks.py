"""`penstock doctor`'s findings about a running target: a line for each pool, disk and problem."""

import os
from collections.abc import Iterator

from penstock.errors import PenstockError
from penstock.monitor import health, readings, top
from penstock.monitor.health import Check
from penstock.monitor.readings import Reading
from penstock.storage import qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import units


def examine(target: Target) -> list[Check]:
    """Check the target. Having none is not a problem, because a fleet starts its own."""
    if not os.path.lexists(target.rpc_socket):
        return [Check("target", "ok", f"none found on {target.rpc_socket}")]
    try:
        reading = readings.take(target)
    except PenstockError as error:
        fix = "see that penstockd runs, and that you may open its socket"
        return [Check("target", "warn", str(error), fix)]
    return [Check("target", "ok", f"{reading.version} on {target.rpc_socket}"), *_checks(reading)]


def _checks(reading: Reading) -> Iterator[Check]:
    problems = health.problems(reading)
    troubled = {problem.name for problem in problems}
    limits = {group["group"]: group for group in reading.groups}
    for pool in reading.pools:
        if (subject := f"pool {pool.name}") not in troubled:
            detail = (
                f"{health.space_of(pool)}; warning at {pool.warn_percent}%, "
                f"critical at {pool.critical_percent}%"
            )
            if limit := top.limit_in_words(limits.get(qos.POOL_PREFIX + pool.name, {})):
                detail += f"; limited to {limit}"
            yield Check(subject, "ok", detail)
    for each in reading.disks:
        if (subject := f"disk {each.disk.name}") not in troubled:
            yield Check(subject, "ok", _described(each.disk))
    yield from problems


def _described(disk: Disk) -> str:
    size = units.format_size(disk.size_bytes)
    if disk.used_bytes is not None:
        size = f"{units.format_size(disk.used_bytes)} of {size} used"
    vm = f"VM {disk.domain.name}" if disk.domain else None
    return "; ".join(part for part in (size, vm, disk.data_path) if part)
