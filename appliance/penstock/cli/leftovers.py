"""Lets every command undo what a killed one left. It costs almost nothing if none was killed."""

from contextlib import suppress

from penstock.errors import PenstockError
from penstock.util import paths
from penstock.util.progress import Progress


def sweep(progress: Progress) -> None:
    """Undo what killed commands left. A failure here does not stop the current command."""
    # Each of these modules is slow to load, and most commands need none of them.
    folder = paths.state_dir_name()
    with suppress(PenstockError, OSError):
        if any(folder.glob("*/fleet.json")):
            from penstock.vm import fleet_state

            owners = [state.owner for state in fleet_state.load_all().values()]
            if any(owner and not owner.is_running() for owner in owners):
                from penstock.fleets import lifecycle

                lifecycle.sweep(progress)
        if any(folder.glob(".bdev-*/run.json")):
            from penstock.host import workspace

            workspace.sweep(progress)
        if any(folder.glob("cgroup@*.json")):
            from penstock.host import cgroups

            cgroups.sweep()
