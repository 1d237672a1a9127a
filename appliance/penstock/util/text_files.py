"""Reads the files that users write, such as plans and fio job files."""

from pathlib import Path

from penstock.errors import PenstockError


def read(file: Path, what: str) -> str:
    """Read UTF-8 text, which may have a BOM or CRLF. `what` is a name such as "the plan"."""
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PenstockError(f"cannot read {what} {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PenstockError(f"{file}:{line}: this is not UTF-8 text; save it as UTF-8") from error
