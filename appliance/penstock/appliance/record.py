"""What the appliance remembers between boots, beside the target's own saved state.

Each file is replaced whole and is durable before the step that depends on it.
"""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from penstock.errors import PenstockError

FILE = Path("/var/lib/penstock-appliance/record.json")


@dataclass
class Record:
    """`applied` is set last, so a set-up that was cut short is taken up again."""

    applied: str | None = None
    """The hash of the user data that was last applied in full."""
    hugepage_bytes: int | None = None
    checked: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each serial number, what each namespace held when it left the kernel: empty or pool."""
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
        write_durably(FILE, json.dumps(asdict(self), indent=2))


def write_durably(file: Path, text: str) -> None:
    """Replace a file with one that only its owner can read."""
    file.parent.mkdir(exist_ok=True)
    draft = file.with_name(f"{file.name}.draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as output:
        output.write(text)
        output.flush()
        os.fsync(output.fileno())
    draft.replace(file)
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
