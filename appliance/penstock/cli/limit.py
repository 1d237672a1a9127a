"""The `penstock limit` commands.

Only limits in guests need libvirt, which is slow to load, so `fleets` is imported only for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

import typer

from penstock.cli import options, output
from penstock.cli.options import TARGET, argument, option
from penstock.errors import PenstockError
from penstock.host import cgroups
from penstock.monitor import health
from penstock.specs import RATES
from penstock.storage import disks, qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import processes, units
from penstock.vm import fleet_state

if TYPE_CHECKING:
    from penstock.fleets.limits import Selection

app = typer.Typer()

Place = Literal["disk", "group", "pool", "vm", "fleet", "host"]
Side = Literal["guest", "target"]
Row = dict[str, Any]

_PLACE_HELP = (
    "What is limited: disk, group or pool (in the target), vm or fleet (a fleet's guests), "
    "or host (the CPU of the target's process)."
)
PLACE = argument("PLACE", _PLACE_HELP)
NAMES = argument("[NAME]...", "Their names. For host, name a fleet or use --rpc-socket.", None)
WHERE = option("--where", "Where the limits of a vm or a fleet are enforced. [default: guest]")

_DISK_KEYS = (*RATES, "burst", "group", "min_iops", "weight", "p99")
_GROUP_KEYS = (*RATES, "burst", "queue_depth")
_KEYS: dict[str, Sequence[str]] = {
    "disk": _DISK_KEYS,
    "group": _GROUP_KEYS,
    "pool": _GROUP_KEYS,
    "guest": RATES,
    "host": ("cpus", "cpu_limit"),
}
_ALL_KEYS = {key for keys in _KEYS.values() for key in keys}
_KEYS_WITH_UNITS = {"burst": "burst_ms", "p99": "p99_us"}


@dataclass
class Limits:
    """Limits as read back, which `--json` prints as they are. None is no limit."""

    disks: list[Row] = field(default_factory=list)
    groups: list[Row] = field(default_factory=list)
    guests: list[Row] = field(default_factory=list)
    host: list[Row] = field(default_factory=list)


@app.command("set")
def set_(
    place: Place = PLACE,
    names: list[str] | None = NAMES,
    iops: str | None = option(
        "--iops N", "Requests a second: reads plus writes in the target, each apart in a guest."
    ),
    read_iops: str | None = option("--read-iops N", "Reads a second, such as 500 or 10k."),
    write_iops: str | None = option("--write-iops N", "Writes a second, such as 500 or 10k."),
    bandwidth: str | None = option("--bandwidth SIZE", "Bytes a second, counted like --iops."),
    read_bandwidth: str | None = option("--read-bandwidth SIZE", "Bytes read a second."),
    write_bandwidth: str | None = option("--write-bandwidth SIZE", "Bytes written a second."),
    burst: str | None = option(
        "--burst TIME", "Save unused allowance for up to this long, such as 2s, to spend at once."
    ),
    group: str | None = option("--group NAME", "Put a disk in this group, to share its limits."),
    min_iops: str | None = option(
        "--min-iops N", "The requests a second that a disk is guaranteed in its group or pool."
    ),
    weight: str | None = option(
        "--weight N", "A disk's share of what its group has after the minimums. It starts at 100."
    ),
    p99: str | None = option(
        "--p99 TIME",
        "Promise a disk that 99% of its requests take no longer, such as 1ms. "
        "The other disks on its drive are held back as far as that needs.",
    ),
    queue_depth: str | None = option(
        "--queue-depth N", "The most requests that a group or a pool may have in flight."
    ),
    cpus: str | None = option("--cpus CORES", "For host, the cores to run on, such as 0-3,8."),
    cpu_limit: str | None = option("--cpu-limit PERCENT", "For host, CPU time. 100% is one core."),
    where: Side | None = WHERE,
    target: Target = TARGET,
) -> None:
    """Set limits, even under load, and print them as read back.

    A limit that is left out stays as it is, and the value `none` lifts one. Setting the limits of
    a group that does not exist creates it.
    """
    given = {key: text for key, text in locals().items() if key in _ALL_KEYS and text is not None}
    kind, names = _kind(place, names, where), names or []
    changes = _changes(kind, given)
    if kind == "guest":
        _print_limits(Limits(guests=_in_guests(_guests(place, names), changes)))
        return
    found = _disks(place, names, target) if kind == "disk" else []
    if kind == "disk":
        for served_by, chosen in found:
            for disk in chosen:
                qos.set_disk(served_by, disk, changes)
    elif kind == "host":
        for name, pids in _servers(names, target):
            _confine(name, pids, changes)
    else:
        for name in names:
            if place == "pool":
                qos.set_pool(target, name, changes)
            else:
                qos.set_group(target, _group_name(name), changes)

    def read() -> Limits:
        rows = [row for each in found for row in qos.of_disks(*each)]
        return Limits(disks=rows) if found else _read(place, names, target)

    _print_limits(output.read_back(read))


@app.command()
def show(
    place: Place | None = argument("[PLACE]", _PLACE_HELP, None),
    names: list[str] | None = NAMES,
    target: Target = TARGET,
) -> None:
    """Show the limits that are in force, in one place or in all."""
    _print_limits(_read(place, names or [], target))


@app.command()
def clear(
    place: Place = PLACE,
    names: list[str] | None = NAMES,
    where: Side | None = WHERE,
    target: Target = TARGET,
) -> None:
    """Lift all limits of a place.

    Clearing a group leaves its disks' own limits, and clearing a disk leaves its pool's.
    """
    kind, names = _kind(place, names, where), names or []
    if kind == "disk":
        for served_by, chosen in _disks(place, names, target):
            for disk in chosen:
                qos.clear_disk(served_by, disk)
    elif kind == "guest":
        _in_guests(_guests(place, names), dict.fromkeys(RATES))
    elif kind == "host":
        for name, _pids in _servers(names, target):
            cgroups.release(name)
    else:
        for group in _read(place, names, target).groups:
            qos.delete_group(target, group["group"])
    side = {"guest": "in the guest", "host": "on the host"}.get(kind, "in the target")
    text = f"{', '.join(names) or 'The target'}: the limits {side} are lifted."
    output.print_result({"place": place, "names": names}, text)


def _kind(place: Place, names: Sequence[str] | None, where: Side | None) -> str:
    """The key of `_KEYS` that applies."""
    if not names and place != "host":
        raise PenstockError(f"say which {place}: put its name after `{place}`")
    if place in ("vm", "fleet"):
        return "disk" if where == "target" else "guest"
    if where:
        raise PenstockError(f"--where is for a vm or a fleet, not a {place}; leave it out")
    return place


def _changes(kind: str, flags: Mapping[str, str]) -> dict[str, Any]:
    def flag(key: str) -> str:
        return "--" + key.replace("_", "-")

    takes = f"a {kind} takes {', '.join(map(flag, _KEYS[kind]))}"
    if not flags:
        raise PenstockError(f"say which limit to set; {takes}")
    changes = {}
    for key, text in flags.items():
        if key not in _KEYS[kind]:
            in_target = kind == "guest" and key in _DISK_KEYS
            fix = "add --where target" if in_target else takes
            raise PenstockError(f"{flag(key)} is not for a {kind}; {fix}")
        value = options.parse(flag(key), partial(qos.parse_limit, key), text)
        changes[_KEYS_WITH_UNITS.get(key, key)] = value
    return changes


def _group_name(text: str) -> str:
    if name := options.parse("group", partial(qos.parse_limit, "group"), text):
        return str(name)
    raise PenstockError(f"group: `--group {text}` stands for no group; choose another name")


def _read(place: Place | None, names: Sequence[str], target: Target) -> Limits:
    in_force = Limits()
    if place == "disk":
        chosen = [disks.find(target, name) for name in names]
        in_force.disks = qos.of_disks(target, chosen or None)
    elif place in ("group", "pool"):
        prefix = qos.POOL_PREFIX if place == "pool" else ""
        groups = qos.of_groups(target, [prefix + name for name in names])
        in_force.groups = [group for group in groups if group["group"].startswith(prefix)]
    elif place == "host":
        limited = [name for name, _ in _servers(names, target)] if names else cgroups.names()
        in_force.host = [asdict(each) for each in map(cgroups.show, limited) if each]
    elif place:
        _read_guests(in_force, _guests(place, names))
    else:
        in_force = _read("host", [], target)
        states = fleet_state.load_all()
        if states:
            _read_guests(in_force, _guests("fleet", []))
        if processes.accepts_connections(target.rpc_socket) or not (states or in_force.host):
            seen = {each["disk"] for each in in_force.disks}
            in_force.disks += [e for e in qos.of_disks(target) if e["disk"] not in seen]
            in_force.groups = qos.of_groups(target)
    return in_force


def _read_guests(in_force: Limits, chosen: "list[Selection]") -> None:
    from penstock.fleets import limits

    in_force.guests = _in_guests(chosen, {})
    for each in chosen:
        if limits.has_target(each.state):
            found = qos.of_disks(Target(each.state.rpc_socket), each.disks())
            in_force.disks += [one for one in found if any(map(one.get, qos.DISK_KEYS))]


def _guests(place: Place, names: Sequence[str]) -> "list[Selection]":
    from penstock.fleets import limits

    return limits.vms(names) if place == "vm" else limits.whole_fleets(names)


def _in_guests(chosen: "list[Selection]", rates: Mapping[str, int | None]) -> list[Row]:
    from penstock.fleets import limits

    return [row for each in chosen for row in limits.change_in_guests(each, rates)]


def _disks(place: Place, names: Sequence[str], target: Target) -> list[tuple[Target, list[Disk]]]:
    if place == "disk":
        return [(target, [disks.find(target, name) for name in names])]
    return [(Target(each.state.rpc_socket), each.disks()) for each in _guests(place, names)]


def _servers(fleets: Sequence[str], target: Target) -> list[tuple[str, list[int]]]:
    if fleets:
        from penstock.fleets import limits

        return [limits.server(fleet_state.load(name)) for name in fleets]
    if not (pid := target.call("framework_get_reactors").get("pid")):
        raise PenstockError(f"{target.rpc_socket} is not a penstockd's; name its fleet instead")
    return [(cgroups.name_of(pid), [pid])]


def _confine(name: str, pids: list[int], changes: Mapping[str, Any]) -> None:
    if not pids:
        raise PenstockError(
            "that fleet's disks are served inside its QEMUs, so there is no process to limit"
        )
    before = cgroups.show(name)
    cpus = changes.get("cpus", before and before.cpus)
    percent = changes.get("cpu_limit", before and before.cpu_percent)
    if cpus or percent:
        cgroups.confine(name, pids, cpus, percent)
    if None in changes.values():
        # A setting can be lifted only by recreating the cgroup. The others were checked above.
        cgroups.release(name)
        if cpus or percent:
            cgroups.confine(name, pids, cpus, percent)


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
    "p99_us": ("p99", units.format_latency),
    "promise": ("Promise", itemgetter("state")),
    "throttled_ios": ("Requests held", _count),
    "disks": ("Disks", _listed),
    "cpus": ("Cores", _listed),
    "cpu_percent": ("CPU", "{:g}%".format),
    "throttled_s": ("Time held", "{:,.1f} s".format),
}


def _print_limits(limits: Limits | None) -> None:
    """Print the tables that have rows. None stands for limits that could not be read back."""
    output.print_result(limits, *(_tables(limits) if limits else ()))


def _tables(limits: Limits) -> Iterator[output.Table | str]:
    """A table for each place, without the columns that are empty, and each broken promise."""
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
    for name, row in tables["Disk"]:
        for problem in health.of_promise(name, row):
            yield from ("", f"{name} {problem.detail}; {problem.fix}.")


def _cells(row: Row, keys: list[str]) -> Row:
    cells = {_COLUMNS[key][0]: _COLUMNS[key][1](row[key]) if row[key] else None for key in keys}
    return cells or {"Limits": "none"}
