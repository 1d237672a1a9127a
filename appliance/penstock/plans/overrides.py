"""`--set KEY=VALUE`: changes to a plan's keys, made before the plan is checked."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from penstock.errors import PenstockError

# Setting one key of a group removes the others from the plan.
_ALTERNATIVES = (
    ("fleet.vms", "matrix.vms", "matrix.vms_per_core"),
    ("fleet.stack", "fleet.mix", "matrix.stack"),
    ("target.cores", "matrix.cores"),
    ("matrix.drives", "matrix.drives_per_core"),
    ("storage.paths", "storage.scratch"),
)
# Setting one of these keys removes the keys that it makes meaningless.
_OBSOLETES = {
    "fleet.vms": ("matrix.max_vms",),
    "matrix.vms": ("matrix.max_vms",),
    "fleet.disk_size": ("matrix.divide",),
    "load.job_file": ("load.pattern", "load.queue_depth", "load.block_size", "load.read_percent"),
}


def parse(settings: Sequence[str]) -> dict[str, Any]:
    """Return values by dotted key. Text needs no quotes, commas make a list, and empty is None."""
    parsed = {}
    for setting in settings:
        if not (match := re.fullmatch(r"\s*(\w+(?:\.\w+)?)\s*=(.*)", setting, re.DOTALL)):
            raise PenstockError(f"--set {setting}: write it like --set fleet.vms=4")
        parsed[match[1]] = _value(match[2].strip())
    return parsed


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if "," in text or text.startswith("["):
            return [_value(part.strip()) for part in text.strip("[]").split(",") if part.strip()]
        return text or None


def apply(document: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Put the values into a plan's tables. None removes a key or a table."""
    for dotted, value in values.items():
        if value is not None:
            alternatives = next((group for group in _ALTERNATIVES if dotted in group), ())
            for other in (*alternatives, *_OBSOLETES.get(dotted, ())):
                if other not in values:
                    _put(document, other, None)
        _put(document, dotted, value)


def _put(document: dict[str, Any], dotted: str, value: Any) -> None:
    name, _, key = dotted.rpartition(".")
    table = document.get(name, {}) if name else document
    if not isinstance(table, dict):
        raise PenstockError(f"--set {dotted}: `{name}` is not a table")
    if value is None:
        table.pop(key, None)
        return
    table[key] = value
    if name:
        document[name] = table
