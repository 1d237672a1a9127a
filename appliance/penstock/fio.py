"""fio: a server in each guest's cgroup, and one client on the host that drives them all.

Job files are made only of validated numbers and fixed words. A guest without figures is an error.
"""

import json
import math
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from penstock import cgroups, domains, processes
from penstock.errors import PenstockError
from penstock.guests import Guest, GuestDisk
from penstock.results import Flow
from penstock.specs import LoadSpec, Pattern

Options = Mapping[str, str | int]

_PID_FILE = "/run/fio-server.pid"


@dataclass(frozen=True)
class Server:
    """A guest's fio server, and the disk that it tests."""

    guest: Guest
    host_port: int
    disk: GuestDisk


def start_server(guest: Guest, host_port: int, serial: str) -> Server:
    """Start a fio server in the guest, inside the cgroup that limits apply to."""
    disk = guest.find_disk(serial)
    # Linux picks an I/O scheduler by the number of queues, which would skew a comparison.
    guest.shell('echo none >"/sys/dev/block/$1/queue/scheduler"', disk.number)
    cgroups.create(guest)
    server = cgroups.inside("fio", f"--server=,{domains.FIO_PORT}", f"--daemonize={_PID_FILE}")
    listening = f"ss -Hltn sport {domains.FIO_PORT} | grep -q ."
    guest.shell(f'"$@" >/dev/console 2>&1; until {listening}; do sleep 0.1; done', *server)
    return Server(guest, host_port, disk)


def check_version(guest: Guest) -> str:
    """fio's version, which client and server must share."""
    ours, theirs = processes.run("fio", "--version").strip(), guest.run("fio", "--version").strip()
    if ours != theirs:
        raise PenstockError(
            f"the host has {ours} and {guest.name} has {theirs}, but fio talks only to its own "
            f"version; put {theirs} first in PATH, or run `penstock image --rebuild`"
        )
    return ours


def load_options(load: LoadSpec, pattern: Pattern, queue_depth: int) -> Options:
    """The options of a timed job, as in SPDK's vhost reports."""
    return {
        "ioengine": "libaio",
        "direct": int(load.direct),
        "thread": 1,
        "norandommap": 1,
        "time_based": 1,
        "rw": pattern,
        "rwmixread": load.read_percent,
        "bs": load.block_size,
        "iodepth": queue_depth,
        "ramp_time": load.ramp,
        "runtime": load.runtime,
        "lat_percentiles": 1,
        "percentile_list": "50:99:99.9",
    }


FILL_OPTIONS: Options = {
    "ioengine": "libaio",
    "direct": 1,
    "thread": 1,
    "rw": "write",
    "bs": "128k",
    "iodepth": 8,
}


def job_file(name: str, options: Options) -> str:
    """The text of a job file with one job."""
    lines = [f"[{name}]", *(f"{key}={value}" for key, value in options.items())]
    for line in lines:
        # fio expands ${...}, hands arithmetic to a shell, and has no way to quote either.
        if not re.fullmatch(r"[\w\[\]=/:.-]+", line):
            raise PenstockError(f"{line!r} cannot be written safely in a fio job")
    return "\n".join(lines) + "\n"


def run(
    servers: Sequence[Server],
    options: Options,
    *,
    timeout_s: float = math.inf,
    watch: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Run one job on every server at once. Returns fio's report of each, in the same order.

    `watch` is called every second, and ends the job by raising.
    """
    with tempfile.TemporaryDirectory(prefix="penstock-fio-") as scratch:
        folder = Path(scratch)
        log = folder / "fio.log"
        command: list[str | Path] = [processes.require_program("fio"), "--output-format=json"]
        for index, server in enumerate(servers):
            job = job_file(server.guest.name, {**options, "filename": server.disk.path})
            (folder / f"{index}.fio").write_text(job)
            command += [f"--client=127.0.0.1,{server.host_port}", f"{index}.fio"]
        with processes.background(command, log, cwd=folder, grace_s=1) as client:
            deadline = time.monotonic() + timeout_s
            while client.poll() is None:
                if time.monotonic() > deadline:
                    raise PenstockError(
                        f"fio did not finish in {timeout_s:g} s:\n{processes.tail_of_file(log)}"
                    )
                time.sleep(1)
                watch()
        jobs, messages = parse_output(log.read_text(errors="replace"))
    for server in servers:
        job_report = jobs.get(server.guest.name)
        if not job_report or job_report["error"] or not any(flows_of(job_report)):
            raise server.guest.failure(
                f"did not complete its fio job. fio said:\n{processes.tail(messages)}\n"
                "The run has no result"
            )
    return [jobs[server.guest.name] for server in servers]


def parse_output(output: str) -> tuple[dict[str, Any], str]:
    """Split a client's output into each job's report, by name, and the messages around them."""
    for start in re.finditer(r"^\{", output, re.MULTILINE):
        try:
            document, end = json.JSONDecoder().raw_decode(output, start.start())
        except ValueError:
            continue
        jobs = {job["jobname"]: job for job in document.get("client_stats", [])}
        return jobs, output[: start.start()] + output[end:]
    return {}, output


def flows_of(job_report: Any) -> tuple[Flow | None, Flow | None]:
    """The reads and the writes of a job."""
    return _flow(job_report["read"]), _flow(job_report["write"])


def _flow(direction: Any) -> Flow | None:
    if not direction["total_ios"]:
        return None
    latency = direction["lat_ns"]
    percentiles = latency.get("percentile") or direction["clat_ns"]["percentile"]
    return Flow(
        ios=direction["total_ios"],
        iops=direction["iops"],
        bytes_per_s=direction["bw_bytes"],
        mean_us=latency["mean"] / 1000,
        p50_us=percentiles["50.000000"] / 1000,
        p99_us=percentiles["99.000000"] / 1000,
        p99_9_us=percentiles["99.900000"] / 1000,
    )
