"""The status screen: how the set-up went, and what the target serves now.

agetty shows it above the login prompt of each console.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.storage import disks, pools
from penstock.target import Target
from penstock.util import atomic, processes, units

_FILE = Path("/run/penstock-appliance.json")
_ISSUE = Path("/run/issue.d/penstock.issue")
# The screen must fit a console of 25 lines.
_MAX_NAMES = 6


@dataclass
class Status:
    """What the screen shows. `state` is "starting", "ready" or "needs attention"."""

    state: str = "starting"
    step: str = ""
    problems: list[str] = field(default_factory=list)
    target: str = "not running"
    hugepages: str = ""
    drives: list[str] = field(default_factory=list)
    pools: list[str] = field(default_factory=list)
    disks: list[str] = field(default_factory=list)


def report(problems: list[str], step: str = "") -> None:
    """Record the set-up's current step and its problems. An empty step means that it has ended."""
    atomic.write(_FILE, json.dumps({"step": step, "problems": problems}))


def gather(target: Target) -> Status:
    """The last `report`, and the target's present state."""
    if not _FILE.exists():
        raise PenstockError("this machine was not booted from the appliance image")
    status = Status(**json.loads(_FILE.read_bytes()))
    total = int((facts.HUGEPAGE_POOL / "nr_hugepages").read_text()) * facts.HUGEPAGE_BYTES
    status.hugepages = _free_of(facts.free_hugepage_bytes(), total)
    try:
        _ask_target(target, status)
    except PenstockError as error:
        if not status.step:
            status.problems.append(str(error))
    if not status.step:
        status.state = "needs attention" if status.problems else "ready"
    return status


def _free_of(free_bytes: int, total_bytes: int) -> str:
    return f"{units.format_size(free_bytes)} free of {units.format_size(total_bytes)}"


def _ask_target(target: Target, status: Status) -> None:
    status.target = target.version()
    for drive in target.call("bdev_nvme_get_controllers"):
        state, address = drive["ctrlrs"][0]["state"], drive["ctrlrs"][0]["trid"]["traddr"]
        status.drives.append(f"{drive['name']} ({address}, {state})")
        if state == "failed":
            status.problems.append(f"drive {drive['name']} has failed or was removed")
    for pool in pools.list_pools(target):
        space = _free_of(pool.free_bytes, pool.size_bytes) if pool.state == "up" else pool.state
        status.pools.append(f"{pool.name} ({space})")
        if pool.state != "up":
            status.problems.append(f"pool {pool.name} is not up: {pool.reason}")
        elif pool.level != "ok":
            status.problems.append(f"pool {pool.name} is short of space; its level is {pool.level}")
    found = disks.list_disks(target)
    status.disks = [disk.name for disk in found]
    if stopped := [disk.name for disk in found if disk.state != "up"]:
        status.problems.append(
            f"{units.plural(len(stopped), 'disk')} not up; `penstock disk list` says why"
        )
    if pending := target.call("penstock_state_get_pending"):
        status.problems.append(
            f"{len(pending)} saved calls could not be restored; "
            "`penstock rpc penstock_state_get_pending` lists them"
        )


def render(status: Status) -> str:
    """The screen's text. Control characters from a drive or from user data are replaced."""
    rows = {
        "Status": f"{status.state}: {status.step}" if status.step else status.state,
        "Target": status.target,
        "Hugepages": status.hugepages,
    }
    for label in ("Drives", "Pools", "Disks"):
        names = asdict(status)[label.lower()]
        more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        rows[label] = ", ".join(names[:_MAX_NAMES]) + more or "none"
    lines = [f"  {label:10} {value}" for label, value in rows.items()]
    lines += [f"  ! {line}" for problem in status.problems for line in problem.splitlines()]
    return "".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", line) + "\n" for line in lines)


def show(status: Status) -> None:
    """Put the screen on the consoles, if it has changed."""
    # agetty expands \4 to the host's address, and would expand any other backslash too.
    text = "  Address    \\4\n" + render(status).replace("\\", "\\\\") + "\n"
    if not _ISSUE.exists() or _ISSUE.read_text() != text:
        _ISSUE.parent.mkdir(exist_ok=True)
        atomic.write(_ISSUE, text)
        with suppress(PenstockError):
            processes.run("agetty", "--reload")
