"""Reads a plan of any kind from its file, with the changes that `--set` makes.

Every mistake in the plan is reported at once, before anything starts.
"""

import difflib
import os
import re
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from penstock.errors import NotFound, PenstockError
from penstock.plans import keys, mistakes
from penstock.plans.bdev.kind import BdevKind
from penstock.plans.nvmf.kind import NvmfKind
from penstock.plans.protocol import Kind
from penstock.plans.vhost.kind import VhostKind
from penstock.specs import Conflict, Plan, VhostPlan
from penstock.specs.limits import LimitSweepSpec
from penstock.util import paths, text_files, units

SHIPPED = paths.DATA / "plans"  # In a checkout, this is a link to appliance/plans.
DEMO = SHIPPED / "demo.toml"

MAX_BYTES = 256 * units.KIB
MAX_DEPTH = 32

_KINDS: dict[str, Kind[Any, Any]] = {"vhost": VhostKind(), "bdev": BdevKind(), "nvmf": NvmfKind()}
_PATH_KEYS = {
    "target": ("path", "rpc_socket", "spdk_dir"),
    "fleet": ("emulator", "image"),
    "load": ("job_file",),
    "storage": ("paths",),
    "fabric": ("spdk_dir",),
}

# Setting one key of a group removes the others from the plan.
_ALTERNATIVES = (
    ("fleet.vms", "matrix.vms", "matrix.vms_per_core"),
    ("fleet.stack", "fleet.mix", "matrix.stack"),
    ("target.cores", "matrix.cores"),
    ("target.cpuset", "target.nodeset"),
    ("fleet.cpuset", "fleet.nodeset"),
    ("matrix.drives", "matrix.drives_per_core"),
    ("storage.paths", "storage.scratch"),
    *((f"limit.{key}", f"matrix.limit.{key}") for key in LimitSweepSpec.model_fields),
)
# Setting one of these keys removes the keys that it makes meaningless.
_OBSOLETES = {
    "fleet.vms": ("matrix.max_vms",),
    "matrix.vms": ("matrix.max_vms",),
    "fleet.disk_size": ("matrix.divide",),
    "load.job_file": ("load.pattern", "load.queue_depth", "load.block_size", "load.read_percent"),
}


def kind_of(plan: Plan) -> Kind[Any, Any]:
    return _KINDS[plan.kind]


def shipped() -> dict[str, Path]:
    """The plans that come with Penstock, by name."""
    return {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}


def find(name: str) -> Path:
    """Find the user's file of this name, or else the shipped plan."""
    if Path(name).is_file() or not re.fullmatch(r"[\w-]+", name):
        return Path(name)
    if file := shipped().get(name):
        return file
    close = difflib.get_close_matches(name, shipped(), n=1)
    fix = f"did you mean {close[0]}?" if close else "`penstock run --list` shows the shipped ones"
    raise NotFound(f"there is no plan named {name}; {fix}")


def load(file: Path, changes: Mapping[str, Any] | None = None, *, is_here: bool = True) -> Plan:
    """Read a plan. `changes` are values by dotted key, as `parse_overrides` returns them.

    A relative path in the file starts from the file's folder, and one in `changes` from ours.
    Without `is_here`, the plan is for a described host, and its drives need not exist.
    """
    if file.suffix.lower() == ".fio":
        raise PenstockError(f"{file} is a fio job, not a plan; name it in a plan's load.job_file")
    (text, document), changes = read_toml(file, "the plan"), changes or {}
    if not document:
        raise PenstockError(f"{file}: the plan is empty; {DEMO} is an example")
    _resolve_paths(document, file.absolute().parent)
    _override(document, changes)
    _resolve_paths(document, Path.cwd())

    def message(key: Sequence[str], cause: str) -> str:
        dotted = keys.spell(document, key)
        if any(f"{each}.".startswith(f"{dotted}.") for each in changes):
            return f"--set {dotted}: {cause}"
        return f"{mistakes.locate(file, text, key)}: {dotted}: {cause}"

    if not (kind := _KINDS.get(str(name := document.get("kind", "vhost")))):
        cause = f'{name!r} is not allowed; write "vhost" for a plan with guests, "bdev" or "nvmf"'
        raise PenstockError(mistakes.shorten(message(["kind"], cause)))
    try:
        plan: Plan = kind.complete(kind.model.model_validate(document))
        if is_here:
            kind.check_paths(plan)
    except ValidationError as error:
        mistakes.refuse(error.errors(), lambda it: message(*mistakes.explain(it, kind.model)))
    except Conflict as error:
        raise PenstockError(message(error.key.split("."), str(error))) from error
    return plan


def read_toml(file: Path, what: str) -> tuple[str, dict[str, Any]]:
    """Read a file's text and its tables, within the bounds for a plan."""
    text = text_files.read(file, what, MAX_BYTES)
    try:
        return text, _parse(text, str(file))
    except tomllib.TOMLDecodeError as error:
        raise PenstockError(mistakes.explain_syntax(file, text, str(error))) from error


def _parse(text: str, source: str) -> dict[str, Any]:
    too_deep = PenstockError(f"{source}: this is nested over {MAX_DEPTH} deep; flatten it")
    # tomllib's time grows with the square of the number of a key's parts.
    if re.search(rf"(?:\.[ \t]*+[\w\"'-]++[ \t]*+){{{MAX_DEPTH}}}", text):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError as error:
        most = sys.get_int_max_str_digits()
        raise PenstockError(f"{source}: a number has over {most:,} digits; shorten it") from error
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = (it.values() if isinstance(it, dict) else it for it in level)
        level = [each for values in nested for each in values if isinstance(each, dict | list)]
    if level:
        raise too_deep
    return document


def demo() -> VhostPlan:
    return cast(VhostPlan, load(DEMO))


def parse_overrides(settings: Sequence[str]) -> dict[str, Any]:
    """Read each `--set KEY=VALUE`. Text needs no quotes, commas make a list, and empty is None."""
    parsed = {}
    for setting in settings:
        if not (match := re.fullmatch(r"\s*(\w+(?:\.[\w-]+)*)\s*=(.*)", setting, re.DOTALL)):
            raise PenstockError(f"--set {setting}: write it like --set fleet.vms=4")
        parsed[match[1]] = _value(match[2].strip())
    return parsed


def _value(text: str) -> Any:
    try:
        return _parse(f"value = {text}", "--set")["value"]
    except tomllib.TOMLDecodeError:
        if "," in text or text.startswith("["):
            return [_value(part.strip()) for part in text.strip("[]").split(",") if part.strip()]
        return text or None


def _override(document: dict[str, Any], values: Mapping[str, Any]) -> None:
    """Put the values into a plan's tables. None removes a key or a table."""
    for dotted, value in values.items():
        if value is not None:
            alternatives = next((group for group in _ALTERNATIVES if dotted in group), ())
            for other in (*alternatives, *_OBSOLETES.get(dotted, ())):
                if other not in values:
                    keys.put(document, other, None)
        keys.put(document, dotted, value)


def _resolve_paths(document: dict[str, Any], folder: Path) -> None:
    def resolved(value: object) -> object:
        if isinstance(value, list):
            return [resolved(each) for each in value]
        # Unlike `Path.expanduser`, this leaves the name of a user who does not exist as it is.
        return folder / os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111

    for name, names in _PATH_KEYS.items():
        if isinstance(table := document.get(name), dict):
            table.update({key: resolved(table[key]) for key in names if key in table})
    for tenant in keys.named_tables(document, "tenant"):
        if isinstance(load := tenant.get("load"), dict) and "job_file" in load:
            load["job_file"] = resolved(load["job_file"])
