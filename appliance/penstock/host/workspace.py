"""A run's folder, with the record from which any later command can undo what the run did.

A kernel setting is written down before it is changed, so even kill -9 leaves none changed for good.
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from penstock.errors import PenstockError
from penstock.host import kernel_nvmf
from penstock.util import paths, processes
from penstock.util.daemons import Daemon
from penstock.util.progress import Progress, silent

# No fleet's name starts with a dot.
_PREFIX = ".bdev-"
_FILE = "run.json"


class Workspace(BaseModel):
    """Everything that a run has made, started or changed."""

    folder: Path
    owner: Daemon
    child: Daemon | None = None
    settings: dict[Path, str] = {}
    """Files of sysfs, and what each held before."""
    fabric: str | None = None
    """The `kernel_nvmf.Tag` of whatever it has made of the kernel's NVMe-oF."""

    def save(self) -> None:
        draft = self.folder / f"{_FILE}.new"
        draft.write_text(self.model_dump_json())
        draft.replace(self.folder / _FILE)

    def adopt(self, pid: int) -> None:
        """Note the process that has the drives open now."""
        self.child = Daemon.of(pid)
        self.save()

    def claim_fabric(self, tag: str) -> None:
        """Note the tag, before anything is made under it."""
        self.fabric = tag
        self.save()

    def change(self, setting: Path, value: str) -> None:
        """Change a file of sysfs until the run ends."""
        try:
            self.settings.setdefault(setting, setting.read_text().strip())
            self.save()
            setting.write_text(value)
        except OSError as error:
            raise PenstockError(
                f"cannot tune {setting}: {error.strerror}; run as root, or set `tune = false` "
                "under [storage]"
            ) from error

    def remove(self) -> None:
        """Stop the child, put the settings back, and delete the folder."""
        with processes.uninterrupted():
            if self.child:
                self.child.stop()
            if self.fabric:
                kernel_nvmf.remove(kernel_nvmf.Tag(self.fabric))
            # After a reboot the settings are gone, and the names may be other drives'.
            if self.owner.started.split("+")[0] == Daemon.of(os.getpid()).started.split("+")[0]:
                for setting, value in self.settings.items():
                    with suppress(FileNotFoundError):  # The drive was removed.
                        if setting.read_text().strip() != value:
                            setting.write_text(value)
            shutil.rmtree(self.folder)


@contextmanager
def opened() -> Iterator[Workspace]:
    """A workspace for the length of the block."""
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=paths.state_dir()))
    workspace = Workspace(folder=folder, owner=Daemon.of(os.getpid()))
    try:
        workspace.save()
        yield workspace
    finally:
        workspace.remove()


def sweep(progress: Progress = silent) -> None:
    """Undo the runs of commands that were killed."""
    for file in paths.state_dir().glob(f"{_PREFIX}*/{_FILE}"):
        try:
            left = Workspace.model_validate_json(file.read_bytes())
            if not left.owner.is_running():
                progress("Removing the rest of a run, left by a command that was killed")
                left.remove()
        except FileNotFoundError:
            continue  # Its own command, or another, has just removed it.
        except (OSError, ValidationError, PenstockError) as error:
            progress(f"{file.parent} stays for now: {error}")
