"""Writes a report's Method section: the hardware, versions and settings behind its figures."""

from collections.abc import Iterable

from penstock.results.models import Results
from penstock.util import units


def of(results: Results) -> dict[str, str]:
    """Describe a run's conditions, by heading."""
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
    plan, env = results.plan, results.environment
    fleet, load = plan.fleet, plan.load
    cap = f", held to {plan.target.cpu_limit:g}% of one" if plan.target.cpu_limit else ""
    steady = ", and written until steady" if load.precondition == "steady" else ""
    job = f"libaio, {'direct' if load.direct else 'buffered'}"
    return {
        "Target": f"On cores {_listed(env.target_cores)}{cap}, serving {_storage(results)}",
        "Guests": f"{_listed(sorted({case.vms for case in results.cases}))}, each with "
        f"{units.plural(fleet.vcpus, 'vCPU')}, {units.format_size(fleet.memory)} of memory and a "
        f"{units.format_size(fleet.disk_size)} disk; pinned to cores {_listed(env.guest_cores)}",
        "Load": f"One fio job in each guest ({load.job_file or job}), all started by one client: "
        f"{load.ramp} s of ramp, then {load.runtime} s measured. The disks were "
        f"{'' if load.precondition else 'not '}filled first{steady}.",
        "Limit": _limit(results),
    }


def _storage(results: Results) -> str:
    target = results.plan.target
    if target.bdev:
        return f"bdev {target.bdev}"
    if target.nvme:
        return f"the NVMe drive {target.nvme}"
    if target.backend in ("null", "malloc"):
        return f"a {target.backend} bdev"
    return f"{target.path or 'a scratch file'} through {target.backend}"


def _limit(results: Results) -> str:
    if not (limit := results.plan.limit):
        return ""
    cgroup = "cgroup v2 io.max" if results.plan.fleet.cgroup == "v2" else "cgroup v1 blkio"
    how = "in the target" if limit.where == "target" else f"by {cgroup} in its guest"
    return f"{limit} on each disk, {how}. Latency includes the wait that the limit imposes."


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))
