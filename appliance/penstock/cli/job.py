"""The `penstock job` commands."""

import typer

from penstock.cli.options import TARGET, argument
from penstock.cli.output import Table, print_result
from penstock.errors import NotFound, PenstockError
from penstock.storage import jobs
from penstock.target import Target
from penstock.util.units import format_size

app = typer.Typer()

ID = argument("ID", "The job's id, as `penstock job list` shows it.")


@app.command("list")
def list_(target: Target = TARGET) -> None:
    """List the jobs that are running, and the latest that have ended."""
    found = jobs.list_jobs(target)
    print_result(found, Table(list(map(_row, found)), "The target has no jobs."))


@app.command()
def cancel(job_id: str = ID, target: Target = TARGET) -> None:
    """Stop an import or an export and undo it, or give up a cleanup that keeps failing."""
    if not any(job.id == job_id for job in jobs.list_jobs(target)):
        raise NotFound(f"there is no job {job_id}; `penstock job list` shows them")
    job = jobs.cancel(target, job_id)
    if job.state == "done":
        raise PenstockError(f"job {job_id} was done before it could be cancelled")
    outcome = "given up. What it was to remove stays" if job.kind == "cleanup" else "undone"
    print_result(job, f"Job {job_id} is {outcome}.")


def _row(job: jobs.Job) -> dict[str, object]:
    copied = f"{format_size(job.done_bytes)} of {format_size(job.total_bytes)}"
    row = {"Job": job.id, "Kind": job.kind, "Disk": job.disk, "State": job.state}
    return {
        **row,
        "Copied": copied if job.total_bytes else None,
        "File": job.path,
        "Error": job.error,
    }
