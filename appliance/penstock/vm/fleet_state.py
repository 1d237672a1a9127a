"""The record of a fleet, in its folder, from which any later command can take it down.

Each thing is written down before or as soon as it is made, so even kill -9 loses track of nothing.
"""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from penstock.errors import NotFound, PenstockError
from penstock.host.facts import Accel
from penstock.specs import Backend, Stack
from penstock.util import paths
from penstock.util.daemons import Daemon

_FILE = "fleet.json"


class Member(BaseModel):
    """One guest."""

    name: str
    stack: Stack
    disk: str
    """The name of its disk in the target, which is also the serial number."""
    cpus: list[int]
    boot_disk: str | None = None
    """The name of its root disk in the target, if that is a clone of the image."""
    given_serial: str | None = None
    """The serial number that a baseline shows in place of `disk`."""

    @property
    def serial(self) -> str:
        """What the guest finds its disk by."""
        return self.given_serial or self.disk


class Slice(BaseModel):
    """The part of a file or device that is one guest's disk on a baseline."""

    source: Path | None
    """None for a disk that keeps no data."""
    offset_bytes: int
    size_bytes: int
    block_size: int
    backend: Backend
    loop: Path | None = None
    partition: int | None = None


class FleetState(BaseModel):
    """Everything that a fleet consists of."""

    name: str
    id: str
    folder: Path
    uri: str
    rpc_socket: Path
    accel: Accel
    hugepages: bool
    target_cores: list[int]
    members: list[Member] = []
    owner: Daemon | None = None
    """The command whose end is the fleet's end. None for a fleet that stays up."""
    libvirtd: Daemon | None = None
    penstockd: Daemon | None = None
    split_bdev: str | None = None
    pool: str | None = None
    image_bdev: str | None = None
    baseline: Daemon | None = None
    """qemu-storage-daemon or SPDK."""
    workers: list[Daemon] = []
    """The threads that serve the disks, on a baseline without a daemon."""
    slices: dict[str, Slice] = {}
    """By disk."""
    made_lio_fabric: bool = False
    tags_objects: bool = False
    """False in a record of the first release, whose `pool` and `members` alone say what it made."""

    @property
    def tag(self) -> str:
        """The `owner` of the pool and the disks that the fleet makes."""
        return f"fleet:{self.id}"

    @property
    def scratch_file(self) -> Path:
        """The storage of a fleet that was given none."""
        return self.folder / "storage.raw"

    @property
    def baseline_log(self) -> Path:
        return self.folder / "baseline.log"

    @property
    def cgroup(self) -> str:
        """The name that `host_cgroups` has the fleet's limits under."""
        return f"{self.name}-{self.id[:8]}"

    def save(self) -> None:
        draft = self.folder / f"{_FILE}.new"
        draft.write_text(self.model_dump_json(indent=2))
        draft.replace(self.folder / _FILE)


def load_all() -> dict[str, FleetState]:
    """This user's fleets, by name."""
    fleets = {}
    for file in sorted(paths.state_dir().glob(f"*/{_FILE}")):
        try:
            fleets[file.parent.name] = FleetState.model_validate_json(file.read_bytes())
        except FileNotFoundError:
            continue  # Another command has just taken it down.
        except ValidationError as error:
            raise PenstockError(
                f"{file} is damaged; stop that fleet's processes and delete its folder"
            ) from error
    return fleets


def load(name: str) -> FleetState:
    """The fleet with this name."""
    if state := load_all().get(name):
        return state
    raise NotFound(f"there is no fleet named {name}; `penstock fleet list` shows them")
