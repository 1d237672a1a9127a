"""`penstock job list` and `cancel`."""

from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.storage import jobs
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.util import units

app = typer.Typer(help="The target's imports, exports and cleanups.", no_args_is_help=True)


@app.command("list")
def list_(rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET, json: options.Json = False) -> None:
    """List the jobs that run, and the latest that have ended."""
    found = jobs.list_jobs(Target(rpc_socket))
    if json:
        output.print_json(found)
    elif found:
        output.print_table(
            ["Job", "Kind", "Disk", "State", "Copied", "File", "Error"],
            [
                [
                    job.id,
                    job.kind,
                    job.disk or "-",
                    job.state,
                    _copied(job),
                    str(job.path or "-"),
                    job.error or "-",
                ]
                for job in found
            ],
        )
    else:
        print("The target has no jobs.")


@app.command()
def cancel(
    job_id: Annotated[str, typer.Argument(metavar="ID")],
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Stop an import or an export and undo it, or give up a cleanup that keeps failing."""
    target = Target(rpc_socket)
    if not any(job.id == job_id for job in jobs.list_jobs(target)):
        raise PenstockError(f"there is no job {job_id}; `penstock job list` shows them")
    job = jobs.cancel(target, job_id)
    if job.state == "done":
        raise PenstockError(f"job {job_id} was done before it could be cancelled")
    if job.kind == "cleanup":
        print(f"Job {job_id} is given up. What it was to remove stays.")
    else:
        print(f"Job {job_id} is undone.")


def _copied(job: jobs.Job) -> str:
    if not job.total_bytes:
        return "-"
    return f"{units.format_size(job.done_bytes)} of {units.format_size(job.total_bytes)}"
