"""Reads a plan of any kind from its file, with the changes that `--set` makes.

Every mistake in the plan is reported at once, before anything starts.
"""

import difflib
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from penstock.errors import NotFound, PenstockError
from penstock.plans import mistakes, overrides
from penstock.plans.bdev.kind import BdevKind
from penstock.plans.nvmf.kind import NvmfKind
from penstock.plans.protocol import Kind
from penstock.plans.vhost.kind import VhostKind
from penstock.specs import Conflict, Plan, VhostPlan
from penstock.util import paths, text_files

SHIPPED = paths.DATA / "plans"  # In a checkout, this is a link to appliance/plans.
DEMO = SHIPPED / "demo.toml"

_KINDS: dict[str, Kind[Any, Any]] = {"vhost": VhostKind(), "bdev": BdevKind(), "nvmf": NvmfKind()}
_PATH_KEYS = {
    "target": ("path", "rpc_socket", "spdk_dir"),
    "fleet": ("emulator",),
    "load": ("job_file",),
    "storage": ("paths",),
    "fabric": ("spdk_dir",),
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


def load(file: Path, changes: Mapping[str, Any] | None = None) -> Plan:
    """Read a plan. `changes` are values by dotted key, as `overrides.parse` returns them.

    A relative path in the file starts from the file's folder, and one in `changes` from ours.
    """
    if file.suffix.lower() == ".fio":
        raise PenstockError(f"{file} is a fio job, not a plan; name it in a plan's load.job_file")
    text, changes = text_files.read(file, "the plan"), changes or {}
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PenstockError(mistakes.explain_syntax(file, text, str(error))) from error
    if not document:
        raise PenstockError(f"{file}: the plan is empty; {DEMO} is an example")
    _resolve_paths(document, file.absolute().parent)
    overrides.apply(document, changes)
    _resolve_paths(document, Path.cwd())

    def message(key: Sequence[str], cause: str) -> str:
        dotted = ".".join(key)
        if any(dotted in (each, each.partition(".")[0]) for each in changes):
            return f"--set {dotted}: {cause}"
        return f"{mistakes.locate(file, text, key)}: {dotted}: {cause}"

    if not (kind := _KINDS.get(str(name := document.get("kind", "vhost")))):
        cause = f'{name!r} is not allowed; write "vhost" for a plan with guests, "bdev" or "nvmf"'
        raise PenstockError(message(["kind"], cause))
    try:
        plan: Plan = kind.complete(kind.model.model_validate(document))
    except ValidationError as error:
        found = (message(*mistakes.explain(detail, kind.model)) for detail in error.errors())
        raise PenstockError("\n".join(dict.fromkeys(found))) from error
    except Conflict as error:
        raise PenstockError(message(error.key.split("."), str(error))) from error
    return plan


def demo() -> VhostPlan:
    """The plan that `penstock demo` runs."""
    return cast(VhostPlan, load(DEMO))


def _resolve_paths(document: dict[str, Any], folder: Path) -> None:
    def resolved(value: object) -> object:
        if isinstance(value, list):
            return [resolved(each) for each in value]
        return folder / Path(value).expanduser() if isinstance(value, str) else value

    for name, keys in _PATH_KEYS.items():
        if isinstance(table := document.get(name), dict):
            table.update({key: resolved(table[key]) for key in keys if key in table})
