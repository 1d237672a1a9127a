"""What the target should hold, and what each changing command does to that.

A command's `effect` changes a `State` in place, or raises `KeyError` if it must be refused.
A disk's data is known by a tag, which is the seed of the bytes at two places on it.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..framework.mock_guest.memory import MIB

POOL, SPARE_POOL, GROUP, DOMAIN = "tank", "spare", "gold", "vm"
BUSY = "busy"
"""The disk that is under load."""
NAMES = ("a", "b", "volume-0c9a1e4e-52d4-4b6e-9d61-7f3b2a8c5e10")
LABELS = ("one", "two")
HOST_NQN = "nqn.2026-01.com.example:other"
LEAST_BYTES, MOST_BYTES = 2 * MIB, 6 * MIB
ZEROES = 0


@dataclass
class Disk:
    size_bytes: int
    tag: int
    bus: str = "blk"
    thin: bool = True
    file: str | None = None
    shared: bool = False
    attached: bool = False
    iops: int | None = None
    in_group: bool = False


@dataclass
class State:
    disks: dict[str, Disk] = field(default_factory=dict)
    snapshots: dict[str, int] = field(default_factory=dict)
    """Their sizes."""
    snapshot_tags: dict[str, int] = field(default_factory=dict)
    pools: dict[str, int] = field(default_factory=dict)
    """Their warning thresholds."""
    pool_iops: int | None = None
    group_iops: int | None = None
    files: dict[str, int | None] = field(default_factory=dict)
    """In the data folder, with the tag of those that are exports."""


@dataclass(frozen=True)
class Command:
    kind: str
    words: list
    effect: Callable[[State], object]

    def applied(self, state):
        """The state afterwards, or None if the command must be refused."""
        state = copy.deepcopy(state)
        try:
            self.effect(state)
        except KeyError:
            return None
        return state


def require(condition):
    if not condition:
        raise KeyError


def local_volume(state, name):
    disk = state.disks[name]
    require(not disk.file and not disk.shared)
    return disk


class Commands:
    """Each public method makes a random command of one kind."""

    def __init__(self, random, host):
        self._random, self._host, self._numbers = random, host, itertools.count(1)
        self.kinds = [name for name in vars(Commands) if not name.startswith("_")]

    def __call__(self, kind, name):
        words, effect = getattr(self, kind)(name)
        return Command(kind, words, effect)

    def _new(self, name, disk):
        def effect(state):
            require(name not in state.disks)
            state.disks[name] = replace(disk)
            if disk.file:
                state.files[disk.file] = None

        return effect

    def _snapshot_of(self, name):
        return f"{name}@{self._random.choice(LABELS)}"

    def _iops(self):
        return 1_000_000 + next(self._numbers)

    def create_in_pool(self, name):
        bus, thin = self._random.choice(["blk", "scsi"]), self._random.random() < 0.5
        flags = ["--size", "3M", "--bus", bus, "--thin" if thin else "--thick"]
        disk = Disk(3 * MIB, ZEROES, bus, thin)
        return ["disk", "create", name, "--pool", POOL, *flags], self._new(name, disk)

    def create_on_file(self, name):
        disk = Disk(LEAST_BYTES, ZEROES, thin=False, file=f"{next(self._numbers)}.img")
        flags = ["--path", self._host.data / disk.file, "--size", "2M"]
        return ["disk", "create", name, *flags], self._new(name, disk)

    def import_raw(self, name, suffix="raw"):
        tag = self._random.getrandbits(32)
        image = self._host.make_image(tag, 3 * MIB, suffix)
        return ["disk", "import", name, image, "--pool", POOL], self._new(name, Disk(3 * MIB, tag))

    def import_qcow2(self, name):
        return self.import_raw(name, "qcow2")

    def export_raw(self, name, suffix="raw"):
        source = self._random.choice([name, self._snapshot_of(name)])
        file = f"{next(self._numbers)}.{suffix}"

        def effect(state):
            tag = state.snapshot_tags[source] if "@" in source else local_volume(state, name).tag
            state.files[file] = tag

        return ["disk", "export", source, self._host.data / file], effect

    def export_qcow2(self, name):
        return self.export_raw(name, "qcow2")

    def delete(self, name):
        def effect(state):
            disk = state.disks.pop(name)
            require(not disk.shared and not disk.attached)
            for label in LABELS:
                state.snapshots.pop(f"{name}@{label}", None)
                state.snapshot_tags.pop(f"{name}@{label}", None)

        return ["disk", "delete", name, "--snapshots", "-c", self._host.libvirt.qemu_uri], effect

    def grow(self, name):
        def effect(state):
            local_volume(state, name).size_bytes += MIB

        return ["disk", "resize", name, "+1M"], effect

    def shrink(self, name):
        def effect(state):
            local_volume(state, name).size_bytes = LEAST_BYTES

        return ["disk", "resize", name, "2M", "--shrink"], effect

    def snapshot(self, name, flags=()):
        snapshot = self._snapshot_of(name)

        def effect(state):
            disk = local_volume(state, name)
            require(snapshot not in state.snapshots)
            state.snapshots[snapshot], state.snapshot_tags[snapshot] = disk.size_bytes, disk.tag
            disk.thin = True

        return ["disk", "snapshot", snapshot, *flags], effect

    def snapshot_frozen(self, _name):
        return self.snapshot(BUSY, ["-c", self._host.libvirt.fake_uri])

    def delete_snapshot(self, name):
        snapshot = self._snapshot_of(self._random.choice([name, BUSY]))

        def effect(state):
            del state.snapshots[snapshot], state.snapshot_tags[snapshot]

        return ["disk", "delete", snapshot], effect

    def rollback(self, name):
        snapshot = self._snapshot_of(name)

        def effect(state):
            disk = local_volume(state, name)
            disk.size_bytes, disk.tag = state.snapshots[snapshot], state.snapshot_tags[snapshot]
            disk.thin = True

        return ["disk", "rollback", snapshot], effect

    def clone(self, name):
        snapshot = self._snapshot_of(self._random.choice(NAMES))

        def effect(state):
            self._new(name, Disk(state.snapshots[snapshot], state.snapshot_tags[snapshot]))(state)

        return ["disk", "clone", snapshot, name], effect

    def share(self, name):
        def effect(state):
            state.disks[name].shared = True

        return ["disk", "share", name, "--address", "127.0.0.1:0", "--allow", HOST_NQN], effect

    def unshare(self, name):
        def effect(state):
            state.disks[name].shared = False

        return ["disk", "unshare", name], effect

    def attach(self, name):
        def effect(state):
            state.disks[name].attached = True

        return ["disk", "attach", name, DOMAIN, "-c", self._host.libvirt.qemu_uri], effect

    def detach(self, name):
        def effect(state):
            require(state.disks[name].attached)
            state.disks[name].attached = False

        return ["disk", "detach", name, DOMAIN, "-c", self._host.libvirt.qemu_uri], effect

    def limit_disk(self, name):
        iops = self._iops()

        def effect(state):
            state.disks[name].iops = iops

        return ["limit", "set", "disk", name, "--iops", iops], effect

    def join_group(self, _name):
        def effect(state):
            require(state.group_iops)
            state.disks[BUSY].in_group = True

        return ["limit", "set", "disk", BUSY, "--group", GROUP], effect

    def limit_group(self, _name):
        iops = self._iops()
        words = ["limit", "set", "group", GROUP, "--iops", iops]
        return words, lambda state: setattr(state, "group_iops", iops)

    def clear_group(self, _name):
        def effect(state):
            require(state.group_iops)
            state.group_iops, state.disks[BUSY].in_group = None, False

        return ["limit", "clear", "group", GROUP], effect

    def limit_pool(self, _name):
        iops = self._iops()
        words = ["limit", "set", "pool", POOL, "--iops", iops]
        return words, lambda state: setattr(state, "pool_iops", iops)

    def clear_pool(self, _name):
        def effect(state):
            require(state.pool_iops)
            state.pool_iops = None

        return ["limit", "clear", "pool", POOL], effect

    def create_pool(self, _name):
        """On a file that is there already, or on a new one."""
        file = f"{next(self._numbers)}.pool"
        path, is_new = self._host.data / file, self._random.random() < 0.5
        if not is_new:
            path = self._host.make_image(ZEROES, 16 * MIB, "raw")

        def effect(state):
            require(SPARE_POOL not in state.pools)
            state.pools[SPARE_POOL] = 80
            state.files |= {file: None} if is_new else {}

        return ["pool", "create", SPARE_POOL, "--path", path, "--size", "16M"], effect

    def delete_pool(self, _name):
        return ["pool", "delete", SPARE_POOL], lambda state: state.pools.pop(SPARE_POOL)

    def set_pool(self, _name):
        percent = self._random.randrange(50, 95)
        words = ["pool", "set", POOL, "--warn", percent]
        return words, lambda state: state.pools.update({POOL: percent})

    def upgrade(self, _name):
        return ["upgrade"], lambda _state: None
