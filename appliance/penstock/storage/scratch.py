"""Scratch folders for imports and exports that do not outlive their command, even if it is killed.

Each folder has a watchdog process, which waits for the command's end of a pipe to close. It then
cancels the target's exports into the folder, and removes the folder.
"""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from penstock.errors import PenstockError
from penstock.target import Target
from penstock.util import processes

_REMOVAL_ATTEMPTS = 3


@contextmanager
def folder_in(parent: Path, target: Target) -> Iterator[Path]:
    """A new folder that only we and root can enter, for the length of the block."""
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise PenstockError(f"{parent} is not a folder that you can write to; choose another")
    folder = parent.absolute() / f".penstock-{secrets.token_hex(8)}"
    with ExitStack() as held:
        with processes.uninterrupted():
            watchdog = processes.start_module(
                __name__, folder, target.rpc_socket.absolute(), stdout=subprocess.DEVNULL
            )
            held.callback(_finish, watchdog, folder)
            folder.mkdir(mode=0o700)
        yield folder


@contextmanager
def opened_to(target: Target, folder: Path, *, writable: bool) -> Iterator[None]:
    """Let a target that runs as a user of its own into root's scratch folder, for the block.

    Root goes on to use the folder, so what the target leaves there must be plain files.
    """
    uid = target.rpc_socket.stat().st_uid if os.geteuid() == 0 else 0
    if uid == 0:
        yield
        return
    processes.add_acl(folder, f"user:{uid}:{'rwx' if writable else 'x'}")
    for file in folder.iterdir():
        processes.add_acl(file, f"user:{uid}:r")
    try:
        yield
    finally:
        folder.chmod(0o700)
    if any(file.is_symlink() or not file.is_file() for file in folder.iterdir()):
        raise PenstockError(f"the target left something other than a file in {folder}")


def _finish(watchdog: subprocess.Popen[bytes], folder: Path) -> None:
    with processes.uninterrupted():
        watchdog.communicate()
        shutil.rmtree(folder, ignore_errors=True)  # In case the watchdog itself was killed.


def _watch(folder: Path, target: Target) -> None:
    sys.stdin.buffer.read()
    # A call that the command sent just before it died can start an export during the removal.
    for _ in range(_REMOVAL_ATTEMPTS):
        with suppress(PenstockError):
            for job in target.query("penstock_job_list"):
                is_ours = job["kind"] == "export" and Path(job["path"]).parent == folder
                if is_ours and job["state"] == "running":
                    target.change("penstock_job_cancel", id=job["id"])
        shutil.rmtree(folder, ignore_errors=True)
        if not folder.exists():
            return


if __name__ == "__main__":
    _watch(Path(sys.argv[1]), Target(Path(sys.argv[2])))
