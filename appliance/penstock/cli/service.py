"""The `penstock service` commands."""

import typer

from penstock.cli.options import TARGET, argument
from penstock.cli.output import print_result
from penstock.errors import PenstockError
from penstock.host import service
from penstock.storage import disks, pools
from penstock.target import Target
from penstock.util import processes
from penstock.util.waiting import wait_until

app = typer.Typer()

# A drive or a remote target may take one more try after a restart.
_RETURN_TIMEOUT_S = 10


@app.command()
def run_as(
    user: service.User = argument("USER", "penstock, which has no privileges, or root."),
    target: Target = TARGET,
) -> None:
    """Restart the service as another user, and keep that user.

    No guest may be connected. If the new user cannot open all storage, the old one is put back.
    """
    service.check_changeable()
    if in_use := [name for name, each in target.controllers().items() if each.get("sessions")]:
        raise PenstockError(
            f"a guest is connected to {', '.join(in_use)}, and the target must restart; "
            "stop those guests first"
        )
    old_user, bdevs = service.user(), set(target.bdevs())
    with processes.uninterrupted():
        try:
            service.restart_as(user)
            _check_all_are_back(target, bdevs)
        except PenstockError as error:
            service.restart_as(old_user)
            raise PenstockError(f"the service stays with user {old_user}: {error}") from error
    print_result({"user": user}, f"The service runs as {user}.")


def _check_all_are_back(target: Target, bdevs: set[str]) -> None:
    if wait_until(lambda: bdevs <= set(target.bdevs()), _RETURN_TIMEOUT_S):
        return
    reasons = [f"pool {it.name}: {it.reason}" for it in pools.list_pools(target) if it.reason]
    reasons += [f"disk {it.name}: {it.reason}" for it in disks.list_disks(target) if it.reason]
    lost = ", ".join(sorted(bdevs - set(target.bdevs())))
    problem = f"the new user cannot open {lost}; give it the files, devices and keys they need"
    raise PenstockError("\n  ".join([problem, *reasons]))
