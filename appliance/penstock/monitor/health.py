"""What is wrong in a target, and what to do about it, as `top` and `doctor` say it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from penstock.monitor.readings import Reading
from penstock.storage.disks import Disk
from penstock.storage.drive_health import WARNINGS, DriveHealth
from penstock.storage.pools import Pool
from penstock.util import units

WORN_PERCENT = 90

_REPLACE = "copy its disks to another drive, and replace it"
_ATTACH_AGAIN = "restart the target, or detach the drive and attach it again"
_MAKE_ROOM = "delete snapshots or disks of the pool, or run fstrim in its guests"
_BRING_BACK = (
    "bring its device back, which the target notices within seconds; for one that was replaced, "
    "run `penstock {kind} accept-file {name}`"
)
# The cause and the fix, by the state of a promise.
_BROKEN_PROMISES = {
    "missed": (
        "the other disks on its drive were not held back in time",
        "if this lasts, promise a longer time or lower the other disks' minimums",
    ),
    "limited": (
        "its own limit, its group's or its pool's delays its requests",
        "raise that limit, or give the disk a minimum with --min-iops",
    ),
    "unkeepable": (
        "its drive is too slow for its load even with the other disks held back",
        "promise a longer time, lighten its load, or move it to a faster drive",
    ),
}


@dataclass(frozen=True)
class Check:
    """A finding about something, such as "pool fast". A "fail" stops the work, or soon will."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str = ""


def problems(reading: Reading) -> list[Check]:
    """Every problem. The worst come first, and a drive or a pool before its disks."""
    found = [problem for drive in reading.drives for problem in _of_drive(drive)]
    found += [problem for pool in reading.pools for problem in _of_pool(pool)]
    found += [_fault("disk", each.disk) for each in reading.disks if each.disk.state != "up"]
    found += [it for each in reading.disks for it in of_promise(each.disk.name, each.limits)]
    for job in reading.failed_cleanups:
        detail = f"of {job.disk or job.path or job.id} has failed: {job.error}"
        found.append(Check("clean-up", "warn", detail, "remove the cause; it is tried again"))
    for call in reading.pending:
        fix = (
            "remove the cause, delete its pool or disk with --force, or drop the call with "
            "`penstock rpc penstock_state_forget name=NAME`"
        )
        found.append(Check("call", "warn", "{method} is pending: {error}".format_map(call), fix))
    return sorted(found, key=lambda problem: problem.status != "fail")


def healthy_drives(reading: Reading) -> Iterator[Check]:
    """The figures of each drive that has no problem."""
    for drive in reading.drives:
        if not any(_of_drive(drive)):
            detail = f"{drive.model_number} at {drive.traddr}"
            if log := drive.log:
                detail += f"; {log.percentage_used}% worn, {log.temperature_celsius} °C"
            yield Check(f"drive {drive.name}", "ok", detail)


def of_promise(disk: str, limits: Mapping[str, Any]) -> Iterator[Check]:
    """The problem with a disk's latency promise, if any. `limits` is from `qos.of_disks`."""
    if limits["promise"] and (state := limits["promise"]["state"]) in _BROKEN_PROMISES:
        (cause, fix), p99 = _BROKEN_PROMISES[state], units.format_latency(limits["p99_us"])
        yield Check(f"disk {disk}", "warn", f"misses its p99 of {p99}: {cause}", fix)


def fault_of(faulty: Pool | Disk) -> str:
    """Why it is not up, as words that follow its name."""
    return f"{'is down' if faulty.state == 'down' else 'has failed'}: {faulty.reason}"


def space_of(pool: Pool) -> str:
    """Such as "3 GiB of 4 GiB used (75%)"."""
    used, size = map(units.format_size, (pool.used_bytes, pool.size_bytes))
    return f"{used} of {size} used ({used_percent(pool)}%)"


def used_percent(pool: Pool) -> int:
    """The used share, rounded down so that it never shows a threshold before the pool is there."""
    return 100 * pool.used_bytes // max(pool.size_bytes, 1)


def _of_drive(drive: DriveHealth) -> Iterator[Check]:
    check, log = partial(Check, f"drive {drive.name}"), drive.log
    if drive.state == "failed":
        yield check("fail", "has failed or was removed", f"see the target's log; {_ATTACH_AGAIN}")
    for warning in drive.warnings:
        detail = WARNINGS.get(warning, f"warns of {warning}")
        if warning == "temperature":
            now = f", at {log.temperature_celsius} °C" if log else ""
            yield check("warn", detail + now, "check the host's fans and air flow")
        else:
            yield check("fail", detail, _REPLACE)
    if log and log.percentage_used >= WORN_PERCENT:
        detail = f"has used {log.percentage_used}% of its rated endurance"
        yield check("warn", detail, "plan to replace it")
    if log and log.media_errors:
        detail = f"has had {units.plural(log.media_errors, 'media error')} in its life"
        yield check("warn", detail, f"if the count grows, {_REPLACE}")
    for each in drive.namespace_changes:
        detail = f"has changed since it was attached: namespace {each.nsid} was {each.change}"
        if each.change in ("added", "grown"):
            yield check("warn", detail, f"to use the space, {_ATTACH_AGAIN}")
        else:
            yield check("fail", detail, f"restore the disks that were on it, and {_ATTACH_AGAIN}")


def _of_pool(pool: Pool) -> Iterator[Check]:
    subject = f"pool {pool.name}"
    if pool.state != "up":
        yield _fault("pool", pool)
    elif pool.level == "full" or pool.waiting_writes:
        waiting = f"{units.plural(pool.waiting_writes, 'write')} waiting"
        detail = f"is full: {space_of(pool)}, {waiting} for up to {pool.full_wait_s} s"
        yield Check(subject, "fail", detail, _MAKE_ROOM)
    elif pool.level != "ok":
        is_critical = pool.level == "critical"
        percent = pool.critical_percent if is_critical else pool.warn_percent
        detail = f"has reached its {pool.level} level of {percent}%: {space_of(pool)}"
        yield Check(subject, "fail" if is_critical else "warn", detail, _MAKE_ROOM)
    if pool.failed_writes:
        detail = f"has failed {units.plural(pool.failed_writes, 'write')} for lack of room"
        yield Check(subject, "warn", detail, "check the file systems of its guests")


def _fault(kind: str, faulty: Pool | Disk) -> Check:
    fix = "copy what can still be read; then repair or restore its device, and restart the target"
    if faulty.state == "down":
        pool = faulty.pool if isinstance(faulty, Disk) else None
        fix = _BRING_BACK.format(kind="pool" if pool else kind, name=pool or faulty.name)
    return Check(f"{kind} {faulty.name}", "fail", fault_of(faulty), fix)
