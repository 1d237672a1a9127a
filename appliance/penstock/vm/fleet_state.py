"""The record of a fleet, in its folder, from which any later command can take it down.

Each resource is recorded before or as soon as it is created, so even kill -9 loses track of
nothing.
"""

from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from penstock.errors import NotFound
from penstock.host.facts import Accel
from penstock.results.placement import Placement
from penstock.specs import Backend, Stack
from penstock.util.daemons import Daemon
from penstock.util.undo import Record

# The release dd5b2cc recorded one name or null where there is now a list.
_Names = Annotated[list[str], BeforeValidator(lambda it: [it] if isinstance(it, str) else it or [])]

_MAX_UNCROWDED_GUESTS_PER_CPU = 4


def is_crowded(accel: Accel, vms: int, cpus: int) -> bool:
    """Whether so many emulated guests share each CPU that their wake-ups alone could fill it."""
    return accel == "tcg" and vms > _MAX_UNCROWDED_GUESTS_PER_CPU * cpus


class Member(BaseModel):
    name: str
    stack: Stack
    disk: str
    """The name of its disk in the target, which is also the serial number."""
    cpus: list[int]
    drive: int = 0
    """The index of its drive among those that the fleet was given."""
    reactors: list[int] = []
    """The CPUs that serve its disk. If there are none, all of the target's do."""
    boot_disk: str | None = None
    """The name of its root disk in the target, if that is a clone of the image."""
    given_serial: str | None = None
    """The serial number that a baseline shows in place of `disk`."""

    @property
    def serial(self) -> str:
        """The serial number by which the guest finds its disk."""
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


class FleetState(Record):
    PATTERN = "*/fleet.json"
    IF_DAMAGED = "stop that fleet's processes and delete its folder"

    name: str
    id: str
    folder: Path
    uri: str
    rpc_socket: Path
    accel: Accel
    hugepages: bool
    target_cores: list[int]
    placement: Placement | None = None
    """Where the guests started. The release dd5b2cc recorded none."""
    members: list[Member] = Field(default_factory=list)
    owner: Daemon | None = None
    """The command that the fleet ends with, or None for a fleet that stays up."""
    libvirtd: Daemon | None = None
    penstockd: Daemon | None = None
    split_bdevs: _Names = Field([], validation_alias=AliasChoices("split_bdevs", "split_bdev"))
    pools: _Names = Field([], validation_alias=AliasChoices("pools", "pool"))
    image_bdev: str | None = None
    baseline: Daemon | None = None
    """The process of qemu-storage-daemon or SPDK."""
    workers: list[Daemon] = Field(default_factory=list)
    """The threads that serve the disks, on a baseline without a daemon."""
    slices: dict[str, Slice] = Field(default_factory=dict)
    """Each baseline disk's slice, by the disk's name."""
    made_lio_fabric: bool = False
    tags_objects: bool = False
    """Whether its pool and disks carry `tag`. Those of the release dd5b2cc have no owner."""

    @property
    def tag(self) -> str:
        """The `owner` of the pool and the disks that the fleet creates."""
        return f"fleet:{self.id}"

    @property
    def group_prefix(self) -> str:
        """What the names of its limit groups begin with."""
        return f"fleet-{self.id[:8]}-"

    def cores_for(self, member: Member) -> list[int]:
        """The CPUs that serve a guest's disk."""
        return member.reactors or self.target_cores

    def cpumask_for(self, member: Member) -> str | None:
        """The same as an RPC's `cpumask`, or None if all reactors serve it."""
        cores = self.cores_for(member)
        return None if cores == self.target_cores else f"[{','.join(map(str, cores))}]"

    @property
    def is_crowded(self) -> bool:
        cpus = {cpu for member in self.members for cpu in member.cpus}
        return is_crowded(self.accel, len(self.members), len(cpus))

    @property
    def scratch_file(self) -> Path:
        """The file that holds the disks if the user names no storage."""
        return self.folder / "storage.raw"

    @property
    def baseline_log(self) -> Path:
        return self.folder / "baseline.log"

    @property
    def cgroup(self) -> str:
        """The name of the fleet's CPU limit in `host.cgroups`."""
        return f"{self.name}-{self.id[:8]}"

    @property
    def file(self) -> Path:
        return self.folder / "fleet.json"


def load_all() -> dict[str, FleetState]:
    """This user's fleets, by name."""
    states = {file.parent.name: FleetState.load(file) for file in FleetState.files()}
    return {name: state for name, state in states.items() if state}


def on_target(rpc_socket: Path) -> list[FleetState]:
    """The fleets whose disks are in the target on this socket."""
    return [it for it in load_all().values() if it.rpc_socket.resolve() == rpc_socket.resolve()]


def load(name: str) -> FleetState:
    if state := load_all().get(name):
        return state
    raise NotFound(f"there is no fleet named {name}; `penstock fleet list` shows them")
