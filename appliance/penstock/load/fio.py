"""Runs fio in guests: a server in each guest's cgroup, and one client here that drives them all.

A guest that returns no figures has dropped out, and the other guests keep theirs.
"""

import json
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence, Set
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.load import fio_agent, fio_jobs, fio_reports
from penstock.load.fio_agent import AgentFio
from penstock.load.fio_jobs import Options
from penstock.load.fio_loads import FioLoad
from penstock.load.fio_reports import Axis, JobReport
from penstock.load.fio_reports import Outcome as Outcome
from penstock.load.fio_servers import AnyServer, Relay
from penstock.util import processes, waiting

GuestFio = AnyServer | AgentFio
"""All guests of one run have the same kind."""

_REPORTING_S = 60
_REFUSAL = re.compile(r"^.*(?:Bad option|failed parsing|version mismatch)", re.MULTILINE)
# The client gives up on a server that takes 5 s to answer, as one of many emulated guests may.
# It looks for such servers only once in each ETA interval, so we make that interval very long.
_CLIENT_FLAGS = ("--eta=never", "--eta-interval=864000s")
_MEASURING_OPTIONS: Options = {
    "lat_percentiles": 1,
    "percentile_list": "50:99:99.9",
    # These would cost a guest time, and the client memory, for figures that nothing reads.
    "clat_percentiles": 0,
    "disk_util": 0,
}
# Each job is reported by itself, with all its threads together. None leaves a file behind.
_FIXED_OPTIONS: Options = {"new_group": 1, "group_reporting": 1, "verify_state_save": 0}


@dataclass(frozen=True)
class _Said:
    """What fio printed about one guest."""

    reports: dict[str, Any]
    """The report of each job, by name."""
    messages: str
    was_cut: bool


def measure(
    servers: Sequence[GuestFio],
    loads: Sequence[FioLoad],
    *,
    timeout_s: float = math.inf,
    watch: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> list[Outcome]:
    """Start each server's own load at the same moment, and record IOPS on one time axis.

    A guest that has not finished after `timeout_s` has dropped out. `watch` is called every second,
    and may raise to end the jobs. The client's files and sockets go below `scratch`. If that is a
    fleet's folder, they are removed with it even after kill -9.
    """
    step_s = fio_jobs.log_interval_s(max(load.runtime_s or 0 for load in loads))
    axis = Axis(max(load.ramp_s for load in loads), step_s)
    logged = {**_MEASURING_OPTIONS, "log_avg_msec": 1000 * step_s}
    jobs = [[{**job, **logged} for job in load.jobs] for load in loads]
    outcomes = [each for each, _ in _run_jobs(servers, jobs, axis, timeout_s, watch, scratch)]
    if not all(load.runtime_s for load in loads):
        fio_reports.thin_out(outcomes, step_s)
    return outcomes


def run(
    servers: Sequence[GuestFio],
    options: Options,
    *,
    timeout_s: float = math.inf,
    watch: Callable[[], None] = lambda: None,
    scratch: Path | None = None,
) -> list[Any]:
    """Run one job on every server, none of which may drop out. Returns fio's report of each."""
    ran = _run_jobs(servers, [[options]] * len(servers), Axis(0, 1), timeout_s, watch, scratch)
    for server, (outcome, messages) in zip(servers, ran, strict=True):
        if outcome.dropped:
            raise server.guest.failure(
                f"did not complete its fio job: {outcome.dropped}. fio said:\n"
                f"{processes.tail(messages)}\nThe run has no result"
            )
    return [outcome.report for outcome, _ in ran]


def _run_jobs(
    servers: Sequence[GuestFio],
    jobs: Sequence[Sequence[Options]],
    axis: Axis,
    timeout_s: float,
    watch: Callable[[], None],
    scratch: Path | None,
) -> list[tuple[Outcome, str]]:
    """Returns each server's outcome, and what fio said about it."""
    named = [_name_jobs(server, own) for server, own in zip(servers, jobs, strict=True)]
    with tempfile.TemporaryDirectory(prefix="fio-", dir=scratch) as temporary:
        folder = Path(temporary)
        files = [_write_jobs(folder, *each) for each in zip(servers, named, strict=True)]
        if agents := [each for each in servers if isinstance(each, AgentFio)]:
            ends = fio_agent.run(agents, files, timeout_s, watch)
            everything = [_Said(*parse_output(end.output), end.was_cut) for end in ends]
        else:
            listening = [each for each in servers if not isinstance(each, AgentFio)]
            everything = _run_client(listening, files, timeout_s, watch)
        return [
            (_outcome(own, said, folder, axis, timeout_s), said.messages)
            for own, said in zip(named, everything, strict=True)
        ]


def _name_jobs(server: GuestFio, jobs: Sequence[Options]) -> dict[str, Options]:
    """The client's report tells servers apart only by the names of their jobs."""
    return {f"{server.guest.name}.{number}": job for number, job in enumerate(jobs)}


def _write_jobs(folder: Path, server: GuestFio, jobs: dict[str, Options]) -> Path:
    sections = []
    for name, job in jobs.items():
        log = {"write_iops_log": name} if "log_avg_msec" in job else {}
        disk: Options = {"filename": server.disk.path, "allow_file_create": 0}
        sections.append(fio_jobs.job_file(name, {**job, **_FIXED_OPTIONS, **log, **disk}))
    file = folder / f"{server.guest.name}.fio"
    file.write_text("".join(sections))
    return file


def _run_client(
    servers: Sequence[AnyServer], files: Sequence[Path], timeout_s: float, watch: Callable[[], None]
) -> list[_Said]:
    folder = files[0].parent
    log, command, links = folder / "fio.log", fio_jobs.command(*_CLIENT_FLAGS), []
    with ExitStack() as stack:
        for server, file in zip(servers, files, strict=True):
            name = server.guest.name
            links.append(stack.enter_context(closing(Relay(folder / name, server.socket))))
            command += [f"--client=sock:{name}", file.name]
        with processes.background(command, log, cwd=folder, grace_s=1) as client:
            if not _await_exit(client, timeout_s, watch):
                for link in links:
                    link.cut()
                if not _await_exit(client, _REPORTING_S, watch):
                    raise PenstockError(
                        f"fio did not finish in {timeout_s:g} s:\n{processes.tail_of_file(log)}"
                    )
    reports, messages = parse_output(log.read_text(errors="replace"))
    names = {server.guest.name for server in servers}
    return [
        _Said(reports, _without(names - {server.guest.name}, messages), link.was_cut)
        for server, link in zip(servers, links, strict=True)
    ]


def _without(others: Set[str], messages: str) -> str:
    """Leave out what other guests said. The client puts each one's host name before its words."""
    lines = messages.splitlines(keepends=True)
    return "".join(line for line in lines if line.partition(">")[0][1:] not in others)


def _await_exit(
    client: subprocess.Popen[bytes], timeout_s: float, watch: Callable[[], None]
) -> bool:
    def has_exited() -> bool:
        with suppress(subprocess.TimeoutExpired):
            client.wait(1)
        watch()
        return client.returncode is not None

    return bool(waiting.wait_until(has_exited, timeout_s, interval_s=0))


def _outcome(
    jobs: dict[str, Options], said: _Said, folder: Path, axis: Axis, timeout_s: float
) -> Outcome:
    if refusal := _REFUSAL.search(said.messages):
        words = processes.tail(said.messages[refusal.start() :])
        raise PenstockError(f"fio cannot run this job:\n{words}")
    if not jobs.keys() <= said.reports.keys():
        if said.was_cut:
            return Outcome(dropped=f"it had not finished after {timeout_s:.0f} s")
        complaint = re.search(r"\bfio: (.*)", said.messages)
        after = f" (fio said: {complaint[1].strip()})" if complaint else ""
        return Outcome(dropped=f"its fio server hung up before it reported{after}")
    reports = []
    for name, options in jobs.items():
        logs = [log.read_text(errors="replace") for log in folder.glob(f"{name}_iops.*")]
        reports.append(JobReport(options, said.reports[name], logs))
    return fio_reports.outcome(reports, axis, said.messages)


def parse_output(output: str) -> tuple[dict[str, Any], str]:
    """Split fio's output into each job's report, by name, and the messages around them."""
    for start in re.finditer(r'^\{|\{(?=\s*"fio version")', output, re.MULTILINE):
        with suppress(ValueError, KeyError):
            document, end = json.JSONDecoder().raw_decode(output, start.start())
            jobs = document["client_stats" if "client_stats" in document else "jobs"]
            return {job["jobname"]: job for job in jobs}, output[: start.start()] + output[end:]
    return {}, output
