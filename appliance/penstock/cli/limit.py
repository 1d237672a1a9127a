"""`penstock limit set`, `show` and `clear`.

Guests need libvirt, which is slow to load, so `fleet_limits` is imported only for them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from penstock.cli import limit_tables, options, output
from penstock.cli.limit_tables import Shown
from penstock.errors import PenstockError
from penstock.host import cgroups
from penstock.specs import RATES
from penstock.storage import disks, limit_values, qos
from penstock.storage.disks import Disk
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import processes
from penstock.vm import fleet_state

if TYPE_CHECKING:
    from penstock.fleets.named_limits import Chosen

app = typer.Typer(help="Limits in a guest, in the target and on the host.", no_args_is_help=True)

Place = Literal["disk", "group", "pool", "vm", "fleet", "host"]
Side = Literal["guest", "target"]

_PLACE_HELP = "disk, group or pool in the target; a fleet's vm, or a whole fleet; or host."
Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="For host: a fleet, in place of --rpc-socket."),
]
Where = Annotated[Side | None, typer.Option(help="For vm and fleet [default: guest].")]


def _value(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


_DISK_KEYS = (*RATES, "burst", "group", "min_iops", "weight")
_GROUP_KEYS = (*RATES, "burst", "queue_depth")
_KEYS: dict[str, Sequence[str]] = {
    "disk": _DISK_KEYS,
    "group": _GROUP_KEYS,
    "pool": _GROUP_KEYS,
    "guest": RATES,
    "host": ("cpus", "cpu_limit"),
}


@app.command("set")
def set_(
    place: Annotated[Place, typer.Argument(metavar="PLACE", help=_PLACE_HELP)],
    names: Names = None,
    iops: Annotated[
        str | None, _value("N", "Reads and writes: together in the target, each in a guest.")
    ] = None,
    read_iops: Annotated[str | None, _value("N", "Such as 500 or 10k.")] = None,
    write_iops: Annotated[str | None, _value("N", "Such as 500 or 10k.")] = None,
    bandwidth: Annotated[str | None, _value("SIZE", "Bytes a second, counted like --iops.")] = None,
    read_bandwidth: Annotated[str | None, _value("SIZE", "Such as 200MiB.")] = None,
    write_bandwidth: Annotated[str | None, _value("SIZE", "Such as 200MiB.")] = None,
    burst: Annotated[str | None, _value("TIME", "Save unused allowance for so long: 2s.")] = None,
    group: Annotated[str | None, _value("NAME", "The group that a disk is in.")] = None,
    min_iops: Annotated[
        str | None, _value("N", "What a disk is sure of in its group or pool.")
    ] = None,
    weight: Annotated[str | None, _value("N", "Its share of the rest [default: 100].")] = None,
    queue_depth: Annotated[str | None, _value("N", "Requests in flight for a group.")] = None,
    cpus: Annotated[str | None, _value("CORES", "The host's cores, such as 0-3,8.")] = None,
    cpu_limit: Annotated[str | None, _value("PERCENT", "Of one of the host's cores.")] = None,
    where: Where = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Set limits, even under load, and print them as read back.

    A limit that is left out stays as it is. The value `none` lifts one.
    """
    flags = {
        "iops": iops,
        "read_iops": read_iops,
        "write_iops": write_iops,
        "bandwidth": bandwidth,
        "read_bandwidth": read_bandwidth,
        "write_bandwidth": write_bandwidth,
        "burst": burst,
        "group": group,
        "min_iops": min_iops,
        "weight": weight,
        "queue_depth": queue_depth,
        "cpus": cpus,
        "cpu_limit": cpu_limit,
    }
    kind, names, target = _kind(place, names, where), names or [], Target(rpc_socket)
    changes = _changes(kind, {key: text for key, text in flags.items() if text is not None})
    if kind == "guest":
        limit_tables.print_limits(Shown(guests=_in_guests(_guests(place, names), changes)))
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
    with output.reading_back():
        rows = [row for each in found for row in qos.of_disks(*each)]
        limit_tables.print_limits(Shown(disks=rows) if found else _look(place, names, target))


@app.command()
def show(
    place: Annotated[Place | None, typer.Argument(metavar="[PLACE]", help=_PLACE_HELP)] = None,
    names: Names = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
    json: options.Json = False,
) -> None:
    """Show the limits in force: those of one place, or all."""
    shown = _look(place, names or [], Target(rpc_socket))
    if json:
        output.print_json(shown)
    else:
        limit_tables.print_limits(shown)


@app.command()
def clear(
    place: Annotated[Place, typer.Argument(metavar="PLACE", help=_PLACE_HELP)],
    names: Names = None,
    where: Where = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Lift all limits of a place. A group's disks keep their own, and a disk keeps its pool's."""
    kind, names, target = _kind(place, names, where), names or [], Target(rpc_socket)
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
        for group in _look(place, names, target).groups:
            qos.delete_group(target, group["group"])
    side = {"guest": "in the guest", "host": "on the host"}.get(kind, "in the target")
    print(f"{', '.join(names) or 'The target'}: the limits {side} are lifted.")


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
        try:
            changes["burst_ms" if key == "burst" else key] = limit_values.parse(key, text)
        except ValueError as error:
            raise PenstockError(f"{flag(key)}: {error}") from error
    return changes


def _group_name(text: str) -> str:
    try:
        if name := limit_values.parse("group", text):
            return str(name)
    except ValueError as error:
        raise PenstockError(f"group: {error}") from error
    raise PenstockError(f"group: `--group {text}` stands for no group; choose another name")


def _look(place: Place | None, names: Sequence[str], target: Target) -> Shown:
    shown = Shown()
    if place == "disk":
        chosen = [disks.find(target, name) for name in names]
        shown.disks = qos.of_disks(target, chosen or None)
    elif place in ("group", "pool"):
        prefix = qos.POOL_PREFIX if place == "pool" else ""
        groups = qos.of_groups(target, [prefix + name for name in names])
        shown.groups = [group for group in groups if group["group"].startswith(prefix)]
    elif place == "host":
        limited = [name for name, _ in _servers(names, target)] if names else cgroups.names()
        shown.host = [asdict(each) for each in map(cgroups.show, limited) if each]
    elif place:
        _look_at_guests(shown, _guests(place, names))
    else:
        shown = _look("host", [], target)
        states = fleet_state.load_all()
        if states:
            _look_at_guests(shown, _guests("fleet", []))
        if processes.accepts_connections(target.rpc_socket) or not (states or shown.host):
            seen = {each["disk"] for each in shown.disks}
            shown.disks += [e for e in qos.of_disks(target) if e["disk"] not in seen]
            shown.groups = qos.of_groups(target)
    return shown


def _look_at_guests(shown: Shown, chosen: "list[Chosen]") -> None:
    from penstock.fleets import limits

    shown.guests = _in_guests(chosen, {})
    for each in chosen:
        if limits.has_target(each.state):
            found = qos.of_disks(Target(each.state.rpc_socket), each.disks())
            shown.disks += [one for one in found if any(map(one.get, qos.DISK_KEYS))]


def _guests(place: Place, names: Sequence[str]) -> "list[Chosen]":
    from penstock.fleets import named_limits

    return named_limits.vms(names) if place == "vm" else named_limits.whole_fleets(names)


def _in_guests(chosen: "list[Chosen]", rates: Mapping[str, int | None]) -> list[dict[str, Any]]:
    from penstock.fleets import named_limits

    return [row for each in chosen for row in named_limits.change_in_guests(each, rates)]


def _disks(place: Place, names: Sequence[str], target: Target) -> list[tuple[Target, list[Disk]]]:
    if place == "disk":
        return [(target, [disks.find(target, name) for name in names])]
    return [(Target(each.state.rpc_socket), each.disks()) for each in _guests(place, names)]


def _servers(fleets: Sequence[str], target: Target) -> list[tuple[str, list[int]]]:
    if fleets:
        from penstock.fleets import named_limits

        return [named_limits.server(fleet_state.load(name)) for name in fleets]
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
        # A setting is lifted by starting anew, now that the others are known to be good.
        cgroups.release(name)
        if cpus or percent:
            cgroups.confine(name, pids, cpus, percent)
