"""How far the set-up has come: the steps that are done, and those that failed at this boot."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import atomic

FILE = Path("/var/lib/penstock-appliance/record.json")


@dataclass
class Record:
    """What the appliance remembers between boots, besides the target's own saved state.

    It is saved before each step that depends on it. `applied` is set last, so an interrupted set-up
    is resumed. It is no `undo.Record`, as pydantic is slow to load.
    """

    applied: str | None = None
    """The hash of the user data that was last applied in full."""
    hugepage_bytes: int | None = None
    checked: dict[str, dict[str, str]] = field(default_factory=dict)
    """Whether each namespace was "empty" or a "pool" when first bound, by serial and id."""
    fleet: str | None = None
    iops: int | None = None

    @classmethod
    def load(cls) -> "Record":
        try:
            return cls(**json.loads(FILE.read_bytes()))
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError) as error:
            raise PenstockError(f"{FILE} is damaged; delete it, and reboot") from error

    def save(self) -> None:
        FILE.parent.mkdir(exist_ok=True)
        atomic.write(FILE, json.dumps(asdict(self), indent=2), mode=0o600)


class Problems(list[str]):
    """One message for each step that failed, so that one bad drive does not stop the others."""

    @contextmanager
    def collect(self, subject: str = "") -> Iterator[None]:
        """Run a step. If it fails, record why and continue after the block."""
        try:
            yield
        except (PenstockError, OSError) as error:
            self.append(f"{subject}: {error}" if subject else str(error))
