"""Checks a file of user data as a boot would read it, with cloud-init's own reader and schema.

That is the system's cloud-init, or the one that `make deps` unpacks in a checkout.
"""

import difflib
import gzip
import io
import re
import subprocess
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from penstock.appliance import cloud_init_reader, config, user_data
from penstock.appliance.config import SECTION, Config, Key
from penstock.errors import PenstockError
from penstock.plans import mistakes
from penstock.util import paths, processes, text_files, units

MAX_BYTES = 16 * units.MIB
# This is more than cloud-init knows.
MAX_KEYS = 200
SYSTEM_PYTHON = Path("/usr/bin/python3")
UNPACKED_CLOUD_INIT = Path(__file__).resolve().parents[3] / "build/cloud-init"

_TIMEOUT_S = 300
_STAGES = ("cloud_init_modules", "cloud_config_modules", "cloud_final_modules")
# cloud-init reads these itself, so no module's schema has them.
_OWN_KEYS = ("merge_how", "merge_type", "launch-index", "system_info", "output", "reporting")
_QUOTE = (
    "in this format cloud-init reads values such as 0000:01:00.0 and 0123 as numbers; "
    "put each address, serial and name in quotes"
)
_WHERE_IT_IS = "use the `penstock` of a built checkout, or of the appliance"


class _Part(BaseModel):
    name: str
    text: str


class _Invalid(BaseModel):
    key: list[str | int]
    why: str


class _Reading(BaseModel):
    """What `cloud_init_reader` prints."""

    merged: str
    parts: list[_Part]
    problems: list[str]
    unchecked: list[str]
    invalid: list[_Invalid]
    keys_by_module: dict[str, list[str]]


@dataclass(frozen=True)
class Checked:
    section: Config
    warnings: list[str]


def text_to_apply(file: Path) -> bytes:
    """The cloud-config that a boot would take from this file."""
    raw = _read(file)
    reading = _ask_cloud_init(raw, file) if user_data.is_packed(raw) else None
    return user_data.applied(raw, reading.merged.encode() if reading else b"")


def check(file: Path) -> Checked:
    """Fail if a boot would refuse the file, or would ignore a key that is meant to do something."""
    raw, source = _read(file), str(file)
    is_packed = user_data.is_packed(raw)
    text = user_data.applied(raw, b"")
    section, root = config.parse(text, source), yaml.compose(text, yaml.BaseLoader)
    if root and len(root.value) > MAX_KEYS:
        raise PenstockError(
            f"{source} has {len(root.value):,} keys at its top level, and the most is {MAX_KEYS}; "
            "is it the right file?"
        )
    if not (reading := _ask_cloud_init(raw, file)):
        return Checked(section, [f"cloud-init's keys were not checked; for that, {_WHERE_IT_IS}"])
    mistakes.refuse(reading.problems, lambda problem: f"{source}: cloud-init: {problem}")
    if is_packed:
        text = user_data.applied(raw, reading.merged.encode())
        section = _packed_section(text, reading.parts, source)
    document = yaml.load(reading.merged, yaml.BaseLoader) or {}
    problems, unknown = _judge_keys(document, reading.keys_by_module)
    problems += [(each.key, each.why) for each in reading.invalid]
    describe = config.describer(source, root)
    mistakes.refuse(problems, describe)
    warnings = [describe(([key], "nothing reads this key")) for key in unknown]
    warnings += [f"{source}: only a boot can check {what}" for what in reading.unchecked]
    return Checked(section, warnings)


def _read(file: Path) -> bytes:
    raw = text_files.read_bytes(file, "the user data", MAX_BYTES)
    if raw.startswith(user_data.GZIP_MAGIC):
        try:
            with gzip.open(io.BytesIO(raw)) as unzipped:
                size_bytes = len(unzipped.read(MAX_BYTES + 1))
        except (OSError, EOFError, zlib.error) as error:
            raise PenstockError(f"{file}: this gzip file is damaged; compress it again") from error
        if size_bytes > MAX_BYTES:
            most = units.format_size(MAX_BYTES)
            raise PenstockError(f"{file} unpacks to over {most}, the most for the user data")
    return raw


def _ask_cloud_init(raw: bytes, file: Path) -> _Reading | None:
    """None means that this machine has no cloud-init, which a plain file can do without."""
    folders = UNPACKED_CLOUD_INIT, Path(__file__).parents[2]
    arguments = cloud_init_reader.__file__, file, file.with_name("meta-data"), *folders
    if SYSTEM_PYTHON.exists():
        as_bytes: dict[str, Any] = {"input": raw, "stdin": None, "text": False, "errors": None}
        try:
            done: Any = processes.capture(
                [SYSTEM_PYTHON, "-I", *arguments], timeout=_TIMEOUT_S, **as_bytes
            )
        except subprocess.TimeoutExpired as error:
            raise PenstockError(
                f"{file}: cloud-init did not read this in {_TIMEOUT_S} s"
            ) from error
        if done.returncode == 0:
            return _Reading.model_validate_json(done.stdout)
        if done.returncode != cloud_init_reader.NOT_INSTALLED:
            raise PenstockError(mistakes.shorten(done.stderr.decode(errors="replace").strip()))
    if user_data.is_packed(raw):
        raise PenstockError(f"{file}: only cloud-init can read this format; {_WHERE_IT_IS}")
    return None


def _packed_section(merged: bytes, parts: list[_Part], source: str) -> Config:
    """cloud-init writes the parts anew, so the one with the section is read as written too."""
    holders = [part for part in parts if re.search(rf"(?m)^{SECTION} *:", part.text)]
    if len(holders) != 1 or any(f"{user_data.HEADER}-jsonp" in part.text for part in parts):
        section = config.parse(merged, f"{source}, as merged")
        _check_spelling(section, "\n".join(part.text for part in parts), source)
        return section
    written = config.parse_yaml(holders[0].text.encode(), f"{source}, {holders[0].name}")
    with suppress(PenstockError):
        if config.parse(merged) == written:
            return written
    raise PenstockError(f"{source}, {holders[0].name}: {_QUOTE}")


def _check_spelling(section: Config, written: str, source: str) -> None:
    """Fail if the merge has made a name or a serial that no part spells."""
    values = [value for it in section.drives for value in (it.name, it.serial)]
    values += [value for it in section.disks for value in (it.name, it.serial)]
    values += [it.name for it in section.pools]
    for value in filter(None, values):
        if not re.search(rf"(?<!\w){re.escape(value)}(?!\w)", written):
            raise PenstockError(f"{source}: a value has become {value}: {_QUOTE}")


def _judge_keys(
    document: dict[str, Any], keys_by_module: dict[str, list[str]]
) -> tuple[list[tuple[Key, str]], list[str]]:
    """The top-level keys that are mistakes, and those that are only unknown."""
    settings = yaml.safe_load((paths.DATA / "cloud.cfg").read_bytes())
    listed = (entry for stage in _STAGES for entry in document.get(stage, settings[stage]))
    names = (str(entry[0] if entry and isinstance(entry, list) else entry) for entry in listed)
    modules = {"base_config", *(name.replace("-", "_").removeprefix("cc_") for name in names)}
    working = {SECTION, *_OWN_KEYS, *settings}
    working |= {key for module in modules for key in keys_by_module.get(module, ())}
    idle = {key: module for module, keys in keys_by_module.items() for key in keys}
    problems: list[tuple[Key, str]] = []
    unknown = []
    others = [key for key in document if key not in working]
    for key in others:
        if key in idle:
            why = f"the appliance does not run cloud-init's {idle[key]} module; remove this key"
            problems.append(([key], why))
        elif len(others) > mistakes.MOST_LISTED:
            problems.append(([key], "unknown key"))
        elif close := difflib.get_close_matches(key.lower(), working, n=1, cutoff=0.8):
            problems.append(([key], f"unknown key; did you mean `{close[0]}`?"))
        else:
            unknown.append(key)
    return problems, unknown
