"""Reads the files that people type, however their editor saved them."""

import codecs
import re
from pathlib import Path

from penstock.errors import PenstockError


def read(file: Path, what: str) -> str:
    """The text, with plain line ends. `what` names the file in an error, such as "the plan"."""
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise PenstockError(f"cannot read {what} {file}: {error.strerror}") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise PenstockError(f"{file}:{line}: this is not UTF-8 text; save it as UTF-8") from error
    return re.sub(r"\r\n?", "\n", text)
