"""Reads plan files.

Every mistake is reported at once, each with the file, the line, the key, the cause and the fix.
"""

import codecs
import difflib
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from penstock import paths
from penstock.errors import PenstockError
from penstock.specs import (
    CapacitySpec,
    Conflict,
    CriteriaSpec,
    FleetSpec,
    LimitSpec,
    LoadSpec,
    MatrixSpec,
    Plan,
    Spec,
    TargetSpec,
)

DEMO = paths.DATA / "plans" / "demo.toml"

_TABLES: dict[str, type[Spec]] = {
    "": Plan,
    "target": TargetSpec,
    "fleet": FleetSpec,
    "limit": LimitSpec,
    "load": LoadSpec,
    "matrix": MatrixSpec,
    "criteria": CriteriaSpec,
    "capacity": CapacitySpec,
}
_PATH_KEYS = (
    ("target", "path"),
    ("target", "rpc_socket"),
    ("target", "spdk_dir"),
    ("fleet", "emulator"),
    ("load", "job_file"),
)
# What people who know fio or libvirt will try first.
_SYNONYMS = {
    "bs": "block_size",
    "iodepth": "queue_depth",
    "qd": "queue_depth",
    "rw": "pattern",
    "rwmixread": "read_percent",
    "ramp_time": "ramp",
    "filename": "path",
    "guests": "vms",
    "hugepages": "memory_backing",
}


def load(file: Path) -> Plan:
    """Read a plan. Its relative paths start from its own folder."""
    text = _read_text(file)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PenstockError(_syntax_message(file, text, str(error))) from error
    if not document:
        raise PenstockError(f"{file}: the plan is empty; {DEMO} is an example")
    _resolve_paths(document, file.absolute().parent)
    try:
        plan = Plan.model_validate(document)
    except ValidationError as error:
        problems = [explain(detail) for detail in error.errors()]
        raise PenstockError(
            "\n".join(_locate(file, text, key, cause) for key, cause in problems)
        ) from error
    if plan.target.path and not plan.target.path.exists():
        cause = f"{plan.target.path} does not exist; create it, or remove `path` for a scratch file"
        raise PenstockError(_locate(file, text, ["target", "path"], cause))
    return plan


def explain(detail: ErrorDetails) -> tuple[list[str], str]:
    """Turn one of pydantic's findings into the key's path and a cause with its fix."""
    key = [part for part in detail["loc"] if isinstance(part, str)]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        return key + cause.key.split("."), str(cause)
    if cause is not None:
        return key, str(cause)
    match detail["type"]:
        case "extra_forbidden":
            return key, f"unknown key; {_suggest(key)}"
        case "missing":
            return key, "this key is required; add it"
        case "model_type":
            return key, f"this is a table; write [{key[-1]}] on its own line, with keys below"
        case "too_short":
            return key, "the list is empty; give at least one value"
    expected = re.sub(r"^Input should", "it should", detail["msg"])
    return key, f"{detail['input']!r} is not allowed; {expected}"


def _suggest(key: Sequence[str]) -> str:
    table, name = ".".join(key[:-1]), key[-1].lower()
    known = list(_TABLES[table].model_fields)
    name = _SYNONYMS.get(name, name)
    homes = [other for other, model in _TABLES.items() if name in model.model_fields]
    if homes and table not in homes:
        return f"`{name}` belongs " + (f"under [{homes[0]}]" if homes[0] else "above all tables")
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean `{close[0]}`?"
    return "the keys here are " + ", ".join(known)


def _read_text(file: Path) -> str:
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise PenstockError(f"cannot read the plan {file}: {error.strerror}") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PenstockError(f"{file}:{line}: this is not UTF-8 text; save it as UTF-8") from error
    return re.sub(r"\r\n?", "\n", text)


def _resolve_paths(document: dict[str, Any], folder: Path) -> None:
    for name, key in (
        ("target", "path"),
        ("target", "rpc_socket"),
        ("target", "spdk_dir"),
        ("fleet", "emulator"),
        ("load", "job_file"),
    ):
        table = document.get(name)
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = folder / Path(table[key]).expanduser()


def _syntax_message(file: Path, text: str, error: str) -> str:
    match = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", error)
    if not match:
        return f"{file}: {error}"
    lines = text.rstrip("\n").split("\n")
    number = min(int(match[2] or len(lines)), len(lines))
    line = lines[number - 1].strip()
    cause = f"this is not valid TOML ({match[1].lower()})"
    if "overwrite" in error or "twice" in error:
        cause = "this is given twice; remove one"
    elif pasted := re.search("[\u00a0\u2018\u2019\u201c\u201d]", line):
        cause = f"this holds a {unicodedata.name(pasted[0]).lower()}; type a plain one instead"
    elif bare := re.fullmatch(r"([\w.]+)\s*=\s*([\w/][\w/.% -]*?)\s*(#.*)?", line):
        cause = f'text and numbers with units need quotes; write {bare[1]} = "{bare[2]}"'
    return f"{file}:{number}: {line}: {cause}"


def _locate(file: Path, text: str, key: Sequence[str], cause: str) -> str:
    # tomllib keeps no positions. Take the line that spells the longest start of the key.
    best_length, place = 0, str(file)
    table: list[str] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if header := re.match(r"\s*\[+([\w.\"' -]+)\]", line):
            table = spelt = _split_key(header[1])
        elif assignment := re.match(r"([^=#]+)=", line):
            spelt = table + _split_key(assignment[1])
        else:
            continue
        if len(spelt) > best_length and list(key[: len(spelt)]) == spelt:
            best_length, place = len(spelt), f"{file}:{number}"
    return f"{place}: {'.'.join(key)}: {cause}"


def _split_key(dotted: str) -> list[str]:
    return [part.strip().strip("\"'") for part in dotted.split(".")]
