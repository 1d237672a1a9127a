"""The target's long jobs. A job goes on, or is undone, whatever becomes of its client."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from penstock.errors import PenstockError
from penstock.target import Target
from penstock.util import processes, units
from penstock.util.progress import Meter, Progress, silent

_FIRST_POLL_S, _LONGEST_POLL_S = 0.01, 0.25


@dataclass(frozen=True)
class Job:
    """An import, an export, or the cleanup after a change, which the target retries by itself."""

    id: str
    kind: str
    disk: str | None
    path: Path | None
    state: Literal["running", "done", "failed"]
    done_bytes: int
    total_bytes: int
    error: str | None


class JobFailed(PenstockError):
    """A job failed or was cancelled, and the target has undone it."""


_JOB = TypeAdapter(Job)


def from_reply(reply: object) -> Job:
    """The job in the result of a method that starts or cancels one."""
    return _JOB.validate_python(reply)


def list_jobs(target: Target) -> list[Job]:
    """The jobs that run, and the latest that have ended."""
    return [from_reply(each) for each in target.query("penstock_job_list")]


def find(target: Target, job_id: str) -> Job:
    """The job with this id."""
    return from_reply(target.query("penstock_job_list", id=job_id)[0])


def cancel(target: Target, job_id: str) -> Job:
    """Stop a job, and return once it is undone. One that has ended stays as it is."""
    return from_reply(target.change("penstock_job_cancel", id=job_id))


def run(
    target: Target,
    start: Callable[[], Job],
    progress: Progress = silent,
    *,
    once_started: Callable[[Job], None] = lambda _job: None,
) -> Job:
    """Wait for the job that `start` returns, and cancel it if we fail or are interrupted."""
    job = None
    try:
        # A signal must not arrive while the target has a job whose id we do not know yet.
        with processes.uninterrupted():
            job = start()
        once_started(job)
        meter = Meter(progress, f"Copying {units.format_size(job.total_bytes)}")
        pause_s = _FIRST_POLL_S
        while job.state == "running":
            meter.show(job.done_bytes / max(job.total_bytes, 1))
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_POLL_S)
            job = find(target, job.id)
    except BaseException:
        if job:
            with processes.uninterrupted(), suppress(PenstockError):
                progress(f"Cancelling the {job.kind}")
                cancel(target, job.id)
        raise
    if job.state == "failed":
        raise JobFailed(f"the {job.kind} of {job.disk} failed: {job.error}")
    meter.show(1)
    return job
