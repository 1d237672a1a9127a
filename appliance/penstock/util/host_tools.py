"""The command lines of the small host tools that several layers use."""

from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import processes


def add_acl(path: Path, *entries: str) -> None:
    """Add entries such as "user:1000:rw" to a file's access control list."""
    processes.run("setfacl", "-m", ",".join(entries), path)


def load_module(name: str, *options: str) -> None:
    if not Path("/sys/module", name).exists():
        processes.run("modprobe", name, *options)


def has_module(name: str) -> bool:
    """Whether a kernel module is loaded, or could be."""
    try:
        load_module(name, "--dry-run")
    except PenstockError:
        return False
    return True
