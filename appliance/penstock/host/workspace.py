"""A run's temporary folder, with the undo record of what the run has started or changed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from penstock.errors import PenstockError
from penstock.host import kernel_nvmf
from penstock.util import paths
from penstock.util.daemons import Daemon
from penstock.util.progress import Progress
from penstock.util.undo import UndoRecord

# The fleets' folders are beside these, and no fleet's name starts with a dot.
_PREFIX = ".bdev-"


class Workspace(UndoRecord):
    """Everything that a run has made, started or changed."""

    PATTERN = f"{_PREFIX}*/run.json"
    IF_DAMAGED = "delete its folder"

    folder: Path
    child: Daemon | None = None
    settings: dict[Path, str] = {}  # noqa: RUF012 (pydantic copies a default)
    """The sysfs files that the run has changed, each with its earlier value."""
    fabric: str | None = None
    """The `kernel_nvmf.Tag` of the kernel's NVMe-oF objects that the run has made."""

    @property
    def file(self) -> Path:
        return self.folder / "run.json"

    @property
    def description(self) -> str:
        return "the rest of a run"

    def adopt(self, pid: int) -> None:
        """Record the process that has the drives open now."""
        self.child = Daemon.of(pid)
        self.save()

    def claim_fabric(self, tag: str) -> None:
        """Record the tag, before anything is made under it."""
        self.fabric = tag
        self.save()

    def change(self, setting: Path, value: str) -> None:
        """Change a sysfs file until the run ends."""
        try:
            self.settings.setdefault(setting, setting.read_text().strip())
            self.save()
            setting.write_text(value)
        except OSError as error:
            raise PenstockError(
                f"cannot tune {setting}: {error.strerror}; run as root, or set `tune = false` "
                "under [storage]"
            ) from error

    def undo(self, progress: Progress) -> None:
        """Stop the child, restore the settings, and delete the folder."""
        if self.child:
            self.child.stop()
        if self.fabric:
            kernel_nvmf.remove(kernel_nvmf.Tag(self.fabric))
        # A reboot resets the settings, and may give the drives' names to other drives.
        if self.owner and self.owner.is_of_this_boot():
            for setting, value in self.settings.items():
                with suppress(FileNotFoundError):  # The drive was removed.
                    if setting.read_text().strip() != value:
                        setting.write_text(value)
        shutil.rmtree(self.folder)


@contextmanager
def opened() -> Iterator[Workspace]:
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=paths.state_dir()))
    with Workspace(folder=folder).held() as workspace:
        yield workspace


sweep = Workspace.sweep
