"""Runs a plan: fleet up, limits on, fio, limits off for the control, fleet down.

It returns figures for every guest in every case, or fails.
"""

import itertools
import platform
from collections.abc import Sequence
from datetime import datetime
from importlib import metadata
from pathlib import Path

from penstock import cgroups, disks, fio, fleets, host, hypervisor
from penstock.fleets import Fleet
from penstock.progress import Progress, silent
from penstock.results import Case, Environment, Results, Sample
from penstock.specs import Pattern, Plan

_FIO_SLACK_S = 120


def run(
    plan: Plan, *, uri: str | None = None, force: bool = False, progress: Progress = silent
) -> Results:
    """Run a plan on a fleet of its own, named after it."""
    started = datetime.now().astimezone().replace(microsecond=0)
    with fleets.running_fleet(
        plan.name, plan.fleet, plan.target, uri=uri, force=force, progress=progress
    ) as fleet:
        progress("Starting the fio servers")
        environment = _environment(fleet, plan.fleet.emulator)
        servers = [
            fio.start_server(guest, member.fio_port, member.serial)
            for guest, member in zip(fleet.guests, fleet.state.members, strict=True)
        ]
        if plan.load.precondition:
            progress("Filling the disks")
            fio.run(servers, fio.FILL_OPTIONS, watch=fleet.check_alive)
        cases = [
            _run_case(plan, fleet, servers, pattern, depth, progress)
            for pattern, depth in itertools.product(plan.load.pattern, plan.load.queue_depth)
        ]
    return Results(started=started, plan=plan, environment=environment, cases=cases)


def _run_case(
    plan: Plan,
    fleet: Fleet,
    servers: Sequence[fio.Server],
    pattern: Pattern,
    queue_depth: int,
    progress: Progress,
) -> Case:
    options = fio.load_options(plan.load, pattern, queue_depth)
    duration_s = plan.load.ramp + plan.load.runtime

    def measure(limit_iops: int | None) -> list[Sample]:
        limit = f"limited to {limit_iops:,} IOPS" if limit_iops else "without a limit"
        progress(f"Running {pattern} at depth {queue_depth} for {duration_s} s, {limit}")
        for server in servers:
            cgroups.set_iops_limit(server.guest, server.disk, limit_iops)
        before = _target_ios(fleet)
        reports = fio.run(
            servers, options, timeout_s=duration_s + _FIO_SLACK_S, watch=fleet.check_alive
        )
        after = _target_ios(fleet)
        return [
            Sample(
                vm=member.name,
                stack=member.stack,
                read=read,
                write=write,
                target_ios=after[member.disk] - before[member.disk],
            )
            for member, (read, write) in zip(
                fleet.state.members, map(fio.flows_of, reports), strict=True
            )
        ]

    limit_iops = plan.limit.iops if plan.limit else None
    return Case(
        pattern=pattern,
        queue_depth=queue_depth,
        block_size=plan.load.block_size,
        limit_iops=limit_iops,
        samples=measure(limit_iops),
        control=measure(None) if plan.limit and plan.limit.control else None,
    )


def _target_ios(fleet: Fleet) -> dict[str, int]:
    """Reads and writes so far, by disk."""
    counts = {
        bdev["name"]: bdev["num_read_ops"] + bdev["num_write_ops"]
        for bdev in fleet.target.call("bdev_get_iostat")["bdevs"]
    }
    return {disk.name: counts.get(disk.bdev, 0) for disk in disks.list_disks(fleet.target)}


def _environment(fleet: Fleet, emulator: Path | None) -> Environment:
    state = fleet.state
    default_qemu = hypervisor.format_version(fleet.connection.getVersion())
    return Environment(
        cpu=host.cpu_model(),
        cores=len(host.usable_cores()),
        kernel=platform.release(),
        accel=state.accel,
        memory_backing="hugepages" if state.hugepages else "memfd",
        target_cores=state.target_cores,
        guest_cores=sorted({cpu for member in state.members for cpu in member.cpus}),
        versions={
            "penstock": metadata.version("penstock"),
            "target": fleet.target.version(),
            "QEMU": str(hypervisor.qemu_of(fleet.connection, emulator))
            if emulator
            else default_qemu,
            "libvirt": hypervisor.format_version(fleet.connection.getLibVersion()),
            "fio": fio.check_version(fleet.guests[0]).removeprefix("fio-"),
            "guest kernel": fleet.guests[0].run("uname", "-r").strip(),
        },
    )
