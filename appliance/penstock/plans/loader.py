"""Reads plan files.

Every mistake is reported at once, each with the file, the line, the key, the cause and the fix.
"""

import difflib
import re
import tomllib
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from penstock.errors import PenstockError
from penstock.load import job_files
from penstock.plans import overrides
from penstock.specs import Conflict, Plan, Spec
from penstock.util import paths, text_files

SpecT = TypeVar("SpecT", bound=Spec)

SHIPPED = paths.DATA / "plans"
DEMO = SHIPPED / "demo.toml"

_PATH_KEYS = (
    ("target", "path"),
    ("target", "rpc_socket"),
    ("target", "spdk_dir"),
    ("fleet", "emulator"),
    ("load", "job_file"),
    ("storage", "paths"),
    ("fabric", "spdk_dir"),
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
    "host": "hosts",
    "hugepages": "memory_backing",
    "stacks": "stack",
    "runs": "repeats",
    "bw": "bandwidth",
    "latency": "p99",
}


def shipped() -> dict[str, Path]:
    """The plans that come with Penstock, by name."""
    return {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}


def find(name: str) -> Path:
    """The user's file of this name, or else the shipped plan."""
    if Path(name).is_file() or not re.fullmatch(r"[\w-]+", name):
        return Path(name)
    if file := shipped().get(name):
        return file
    close = difflib.get_close_matches(name, shipped(), n=1)
    fix = f"did you mean {close[0]}?" if close else "`penstock run --list` shows the shipped ones"
    raise PenstockError(f"there is no plan named {name}; {fix}")


class Source:
    """A plan's file with the command line's changes, not yet checked.

    Relative paths start from the file's folder, and those of the changes from the current one.
    """

    def __init__(self, file: Path, changes: Mapping[str, Any] | None = None) -> None:
        self._file, self._changes = file, changes or {}
        if file.suffix.lower() == ".fio":
            raise PenstockError(
                f"{file} is a fio job, not a plan; name it in a plan's load.job_file"
            )
        self._text = text_files.read(file, "the plan")
        try:
            self.document = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise PenstockError(_syntax_message(file, self._text, str(error))) from error
        if not self.document:
            raise PenstockError(f"{file}: the plan is empty; {DEMO} is an example")
        _resolve_paths(self.document, file.absolute().parent)
        overrides.apply(self.document, self._changes)
        _resolve_paths(self.document, Path.cwd())

    def validate(self, model: type[SpecT]) -> SpecT:
        """The plan, or every mistake in it."""
        try:
            return model.model_validate(self.document)
        except ValidationError as error:
            problems = (self.mistake(*explain(detail, model)) for detail in error.errors())
            raise PenstockError("\n".join(dict.fromkeys(problems))) from error

    def mistake(self, key: Sequence[str], cause: str) -> str:
        """A message that starts with where the key was given."""
        dotted = ".".join(key)
        if any(dotted in (each, each.partition(".")[0]) for each in self._changes):
            return f"--set {dotted}: {cause}"
        return _locate(self._file, self._text, key, cause)


def load(file: Path, changes: Mapping[str, Any] | None = None) -> Plan:
    """Read a plan with guests. `changes` are values by dotted key, as `--set` gives them."""
    source = Source(file, changes)
    plan = source.validate(Plan)
    if plan.target.path and not plan.hosts and not plan.target.path.exists():
        cause = f"{plan.target.path} does not exist; create it, or remove `path` for a scratch file"
        raise PenstockError(source.mistake(["target", "path"], cause))
    if not (job_file := plan.load.job_file):
        return plan
    if not job_file.is_file():
        raise PenstockError(source.mistake(["load", "job_file"], f"{job_file} is not a file"))
    jobs = job_files.read(job_file, limited=plan.limit is not None)
    for key in {"ramp", "runtime"} - plan.load.model_fields_set:
        if times := [time for job in jobs if (time := getattr(job, key)) is not None]:
            source.document["load"][key] = max(times)
    return source.validate(Plan)


def explain(detail: ErrorDetails, model: type[Spec] = Plan) -> tuple[list[str], str]:
    """Turn one of pydantic's findings into the key's path and a cause with its fix."""
    key = [part for part in detail["loc"] if isinstance(part, str)]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        return key + cause.key.split("."), str(cause)
    if cause is not None:
        return key, str(cause)
    match detail["type"]:
        case "extra_forbidden":
            return key, f"unknown key; {_suggest(key, _tables(model))}"
        case "missing":
            return key, "this key is required; add it"
        case "model_type":
            return key, f"this is a table; write [{key[-1]}] on its own line, with keys below"
        case "too_short":
            return key, "the list is empty; give at least one value"
    expected = re.sub(r"^Input should", "it should", detail["msg"])
    return key, f"{detail['input']!r} is not allowed; {expected}"


def _tables(model: type[Spec]) -> dict[str, type[Spec]]:
    return {"": model} | {
        name: table
        for name, field in model.model_fields.items()
        for table in (field.annotation, *get_args(field.annotation))
        if isinstance(table, type) and issubclass(table, Spec)
    }


def _suggest(key: Sequence[str], tables: Mapping[str, type[Spec]]) -> str:
    table, name = ".".join(key[:-1]), key[-1].lower()
    known = list(tables[table].model_fields)
    name = name if name in known else _SYNONYMS.get(name, name)
    homes = [other for other, model in tables.items() if name in model.model_fields]
    if homes and table not in homes:
        return f"`{name}` belongs " + (f"under [{homes[0]}]" if homes[0] else "above all tables")
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean `{close[0]}`?"
    return "the keys here are " + ", ".join(known)


def _resolve_paths(document: dict[str, Any], folder: Path) -> None:
    def resolved(value: object) -> object:
        if isinstance(value, list):
            return [resolved(each) for each in value]
        return folder / Path(value).expanduser() if isinstance(value, str) else value

    for name, key in _PATH_KEYS:
        table = document.get(name)
        if isinstance(table, dict) and key in table:
            table[key] = resolved(table[key])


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
    elif line.startswith("```"):
        cause = "this is Markdown, copied along with the plan; remove each such line"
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
