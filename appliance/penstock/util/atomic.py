"""The package's one way to replace a file.

A reader sees either the old contents or the new ones, even after a crash or a power loss.
"""

import errno
import os
from pathlib import Path


def write(file: Path, text: str, *, mode: int = 0o666, durable: bool = True) -> None:
    """Replace `file` with UTF-8 text, which is on stable storage when this returns.

    The umask applies to `mode`. Two processes must not write the same file at once. Without
    `durable` nothing is flushed, so the new text survives a kill but perhaps not a power loss.
    """
    draft = file.with_name(f".{file.name}.new")
    draft.unlink(missing_ok=True)  # A killed command may have left one with another mode.
    try:
        draft.touch(mode, exist_ok=False)
        draft.write_text(text, encoding="utf-8")
        if durable:
            sync(draft)
        draft.replace(file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync(file.parent)


def sync(path: Path) -> None:
    """Flush a file's contents, or the names in a folder, to stable storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
