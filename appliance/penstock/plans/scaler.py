"""`--scale`: edits a plan to fit its hosts, and records each change with its reason.

A kind of plan decides what to shrink, in `Kind.fit`. A key that the user gave with `--set` is
never changed.
"""

from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from penstock.errors import PenstockError
from penstock.plans import keys, mistakes
from penstock.specs import Plan
from penstock.util import units

PlanT = TypeVar("PlanT", bound=Plan)


class Scaler(Generic[PlanT]):
    """A plan that is being shrunk. Keys are dotted, such as "fleet.vms"."""

    def __init__(self, plan: PlanT, pinned: Collection[str]) -> None:
        self.plan, self.pinned = plan, pinned
        self.changes: list[str] = []

    def set(self, key: str, new: object, why: str) -> None:
        """Give a key a new value, unless it is pinned."""
        if key not in self.pinned and (old := keys.get(self.plan, key)) != new:
            self.plan, field = keys.replace(self.plan, key, new), key.rpartition(".")[2]
            self.changes.append(f"{key}: {_format(field, old)} to {_format(field, new)} ({why})")

    def cap(self, key: str, most: int, why: str) -> None:
        """Lower a number, or each number of a list, to `most`. A key without a value stays so."""
        if isinstance(old := keys.get(self.plan, key), tuple):
            self.set(key, tuple(dict.fromkeys(min(each, most) for each in old)), why)
        elif old:
            self.set(key, min(old, most), why)


def shrink(
    plan: PlanT, fit: Callable[[Scaler[PlanT]], None], pinned: Collection[str] = ()
) -> tuple[PlanT, list[str]]:
    """Apply a kind's `fit`. Returns the smaller plan, and each change in words."""
    scaler = Scaler(plan, pinned)
    fit(scaler)
    try:
        return plan.model_validate(scaler.plan.model_dump()), scaler.changes
    except ValidationError as error:  # A pinned key can conflict with the keys that changed.
        key, cause = mistakes.explain(error.errors()[0], type(plan))
        dotted = keys.spell(plan.model_dump(mode="json"), key)
        raise PenstockError(f"once the plan is scaled, {dotted}: {cause}") from error


def _format(field: str, value: Any) -> str:
    if isinstance(value, tuple):
        is_repeated = len(value) > 1 and len(set(value)) == 1
        items = [_format(field, each) if type(each) is int else str(each) for each in value]
        return f"{len(value)} of {items[0]}" if is_repeated else f"[{', '.join(items)}]"
    if type(value) is not int:
        return str(value).lower()
    if field.endswith(("memory", "size", "scratch", "bandwidth")):
        return units.format_size(value) + ("/s" if field.endswith("bandwidth") else "")
    unit = " s" if field in ("ramp", "runtime", "settle", "start") else " µs" * (field == "p99")
    return f"{value:,}{unit}"
