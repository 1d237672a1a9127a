"""Splits a fio job file into its jobs, with the file and line of each option.

fio would follow `include` anywhere and pass some values to a shell, so both are dealt with here,
and fio later sees only plain lines. What an option means is not this module's concern.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import text_files

_MAX_LINES = 2000
_MAX_INCLUDES = 32


@dataclass(frozen=True, order=True)
class Line:
    """A line without its comment."""

    file: Path
    number: int
    text: str

    def problem(self, cause: str) -> str:
        shown = self.text if len(self.text) <= 80 else f"{self.text[:77]}..."
        return f"{self.file}:{self.number}: {shown}: {cause}"


@dataclass(frozen=True)
class Section:
    """One job. `lines` begins with those of the [global] sections above it."""

    name: str
    header: Line
    lines: list[Line]


def read(file: Path) -> list[Section]:
    """The jobs of a file, in order."""
    sections: list[Section] = []
    shared: list[Line] = []
    current = None
    for count, line in enumerate(_lines(file, [])):
        if count == _MAX_LINES:
            raise PenstockError(f"{file} has over {_MAX_LINES:,} lines; is it the right file?")
        if header := re.fullmatch(r"\[\s*(\S.*)\]", line.text):
            name = header[1].rstrip()
            is_global = name.startswith("global") or name.lower() == "global"
            current = shared if is_global else list(shared)
            if current is not shared:
                sections.append(Section(name, line, current))
        elif current is None:
            raise PenstockError(line.problem("this is outside any section; put it below [global]"))
        else:
            current.append(line)
    if not sections and any(re.match(r"(rw|readwrite)\s*=", line.text) for line in shared):
        # Scripts add a section for each disk to such a file, and here there is one disk.
        return [Section(file.stem, shared[0], shared)]
    if not sections:
        raise PenstockError(f"{file}: there is no job; add a section such as [test]")
    return sections


def expand(value: str) -> str:
    """Replace each ${NAME} by that variable of the environment, as fio's client does."""

    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"{match[1]} is not in the environment; set it, or write the value")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", look_up, value)


def _lines(file: Path, included: list[Path]) -> Iterator[Line]:
    """`included` begins with the job file itself, and gains each file that is read."""
    included.append(file)
    folder = included[0].parent.resolve()
    for number, raw in enumerate(text_files.read(file, "the job file").split("\n"), start=1):
        if not (text := re.sub(r"[;#].*", "", raw).strip()):
            continue
        line = Line(file, number, text)
        if not (include := re.fullmatch(r"include\s+(.+)", text)):
            yield line
            continue
        other = file.parent / include[1]
        if not _is_file_in(other, folder):
            raise PenstockError(line.problem(f"there is no such file in {folder}; copy it there"))
        if len(included) > _MAX_INCLUDES:
            cause = f"there are over {_MAX_INCLUDES} includes; does a file include itself?"
            raise PenstockError(line.problem(cause))
        yield from _lines(other, included)


def _is_file_in(file: Path, folder: Path) -> bool:
    try:
        return file.is_file() and file.resolve().is_relative_to(folder)
    except OSError:
        return False
