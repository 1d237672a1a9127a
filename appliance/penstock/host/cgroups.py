"""Limits the cores and CPU time of a target or a baseline, with cgroup-tools on v1 or v2.

A limit is a group `penstock-NAME` at the top of the hierarchy. It is recorded before it is created,
and counts as set only once it has been read back from the kernel.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field

from penstock.errors import PenstockError
from penstock.host import affinity, facts, topology
from penstock.util import paths, processes
from penstock.util.daemons import Daemon
from penstock.util.progress import Progress, silent
from penstock.util.undo import UndoRecord
from penstock.util.waiting import wait_until

_PREFIX = "penstock-"
_CONTROLLERS = ("cpu", "cpuset")
_PERIOD_US = 100_000
_DELETE_TIMEOUT_S = 5
_MIN_PERCENT = 1
"""The kernel refuses a quota of less than a millisecond."""


@dataclass(frozen=True)
class HostLimit:
    """A group's limits, as read from the kernel. None means no limit."""

    name: str
    pids: list[int]
    cpus: list[int] | None
    cpu_percent: float | None
    throttled_s: float


@dataclass(frozen=True)
class _Hierarchy:
    root: Path
    controllers: tuple[str, ...]
    is_v2: bool

    def group_of(self, pid: int) -> str:
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, names, group = line.split(":", 2)
            if ("" if self.is_v2 else self.controllers[0]) in names.split(","):
                return group
        return "/"

    def spec(self, group: str) -> str:
        return f"{','.join(self.controllers)}:{group}"

    def members(self, group: str) -> list[int]:
        try:
            return [int(pid) for pid in (self.root / group / "cgroup.procs").read_text().split()]
        except FileNotFoundError:
            return []


class _Origin(BaseModel):
    """The cgroups of a process and the affinity of its threads before it was confined."""

    process: Daemon
    groups: dict[Path, str]
    affinity: dict[int, set[int]]


class _Record(UndoRecord):
    PATTERN = "cgroup@*.json"
    IF_DAMAGED = "delete it, and remove its cgroup with cgdelete"

    name: str = Field("", exclude=True)
    origins: list[_Origin] = Field(default_factory=list)
    has_cpus: bool = False

    @classmethod
    def load(cls, file: Path) -> Self | None:
        if record := super().load(file):
            record.name = file.stem.partition("@")[2]
        return record

    @property
    def file(self) -> Path:
        return _file(self.name)

    @property
    def description(self) -> str:
        return f"the cgroup {_group(self.name)}"

    def is_abandoned(self) -> bool:
        is_in_use = any(origin.process.is_running() for origin in self.origins)
        return not (is_in_use or _members(_group(self.name)))

    def undo(self, progress: Progress) -> None:
        group = _group(self.name)
        for each in _hierarchies():
            origins = {o.process.pid: o.groups.get(each.root, "/") for o in self.origins}
            for pid in each.members(group):
                # A process that we did not move was forked inside the group, as by an upgrade.
                home = each.root / origins.get(pid, next(iter(origins.values()), "/")).lstrip("/")
                # cgclassify refuses a v2 group in which our controllers are not enabled.
                with suppress(ProcessLookupError):
                    ((home if home.exists() else each.root) / "cgroup.procs").write_text(str(pid))
            _delete(each, group)
        for origin in self.origins:
            affinity.restore(origin.process, origin.affinity)
        self.file.unlink(missing_ok=True)


sweep = _Record.sweep


def obstacle() -> facts.Obstacle | None:
    """Why this host cannot set limits, or None if it can."""
    if not processes.find_program("cgcreate"):
        return facts.Obstacle("cgroup-tools is not installed", "sudo apt install cgroup-tools")
    hierarchies = _hierarchies()
    if missing := set(_CONTROLLERS) - {name for each in hierarchies for name in each.controllers}:
        return facts.Obstacle(
            f"the cgroup controller {min(missing)} is not mounted", "mount it in /sys/fs/cgroup"
        )
    if not all(os.access(each.root, os.W_OK) for each in hierarchies):
        return facts.Obstacle("you may not make cgroups", "run as root, outside any container")
    return None


def check(cpus: Sequence[int] | None = None, cpu_percent: float | None = None) -> None:
    """Fail if this host cannot set such a limit."""
    online = topology.parse_list(Path("/sys/devices/system/cpu/online").read_text())
    if cpus is not None and not (cpus and set(cpus) <= set(online)):
        raise PenstockError(
            f"cannot confine to cores {list(cpus)}; choose among {online[0]} to {online[-1]}"
        )
    if cpu_percent is not None and not _MIN_PERCENT <= cpu_percent <= 100 * len(online):
        raise PenstockError(
            f"cannot limit the CPU to {cpu_percent:g}%; choose from {_MIN_PERCENT}% "
            f"to {100 * len(online)}%, where 100% is one core"
        )
    if found := obstacle():
        raise PenstockError(f"cannot limit the host's CPU: {found.cause}; {found.fix}")


def confine(
    name: str,
    pid: int | Sequence[int],
    cpus: Sequence[int] | None = None,
    cpu_percent: float | None = None,
) -> HostLimit:
    """Confine processes to these cores, and together to this percentage of one core.

    A setting of None is left unchanged. Threads keep their own affinity where the cores allow it.
    """
    pids = [pid] if isinstance(pid, int) else list(pid)
    group = _group(name)
    check(cpus, cpu_percent)
    record = _Record.load(_file(name))
    is_new = record is None
    if is_new and any((each.root / group).exists() for each in _hierarchies()):
        raise PenstockError(f"the cgroup {group} exists and is not ours; choose another name")
    record = record or _Record(name=name)
    joining = [each for each in pids if each not in _members(group)]
    record.origins += [_origin(each) for each in joining]
    record.has_cpus = record.has_cpus or cpus is not None
    with processes.uninterrupted():
        record.save()
        try:
            _create(group)
            if cpus is not None:
                _cgset(group, "cpuset.cpus", ",".join(map(str, cpus)))
            if cpu_percent and _hierarchy_of("cpu").is_v2:
                _cgset(group, "cpu.max", f"{_quota_us(cpu_percent)} {_PERIOD_US}")
            elif cpu_percent:
                _cgset(group, "cpu.cfs_period_us", str(_PERIOD_US))
                _cgset(group, "cpu.cfs_quota_us", str(_quota_us(cpu_percent)))
            for each in _hierarchies() if joining else ():
                processes.run("cgclassify", "-g", each.spec(group), *map(str, joining))
            for origin in record.origins:
                affinity.restore(origin.process, origin.affinity)
            if (
                (shown := show(name)) is None
                or not set(pids) <= set(shown.pids)
                or (cpus is not None and shown.cpus != sorted(set(cpus)))
                or (cpu_percent and _quota_us(shown.cpu_percent or 0) != _quota_us(cpu_percent))
            ):
                raise PenstockError(f"the cgroup {group} was set, but reads back as {shown}")
            return shown
        except BaseException:
            if is_new:
                release(name)
            raise


def show(name: str) -> HostLimit | None:
    """Read a limit from the kernel, or return None if there is none of this name."""
    group, record = _group(name), _Record.load(_file(name))
    if record is None or not all((each.root / group).exists() for each in _hierarchies()):
        return None
    stat = _cgget(group, "cpu.stat").split()
    counts = dict(zip(stat[::2], map(int, stat[1::2]), strict=True))
    if _hierarchy_of("cpu").is_v2:
        quota, period = _cgget(group, "cpu.max").split()
        throttled_s = counts.get("throttled_usec", 0) / 1e6
    else:
        quota, period = (_cgget(group, f"cpu.cfs_{key}_us") for key in ("quota", "period"))
        throttled_s = counts.get("throttled_time", 0) / 1e9
    return HostLimit(
        name=name,
        pids=sorted(_members(group)),
        cpus=topology.parse_list(_cgget(group, "cpuset.cpus")) if record.has_cpus else None,
        cpu_percent=None if quota in ("max", "-1") else 100 * int(quota) / int(period),
        throttled_s=throttled_s,
    )


def release(name: str) -> None:
    """Move each process back to the groups that it came from, and remove ours if it exists."""
    if record := _Record.load(_file(name)):
        with processes.uninterrupted():
            record.undo(silent)


def names() -> list[str]:
    return [file.stem.partition("@")[2] for file in _Record.files()]


def name_of(pid: int) -> str:
    """The name of the limit that a process is under, or else a name for a new one."""
    return next((name for name in names() if pid in _members(_group(name))), f"pid{pid}")


def _group(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise PenstockError(f"{name!r} cannot name a cgroup; use letters, digits, '-', '_' and '.'")
    return _PREFIX + name


def _file(name: str) -> Path:
    return paths.state_dir() / f"cgroup@{name}.json"


def _hierarchies() -> list[_Hierarchy]:
    """The hierarchies that have our controllers: one under v2, and usually two under v1."""
    found: list[_Hierarchy] = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, where, kind, options, *_ = line.split()
        if kind not in ("cgroup", "cgroup2"):
            continue
        root, is_v2 = Path(where), kind == "cgroup2"
        available = options.split(",")
        if is_v2:
            with suppress(OSError):
                available = (root / "cgroup.controllers").read_text().split()
        taken = {name for each in found for name in each.controllers}
        if controllers := tuple(
            name for name in _CONTROLLERS if name in available and name not in taken
        ):
            found.append(_Hierarchy(root, controllers, is_v2))
    return found


def _hierarchy_of(controller: str) -> _Hierarchy:
    return next(each for each in _hierarchies() if controller in each.controllers)


def _members(group: str) -> set[int]:
    """The processes that are in the group under every controller."""
    each = [set(hierarchy.members(group)) for hierarchy in _hierarchies()]
    return set.intersection(*each) if each else set()


def _origin(pid: int) -> _Origin:
    try:
        groups = {each.root: each.group_of(pid) for each in _hierarchies()}
    except (FileNotFoundError, ProcessLookupError) as error:
        raise PenstockError(f"there is no process {pid} to limit") from error
    for each in _hierarchies():
        group = groups[each.root]
        if group.startswith(f"/{_PREFIX}"):
            raise PenstockError(f"process {pid} is limited by {group} already; clear that first")
        if each.is_v2 and Path(group).name == "penstockd.service":
            # If it left its unit's group, systemd could neither reload nor sandbox it.
            raise PenstockError(
                "systemd owns this target's cgroup; limit it with "
                "`systemctl set-property penstockd AllowedCPUs=CORES CPUQuota=PERCENT%`"
            )
    return _Origin(process=Daemon.of(pid), groups=groups, affinity=affinity.of_threads(pid))


def _create(group: str) -> None:
    for each in _hierarchies():
        if not (each.root / group).exists():
            processes.run("cgcreate", "-g", each.spec(group))
    if not _hierarchy_of("cpuset").is_v2:
        # A v1 cpuset starts empty, and accepts no process until it has memory nodes and cores.
        for key in ("cpuset.mems", "cpuset.cpus"):
            if not (_hierarchy_of("cpuset").root / group / key).read_text().strip():
                _cgset(group, key, _cgget("/", key))


def _delete(hierarchy: _Hierarchy, group: str) -> None:
    def try_delete() -> bool:
        with suppress(PenstockError):  # Another command may have deleted it first.
            processes.run("cgdelete", "-g", f"{hierarchy.controllers[0]}:{group}")
        return not folder.exists()

    # A thread that is exiting cannot be moved, and keeps the group busy until it is gone.
    folder = hierarchy.root / group
    if folder.exists() and not wait_until(try_delete, _DELETE_TIMEOUT_S, interval_s=0.2):
        raise PenstockError(f"cannot remove {folder}; remove what is in it")


def _quota_us(cpu_percent: float) -> int:
    return round(_PERIOD_US * cpu_percent / 100)


def _cgset(group: str, key: str, value: str) -> None:
    processes.run("cgset", "-r", f"{key}={value}", group)


def _cgget(group: str, key: str) -> str:
    return processes.run("cgget", "-n", "-v", "-r", key, group).strip()
