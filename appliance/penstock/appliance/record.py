"""What the appliance remembers between boots, besides the target's own saved state.

It is saved before each step that depends on it. It is no `undo.Record`, as pydantic is slow to
load.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import atomic

FILE = Path("/var/lib/penstock-appliance/record.json")


@dataclass
class Record:
    """The progress of the set-up. `applied` is set last, so an interrupted one is resumed."""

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
