"""Runs fio in guests: a server in each guest's cgroup, and one client here that drives them all.

A guest that returns no figures has dropped out, and the other guests keep theirs.
"""

import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.load import fio_jobs, perf
from penstock.load.fio_jobs import Options
from penstock.load.fio_servers import AnyServer, Relay
from penstock.results.models import Flow
from penstock.specs import LoadSpec
from penstock.util import processes, waiting

_REPORTING_S = 60
_REFUSAL = re.compile(r"^.*(?:Bad option|failed parsing|version mismatch)", re.MULTILINE)
# The client gives up on a server that takes 5 s to answer, as one of many emulated guests may.
# It looks for such servers only once in each ETA interval, so we make that interval very long.
_CLIENT_FLAGS = ("--eta=never", "--eta-interval=864000s")
_PERCENTILES: Options = {"percentile_list": "50:99:99.9"}
_MEASURING_OPTIONS: Options = {
    **_PERCENTILES,
    "group_reporting": 1,
    # These would cost a guest time, and the client memory, for figures that nothing reads.
    "clat_percentiles": 0,
    "disk_util": 0,
}


def load_options(load: LoadSpec, pattern: str, queue_depth: int) -> Options:
    """The options of a measured job in a guest."""
    timed = fio_jobs.timed(perf.Workload.of(load, pattern, queue_depth, cores=()))
    return {**fio_jobs.LIBAIO, "direct": int(load.direct), **timed, **_PERCENTILES}


@dataclass(frozen=True)
class Outcome:
    """One guest's figures, or the reason why it dropped out."""

    read: Flow | None = None
    write: Flow | None = None
    dropped: str | None = None
    report: Any = None
    """fio's own report of the job."""


def measure(
    servers: Sequence[AnyServer],
    options: Options,
    *,
    timeout_s: float = math.inf,
    watch: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> list[Outcome]:
    """Like `run`, but also records IOPS over time, and a guest that drops out is not an error.

    A guest that has not finished after `timeout_s` has dropped out.
    """
    step_ms = 1000 * fio_jobs.log_interval_s(int(options["runtime"]))
    logged = {**options, **_MEASURING_OPTIONS, "log_avg_msec": step_ms}
    return _run_jobs(servers, logged, timeout_s, watch, scratch)[0]


def run(
    servers: Sequence[AnyServer],
    options: Options,
    *,
    timeout_s: float = math.inf,
    watch: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> list[Any]:
    """Run one job on every server at once. Returns fio's report of each, in the same order.

    `watch` is called every second, and may raise to end the job. The client's files and sockets go
    below `scratch`. If that is a fleet's folder, they are removed with it even after kill -9.
    """
    outcomes, messages = _run_jobs(servers, options, timeout_s, watch, scratch)
    for server, outcome in zip(servers, outcomes, strict=True):
        if outcome.dropped:
            raise server.guest.failure(
                f"did not complete its fio job: {outcome.dropped}. fio said:\n"
                f"{processes.tail(messages)}\nThe run has no result"
            )
    return [outcome.report for outcome in outcomes]


def _run_jobs(
    servers: Sequence[AnyServer],
    options: Options,
    timeout_s: float,
    watch: Callable[[], None],
    scratch: Path | None,
) -> tuple[list[Outcome], str]:
    step_s = int(options.get("log_avg_msec", 0)) // 1000
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fio-", dir=scratch)))
        log = folder / "fio.log"
        command = fio_jobs.command(*_CLIENT_FLAGS)
        links = []
        for server in servers:
            name = server.guest.name
            own = {"write_iops_log": name} if step_s else {}
            job = fio_jobs.job_file(name, {**options, **own, "filename": server.disk.path})
            (folder / f"{name}.fio").write_text(job)
            links.append(stack.enter_context(closing(Relay(folder / name, server.socket))))
            command += [f"--client=sock:{name}", f"{name}.fio"]
        with processes.background(command, log, cwd=folder, grace_s=1) as client:
            if not _await_exit(client, timeout_s, watch):
                for link in links:
                    link.cut()
                if not _await_exit(client, _REPORTING_S, watch):
                    raise PenstockError(
                        f"fio did not finish in {timeout_s:g} s:\n{processes.tail_of_file(log)}"
                    )
        reports, messages = parse_output(log.read_text(errors="replace"))
        if refusal := _REFUSAL.search(messages):
            said = processes.tail(messages[refusal.start() :])
            raise PenstockError(f"fio cannot run this job:\n{said}")
        outcomes = []
        for server, link in zip(servers, links, strict=True):
            name = server.guest.name
            logs = [each.read_text(errors="replace") for each in folder.glob(f"{name}_iops.*")]
            why = _why_dropped(reports.get(name), timeout_s if link.was_cut else None)
            outcomes.append(Outcome(dropped=why) if why else _outcome(reports[name], logs, step_s))
    return outcomes, messages


def _outcome(report: Any, logs: list[str], step_s: int) -> Outcome:
    flows = {direction: fio_jobs.read_flow(report[direction]) for direction in ("read", "write")}
    for direction, flow in flows.items():
        if flow and logs:
            runtime_s = report[direction]["runtime"] / 1000
            flow.iops_over_time = fio_jobs.iops_over_time(
                logs, direction, ios=flow.ios, runtime_s=runtime_s, step_s=step_s
            )
    return Outcome(flows["read"], flows["write"], report=report)


def _await_exit(
    client: subprocess.Popen[bytes], timeout_s: float, watch: Callable[[], None]
) -> bool:
    def has_exited() -> bool:
        with suppress(subprocess.TimeoutExpired):
            client.wait(1)
        watch()
        return client.returncode is not None

    return bool(waiting.wait_until(has_exited, timeout_s, interval_s=0))


def _why_dropped(report: Any, cut_after_s: float | None) -> str | None:
    if not report:
        if cut_after_s is not None:
            return f"it had not finished after {cut_after_s:g} s"
        return "its fio server hung up before it reported"
    if report["error"]:
        return f"fio stopped at an error: {os.strerror(report['error'])}"
    if not (report["read"]["total_ios"] or report["write"]["total_ios"]):
        return "it completed no I/O"
    return None


def parse_output(output: str) -> tuple[dict[str, Any], str]:
    """Split a client's output into each job's report, by name, and the messages around them."""
    for start in re.finditer(r'^\{|\{(?=\s*"fio version")', output, re.MULTILINE):
        with suppress(ValueError, KeyError):
            document, end = json.JSONDecoder().raw_decode(output, start.start())
            jobs = {job["jobname"]: job for job in document["client_stats"]}
            return jobs, output[: start.start()] + output[end:]
    return {}, output
