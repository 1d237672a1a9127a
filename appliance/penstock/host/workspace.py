"""A run's temporary folder, with the undo record of what the run has started or changed."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from penstock.errors import NotFound, PenstockError
from penstock.host import kernel_nvmf, nvme
from penstock.util import daemons, paths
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
    borrowed: tuple[str, Path] | None = None
    """The address of a drive that the run has taken from the kernel, and the root of its sysfs."""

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

    def bind(self, drive: nvme.Drive, root: Path) -> None:
        """Have a drive on VFIO until the run ends. The caller has checked what it holds."""
        if drive.driver == nvme.KERNEL_DRIVER:
            self.borrowed = drive.address, root
            self.save()
        nvme.bind(drive.address, force=True, root=root)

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
        """Stop the child, restore the settings and drivers, and delete the folder."""
        if self.child:
            self.child.stop()
        # A target that was still starting is not recorded yet.
        for process in daemons.writing_to(list(self.folder.glob("penstockd.log"))):
            process.stop()
        if self.fabric:
            kernel_nvmf.remove(kernel_nvmf.Tag(self.fabric))
        # A reboot resets the settings, and may give the drives' names to other drives.
        if self.owner and self.owner.is_of_this_boot():
            for setting, value in self.settings.items():
                with suppress(FileNotFoundError):  # The drive was removed.
                    if setting.read_text().strip() != value:
                        setting.write_text(value)
            if self.borrowed:
                with suppress(NotFound):
                    nvme.release(self.borrowed[0], keep=True, root=self.borrowed[1])
        shutil.rmtree(self.folder)


@contextmanager
def opened() -> Iterator[Workspace]:
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=paths.state_dir()))
    with Workspace(folder=folder).held() as workspace:
        yield workspace


sweep = Workspace.sweep
