"""Cores and CPU time for a target or a baseline, by cgroup-tools, on cgroup v1 and v2 hosts.

A limit is a group `penstock-NAME` at the top of the hierarchy. It is written down before it is
made, counts as set once the kernel has shown it back, and `release` puts each process back.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.util import paths, processes
from penstock.util.daemons import Daemon

_PREFIX = "penstock-"
_CONTROLLERS = ("cpu", "cpuset")
_PERIOD_US = 100_000
_EMPTYING_S = 5
_LEAST_PERCENT = 1
"""The kernel takes no quota below a millisecond."""


@dataclass(frozen=True)
class HostLimit:
    """What the kernel shows of a group. None is no limit."""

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

    def members(self, group: str) -> list[int]:
        try:
            return [int(pid) for pid in (self.root / group / "cgroup.procs").read_text().split()]
        except FileNotFoundError:
            return []


class _Origin(BaseModel):
    """A process as it was found."""

    process: Daemon
    groups: dict[Path, str]
    affinity: dict[int, set[int]]


class _Record(BaseModel):
    origins: list[_Origin] = []
    has_cpus: bool = False


def obstacle() -> facts.Obstacle | None:
    """What keeps us from setting limits on this host, if anything."""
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
    _check_values(cpus, cpu_percent)
    if found := obstacle():
        raise PenstockError(f"cannot limit the host's CPU: {found.cause}; {found.fix}")


def confine(
    name: str,
    pid: int | Sequence[int],
    cpus: Sequence[int] | None = None,
    cpu_percent: float | None = None,
) -> HostLimit:
    """Keep processes to these cores, and together to this percentage of one core.

    A setting that is None stays as it is. Threads keep their own pinning where the cores allow.
    """
    pids = [pid] if isinstance(pid, int) else list(pid)
    group = _group(name)
    check(cpus, cpu_percent)
    record = _load(name)
    is_new = record is None
    if is_new and any((each.root / group).exists() for each in _hierarchies()):
        raise PenstockError(f"the cgroup {group} exists and is not ours; choose another name")
    record = record or _Record()
    joining = [each for each in pids if each not in _members(group)]
    record.origins += [_origin(each) for each in joining]
    record.has_cpus = record.has_cpus or cpus is not None
    with processes.uninterrupted():
        draft = _file(name).with_suffix(".new")
        draft.write_text(record.model_dump_json())
        draft.replace(_file(name))
        try:
            _create(group)
            _set(group, cpus, cpu_percent)
            for each in _hierarchies() if joining else ():
                processes.run("cgclassify", "-g", _spec(each, group), *map(str, joining))
            for origin in record.origins:
                _pin_again(origin)
            return _confirm(name, pids, cpus, cpu_percent)
        except BaseException:
            if is_new:
                release(name)
            raise


def show(name: str) -> HostLimit | None:
    """The limit of this name, as the kernel has it."""
    group, record = _group(name), _load(name)
    if record is None or not all((each.root / group).exists() for each in _hierarchies()):
        return None
    stat = _get(group, "cpu.stat").split()
    counts = dict(zip(stat[::2], map(int, stat[1::2]), strict=True))
    if _hierarchy_of("cpu").is_v2:
        quota, period = _get(group, "cpu.max").split()
        throttled_s = counts.get("throttled_usec", 0) / 1e6
    else:
        quota, period = (_get(group, f"cpu.cfs_{key}_us") for key in ("quota", "period"))
        throttled_s = counts.get("throttled_time", 0) / 1e9
    return HostLimit(
        name=name,
        pids=sorted(_members(group)),
        cpus=_parse_cpus(_get(group, "cpuset.cpus")) if record.has_cpus else None,
        cpu_percent=None if quota in ("max", "-1") else 100 * int(quota) / int(period),
        throttled_s=throttled_s,
    )


def release(name: str) -> None:
    """Put each process back in the groups that it came from, and remove ours. It may be gone."""
    group, record = _group(name), _load(name)
    if record is None:
        return
    with processes.uninterrupted():
        for each in _hierarchies():
            homes = {o.process.pid: o.groups.get(each.root, "/") for o in record.origins}
            for pid in each.members(group):
                # One that we did not put there was forked inside, as by an upgrade.
                home = each.root / homes.get(pid, next(iter(homes.values()), "/")).lstrip("/")
                # cgclassify refuses a v2 group in which our controllers are not enabled.
                with suppress(ProcessLookupError):
                    ((home if home.exists() else each.root) / "cgroup.procs").write_text(str(pid))
            _delete(each, group)
        for origin in record.origins:
            _pin_again(origin)
        _file(name).unlink(missing_ok=True)


def names() -> list[str]:
    """The names of our limits."""
    files = sorted(paths.state_dir().glob("cgroup@*.json"))
    return [file.stem.partition("@")[2] for file in files]


def name_of(pid: int) -> str:
    """The name of the limit that a process is under, or else a name for a new one."""
    return next((name for name in names() if pid in _members(_group(name))), f"pid{pid}")


def sweep() -> None:
    """Release the limits whose processes have all ended."""
    for name in names():
        record = _load(name)
        in_use = record and any(origin.process.is_running() for origin in record.origins)
        if not in_use and not _members(_group(name)):
            release(name)


def _group(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise PenstockError(f"{name!r} cannot name a cgroup; use letters, digits, '-', '_' and '.'")
    return _PREFIX + name


def _file(name: str) -> Path:
    return paths.state_dir() / f"cgroup@{name}.json"


def _load(name: str) -> _Record | None:
    try:
        return _Record.model_validate_json(_file(name).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise PenstockError(
            f"{_file(name)} is damaged; delete it, and the cgroup {_group(name)} with cgdelete"
        ) from error


def _hierarchies() -> list[_Hierarchy]:
    """Those with our controllers: one under v2, and usually two under v1."""
    found: list[_Hierarchy] = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, where, kind, options, *_ = line.split()
        if kind not in ("cgroup", "cgroup2"):
            continue
        root, is_v2 = Path(where), kind == "cgroup2"
        has = options.split(",")
        if is_v2:
            with suppress(OSError):
                has = (root / "cgroup.controllers").read_text().split()
        taken = {name for each in found for name in each.controllers}
        if ours := tuple(name for name in _CONTROLLERS if name in has and name not in taken):
            found.append(_Hierarchy(root, ours, is_v2))
    return found


def _hierarchy_of(controller: str) -> _Hierarchy:
    return next(each for each in _hierarchies() if controller in each.controllers)


def _members(group: str) -> set[int]:
    """The processes that are in the group under every controller."""
    each = [set(hierarchy.members(group)) for hierarchy in _hierarchies()]
    return set.intersection(*each) if each else set()


def _spec(hierarchy: _Hierarchy, group: str) -> str:
    return f"{','.join(hierarchy.controllers)}:{group}"


def _check_values(cpus: Sequence[int] | None, cpu_percent: float | None) -> None:
    online = _parse_cpus(Path("/sys/devices/system/cpu/online").read_text())
    if cpus is not None and not (cpus and set(cpus) <= set(online)):
        raise PenstockError(
            f"cannot confine to cores {list(cpus)}; choose among {online[0]} to {online[-1]}"
        )
    if cpu_percent is not None and not _LEAST_PERCENT <= cpu_percent <= 100 * len(online):
        raise PenstockError(
            f"cannot limit the CPU to {cpu_percent:g}%; choose from {_LEAST_PERCENT}% "
            f"to {100 * len(online)}%, where 100% is one core"
        )


def _origin(pid: int) -> _Origin:
    try:
        groups = {each.root: each.group_of(pid) for each in _hierarchies()}
        threads = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    except (FileNotFoundError, ProcessLookupError) as error:
        raise PenstockError(f"there is no process {pid} to limit") from error
    for each in _hierarchies():
        group = groups[each.root]
        if group.startswith(f"/{_PREFIX}"):
            raise PenstockError(f"process {pid} is limited by {group} already; clear that first")
        if each.is_v2 and Path(group).name == "penstockd.service":
            # Outside its unit's group, systemd could neither reload it nor hold it in its sandbox.
            raise PenstockError(
                "systemd owns this target's cgroup; limit it with "
                "`systemctl set-property penstockd AllowedCPUs=CORES CPUQuota=PERCENT%`"
            )
    affinity = {}
    for thread in threads:
        with suppress(ProcessLookupError):
            affinity[thread] = os.sched_getaffinity(thread)
    return _Origin(process=Daemon.of(pid), groups=groups, affinity=affinity)


def _pin_again(origin: _Origin) -> None:
    # Joining or changing a cpuset makes older kernels forget each thread's own cores.
    for thread, cores in origin.affinity.items() if origin.process.is_running() else ():
        if Path(f"/proc/{origin.process.pid}/task/{thread}").exists():
            with suppress(OSError):  # The cpuset has none of them.
                os.sched_setaffinity(thread, cores)


def _create(group: str) -> None:
    for each in _hierarchies():
        if not (each.root / group).exists():
            processes.run("cgcreate", "-g", _spec(each, group))
    if not _hierarchy_of("cpuset").is_v2:
        # A v1 cpuset starts empty, and takes no process until it has memory nodes and cores.
        for key in ("cpuset.mems", "cpuset.cpus"):
            if not (_hierarchy_of("cpuset").root / group / key).read_text().strip():
                _put(group, key, _get("/", key))


def _delete(hierarchy: _Hierarchy, group: str) -> None:
    # A thread that is ending cannot be moved, and keeps the group until it is gone.
    folder, deadline = hierarchy.root / group, time.monotonic() + _EMPTYING_S
    while folder.exists():
        is_last_try = time.monotonic() > deadline
        with suppress(PenstockError):  # Another command may have been quicker.
            processes.run("cgdelete", "-g", f"{hierarchy.controllers[0]}:{group}")
        if folder.exists():
            if is_last_try:
                raise PenstockError(f"cannot remove {folder}; remove what is in it")
            time.sleep(0.2)


def _set(group: str, cpus: Sequence[int] | None, cpu_percent: float | None) -> None:
    if cpus is not None:
        _put(group, "cpuset.cpus", ",".join(map(str, cpus)))
    if cpu_percent is None:
        return
    if _hierarchy_of("cpu").is_v2:
        _put(group, "cpu.max", f"{_quota_us(cpu_percent)} {_PERIOD_US}")
    else:
        _put(group, "cpu.cfs_period_us", str(_PERIOD_US))
        _put(group, "cpu.cfs_quota_us", str(_quota_us(cpu_percent)))


def _confirm(
    name: str, pids: Sequence[int], cpus: Sequence[int] | None, cpu_percent: float | None
) -> HostLimit:
    shown = show(name)
    if (
        shown is None
        or not set(pids) <= set(shown.pids)
        or (cpus is not None and shown.cpus != sorted(set(cpus)))
        or (cpu_percent and _quota_us(shown.cpu_percent or 0) != _quota_us(cpu_percent))
    ):
        raise PenstockError(f"the cgroup {_group(name)} was set, but reads back as {shown}")
    return shown


def _quota_us(cpu_percent: float) -> int:
    return round(_PERIOD_US * cpu_percent / 100)


def _put(group: str, key: str, value: str) -> None:
    processes.run("cgset", "-r", f"{key}={value}", group)


def _get(group: str, key: str) -> str:
    return processes.run("cgget", "-n", "-v", "-r", key, group).strip()


def _parse_cpus(text: str) -> list[int]:
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
