"""Runs a guest's own fio through its agent, for a user's domain that has no fio server of ours.

fio's client talks only to servers of its own version, so here fio runs standalone in each guest.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.util import processes
from penstock.vm import running_domains
from penstock.vm.guests import GuestDisk, GuestError, in_parallel
from penstock.vm.running_domains import Exit, RunningDomain

# The arguments are the run's folder and cgroup, the job, and fio's flags. The output is fio's
# messages and report, and then the name and the text of each log, with a zero byte before each.
_RUN_SCRIPT = """
    mkdir -p -m 700 "$1"
    cd "$1"
    rm -f ./*
    [ ! -d "$2" ] || echo $$ >"$2/cgroup.procs"
    printf %s "$3" >job.fio
    shift 3
    fio --output-format=json+ --output=report --eta=never "$@" job.fio 2>&1 || true
    cat report
    for log in *.log; do
        [ ! -e "$log" ] || { printf '\\0%s\\0' "$log" && cat "$log"; }
    done
"""
_LOG_NAME = re.compile(rb"\w[\w.-]{0,100}\.log")


@dataclass(frozen=True)
class JobOwner:
    """A domain under a name that is safe in a job file, as the user's name for it may not be."""

    name: str
    domain: RunningDomain

    def failure(self, what: str) -> GuestError:
        return self.domain.failure(what)


@dataclass(frozen=True)
class AgentFio:
    """A domain's own fio, and the disk that it tests."""

    guest: JobOwner
    disk: GuestDisk
    cgroup: str
    may_write: bool

    def start(self, job: str) -> tuple[RunningDomain, int]:
        domain, flags = self.guest.domain, [] if self.may_write else ["--readonly"]
        return domain, domain.start(_RUN_SCRIPT, domain.folder, self.cgroup, job, *flags)


@dataclass(frozen=True)
class Finished:
    output: str
    """fio's messages and its report, which is missing if the guest dropped out."""
    was_cut: bool


def run(
    servers: Sequence[AgentFio], jobs: Sequence[Path], timeout_s: float, watch: Callable[[], None]
) -> list[Finished]:
    """Start each guest's job file at once, and copy its logs to that file's folder afterwards."""
    pairs = list(zip(servers, jobs, strict=True))
    started = in_parallel(lambda pair: pair[0].start(pair[1].read_text()), pairs)
    ends = running_domains.await_all(started, timeout_s, watch)
    return [
        Finished(_unpack(server, end, job.parent), was_cut=False)
        if isinstance(end, Exit)
        else Finished(str(end or ""), was_cut=end is None)
        for (server, job), end in zip(pairs, ends, strict=True)
    ]


def _unpack(server: AgentFio, end: Exit, folder: Path) -> str:
    printed, *logs = end.output.split(b"\0")
    output = printed.decode(errors="replace")
    if '"fio version"' not in output:
        raise server.guest.failure(f"cannot run this job. Its fio said:\n{processes.tail(output)}")
    for name, text in zip(logs[::2], logs[1::2], strict=False):
        if _LOG_NAME.fullmatch(name):
            (folder / name.decode()).write_bytes(text)
    return output
