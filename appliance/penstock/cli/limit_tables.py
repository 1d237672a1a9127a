"""What `penstock limit` prints: a table for each place, without the columns that are empty."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from penstock.cli import output
from penstock.util import units

Row = dict[str, Any]


@dataclass
class Shown:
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


def print_limits(shown: Shown) -> None:
    """Print the tables that have rows."""
    guests = {row["vm"] + ("" if row["running"] else " (off)"): row for row in shown.guests}
    tables = {
        "Disk": [(row["disk"] or f"bdev {row['bdev']}", row) for row in shown.disks],
        "Group": [(row["group"], row | {"group": None}) for row in shown.groups],
        "In guest": list(guests.items()),
        "On host": [(row["name"], row) for row in shown.host],
    }
    if not any(tables.values()):
        print("No limit is set.")
    for number, (title, rows) in enumerate(each for each in tables.items() if each[1]):
        keys = [key for key in _COLUMNS if any(row.get(key) for _, row in rows)]
        cells = [
            [name, *([_COLUMNS[key][1](row[key]) if row[key] else "-" for key in keys] or ["none"])]
            for name, row in rows
        ]
        if number:
            print()
        titles = [_COLUMNS[key][0] for key in keys] or ["Limits"]
        output.print_table([title, *titles], cells, figures_from=1)
