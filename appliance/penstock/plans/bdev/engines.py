"""Puts one load on some drives, with `penstock-perf` or with fio, and reads the figures.

Each core gets one thread, and the drives are dealt out to them. A failed request is an error.
"""

import math
import os
import select
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.host.workspace import Workspace
from penstock.load import commands, cpu_use, fio
from penstock.plans.bdev.devices import Device
from penstock.plans.bdev.specs import Engine, LoadSpec, Point, is_in_memory, writes
from penstock.results import BdevCase, CpuUse
from penstock.storage import preconditioning
from penstock.util import histograms, processes
from penstock.util.daemons import Daemon

_SLACK_S = 120
_SAMPLE_S = 0.2
_CLOCK_MARGIN = 1.05
_URING_OPTIONS = {"fixedbufs": "fixedbufs", "sqpoll": "sqthread_poll", "iopoll": "hipri"}
# Fresh data for every write, or a drive that compresses or deduplicates would stay empty.
_PRECONDITION: fio.Options = {"refill_buffers": 1, "randrepeat": 0}


def measure(
    point: Point, load: LoadSpec, devices: Sequence[Device], workspace: Workspace
) -> BdevCase:
    """Run one case once."""
    engine = _perf if point.engine in ("bdev", "nvme") else run_fio
    try:
        figures = engine(point, load, devices, workspace)
    except PenstockError as error:
        raise PenstockError(f"{point}: {error}") from error
    return BdevCase(**asdict(point), block_size=load.block_size, **figures)


def fill(devices: Sequence[Device], workspace: Workspace) -> None:
    """Write all drives from end to end, twice."""
    _precondition(devices, workspace, {"rw": "write", "bs": "128k", "loops": 2})


def settle(devices: Sequence[Device], workspace: Workspace, limit_s: int) -> bool:
    """Write at random until IOPS are steady, or the time is up. Returns whether they were."""
    options: fio.Options = {
        "rw": "randwrite",
        "bs": "4k",
        "norandommap": 1,
        "time_based": 1,
        "runtime": limit_s,
        "steadystate": f"iops:{preconditioning.STEADY_TOLERANCE}",
        "steadystate_duration": preconditioning.STEADY_WINDOW_S,
    }
    reports = _precondition(devices, workspace, options)
    return all(report["steadystate"]["attained"] for report in reports)


def cpu_shares(cpu_ns: float, submit_ns: float, complete_ns: float) -> dict[str, float]:
    """Times read from the clock, or nothing if they exceed the CPU time: the thread had to wait."""
    fits = complete_ns >= 0 and submit_ns + complete_ns <= cpu_ns * _CLOCK_MARGIN
    return {"submit_ns": submit_ns, "complete_ns": complete_ns} if fits else {}


def _precondition(devices: Sequence[Device], workspace: Workspace, options: fio.Options) -> Any:
    engine: Engine = "fio-bdev" if devices[0].nvme else "libaio"
    shared = {**_fio_engine(engine, devices, workspace, writing=True), **_PRECONDITION, **options}
    jobs = [{**shared, "filename": device.bdev, "iodepth": 32} for device in devices]
    output, _ = run(_fio_command(jobs, workspace, writing=True), workspace)
    return commands.report_in(output)["jobs"]


def _perf(
    point: Point, load: LoadSpec, devices: Sequence[Device], workspace: Workspace
) -> dict[str, Any]:
    if point.engine == "nvme":
        command = commands.perf_on_drives([device.transport for device in devices])
    else:
        command = commands.perf_on_bdevs(_config(devices, workspace, writing=writes(point.pattern)))
    return run_perf(command, point, load, workspace, hugepages=has_hardware(devices))


def run_perf(
    start: commands.Command, point: Point, load: LoadSpec, workspace: Workspace, *, hugepages: bool
) -> dict[str, Any]:
    """The figures of `penstock-perf`, given the start of its command, which names the drives."""
    cores = facts.choose_target_cores(point.cores)
    command = start + commands.perf_load(point.pattern, load.block_size, point.queue_depth, cores)
    command += ["-t", str(load.runtime), "--ramp", str(load.ramp), "--histogram"]
    if point.pattern in ("rw", "randrw"):
        command += ["-M", str(load.read_percent)]
    if writes(point.pattern):
        command.append("--force")  # They were checked before the first write.
    if not hugepages:
        command.append("--no-huge")
    output, cpu = run(command, workspace, load)
    report = commands.report_in(output)
    total, spent = report["total"], report["cpu_ns"]
    histogram: Counter[int] = Counter()
    for bucket in total["histogram"]:
        histogram[math.ceil(bucket["up_to_us"] * 1000)] += bucket["ios"]
    return {
        "iops": total["iops"],
        "bytes_per_s": total["iops"] * load.block_size,
        "mean_us": total["latency_us"]["mean"],
        "histogram": histogram,
        **cpu_shares(spent["total"], spent["submit"], spent["complete"]),
        "cpu_ns": spent["total"],
        "cpu": cpu,
    }


def run_fio(
    point: Point, load: LoadSpec, devices: Sequence[Device], workspace: Workspace
) -> dict[str, Any]:
    """The figures of one of fio's engines."""
    writing = writes(point.pattern)
    shared: fio.Options = {
        **_fio_engine(point.engine, devices, workspace, writing=writing),
        "rw": point.pattern,
        "rwmixread": load.read_percent,
        "bs": load.block_size,
        "norandommap": 1,
        # fio's default generator repeats too soon to cover a large drive.
        "random_generator": "tausworthe64",
        "time_based": 1,
        "ramp_time": load.ramp,
        "runtime": load.runtime,
        "lat_percentiles": 1,
        "group_reporting": 1,
    }
    spare = facts.usable_cores()[point.cores :]
    jobs = []
    for index, core in enumerate(facts.choose_target_cores(point.cores)):
        own = [device.bdev for device in devices[index :: point.cores]]
        job: dict[str, str | int] = {
            "filename": ":".join(own),
            "iodepth": point.queue_depth * len(own),
        }
        if "sqpoll" in point.engine and index < len(spare):
            job["sqthread_poll_cpu"] = spare[index]
        jobs.append({**shared, "cpus_allowed": core, **job})
    output, cpu = run(_fio_command(jobs, workspace, writing=writing), workspace, load)
    [total] = commands.report_in(output)["jobs"]
    flows = [flow for flow in fio.flows_of(total) if flow]
    if not (iops := sum(flow.iops for flow in flows)):
        raise PenstockError("fio completed no request; raise load.runtime")
    ios = sum(flow.ios for flow in flows)
    cpu_ns = cpu.target_cores * 1e9 / iops if cpu.target_cores else None
    figures = {
        "iops": iops,
        "bytes_per_s": sum(flow.bytes_per_s for flow in flows),
        "mean_us": sum(flow.mean_us * flow.ios for flow in flows) / ios,
        "histogram": histograms.merge(flow.histogram for flow in flows),
        "cpu_ns": cpu_ns,
        "cpu": cpu,
    }
    # The other engines submit outside the call that fio times.
    if point.engine != "fio-bdev" and "sqpoll" not in point.engine:
        sides = (total["read"], total["write"])
        submit_ns = sum(side["slat_ns"]["mean"] * side["total_ios"] for side in sides) / ios
        figures |= cpu_shares(cpu_ns or 0, submit_ns, (cpu_ns or 0) - submit_ns)
    return figures


def _fio_engine(
    engine: Engine, devices: Sequence[Device], workspace: Workspace, *, writing: bool
) -> fio.Options:
    """An engine's own options must follow `ioengine`."""
    common: fio.Options = {"thread": 1, "direct": 1, "allow_file_create": 0}
    if engine != "fio-bdev":
        name, *features = engine.split("+")
        return {**common, "ioengine": name, **{_URING_OPTIONS[each]: 1 for each in features}}
    link = workspace.folder / commands.ENGINE_NAME
    if not link.exists():
        link.symlink_to(commands.find_fio_engine())
    return {
        **common,
        "ioengine": f"./{link.name}",
        "penstock_config": _config(devices, workspace, writing=writing).name,
        "penstock_force": int(writing),
        "penstock_no_huge": int(not has_hardware(devices)),
    }


def _fio_command(
    jobs: Sequence[fio.Options], workspace: Workspace, *, writing: bool
) -> commands.Command:
    file = workspace.folder / "job.fio"
    file.write_text("".join(fio.job_file(f"job{index}", job) for index, job in enumerate(jobs)))
    guard = [] if writing else ["--readonly"]
    return [processes.require_program("fio"), "--output-format=json+", *guard, file.name]


def _config(devices: Sequence[Device], workspace: Workspace, *, writing: bool) -> Path:
    calls: list[commands.Call] = []
    for device in devices:
        if device.path:
            where = {"name": device.bdev, "filename": str(device.path), "readonly": not writing}
            calls.append(("bdev_uring_create", where))
        else:
            controller = device.bdev.rpartition("n")[0]
            calls.append(commands.attach_call(controller, device.transport))
    return commands.write_config(workspace.folder, calls)


def has_hardware(devices: Sequence[Device]) -> bool:
    """Whether any is a real drive that is bound to VFIO."""
    return any(device.nvme and not is_in_memory(device.nvme) for device in devices)


def run(
    command: commands.Command,
    workspace: Workspace,
    load: LoadSpec | None = None,
    *,
    env: Mapping[str, str] | None = None,
) -> tuple[str, CpuUse]:
    """Its output, and the CPU time of all its threads, among them the kernel's for io_uring."""
    name, log = Path(command[0]).name, workspace.folder / "output.log"
    ramp_s, runtime_s = (load.ramp, load.runtime) if load else (0, math.inf)
    deadline = time.monotonic() + ramp_s + runtime_s + _SLACK_S
    log.unlink(missing_ok=True)
    # The first reading comes before the child starts and the last before it is reaped, so they
    # hold all its time even if we get no turn in between.
    started: list[Daemon] = []
    sampler = cpu_use.Sampler(
        lambda: sum(each.cpu_s() for each in started), ramp_s=ramp_s, runtime_s=runtime_s
    )
    with (
        processes.background(command, log, env=env, cwd=workspace.folder) as child,
        os.fdopen(os.pidfd_open(child.pid), "rb", buffering=0) as ending,
    ):
        workspace.adopt(child.pid)
        started.append(Daemon.of(child.pid))
        while not select.select([ending], [], [], _SAMPLE_S)[0]:
            if time.monotonic() > deadline:
                raise PenstockError(f"{name} did not finish:\n{processes.tail_of_file(log)}")
            sampler.sample()
        cpu = sampler.use()
    output = log.read_text(errors="replace")
    if child.returncode:
        messages = output.partition("{\n")[0] + output.rpartition("\n}")[2] * ("\n}" in output)
        raise PenstockError(
            f"{name} failed with status {child.returncode}:\n{processes.tail(messages)}"
        )
    return output, cpu
