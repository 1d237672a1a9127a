"""Reads the files that users write, such as plans and fio job files.

Each kind has a greatest size, so that a disk image named by mistake is refused at once.
"""

import io
import os
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import units


def read_bytes(file: Path, what: str, most_bytes: int) -> bytes:
    """Read a whole file. `what` is a name such as "the plan"."""
    try:
        with file.open("rb") as opened:
            # A pipe or a device states no size.
            if os.fstat(opened.fileno()).st_size <= most_bytes:
                content = opened.read(most_bytes + 1)
                if len(content) <= most_bytes:
                    return content
    except OSError as error:
        raise PenstockError(f"cannot read {what} {file}: {error.strerror}") from error
    most = units.format_size(most_bytes)
    raise PenstockError(f"{file} is over {most}, the most for {what}; is it the right file?")


def read(file: Path, what: str, most_bytes: int = units.MIB) -> str:
    """Read UTF-8 text, which may have a BOM or CRLF."""
    content = read_bytes(file, what, most_bytes)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PenstockError(f"{file}:{line}: this is not UTF-8 text; save it as UTF-8") from error
    if "\0" in text:
        raise PenstockError(
            f"{file} is not UTF-8 text, so it cannot be {what}; is it the right file?"
        )
    return text
