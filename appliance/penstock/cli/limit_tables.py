"""What `penstock limit` prints: a table for each place, without the columns that are empty."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from penstock.cli import output
from penstock.util import units

Row = dict[str, Any]


@dataclass
class Limits:
    """Limits as read back, which `--json` prints as they are. None is no limit."""

    disks: list[Row] = field(default_factory=list)
    groups: list[Row] = field(default_factory=list)
    guests: list[Row] = field(default_factory=list)
    host: list[Row] = field(default_factory=list)


def _bandwidth(bytes_per_s: int) -> str:
    return f"{units.format_size(bytes_per_s)}/s"


def _listed(items: list[object]) -> str:
    return ",".join(map(str, items))


_count = "{:,}".format
_COLUMNS: Mapping[str, tuple[str, Callable[[Any], str]]] = {
    "iops": ("IOPS", _count),
    "read_iops": ("Read IOPS", _count),
    "write_iops": ("Write IOPS", _count),
    "bandwidth": ("Bandwidth", _bandwidth),
    "read_bandwidth": ("Read bandwidth", _bandwidth),
    "write_bandwidth": ("Write bandwidth", _bandwidth),
    "burst_ms": ("Burst", "{:,} ms".format),
    "queue_depth": ("Queue depth", _count),
    "group": ("Group", str),
    "min_iops": ("Min IOPS", _count),
    "weight": ("Weight", _count),
    "throttled_ios": ("Requests held", _count),
    "disks": ("Disks", _listed),
    "cpus": ("Cores", _listed),
    "cpu_percent": ("CPU", "{:g}%".format),
    "throttled_s": ("Time held", "{:,.1f} s".format),
}


def print_limits(limits: Limits | None) -> None:
    """Print the tables that have rows. None stands for limits that could not be read back."""
    output.print_result(limits, *(_tables(limits) if limits else ()))


def _tables(limits: Limits) -> Iterator[output.Table | str]:
    tables = {
        "Disk": [(row["disk"] or f"bdev {row['bdev']}", row) for row in limits.disks],
        "Group": [(row["group"], row | {"group": None}) for row in limits.groups],
        "In guest": [(it["vm"] + ("" if it["running"] else " (off)"), it) for it in limits.guests],
        "On host": [(row["name"], row) for row in limits.host],
    }
    if not any(tables.values()):
        yield "No limit is set."
    for number, (title, rows) in enumerate(each for each in tables.items() if each[1]):
        keys = [key for key in _COLUMNS if any(row.get(key) for _, row in rows)]
        if number:
            yield ""
        yield output.Table([{title: name} | _cells(row, keys) for name, row in rows], "", 1)


def _cells(row: Row, keys: list[str]) -> Row:
    cells = {_COLUMNS[key][0]: _COLUMNS[key][1](row[key]) if row[key] else None for key in keys}
    return cells or {"Limits": "none"}
