"""Turns a mistake in a plan into a message with its line, its key, its cause and its fix."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, get_args

from pydantic_core import ErrorDetails

from penstock.errors import PenstockError
from penstock.plans.keys import NAMED_TABLES
from penstock.specs import Conflict, Spec, VhostPlan

MOST_LISTED = 20
_MOST_CHARACTERS = 600

_Mistake = TypeVar("_Mistake")

# These are the names that people who know fio or libvirt try first.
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
    "startdelay": "start",
    "delay": "start",
}


def refuse(found: Sequence[_Mistake], describe: Callable[[_Mistake], str]) -> None:
    """Fail if there are mistakes, with a line for each unless there are too many to read."""
    if len(found) > MOST_LISTED:
        raise PenstockError(
            f"{shorten(describe(found[0]))} (the first of {len(found):,} mistakes; "
            f"over {MOST_LISTED} are not listed, so check that this is the right file)"
        )
    if found:
        raise PenstockError("\n".join(dict.fromkeys(shorten(describe(each)) for each in found)))


def shorten(message: str) -> str:
    """Leave out the middle of a message that quotes a long value. Its place and its fix stay."""
    half = _MOST_CHARACTERS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"


def explain(detail: ErrorDetails, model: type[Spec] = VhostPlan) -> tuple[list[str], str]:
    """Turn one of pydantic's errors into the key's path and a cause with its fix."""
    place = detail["loc"]
    # Only the index of a tenant or a group is a part of the key. Those of other lists are not.
    kept = 2 if place and place[0] in NAMED_TABLES else 0
    key = [*map(str, place[:kept]), *(part for part in place[kept:] if isinstance(part, str))]
    table = ".".join(part for part in key if not part.isdecimal())
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        return key + cause.key.split("."), str(cause)
    if cause is not None:
        is_sweep = isinstance(detail["input"], list) and key[-2:-1] == ["limit"]
        return key, str(cause) + ", or list several under [matrix.limit]" * is_sweep
    match detail["type"]:
        case "extra_forbidden":
            return key, f"unknown key; {_suggest(key, _tables(model))}"
        case "missing":
            return key, "this key is required; add it"
        case "model_type":
            return key, f"this is a table; write {_header(table)} on its own line, with keys below"
        case "too_short":
            return key, "the list is empty; give at least one value"
    expected = re.sub(r"^Input should", "it should", detail["msg"])
    return key, f"{detail['input']!r} is not allowed; {expected}"


def _tables(model: type[Spec], path: str = "") -> dict[str, type[Spec]]:
    """Every table by its dotted name. The plan's own come before those within them."""
    own = {
        f"{path}.{name}".lstrip("."): table
        for name, field in model.model_fields.items()
        for table in _specs_in(field.annotation)
    }
    nested = {name: it for each, table in own.items() for name, it in _tables(table, each).items()}
    return {path: model} | own | nested


def _specs_in(annotation: object) -> Iterator[type[Spec]]:
    for argument in get_args(annotation):
        yield from _specs_in(argument)
    if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, Spec):
        yield annotation


def _header(table: str) -> str:
    return f"[[{table}]]" if table in NAMED_TABLES else f"[{table}]"


def _suggest(key: Sequence[str], tables: Mapping[str, type[Spec]]) -> str:
    table, name = ".".join(part for part in key[:-1] if not part.isdecimal()), key[-1].lower()
    known = list(tables[table].model_fields)
    name = name if name in known else _SYNONYMS.get(name, name)
    homes = [other for other, model in tables.items() if name in model.model_fields]
    if homes and table not in homes:
        home = next((each for each in homes if each.startswith(table.split(".")[0])), homes[0])
        return f"`{name}` belongs " + (f"under {_header(home)}" if home else "above all tables")
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean `{close[0]}`?"
    return "the keys here are " + ", ".join(known)


def explain_syntax(file: Path, text: str, error: str) -> str:
    """Turn tomllib's error into a message that quotes the line."""
    match = re.fullmatch(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", error)
    if not match:
        return f"{file}: {error}"
    lines = text.rstrip("\n").split("\n")
    number = min(int(match[2] or len(lines)), len(lines))
    line = lines[number - 1].strip()
    cause = f"this is not valid TOML ({match[1].lower()})"
    if "overwrite" in error or "twice" in error:
        cause = "this is given twice; remove one"
    elif len(line) < _MOST_CHARACTERS and (
        bare := re.fullmatch(r"([\w.]+)\s*=\s*([\w/][\w/.% -]*?)\s*(#.*)?", line)
    ):
        cause = f'text and numbers with units need quotes; write {bare[1]} = "{bare[2]}"'
    return shorten(f"{file}:{number}: {line}: {cause}")


def locate(file: Path, text: str, key: Sequence[str]) -> str:
    """Return "FILE:LINE" for the line that names the longest prefix of a key."""
    # tomllib keeps no positions, so we scan the text ourselves.
    best_length, place = 0, str(file)
    table: list[str] = []
    seen = Counter[str]()
    for number, line in enumerate(text.split("\n"), start=1):
        if header := re.match(r"\s*\[+([\w.\"' -]+)\]", line):
            table = spelt = _split_key(header[1])
            if table[0] in NAMED_TABLES:
                seen[table[0]] += len(table) == 1
                table.insert(1, str(seen[table[0]] - 1))
        elif assignment := re.match(r"([^=#]+)=", line):
            spelt = table + _split_key(assignment[1])
        else:
            continue
        if len(spelt) > best_length and list(key[: len(spelt)]) == spelt:
            best_length, place = len(spelt), f"{file}:{number}"
    return place


def _split_key(dotted: str) -> list[str]:
    return [part.strip().strip("\"'") for part in dotted.split(".")]
