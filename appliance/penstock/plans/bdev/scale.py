"""Shrinks a plan to this host, and says what was changed.

It never picks a drive itself. Those that the plan lacks become controllers in memory, or files.
"""

from collections.abc import Collection, Sequence
from typing import Any

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.load import commands
from penstock.plans.bdev import devices
from penstock.plans.bdev.specs import OWN_ENGINES, BdevPlan, LoadSpec
from penstock.specs import Spec
from penstock.util import units

_MOST_STAND_INS = _MOST_DEPTHS = 4
_SCRATCH_BYTES = 128 * units.MIB
_RAMP_S, _RUNTIME_S = 1, 2


class Draft:
    """A plan's tables on their way down, with each change in words. The keys in `pinned` stay."""

    def __init__(self, plan: Spec, pinned: Collection[str]) -> None:
        self.tables, self._pinned = plan.model_dump(), pinned
        self.changes: list[str] = []

    def change(self, key: str, value: Any, why: str) -> None:
        table, _, name = key.partition(".")
        if key not in self._pinned and (before := self.tables[table][name]) != value:
            self.tables[table][name] = value
            self.changes.append(f"{key}: {_words(before)} -> {_words(value)} ({why})")

    def shorten(self, load: LoadSpec) -> None:
        """Make the run one of minutes."""
        quick = "for a quick run"
        self.change("matrix.repeats", 1, quick)
        self.change("load.queue_depth", _thinned(load.queue_depth), quick)
        self.change("load.ramp", min(load.ramp, _RAMP_S), quick)
        self.change("load.runtime", min(load.runtime, _RUNTIME_S), quick)
        self.change("load.precondition", False, quick)


def shrink(plan: BdevPlan, pinned: Collection[str] = ()) -> tuple[BdevPlan, list[str]]:
    """The plan that fits, and each change in words. The dotted keys in `pinned` stay."""
    draft = Draft(plan, pinned)
    tables, change = draft.tables, draft.change

    def current() -> BdevPlan:
        return BdevPlan.model_validate(tables)

    spec, matrix, load = plan.storage, plan.matrix, plan.load
    if not devices.can_poll(spec.paths[: matrix.most_drives()]):
        engines = tuple(engine for engine in matrix.engine if "iopoll" not in engine)
        if not engines:
            raise PenstockError(
                "every engine of this plan needs block devices with poll queues; list some in "
                "storage.paths, or add an engine without iopoll"
            )
        change("matrix.engine", engines, "IOPOLL needs block devices with poll queues")

    engines = tables["matrix"]["engine"]
    has_kernel = any(engine not in OWN_ENGINES for engine in engines)
    # With the kernel's engines ours share their files, so that all are compared on the same.
    on_nvme = "nvme" in engines or (
        any(engine in OWN_ENGINES for engine in engines)
        and bool(spec.nvme or not (has_kernel or spec.paths or spec.scratch))
    )
    on_paths = has_kernel or not on_nvme
    most = min(
        len(listed) or _MOST_STAND_INS
        for listed, used in ((spec.nvme, on_nvme), (spec.paths, on_paths))
        if used
    )
    cores = len(facts.usable_cores())
    at_hand = f"drives at hand: {most}"
    change("matrix.cores", up_to(matrix.cores, cores), f"cores of this host: {cores}")
    change("matrix.cores", up_to(tables["matrix"]["cores"], most), at_hand)
    if max(tables["matrix"]["cores"]) > most and "matrix.drives" not in pinned:
        raise PenstockError(
            f"each core needs a drive of its own, and there are {most}; lower matrix.cores"
        )
    change("matrix.drives", up_to(matrix.drives, most), at_hand)
    if matrix.drives_per_core:
        each = min(matrix.drives_per_core, most // max(tables["matrix"]["cores"]))
        change("matrix.drives_per_core", each, at_hand)

    if on_nvme and not spec.nvme:
        stand_ins = (f"memory:{commands.MEMORY_DRIVE}",) * current().matrix.most_drives()
        change("storage.nvme", stand_ins, "no drive is listed")
    if on_paths and not spec.paths and not spec.scratch:
        size_bytes = max(_SCRATCH_BYTES, -(-load.block_size // units.MIB) * units.MIB)
        change("storage.scratch", f"{size_bytes // units.MIB}MiB", "no path is listed")

    draft.shorten(load)
    return current(), draft.changes


def up_to(counts: Sequence[int], most: int) -> tuple[int, ...]:
    """Each lowered to `most`, and none twice."""
    return tuple(dict.fromkeys(min(count, most) for count in counts))


def _thinned(depths: tuple[int, ...]) -> tuple[int, ...]:
    """The first and the last, and some at even steps between."""
    if len(depths) <= _MOST_DEPTHS:
        return depths
    step = (len(depths) - 1) / (_MOST_DEPTHS - 1)
    return tuple(depths[round(index * step)] for index in range(_MOST_DEPTHS))


def _words(value: object) -> str:
    if not isinstance(value, tuple):
        return str(value).lower() if value is None or isinstance(value, bool) else str(value)
    if len(value) > 1 and len(set(value)) == 1:
        return f"{len(value)} of {value[0]}"
    return ", ".join(map(str, value)) or "none"
