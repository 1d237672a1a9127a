"""Turns a user's fio job file into loads that touch nothing but the test disk.

fio never sees the file itself, because a job file can make its client run commands and write files
on the host. It sees the options that `job_options` passes on, and checks them before a guest boots.
"""

import functools
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.load import fio_jobs, fio_loads, job_options, job_syntax
from penstock.load.fio_jobs import Options
from penstock.load.fio_loads import FioLoad
from penstock.load.job_options import Value
from penstock.load.job_syntax import Line, Section
from penstock.specs import LoadSpec
from penstock.util import processes

_MAX_THREADS = 1024
_MAX_PROBLEMS = 20
_AMOUNTS_OF_WORK = ("io_size", "loops", "number_ios", "fill_device")
# The host's fio would compare these with the host's CPUs.
_GUESTS_CPUS = ("cpumask", "cpus_allowed", "verify_async_cpus", "numa_cpu_nodes", "numa_mem_policy")
# `fio --parse-only` does not compare a job's options with each other. So fio is asked to run the
# jobs, but the file ends in a mistake, at which it stops before it has opened or started anything.
_LAST_JOB = "[last]\nno_such_option\n"
# These follow each job's own options. Such a job has no file, and takes little memory to set up.
_IDLE = "filename=absent\nallow_file_create=0\nnumjobs=1\ndedupe_percentage=0\ntime_based=0\n"


@dataclass(frozen=True)
class _Job:
    section: Section
    options: dict[str, Value]
    lines: dict[str, Line]
    """Where each option was last given."""
    file: tuple[Value, ...]
    """It is the same for jobs that would share a file if fio ran them as they are written."""
    waits: bool

    def problem(self, key: str, cause: str) -> str:
        return self.lines.get(key, self.section.header).problem(cause)


def with_times(spec: LoadSpec) -> LoadSpec:
    """Take the file's longest ramp and runtime, unless the plan gives its own."""
    jobs, longest = _read(spec), {}
    for key, option in (("ramp", "ramp_time"), ("runtime", "runtime")):
        times = [job.options[option] for job in jobs if option in job.options]
        if times and key not in spec.model_fields_set:
            longest[key] = max(times)
    return spec.model_copy(update=longest)


def loads(spec: LoadSpec, *, limited: bool) -> list[FioLoad]:
    """One load for each group of jobs that run side by side, in order.

    `limited` says whether they are to run under a limit.
    """
    jobs, groups = _read(spec), list[list[_Job]]()
    for job in jobs:
        if job.waits or not groups:
            groups.append([])
        groups[-1].append(job)
    _refuse([problem for group in groups for problem in _problems(group, limited)])
    longest_s = max(int(job.options.get("runtime", 0)) for job in jobs)
    found, seen = [], Counter[str]()
    for group in groups:
        seen[name := _name(group)] += 1
        timed = tuple(_with_plans_times(job.options, spec, longest_s) for job in group)
        if any(key.startswith("exitall") for job in timed for key in job):
            # To be reported by itself, each job is a group of its own, and fio would end only that.
            timed = tuple({**job, "exit_what": "all"} for job in timed)
        ramp_s = max(int(job["ramp_time"]) for job in timed)
        found.append(FioLoad(name if seen[name] == 1 else f"{name} ({seen[name]})", timed, ramp_s))
    return found


def _read(spec: LoadSpec) -> list[_Job]:
    if not spec.job_file:
        return []
    problems: list[str] = []
    jobs = [_job(section, problems) for section in job_syntax.read(spec.job_file)]
    _refuse(problems)
    _refuse(_ask_fio(jobs))
    return jobs


def _refuse(problems: list[str]) -> None:
    if problems:
        raise PenstockError("\n".join(list(dict.fromkeys(problems))[:_MAX_PROBLEMS]))


def _job(section: Section, problems: list[str]) -> _Job:
    options: dict[str, Value] = {}
    lines = {}
    decimal = any(line.text.replace(" ", "") == "kb_base=1000" for line in section.lines)
    for line in section.lines:
        try:
            if option := job_options.parse(line.text, decimal=decimal):
                key, value = option
                options.pop(key, None)  # Of two opposite options, fio obeys the later one.
                options[key], lines[key] = value, line
        except ValueError as error:
            problems.append(line.problem(str(error)))
    file = tuple(options.pop(key, "") for key in job_options.FILE_OPTIONS)
    waits = any([options.pop("stonewall", 0), options.pop("wait_for", "")])
    if options.get("runtime") == 0:
        del options["runtime"]
    if fio_loads.verifies(options):
        # Nothing may let a failed verification pass.
        for key in ("continue_on_error", "ignore_error"):
            options.pop(key, None)
        options["verify_fatal"] = 1
    return _Job(section, options, lines, file, waits)


def _ask_fio(jobs: list[_Job]) -> list[str]:
    """Have fio parse the jobs, and find the line of each option that it does not take."""
    asked = ({k: v for k, v in job.options.items() if k not in _GUESTS_CPUS} for job in jobs)
    said = _set_up("".join(fio_jobs.job_file("job", options) + _IDLE for options in asked))
    accepted = len(re.findall(r"^job: \(g=", said, re.MULTILINE))
    # Some distributions pack each engine by itself, and only the guests need it.
    if accepted == len(jobs) or "not loadable" in said:
        return []
    job, problems = jobs[accepted], []
    for key, hint in re.findall(r"Bad option <([\w-]+).*\n(?:Did you mean (.*)\?)?", said):
        fix = f"did you mean `{hint}`?" if hint and hint != key else "remove it"
        problems.append(job.problem(key, f"fio has no such option for this engine; {fix}"))
    for key in re.findall(r"failed parsing ([\w-]+)", said):
        cause = f"fio does not take this value; `fio --cmdhelp={key}` shows what it takes"
        problems.append(job.problem(key, cause))
    complaints = processes.tail(re.sub(r"job: \(g=.*", "", said), lines=3)
    return problems or [job.problem("", f"fio cannot run this job:\n{complaints}")]


@functools.cache
def _set_up(jobs: str) -> str:
    """What fio says while it sets these jobs up, which is a line for each that it takes."""
    with tempfile.TemporaryDirectory(prefix="fio-") as folder:
        Path(folder, "jobs.fio").write_text(jobs + _LAST_JOB)
        command: processes.Command = [processes.require_program("fio"), "jobs.fio"]
        with processes.start(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as fio:
            return str(fio.communicate()[0].decode(errors="replace"))


def _problems(group: list[_Job], limited: bool) -> list[str]:
    found = [
        job.problem(key, cause)
        for job in (group if limited else [])
        for key, cause in job_options.hiding_a_limit(job.options).items()
    ]
    if sum(int(job.options.get("numjobs", 1)) for job in group) > _MAX_THREADS:
        cause = f"over {_MAX_THREADS:,} jobs would run side by side; run fewer"
        found.append(group[-1].problem("numjobs", cause))
    return found + _overwriting(group)


def _overwriting(group: list[_Job]) -> list[str]:
    """Find verifying jobs whose files become one disk, which they would wrongly find at fault."""
    writers = [job for job in group if fio_loads.pattern_of(job.options) != "read"]
    found = []
    for job in (job for job in group if fio_loads.has_checksums(job.options)):
        has_own_file = not job.file[0]
        overlaps = job.options.get("numjobs", 1) != 1 and "offset_increment" not in job.options
        if job in writers and has_own_file and overlaps:
            cause = "these jobs would overwrite each other's blocks on the one test disk"
            found.append(job.problem("numjobs", f"{cause}; add size and offset_increment"))
        found += [
            other.problem(
                "",
                f"on the one test disk, this would overwrite what [{job.section.name}] verifies; "
                "give each its own offset and size, or add stonewall",
            )
            for other in writers
            if other is not job
            and (has_own_file or other.file != job.file)
            and str(other.options.get("offset", 0)) == str(job.options.get("offset", 0))
        ]
    return found


def _name(group: list[_Job]) -> str:
    names = [job.section.name for job in group]
    return " + ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"


def _with_plans_times(options: Options, spec: LoadSpec, longest_s: int) -> Options:
    """A job is time based unless it states an amount of work. `longest_s` is the file's runtime.

    If the plan has another runtime, that replaces each job's own, and delays shrink with it.
    """
    amounts = [key for key in _AMOUNTS_OF_WORK if options.get(key, "0") != "0"]
    has_amount = fio_loads.has_checksums(options) or bool(amounts)
    job = {"ioengine": "psync", "thread": 1, "time_based": int(not has_amount), **options}
    if longest_s != spec.runtime and "runtime" in job:
        job["runtime"] = spec.runtime
    if longest_s > spec.runtime and "startdelay" in job:
        job["startdelay"] = int(job["startdelay"]) * spec.runtime // longest_s
    if job["time_based"]:
        return {"runtime": spec.runtime, **job, "ramp_time": spec.ramp}
    # A small amount of work could be over before a ramp that the job did not ask for.
    return {**job, "ramp_time": min(spec.ramp, int(job.get("ramp_time", 0)))}
