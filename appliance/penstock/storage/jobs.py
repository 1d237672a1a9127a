"""The target's long jobs. A job continues, or is undone, even if its client dies."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic.dataclasses import dataclass

from penstock.errors import PenstockError
from penstock.target import Target
from penstock.util import processes, units
from penstock.util.progress import Meter, Progress, silent
from penstock.util.waiting import wait_until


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


def start(target: Target, method: str, **params: object) -> Job:
    return Job(**target.change(method, **params))


def list_jobs(target: Target) -> list[Job]:
    """The jobs that run, and the latest that have ended."""
    return [Job(**each) for each in target.query("penstock_job_list")]


def find(target: Target, job_id: str) -> Job:
    return Job(**target.query("penstock_job_list", id=job_id)[0])


def cancel(target: Target, job_id: str) -> Job:
    """Stop a job, and return once it is undone. One that has ended stays as it is."""
    return Job(**target.change("penstock_job_cancel", id=job_id))


def run(
    target: Target,
    start_job: Callable[[], Job],
    progress: Progress = silent,
    *,
    once_started: Callable[[Job], None] = lambda _job: None,
) -> Job:
    """Wait for the job that `start_job` returns, and cancel it if we fail or are interrupted."""
    job = None

    def poll(job_id: str) -> Job | None:
        if (now := find(target, job_id)).state != "running":
            return now
        meter.show(now.done_bytes / max(now.total_bytes, 1))
        return None

    try:
        # A signal must not arrive while the target has a job whose id we do not know yet.
        with processes.uninterrupted():
            job = start_job()
        once_started(job)
        meter = Meter(progress, f"Copying {units.format_size(job.total_bytes)}")
        job = wait_until(partial(poll, job.id), math.inf) or job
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
