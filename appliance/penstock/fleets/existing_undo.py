"""Puts the user's running domains and their disks' limits back as they were before a run.

If the run is killed, a watchdog process does so at once, since a live disk must not keep a test's
limit. If that is killed too, the next command does.
"""

import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import libvirt
from pydantic import BaseModel, Field

from penstock.errors import NotFound, PenstockError
from penstock.storage import disks, qos
from penstock.storage.disks import Disk
from penstock.target import Target
from penstock.util import locks, paths, processes
from penstock.util.progress import Progress, silent
from penstock.util.undo import UndoRecord
from penstock.util.waiting import wait_until
from penstock.vm import hypervisor
from penstock.vm.guests import in_parallel
from penstock.vm.running_domains import RunningDomain


class UsedDomain(BaseModel):
    name: str
    uuid: str
    turn_io_off: bool
    """Whether its io controller was off before the run."""


class ExistingRun(UndoRecord):
    """What one run has changed in domains and a target that it does not own."""

    PATTERN = ".domains-*/run.json"
    IF_DAMAGED = "check `penstock limit show`, and delete its folder"

    id: str
    uri: str
    rpc_socket: Path
    domains: list[UsedDomain]
    limits: dict[str, dict[str, int | str | None]] = Field(default_factory=dict)
    """The limits that each disk had before the run changed them, by the disk's id."""
    groups: list[str] = Field(default_factory=list)
    """The groups that the run has created in the target."""

    @property
    def folder(self) -> Path:
        return paths.state_dir() / f".domains-{self.id}"

    @property
    def file(self) -> Path:
        return self.folder / "run.json"

    @property
    def description(self) -> str:
        return f"the test of {', '.join(each.name for each in self.domains)}"

    @contextmanager
    def watched(self, progress: Progress = silent) -> Iterator[None]:
        """Hold the record during the block, with a watchdog. A domain takes one test at a time."""
        self.sweep(progress)
        with ExitStack() as stack:
            with processes.uninterrupted(), locks.held_among_users("domains", "a running domain"):
                self._check_domains_are_free()
                watchdog = processes.start_module(__name__, self.file, stdout=subprocess.DEVNULL)
                stack.enter_context(watchdog)
                stack.callback(watchdog.kill)
                self.folder.mkdir(mode=0o700)
                stack.enter_context(self.held(progress))
            yield

    def save_limits(self, served: Sequence[Disk], groups: Sequence[str]) -> None:
        """Call this before changing these disks' limits, and before creating these groups."""
        rows = qos.of_disks(Target(self.rpc_socket), served)
        for disk, row in zip(served, rows, strict=True):
            self.limits[disk.id] = {key: row[key] for key in qos.DISK_KEYS}
        self.groups += groups
        self.save()

    def restore_limits(self) -> None:
        """Undo the changes that `save_limits` was told of."""
        if not (self.limits or self.groups):
            return
        target = Target(self.rpc_socket)
        for disk in disks.list_disks(target):
            if disk.id in self.limits:
                qos.set_disk(target, disk, self.limits[disk.id])
        for group in self.groups:
            with suppress(NotFound):
                qos.delete_group(target, group)
        # A paused guest may keep the record for long, and the user may change limits meanwhile.
        self.limits, self.groups = {}, []
        self.save()

    def undo(self, progress: Progress) -> None:
        with locks.held_among_users(f"domains/{self.id}", self.description):
            if not self.file.exists():
                return  # Another command has undone it, and the user may have set limits since.
            problems = []
            for step in (self._clean_guests, self.restore_limits):
                try:
                    step()
                except PenstockError as error:
                    problems.append(str(error))
            if problems:
                raise PenstockError(
                    f"{'; '.join(problems)}. Each `penstock` command tries again to undo "
                    f"{self.description}, until you delete {self.folder}"
                )
            shutil.rmtree(self.folder)

    def _check_domains_are_free(self) -> None:
        others = filter(None, map(self.load, self.files()))
        taken = {each.uuid: other for other in others for each in other.domains}
        if busy := next((each for each in self.domains if each.uuid in taken), None):
            raise PenstockError(
                f"another run is testing {busy.name}, or is not undone yet; wait for it "
                f"(its record is {taken[busy.uuid].file})"
            )

    def _clean_guests(self) -> None:
        def clean(used: UsedDomain) -> PenstockError | None:
            try:
                self._clean_guest(connection, used)
            except PenstockError as error:
                return error
            return None

        with closing(hypervisor.connect(self.uri)) as connection:
            errors = [str(each) for each in in_parallel(clean, self.domains) if each]
        if errors:
            raise PenstockError("; ".join(errors))

    def _clean_guest(self, connection: libvirt.virConnect, used: UsedDomain) -> None:
        """Nothing of a run outlasts its guest's shutdown."""
        with suppress(NotFound), hypervisor.explained(f"cannot reach {used.name}"):
            domain = connection.lookupByUUIDString(used.uuid)
            if domain.isActive() or domain.hasManagedSaveImage():
                RunningDomain.of(domain, self.id).clean_up(turn_io_off=used.turn_io_off)


def _watch(file: Path) -> None:
    # A service manager or a logout signals every process, and the run may die of that.
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    sys.stdin.buffer.read()
    # The run's pipe closes a moment before its process is gone.
    if (record := ExistingRun.load(file)) and wait_until(record.is_abandoned, 30):
        record.undo(silent)


if __name__ == "__main__":
    _watch(Path(sys.argv[1]))
