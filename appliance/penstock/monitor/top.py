"""The screen of `penstock top`. Names are shown as they are, never read as markup or escapes."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from penstock.monitor import health
from penstock.monitor.activity import Activity, DiskActivity, ReactorActivity, Total
from penstock.storage import qos
from penstock.storage.pools import Pool
from penstock.util import units

_MAX_SUMMARY_ROWS = 4
_REACTOR_WIDTH = 46
# A histogram has a bar for each doubling. Each label of its title begins above its bar.
_BAR_BOUNDS_US = [1000 * 2.0**power for power in range(-5, 7)]
_HISTOGRAM = "31µs 1ms 16ms"
_BARS = " ▁▂▃▄▅▆▇█"
_PROMISE_STYLES = {"kept": "green", "idle": "dim"}
_NAME_COLUMNS = ("Disk", "State", "VM", "Path", "Group", "Limit", "Promise", "Pool", "Level")
# These are dropped, in this order, until a table fits the terminal.
_OPTIONAL_COLUMNS = (
    *("Queued", "Wait", "Path", "Group", _HISTOGRAM, "MiB/s", "Used", "W lat", "R lat", "VM"),
    "Warn/crit",
)


class Order(StrEnum):
    IOPS = "iops"
    LATENCY = "latency"
    THROTTLED = "throttled"
    NAME = "name"


_RANKS: dict[Order, Callable[[DiskActivity], float]] = {
    Order.IOPS: lambda disk: disk.iops,
    Order.LATENCY: lambda disk: max(disk.read_latency_us or 0, disk.write_latency_us or 0),
    Order.THROTTLED: lambda disk: disk.throttled_percent,
    Order.NAME: lambda _: 0,
}


def screen(activity: Activity, order: Order, width: int, height: int | None = None) -> Group:
    """Render the screen. With a `height`, it has only the disks that fit, and a line of keys."""
    disks = sorted(activity.disks, key=lambda it: (it.state == "up", -_RANKS[order](it), it.disk))
    iops, moved = sum(d.iops for d in disks), sum(d.bytes_per_s for d in disks)
    counts = (
        f"{units.plural(len(disks), 'disk')}, {sum(disk.connected for disk in disks)} connected"
    )
    parts: list[Text | Table] = [
        _text(activity.version, "bold")
        + f"   {counts}   "
        + _text(f"{iops:,.0f} IOPS   {moved / units.MIB:,.1f} MiB/s", "bold cyan")
    ]
    across = max(width // _REACTOR_WIDTH, 1)
    meters = [_meter(reactor) for reactor in activity.reactors]
    parts += [Text("").join(meters[at : at + across]) for at in range(0, len(meters), across)]
    problems = activity.problems[: height and _MAX_SUMMARY_ROWS]
    for problem in problems:
        colour = "bold red" if problem.status == "fail" else "yellow"
        parts.append(_text(f"{problem.name} {problem.detail}", colour))
    if unshown := len(activity.problems) - len(problems):
        parts.append(_text(f"{unshown} more; `penstock doctor` lists them.", "yellow"))
    limits = {total.name: total.limits for total in activity.groups}
    fullest = sorted(activity.pools, key=lambda it: (it.state == "up", -health.used_percent(it)))
    if rows := [_pool_row(pool, limits) for pool in fullest[: height and _MAX_SUMMARY_ROWS]]:
        parts += [Text(), _table(rows, width)]
    groups = [it for it in activity.groups if not it.name.startswith(qos.POOL_PREFIX)]
    # A VM with one disk needs no row of its own, since its disk's row names it.
    several = [vm for vm in activity.vms if vm.disks > 1]
    for kind, totals in (("Group", groups), ("VM", several)):
        if busiest := sorted(totals, key=lambda total: -total.iops)[: height and _MAX_SUMMARY_ROWS]:
            parts += [Text(), _table([_total_row(kind, total) for total in busiest], width)]
    used = sum(part.row_count + 1 if isinstance(part, Table) else 1 for part in parts)
    shown = disks[: height and max(height - used - 3, 1)]
    rows = [_disk_row(disk) for disk in shown]
    parts += [Text(), _table(rows, width) if rows else Text("The target has no disks.")]
    if height:
        more = f"{len(disks) - len(shown)} more disks.  " if len(disks) > len(shown) else ""
        keys = "Sort by (i)ops, (l)atency, (t)hrottled or (n)ame.  (q)uit."
        parts.append(_text(more + keys, "dim"))
    return Group(*parts)


def _text(text: str, style: str = "") -> Text:
    printable = "".join(each if each.isprintable() else "?" for each in text)
    return Text(printable, style, no_wrap=True, overflow="ellipsis")


def _meter(reactor: ReactorActivity) -> Text:
    filled = round(reactor.busy_percent * 16 / 100)
    colour = "red" if reactor.busy_percent >= 90 else "green"
    after = f"{reactor.busy_percent:4.0f}% busy {units.plural(reactor.queues, 'queue'):>10}  "
    meter = _text(f"core {reactor.core:<3}") + _text("|" * filled, colour)
    return meter + _text("." * (16 - filled), "dim") + after


def _latency(us: float | None) -> str:
    return "-" if us is None else units.format_latency(us)


def _bars(histogram: Sequence[tuple[float, int]]) -> str:
    """Any request at all gets a bar, so that the tail shows."""
    counts = [0] * (len(_BAR_BOUNDS_US) + 1)
    for bound_us, count in histogram:
        counts[bisect_left(_BAR_BOUNDS_US, bound_us)] += count
    tallest = max(counts)
    return "".join(_BARS[math.ceil(8 * count / tallest)] for count in counts) if tallest else ""


def limit_in_words(limits: Mapping[str, Any]) -> str:
    """A disk's, group's or pool's limits. A number without a unit is IOPS."""
    words = []
    for key, value in limits.items():
        if not value:
            continue
        way = f"{key[0].upper()} " if key.startswith(("read_", "write_")) else ""
        if key.endswith("bandwidth"):
            words.append(f"{way}{units.format_size(value)}/s")
        elif key.endswith("iops"):
            words.append(f"{'min ' if key == 'min_iops' else way}{value:,}")
        elif key == "p99_us":
            words.append(f"p99 {units.format_latency(value)}")
        elif key == "queue_depth" or (key == "weight" and value != 100):
            words.append(f"{key.removeprefix('queue_')} {value}")
    return ", ".join(words)


def _disk_row(disk: DiskActivity) -> dict[str, Text]:
    held = f"{disk.throttled_percent:.0f}%" if disk.throttled_percent else "-"
    return {
        "Disk": _text(disk.disk, "bold" if disk.connected else "dim"),
        "State": _text("" if disk.state == "up" else disk.state, "bold red"),
        "VM": _text(disk.vm or ""),
        "Used": _text("" if disk.used_bytes is None else units.format_size(disk.used_bytes)),
        "Path": _text(disk.data_path or ""),
        "Read/s": _text(f"{disk.read_iops:,.0f}", "cyan"),
        "Write/s": _text(f"{disk.write_iops:,.0f}", "cyan"),
        "MiB/s": _text(f"{disk.bytes_per_s / units.MIB:,.1f}"),
        "R lat": _text(_latency(disk.read_latency_us)),
        "W lat": _text(_latency(disk.write_latency_us)),
        "p99": _text(_latency(disk.p99_us)),
        _HISTOGRAM: _text(_bars(disk.latency_histogram), "cyan"),
        "Queued": _text(str(disk.in_flight)),
        "Throttled": _text(held, "yellow" if disk.throttled_percent else ""),
        "Wait": _text(_latency(disk.throttled_wait_us)),
        "Errors": _text(f"{disk.errors:,}" if disk.errors else "", "bold red"),
        "Group": _text(disk.limits.get("group", "")),
        "Limit": _text(limit_in_words(disk.limits)),
        "Promise": _text(disk.promise or "", _PROMISE_STYLES.get(disk.promise or "", "yellow")),
    }


def _pool_row(pool: Pool, limits: Mapping[str, Mapping[str, Any]]) -> dict[str, Text]:
    level = pool.level if pool.state == "up" else pool.state
    return {
        "Pool": _text(pool.name, "bold"),
        "Level": _text(level, {"ok": "green", "warning": "yellow"}.get(level, "bold red")),
        "Space": _text("" if pool.state == "down" else health.space_of(pool).replace(" used", "")),
        "Warn/crit": _text(f"{pool.warn_percent}%/{pool.critical_percent}%"),
        "Waiting": _text(f"{pool.waiting_writes:,}" if pool.waiting_writes else "", "bold red"),
        "Failed": _text(f"{pool.failed_writes:,}" if pool.failed_writes else "", "bold red"),
        "Limit": _text(limit_in_words(limits.get(qos.POOL_PREFIX + pool.name, {}))),
    }


def _total_row(kind: str, total: Total) -> dict[str, Text]:
    return {
        kind: _text(total.name, "bold"),
        "Disks": _text(str(total.disks)),
        "IOPS": _text(f"{total.iops:,.0f}", "cyan"),
        "MiB/s": _text(f"{total.bytes_per_s / units.MIB:,.1f}"),
        "Limit": _text(limit_in_words(total.limits)),
    }


def _table(rows: Sequence[dict[str, Text]], width: int) -> Table:
    for cell in (cell for row in rows for cell in row.values()):
        cell.truncate(32, overflow="ellipsis")
    widths = {
        column: 2 + max(len(column), *(row[column].cell_len for row in rows))
        for column in rows[0]
        if any(row[column] for row in rows)
    }
    for column in _OPTIONAL_COLUMNS:
        if sum(widths.values()) > width and column != next(iter(widths)):
            widths.pop(column, None)
    table = Table(box=None, header_style="bold reverse")
    for column in widths:
        is_left = column in _NAME_COLUMNS or column == _HISTOGRAM
        table.add_column(column, justify="left" if is_left else "right")
    for row in rows:
        table.add_row(*(row[column] for column in widths))
    return table
