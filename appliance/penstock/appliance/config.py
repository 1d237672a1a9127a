"""The `penstock:` section of cloud-init user data.

Every mistake is reported at once, each with the line, the key, the cause and the fix.
"""

import difflib
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Self, get_args

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from penstock.appliance import user_data, yaml_bounds
from penstock.errors import PenstockError
from penstock.host import pci
from penstock.plans import mistakes
from penstock.specs import Bus, Conflict, Count, FleetSpec, Name, ObjectName, Size, Spec
from penstock.util import units

SECTION = "penstock"

Key = Sequence[str | int]


def _drive_name(name: str) -> str:
    if re.search(r"n\d+(p\d+)*$", name):
        raise ValueError(f"{name!r} would be taken for a namespace; write it like nvme0")
    return name


class DriveSpec(Spec):
    """An NVMe drive. Its namespaces become the bdevs NAMEn1, NAMEn2 and so on."""

    name: Annotated[Name, AfterValidator(_drive_name)]
    address: Annotated[str, AfterValidator(pci.parse_address)] | None = None
    serial: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _has_serial_or_address(self) -> Self:
        if not (self.address or self.serial):
            raise Conflict("serial", "say which drive this is, with `serial` or `address`")
        return self


class SplitSpec(Spec):
    """Equal parts of a bdev, BDEVp0, BDEVp1 and so on."""

    bdev: str
    parts: Count
    size: Size | None = None

    @model_validator(mode="after")
    def _is_in_mebibytes(self) -> Self:
        if self.size and self.size % units.MIB:
            raise Conflict("size", "a part is a whole number of MiB; write it like 256MiB")
        return self


class PoolSpec(Spec):
    """An lvol store."""

    name: ObjectName
    bdev: str
    cluster_size: Size | None = None


class DiskSpec(Spec):
    """A vhost socket, for a whole bdev or for a new volume of a pool."""

    name: ObjectName
    bdev: str | None = None
    pool: ObjectName | None = None
    size: Size | None = None
    thin: bool = True
    bus: Bus = "blk"
    serial: str | None = None
    readonly: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.bdev is None) == (self.pool is None):
            raise Conflict("pool", "give either `pool` and `size`, or `bdev`")
        if self.pool and not self.size:
            raise Conflict("size", "a disk in a pool needs a size; write it like 20GiB")
        for key in {"size", "thin"} & self.model_fields_set if self.bdev else ():
            raise Conflict(key, "this disk is the whole of its bdev; remove this key")
        return self


class ApplianceFleetSpec(FleetSpec):
    """A fleet as in a plan, with a bdev of its own for its disks."""

    name: Name = "fleet"
    bdev: str


class LimitsSpec(Spec):
    """The cgroup limit on each fleet guest's disk."""

    iops: Count


class Config(Spec):
    """The whole section."""

    hugepages: Annotated[int, BeforeValidator(units.parse_size)] | None = None
    drives: tuple[DriveSpec, ...] = ()
    splits: tuple[SplitSpec, ...] = ()
    pools: tuple[PoolSpec, ...] = ()
    disks: tuple[DiskSpec, ...] = ()
    fleet: ApplianceFleetSpec | None = None
    limits: LimitsSpec | None = None

    def users(self) -> list[tuple[str, str]]:
        """The path of each key that names a bdev, together with that bdev."""
        found = [
            (f"{kind}.{index}.bdev", entry.bdev)
            for kind in ("splits", "pools", "disks")
            for index, entry in enumerate(getattr(self, kind))
            if entry.bdev is not None
        ]
        return found + ([("fleet.bdev", self.fleet.bdev)] if self.fleet else [])

    @model_validator(mode="after")
    def _has_no_duplicates(self) -> Self:
        unique = ("drives.name", "drives.serial", "drives.address", "pools.name", "disks.name")
        for kind, field in (each.split(".") for each in unique):
            values = [getattr(entry, field) for entry in getattr(self, kind)]
            for index, value in enumerate(values):
                if value is not None and value in values[:index]:
                    raise Conflict(f"{kind}.{index}.{field}", f"{value} is given twice; change one")
        return self

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        taken: dict[str, str] = {}
        for key, bdev in self.users():
            if bdev in taken:
                raise Conflict(key, f"{taken[bdev]} has {bdev} already; split it to share it")
            self._check_bdev(key, bdev, taken)
            taken[bdev] = key
        for index, disk in enumerate(self.disks):
            if disk.pool and disk.pool not in (pool.name for pool in self.pools):
                raise Conflict(f"disks.{index}.pool", f"no pool is named {disk.pool}; add it")
        if self.limits and not self.fleet:
            raise Conflict("limits", "limits are set inside a fleet's guests; add `fleet`")
        return self

    def _check_bdev(self, key: str, bdev: str, taken: dict[str, str]) -> None:
        if part := re.fullmatch(r"(.+n\d+(?:p\d+)*)p(0|[1-9]\d*)", bdev):
            split = next((each for each in self.splits if each.bdev == part[1]), None)
            if not split or split.bdev not in taken:
                raise Conflict(key, f"nothing makes {bdev}; put a split of {part[1]} before it")
            if int(part[2]) >= split.parts:
                raise Conflict(key, f"the parts of {part[1]} are p0 to p{split.parts - 1}")
        elif namespace_of(bdev)[0] not in (drive.name for drive in self.drives):
            example = self.drives[0].name if self.drives else "nvme0"
            raise Conflict(
                key, f"{bdev!r} is no namespace of a drive in `drives`; write it like {example}n1"
            )


def namespace_of(bdev: str) -> tuple[str, int]:
    """The drive and the namespace that a bdev lies on: ("nvme0", 2) for nvme0n2p5."""
    match = re.fullmatch(r"(.+)n([1-9]\d*)(?:p\d+)*", bdev)
    return (match[1], int(match[2])) if match else ("", 0)


def parse(text: bytes, source: str = "user-data") -> Config:
    """Read a cloud-config. Without a `penstock:` section it asks for nothing."""
    if not user_data.is_plain(text):
        raise PenstockError(
            f"{source}:1: cloud-init ignores this file; make {user_data.HEADER} its first line, "
            "and save it as UTF-8 without a byte order mark"
        )
    return parse_yaml(text, source)


def parse_yaml(text: bytes, source: str) -> Config:
    """Like `parse`, whatever the first line is."""
    yaml_bounds.check(text, source)
    try:
        # Every value stays text, since YAML's own rules read 0000:00:04.0 and 0123 as numbers.
        loader = yaml.BaseLoader(text)
        root = loader.get_single_node()
        document = loader.construct_document(root) if root else None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise PenstockError(f"{source}:{line}: this is not valid YAML: {cause}") from error
    except yaml.YAMLError as error:
        raise PenstockError(f"{source}: this is not UTF-8 text; save it as UTF-8") from error
    if root is None:
        return Config()
    if not isinstance(document, dict):
        raise PenstockError(f"{source}: this holds no keys; start with `{SECTION}:`")
    problems = _misplaced(document) + _repeated(root, [])
    section = document.get(SECTION)
    try:
        # cloud-init writes an empty section as null.
        config = Config.model_validate(section if section and section != "null" else {})
    except ValidationError as error:
        problems += [_explain(detail) for detail in error.errors()]
    mistakes.refuse(problems, describer(source, root))
    return config


def describer(source: str, root: yaml.Node | None) -> Callable[[tuple[Key, str]], str]:
    """A function that words a key's problem, with its line in `root` if that is given."""

    def describe(problem: tuple[Key, str]) -> str:
        key, why = problem
        return f"{source}{f':{_line(root, key)}' if root else ''}: {_dotted(key)}: {why}"

    return describe


def _misplaced(document: dict[str, object]) -> list[tuple[Key, str]]:
    found: list[tuple[Key, str]] = []
    for key in document.keys() - {SECTION}:
        if key in Config.model_fields:
            found.append(([key], f"this belongs under `{SECTION}:`; indent it"))
        elif difflib.get_close_matches(key.lower(), [SECTION], cutoff=0.8):
            found.append(([key], f"unknown key; did you mean `{SECTION}`?"))
    return sorted(found)


def _children(node: yaml.Node) -> list[tuple[str | int, yaml.Node, yaml.Node]]:
    """For each child: its key or index, the node at which it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(key.value, key, value) for key, value in node.value]
    if isinstance(node, yaml.SequenceNode):
        return [(index, item, item) for index, item in enumerate(node.value)]
    return []


def _repeated(node: yaml.Node, path: Key) -> list[tuple[Key, str]]:
    """Find keys that are given twice, of which YAML would silently use the last."""
    found: list[tuple[Key, str]] = []
    seen = set()
    for name, _, value in _children(node):
        if path or name == SECTION:
            if name in seen:
                found.append(([*path, name], "this is given twice; remove or merge one"))
            seen.add(name)
            found += _repeated(value, [*path, name])
    return found


def _explain(detail: ErrorDetails) -> tuple[Key, str]:
    key: list[str | int] = [SECTION, *detail["loc"]]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, Conflict):
        inner = [int(part) if part.isdigit() else part for part in cause.key.split(".")]
        return key + inner, str(cause)
    match detail["type"]:
        case "extra_forbidden":
            # Each key of `Config` that has keys of its own is `Spec | None` or `tuple[Spec, ...]`.
            parent = Config.model_fields[str(key[1])] if len(key) > 2 else None
            known = list((get_args(parent.annotation)[0] if parent else Config).model_fields)
            close = difflib.get_close_matches(str(key[-1]).lower(), known, n=1)
            hint = f"did you mean `{close[0]}`?" if close else "use " + ", ".join(known)
            return key, f"unknown key; {hint}"
        case "model_type":
            return key, "this needs keys of its own, each written `key: value` and indented below"
        case "tuple_type":
            return key, "this is a list; start each entry with `- `"
    return key, mistakes.explain(detail)[1]


def _line(node: yaml.Node, key: Key) -> int:
    """The line of the key or, if the text lacks it, of its nearest parent."""
    place = node
    for part in key:
        matches = [(start, value) for name, start, value in _children(node) if name == part]
        if not matches:
            break
        place, node = matches[-1]
    return int(place.start_mark.line) + 1


def _dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]
