"""Lets every command remove what a killed run left, at next to no cost when there is nothing."""

from contextlib import suppress

from penstock import paths
from penstock.errors import PenstockError
from penstock.progress import Progress


def sweep(progress: Progress) -> None:
    """Undo what killed commands left. A failure is left to the commands that it concerns."""
    # Each of these modules is slow to load, and most commands need none of them.
    folder = paths.state_dir_name()
    with suppress(PenstockError, OSError):
        if any(folder.glob("*/fleet.json")):
            from penstock import fleet_state

            owners = [state.owner for state in fleet_state.load_all().values()]
            if any(owner and not owner.is_running() for owner in owners):
                from penstock import fleets

                fleets.sweep(progress)
        if any(folder.glob(".bdev-*/run.json")):
            from penstock.bdev_plans import workspace

            workspace.sweep(progress)
        if any(folder.glob("cgroup@*.json")):
            from penstock import host_cgroups

            host_cgroups.sweep()
