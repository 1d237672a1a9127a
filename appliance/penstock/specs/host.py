"""A described host: the file that `run --dry-run --on` reads and `doctor --describe` writes."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from penstock.host import pci
from penstock.host.topology import MAX_CPUS, Core, Node, Topology
from penstock.specs.fleet import MAX_DRIVES, NumberSet
from penstock.specs.values import Conflict, ListOf, NonEmptyListOf, Size, Spec
from penstock.util import units

_Name = Literal["path", "nvme"]
_SizeOrZero = Annotated[int, BeforeValidator(units.parse_size)]
_Number = Annotated[int, Field(ge=0), BeforeValidator(units.parse_count)]


@dataclass(frozen=True)
class Drive:
    """What a fleet must know of a drive before opening it. None stands for unknown."""

    name: str
    node: int | None = None
    size_bytes: int | None = None


class DriveSpec(Spec):
    """A drive that a plan can name, by either of its names."""

    path: str | None = None
    nvme: Annotated[str, AfterValidator(pci.parse_address)] | None = None
    size: Size | None = None

    @model_validator(mode="after")
    def _has_a_name(self) -> Self:
        if not (self.path or self.nvme):
            raise Conflict("path", "a drive needs `path` or `nvme`; add one")
        return self


class NodeSpec(Spec):
    """One NUMA node. Its cores and its drives are each either counted or listed."""

    id: Annotated[_Number, Field(lt=1024)] | None = None
    cores: Annotated[_Number, Field(le=MAX_CPUS)] = 0
    threads: Annotated[_Number, Field(ge=1, le=8)] = 1
    siblings: ListOf[Annotated[NumberSet, Field(min_length=1)]] = ()
    """The CPUs of each core."""
    memory: _SizeOrZero
    hugepages_2m: _SizeOrZero | None = None
    """Without this and the next key, all of `memory` could be reserved in pages of either size."""
    hugepages_1g: _SizeOrZero | None = None
    drives: Annotated[_Number, Field(le=MAX_DRIVES)] = 0
    drive_size: Size | None = None
    drive: ListOf[DriveSpec] = ()

    @model_validator(mode="after")
    def _counts_or_lists(self) -> Self:
        self._refuse_both("cores", "siblings")
        self._refuse_both("drives", "drive")
        if not {"cores", "siblings"} & self.model_fields_set:
            raise Conflict("cores", "this key is required; add it")
        if (self.hugepages_2m or 0) + (self.hugepages_1g or 0) > self.memory:
            raise Conflict("memory", "this includes the hugepages, so it cannot be less; raise it")
        return self

    def as_node(self, number: int, cores: tuple[Core, ...]) -> Node:
        small, large = self.hugepages_2m or 0, self.hugepages_1g or 0
        ordinary_bytes = self.memory - small - large
        if self.hugepages_2m is None and self.hugepages_1g is None:
            small = large = self.memory
        return Node(number, cores, ordinary_bytes, {2 * units.MIB: small, units.GIB: large})


class HostSpec(Spec):
    kvm: bool = True
    isolated: NumberSet = ()
    node: NonEmptyListOf[NodeSpec]

    @model_validator(mode="after")
    def _numbers_everything_once(self) -> Self:
        count = sum(node.cores * node.threads + sum(map(len, node.siblings)) for node in self.node)
        if not 0 < count <= MAX_CPUS:
            raise Conflict("node", f"these have {count:,} CPUs; describe 1 to {MAX_CPUS:,}")
        if sum(node.drives + len(node.drive) for node in self.node) > MAX_DRIVES:
            raise Conflict("node", f"these have too many drives; the most is {MAX_DRIVES}")
        if len(set(self._ids())) < len(self.node):
            raise Conflict("node.id", "two nodes have the same number; change one")
        if len(cpus := set(self.topology.cpus)) < count:
            raise Conflict("node.siblings", "a CPU is in two cores; list each once")
        if missing := set(self.isolated) - cpus:
            raise Conflict("isolated", f"no node has CPU {min(missing)}; remove it")
        names = Counter(it.name for key in get_args(_Name) for it in self._drives(key))
        for name, count in names.items():
            if count > 1:
                raise Conflict("node.drive", f"two drives are called {name}; rename one")
        return self

    def _ids(self) -> list[int]:
        return [index if node.id is None else node.id for index, node in enumerate(self.node)]

    @property
    def topology(self) -> Topology:
        """Counted CPUs are numbered as on most servers: all first threads, then their siblings."""
        total, firsts, nodes = sum(node.cores for node in self.node), itertools.count(), []
        for number, node in zip(self._ids(), self.node, strict=True):
            counted = (
                tuple(range(first, first + total * node.threads, total))
                for first in itertools.islice(firsts, node.cores)
            )
            nodes.append(node.as_node(number, node.siblings or tuple(counted)))
        return Topology(tuple(nodes), frozenset(self.isolated))

    def drives(self, key: _Name) -> dict[str, Drive]:
        """The drives that have this kind of name. Counted ones are /dev/nvme0n1 and so on."""
        return {drive.name: drive for drive in self._drives(key)}

    def _drives(self, key: _Name) -> Iterator[Drive]:
        indexes = itertools.count()
        for number, node in zip(self._ids(), self.node, strict=True):
            paths = [f"/dev/nvme{index}n1" for index in itertools.islice(indexes, node.drives)]
            for drive in node.drive or [DriveSpec(path=path) for path in paths]:
                if name := getattr(drive, key):
                    yield Drive(name, number, drive.size or node.drive_size)
