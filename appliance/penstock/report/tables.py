"""Puts a run into words: the tables of its figures, and the conditions in its Method section."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from penstock import points
from penstock.points import Point
from penstock.results.models import GuestCase, Results, Sample
from penstock.specs import LimitSpec, VhostPlan
from penstock.util import histograms, units

DROPPED = "dropped out"

_FILLING = {
    False: "The disks were not filled first.",
    "auto": "Each disk that is read was filled first.",
    True: "The disks were filled first.",
    "steady": "The disks were filled first, and written until steady.",
}


@dataclass(frozen=True)
class Table:
    """Text for the terminal and the HTML page. Two columns of names come before the figures."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def figure(value: float | None) -> str:
    """Format with at least three significant digits. A figure that was not measured is blank."""
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def percent(value: float | None) -> str:
    """Format a change or a deviation, with its sign."""
    return "" if value is None else f"{value:+z.1f}%"


def tabulate(title: str, rows: Sequence[dict[str, str]]) -> Table:
    """Make a table from rows of cells by column. A column that is always empty is left out."""
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    return Table(title, columns, [[row[column] for column in columns] for row in rows])


def limits_differ(every: Sequence[Point]) -> bool:
    """Whether a table of these points needs a column for the limit to tell them apart."""
    by_tenant = points.group_by(every, lambda point: point.setup.tenant).values()
    return any(len({point.setup.limit for point in own}) > 1 for own in by_tenant)


def setup_cells(point: Point, *, with_limit: bool = False) -> dict[str, str]:
    """The columns that say which case a row is."""
    setup = point.setup
    return {
        "Tenant": setup.tenant,
        "Stack" if point.guest_cases else "Engine": points.short_stack(setup.stack),
        "Load": f"{setup.pattern}, {units.format_size(setup.block_size)}",
        "Depth": str(setup.depth),
        "Cores": str(setup.cores),
        f"{point.noun[0].upper()}{point.noun[1:]}s": str(setup.disks),
        "Limit": (setup.limit or "none") if with_limit else "",
        "Beside": setup.beside,
    }


def overview(every: Sequence[Point]) -> Table:
    """Make the table with one row for each point."""
    with_limit = limits_differ(every)
    rows = [setup_cells(point, with_limit=with_limit) | _figure_cells(point) for point in every]
    return tabulate("All cases", rows)


def _figure_cells(point: Point) -> dict[str, str]:
    spread = ""
    if (ends := point.iops_range) and (mean := point.iops):
        spread = f"{100 * (ends[1] - ends[0]) / mean:.1f}% of {len(point.completed)}"
    return {
        "IOPS": figure(point.iops),
        "Spread": spread,
        "Dropped out": units.plural(len(point.dropped), "VM") if point.dropped else "",
        "Worst VM": percent(point.worst_deviation_percent),
        "Mean µs": figure(point.mean_us),
        **{
            f"p{each:g} µs": figure(point.percentile_us(each))
            if histograms.can_tell(point.histogram, each)
            else ""
            for each in (50, 90, 99, 99.99)
        },
        "Host CPU": figure(point.host_cpu),
        "Target CPU": figure(point.target_cpu),
        "IOPS a core": figure(point.iops_per_core),
        "MiB/s": figure((point.bytes_per_s or 0) / units.MIB) if point.noun == "connection" else "",
    }


def costs(every: Sequence[Point]) -> Table:
    """Make the table of the points whose CPU time per request was measured."""
    fields = {"Submit ns": "submit_ns", "Complete ns": "complete_ns", "In all ns": "cpu_ns"}
    rows = []
    for point in every:
        cells = {column: figure(point.cost_ns(field)) for column, field in fields.items()}
        if any(cells.values()):
            rows.append(setup_cells(point) | cells)
    return tabulate("CPU time of one request", rows)


def by_vm(point: Point, case: GuestCase) -> Table:
    """Make the table of one repeat, with a row for each direction of each VM."""
    repeat = f"; repeat {case.repeat} of {len(point.repeats)}" if len(point.repeats) > 1 else ""
    controls = {sample.vm: sample for sample in case.control or []}
    rows = [row for each in case.samples for row in _vm_rows(case, each, controls.get(each.vm))]
    return tabulate(points.describe(point) + repeat, rows)


def _vm_rows(case: GuestCase, sample: Sample, control: Sample | None) -> list[dict[str, str]]:
    """A limit on both directions together is shown in the guest's first row."""
    rate = case.binding_rate(sample)
    limit = ""
    if rate:
        in_iops = rate.unit == "IOPS"
        limit = f"{rate.allowed:,}" if in_iops else f"{units.format_size(rate.allowed)}/s"
    directions = sample.directions
    judged = next((each for each in directions if rate and each in rate.directions), None)
    # A cgroup's plain `iops` applies to each direction, so every row shows it.
    plain = case.limit and case.limit.where == "guest" and case.limit.rates().keys() == {"iops"}
    rows = []
    for direction in directions or ["read"]:
        flow, free = getattr(sample, direction), getattr(control, direction, None)
        unlimited = f"{free.iops:,.0f}" if free else ""
        rows.append(
            {
                "VM": f"{sample.vm} {direction}" if len(directions) > 1 else sample.vm,
                "Stack": sample.stack,
                "Host": sample.host or "",
                "IOPS": f"{flow.iops:,.0f}" if flow else DROPPED,
                "Limit": limit if plain or direction == judged else "",
                "Off by": percent(rate.deviation_percent) if rate and direction == judged else "",
                "Unlimited": DROPPED if control and control.dropped else unlimited,
                "Mean µs": f"{flow.mean_us:,.0f}" if flow else "",
                "p99 µs": f"{flow.p99_us:,.0f}" if flow else "",
            }
        )
    return rows


def worst_repeats(every: Sequence[Point]) -> list[tuple[Point, GuestCase]]:
    """Pick each point's repeats to show VM by VM: those with a drop-out, or else the worst."""

    def badness(case: GuestCase) -> tuple[float, float]:
        return max(map(abs, points.deviations(case)), default=0), -case.iops

    return [
        (point, case)
        for point in every
        for case in [each for each in point.guest_cases if each.dropped]
        or sorted(point.guest_cases, key=badness)[-1:]
    ]


def conditions(results: Results) -> dict[str, str]:
    """The hardware, versions and settings behind a run's figures, by heading."""
    env = results.environment
    lines = {
        **(_of_hosts(results) if env.hosts else {"Host": env.hardware()}),
        "Acceleration": env.summary() if env.accel else "",
        "Fabric": env.fabric or "",
        **(_of_guests(results) if results.cases else {}),
        **results.method,
        "Scaled down": "\n".join(results.scale),
        "Overridden": "\n".join(results.overrides),
        "Versions": "; ".join(
            version if version.startswith(name) else f"{name} {version}"
            for name, version in env.versions.items()
        ),
    }
    return {heading: line for heading, line in lines.items() if line}


def _of_hosts(results: Results) -> dict[str, str]:
    lines = {}
    for name, env in results.environment.hosts.items():
        samples = (sample for case in results.cases for sample in case.samples)
        vms = dict.fromkeys(sample.vm for sample in samples if sample.host == name)
        lines[f"Host {name}"] = f"{env.hardware()}. {env.summary()} It ran {', '.join(vms)}."
    return lines


def _of_guests(results: Results) -> dict[str, str]:
    plan = results.plan
    return {
        **({} if plan.fleet.domains else _of_fleet(results)),
        "Load": _load(plan, is_filled=not results.unfilled),
        "Not filled, to keep their data": ", ".join(results.unfilled),
        "Limit": _limits(plan, plan.limits()) if not plan.tenant else "",
        **{
            f"Tenant {each.name}": f"{units.plural(each.vms, 'VM')}. "
            + (_limits(plan, list(filter(None, plan.limits_of(each)))) or "No limit.")
            for each in plan.tenant
        },
        **{
            f"Group {each.name}": f"Its disks{' on a host' * bool(plan.hosts)} share {each}."
            for each in plan.group
        },
    }


def _of_fleet(results: Results) -> dict[str, str]:
    plan, env, fleet = results.plan, results.environment, results.plan.fleet
    cap = f", held to {plan.target.cpu_limit:g}% of one" if plan.target.cpu_limit else ""
    counts = {sum(each.vms for each in plan.tenant) or case.vms for case in results.cases}
    return {
        "Target": f"On cores {_listed(env.target_cores)}{cap}, serving {_storage(results)}",
        "Guests": f"{_listed(sorted(counts))}, each with "
        f"{units.plural(fleet.vcpus, 'vCPU')}, {units.format_size(fleet.memory)} of memory and a "
        f"{units.format_size(fleet.disk_size)} disk; pinned to cores {_listed(env.guest_cores)}",
        "Image": str(fleet.image or ""),
    }


def _load(plan: VhostPlan, *, is_filled: bool) -> str:
    load = plan.load
    jobs = dict.fromkeys(
        str(own.job_file or f"libaio, {'direct' if own.direct else 'buffered'}")
        for own in (tenant.load.over(load) for tenant in plan.tenants())
    )
    sentences = [
        f"fio ran in each guest ({'; '.join(jobs)}), started in all at once: "
        f"{load.ramp} s of ramp, then {load.runtime} s measured."
    ]
    if is_filled and plan.target.backend != "null" and not plan.fleet.domains:
        sentences.append(_FILLING[load.precondition])
    if last_s := max(tenant.start for tenant in plan.tenants()):
        sentences.append(
            f"IOPS and CPU are those after {last_s} s, when all tenants ran. Latency is over "
            "all of a tenant's requests."
        )
    return " ".join(sentences)


def _storage(results: Results) -> str:
    target = results.plan.target
    names, many = ", ".join(target.drives), "s" * (len(target.drives) > 1)
    if target.bdev:
        return f"bdev{many} {names}"
    if target.nvme:
        return f"the NVMe drive{many} {names}"
    if target.backend in ("null", "malloc"):
        return f"a {target.backend} bdev"
    return f"{names or 'a scratch file'} through {target.backend}"


def _limits(plan: VhostPlan, limits: Sequence[LimitSpec]) -> str:
    if not limits:
        return ""
    cgroup = "cgroup v2 io.max" if plan.fleet.cgroup == "v2" else "cgroup v1 blkio"
    cgroup = "a cgroup" if plan.fleet.domains else cgroup
    ways = {"target": "in the target", "guest": f"by {cgroup} in its guest"}
    what = "; then ".join(dict.fromkeys(map(str, limits)))
    how = " or ".join(dict.fromkeys(ways[limit.where] for limit in limits))
    return f"On each disk, {how}: {what}. Latency includes the wait that the limit imposes."


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
