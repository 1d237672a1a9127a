"""A record on disk of what a command has changed, from which any later command can undo it.

A command saves each change in its record before making it, so even kill -9 loses track of nothing.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from penstock.errors import PenstockError
from penstock.util import atomic, paths, processes
from penstock.util.daemons import Daemon
from penstock.util.progress import Progress, silent


class Record(BaseModel):
    """A JSON file in the state folder. The names of a subclass's fields are a stored format."""

    PATTERN: ClassVar[str]
    """The glob that finds this class's files in the state folder."""
    IF_DAMAGED: ClassVar[str] = "delete it"
    """What the user should do about a file that cannot be parsed."""

    @property
    @abstractmethod
    def file(self) -> Path:
        """Where the record is stored."""

    def save(self, *, durable: bool = True) -> None:
        """Store the record where only this user can read it."""
        atomic.write(self.file, self.model_dump_json(indent=2), mode=0o600, durable=durable)

    @classmethod
    def load(cls, file: Path) -> Self | None:
        """The record in a file, or None if there is no such file."""
        try:
            return cls.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError as error:
            raise PenstockError(f"{file} is damaged; {cls.IF_DAMAGED}") from error

    @classmethod
    def files(cls) -> list[Path]:
        """The files of all this user's records of this class."""
        return sorted(paths.state_dir().glob(cls.PATTERN))


class UndoRecord(Record):
    """A record that `sweep` undoes once it is abandoned. It has a field for each kind of change."""

    owner: Daemon | None = None
    """The process that holds the record. With None, the changes outlast their command."""

    @property
    @abstractmethod
    def description(self) -> str:
        """What messages call the recorded changes, such as "fleet db"."""

    @abstractmethod
    def undo(self, progress: Progress) -> None:
        """Undo the changes, and delete `file` last. It must be safe to run this twice."""

    def is_abandoned(self) -> bool:
        """Whether the owner has ended without undoing the changes."""
        return self.owner is not None and not self.owner.is_running()

    @contextmanager
    def held(self, progress: Progress = silent) -> Iterator[Self]:
        """Own the record for the length of the block, and then undo it."""
        self.owner = Daemon.current()
        try:
            self.save()
            yield self
        finally:
            with processes.uninterrupted():
                self.undo(progress)

    @classmethod
    def sweep(cls, progress: Progress = silent) -> None:
        """Undo each abandoned record. One that cannot be undone stays for the next sweep."""
        for file in cls.files():
            subject = str(file)
            try:
                if (record := cls.load(file)) and record.is_abandoned():
                    subject = record.description
                    progress(f"Removing {subject}, left by a command that was killed")
                    with processes.uninterrupted():
                        record.undo(progress)
            except (OSError, PenstockError) as error:
                if file.exists():  # Otherwise another command's sweep has just undone it.
                    progress(f"Cannot remove {subject} for now: {error}")
