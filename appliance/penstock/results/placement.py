"""Where a fleet ran on one host: its drives, reactors and guests, by NUMA node and CPU.

`fleets.placement` chooses it. Results and a fleet's record store it, so no field may be renamed.
"""

from pydantic import BaseModel


class PlacedNode(BaseModel):
    id: int
    cores: list[list[int]]
    """The CPUs of each core."""


class PlacedDrive(BaseModel):
    name: str
    node: int | None
    """None if the drive has no node, or the firmware does not report it."""
    reactors: list[int]
    """The CPUs of the reactors that serve its disks."""


class PlacedGuest(BaseModel):
    drive: int
    """An index into `Placement.drives`."""
    node: int
    vcpus: list[int]
    """The CPU of each vCPU."""
    emulator: list[int]
    """The CPUs of QEMU's own threads."""
    memory_node: int | None
    """The node that its memory comes from, or None if that is left to the kernel."""


class Placement(BaseModel):
    nodes: list[PlacedNode]
    isolated: list[int] = []
    excluded: list[int] = []
    """The CPUs that a cpuset or an affinity mask forbade."""
    reactors: list[int]
    drives: list[PlacedDrive]
    guests: list[PlacedGuest]
    guest_memory_bytes: int
    page_bytes: int | None
    """The size of the guests' hugepages, or None if they have ordinary memory."""
