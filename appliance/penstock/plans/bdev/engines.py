"""Loads drives on this host with `penstock-perf` or fio, and reads the figures.

Each core gets one thread, and the threads take the drives in turn. A failed request is an error.
"""

import math
import os
import select
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.host.workspace import Workspace
from penstock.load import cpu_use, fio_jobs, perf
from penstock.load.fio_jobs import Options
from penstock.load.perf import Command, Workload
from penstock.plans.bdev.devices import Device, has_hardware
from penstock.plans.bdev.specs import Engine
from penstock.results.models import CpuUse, Totals
from penstock.specs import writes
from penstock.util import processes, waiting
from penstock.util.daemons import Daemon

_SLACK_S = 120
_SAMPLE_S = 0.2
_CLOCK_MARGIN = 1.05
_URING_OPTIONS = {"fixedbufs": "fixedbufs", "sqpoll": "sqthread_poll", "iopoll": "hipri"}


def measure(
    engine: Engine, workload: Workload, devices: Sequence[Device], workspace: Workspace
) -> Totals:
    if engine == "nvme":
        target = perf.on_drives(device.transport for device in devices)
    elif engine == "bdev":
        target = perf.on_bdevs(_config(devices, workspace, writing=writes(workload.pattern)))
    else:
        return _run_fio(engine, workload, devices, workspace)
    return run_perf(target, workload, workspace, hugepages=has_hardware(devices))


def run_perf(
    target: Command, workload: Workload, workspace: Workspace, *, hugepages: bool
) -> Totals:
    """Run `penstock-perf` on what one of the `perf.on_*` functions names."""
    flags = ["--histogram"] if hugepages else ["--histogram", "--no-huge"]
    if writes(workload.pattern):
        flags.append("--force")  # The drives were checked for data before the run's first write.
    output, cpu = run(perf.command(target, workload, *flags), workspace, workload)
    report = perf.find_report(output)
    total, spent_ns = report["total"], report["cpu_ns"]
    buckets = ((bucket["up_to_us"], bucket["ios"]) for bucket in total["histogram"])
    totals = perf.totals(total["iops"], total["latency_us"]["mean"], workload.block_size, buckets)
    totals.cpu, totals.cpu_ns = cpu, spent_ns["total"]
    split_cpu_time(totals, spent_ns["submit"], spent_ns["complete"])
    return totals


def split_cpu_time(totals: Totals, submit_ns: float, complete_ns: float) -> None:
    """Record two wall-clock times, unless they exceed the CPU time because the thread waited."""
    if complete_ns >= 0 and submit_ns + complete_ns <= (totals.cpu_ns or 0) * _CLOCK_MARGIN:
        totals.submit_ns, totals.complete_ns = submit_ns, complete_ns


def _run_fio(
    engine: Engine, workload: Workload, devices: Sequence[Device], workspace: Workspace
) -> Totals:
    writing, threads = writes(workload.pattern), len(workload.cores)
    shared = {
        **_fio_engine(engine, devices, workspace, writing=writing),
        **fio_jobs.timed(workload),
    }
    shared |= {**fio_jobs.LARGE_DRIVE, "group_reporting": 1}
    spare_cores, jobs = facts.usable_cores()[threads:], []
    for index, core in enumerate(workload.cores):
        names = [device.bdev for device in devices[index::threads]]
        job: dict[str, str | int] = shared | {"cpus_allowed": core, "filename": ":".join(names)}
        job["iodepth"] = workload.queue_depth * len(names)
        if "sqpoll" in engine and index < len(spare_cores):
            job["sqthread_poll_cpu"] = spare_cores[index]
        jobs.append(job)
    output, cpu = run(_fio_command(jobs, workspace, writing=writing), workspace, workload)
    [report] = perf.find_report(output)["jobs"]
    directions = (report["read"], report["write"])
    totals = Totals.of([flow for flow in map(fio_jobs.read_flow, directions) if flow], cpu)
    if not totals.iops:
        raise PenstockError("fio completed no request; raise load.runtime")
    totals.cpu_ns = cpu.target_cores * 1e9 / totals.iops if cpu.target_cores else None
    # Our engine and SQPOLL submit outside the call that fio times.
    if engine != "fio-bdev" and "sqpoll" not in engine:
        ios = sum(each["total_ios"] for each in directions)
        submit_ns = sum(each["slat_ns"]["mean"] * each["total_ios"] for each in directions) / ios
        split_cpu_time(totals, submit_ns, (totals.cpu_ns or 0) - submit_ns)
    return totals


def run_on_each(devices: Sequence[Device], options: Options, workspace: Workspace) -> list[Any]:
    """Run one fio job on each of these drives, all at once. Returns fio's report of each."""
    reports, writing = [], writes(options["rw"])
    # The drives of VFIO and those of the kernel need different engines.
    for on_nvme in (True, False):
        if group := [device for device in devices if bool(device.nvme) == on_nvme]:
            engine: Engine = "fio-bdev" if on_nvme else "libaio"
            shared = {**_fio_engine(engine, group, workspace, writing=writing), **options}
            jobs = [{**shared, "filename": device.bdev} for device in group]
            output, _ = run(_fio_command(jobs, workspace, writing=writing), workspace)
            reports += perf.find_report(output)["jobs"]
    return reports


def _fio_engine(
    engine: Engine, devices: Sequence[Device], workspace: Workspace, *, writing: bool
) -> Options:
    """The options that choose an engine. fio needs an engine's own options after `ioengine`."""
    common: Options = {"thread": 1, "direct": 1, "allow_file_create": 0}
    if engine != "fio-bdev":
        name, *features = engine.split("+")
        return {**common, "ioengine": name, **{_URING_OPTIONS[each]: 1 for each in features}}
    link = workspace.folder / fio_jobs.ENGINE_NAME
    if not link.exists():
        link.symlink_to(fio_jobs.find_engine())
    return {
        **common,
        "ioengine": f"./{link.name}",
        "penstock_config": _config(devices, workspace, writing=writing).name,
        "penstock_force": int(writing),
        "penstock_no_huge": int(not has_hardware(devices)),
    }


def _fio_command(jobs: Sequence[Options], workspace: Workspace, *, writing: bool) -> Command:
    file = workspace.folder / "job.fio"
    file.write_text("".join(fio_jobs.job_file(f"job{n}", job) for n, job in enumerate(jobs)))
    return fio_jobs.command(*([] if writing else ["--readonly"]), file.name)


def _config(devices: Sequence[Device], workspace: Workspace, *, writing: bool) -> Path:
    calls: list[perf.RpcCall] = []
    for device in devices:
        file = {"name": device.bdev, "filename": str(device.path), "readonly": not writing}
        calls.append(("bdev_uring_create", file) if device.path else device.attach_call())
    return perf.write_config(workspace.folder, calls)


def run(
    command: Command,
    workspace: Workspace,
    workload: Workload | None = None,
    *,
    env: Mapping[str, str] | None = None,
) -> tuple[str, CpuUse]:
    """Run a load generator. Returns its output, and the CPU use of all its threads.

    Those include the kernel's io_uring threads. Without a workload there is no time limit.
    """
    name, log = Path(command[0]).name, workspace.folder / "output.log"
    ramp_s, runtime_s = (workload.ramp_s, workload.runtime_s) if workload else (0, math.inf)
    log.unlink(missing_ok=True)
    # The first reading comes before the child starts and the last before it is reaped. So they
    # cover all its CPU time, even if this process is not scheduled in between.
    started: list[Daemon] = []
    sampler = cpu_use.Sampler(
        lambda: sum(each.cpu_s() for each in started), ramp_s=ramp_s, runtime_s=runtime_s
    )
    with (
        processes.background(command, log, env=env, cwd=workspace.folder) as child,
        os.fdopen(os.pidfd_open(child.pid), "rb", buffering=0) as pidfd,
    ):
        workspace.adopt(child.pid)
        started.append(Daemon.of(child.pid))

        def has_exited() -> bool:
            if not (exited := select.select([pidfd], [], [], _SAMPLE_S)[0]):
                sampler.sample()
            return bool(exited)

        if not waiting.wait_until(has_exited, ramp_s + runtime_s + _SLACK_S, interval_s=0):
            raise PenstockError(f"{name} did not finish:\n{processes.tail_of_file(log)}")
        cpu = sampler.use()
    output = log.read_text(errors="replace")
    if child.returncode:
        # Leave out the JSON report, which would push the messages off the end.
        messages = output.partition("{\n")[0] + output.rpartition("\n}")[2] * ("\n}" in output)
        raise PenstockError(
            f"{name} failed with status {child.returncode}:\n{processes.tail(messages)}"
        )
    return output, cpu
