"""kill -9 under allocating writes and snapshots loses nothing that had completed.

`PENSTOCK_KILL_ROUNDS` sets the number of rounds.
"""

import fcntl
import itertools
import os
import random
import signal
import threading
import time
from contextlib import suppress

from penstock.errors import PenstockError
from penstock.target import RpcError

from ..framework import effort
from ..framework.lvols import assert_same, check_file, read_all
from ..framework.mock_guest.blk import WRITE_ZEROES, extent
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_guest.protocol import DEADLINE_S
from ..framework.rig import Rig, make_file, noise
from ..framework.waiting import wait_until

ROUNDS = effort.rounds(15, "PENSTOCK_KILL_ROUNDS")
DISK_BYTES = 4 * MIB
CLUSTER = 128 * KIB
SECTOR = 512
QUEUES, DEPTH = 2, 16
KEPT_SNAPSHOTS = 3


class Writer:
    """Keeps requests in flight, no two in the same place, and knows which have completed."""

    def __init__(self, guest, image, dice):
        self.guest, self.image, self.dice = guest, image, dice
        self.out, self.completed = [], 0

    def step(self):
        self.reap()
        dice = self.dice
        if is_erasure := dice.random() < 0.1:
            offset, size = dice.randrange(0, DISK_BYTES, CLUSTER), CLUSTER
        else:
            offset = dice.randrange(0, DISK_BYTES, SECTOR)
            size = min(SECTOR * dice.randint(1, dice.choice([8, 8, 300])), DISK_BYTES - offset)
        overlaps = any(at < offset + size and offset < at + len(data) for _, at, data in self.out)
        if overlaps or len(self.out) >= DEPTH:
            return
        queue = dice.randrange(QUEUES)
        if is_erasure:
            data = bytes(size)
            request = self.guest.begin(WRITE_ZEROES, data=extent(offset, size, 1), queue=queue)
        else:
            data = noise(size)
            request = self.guest.begin_write(offset, data, queue=queue)
        self.out.append((request, offset, data))

    def reap(self):
        for entry in [entry for entry in self.out if entry[0].is_done()]:
            request, offset, data = entry
            request.result()
            self.image[offset : offset + len(data)] = data
            self.out.remove(entry)
            self.completed += 1

    def accept_unfinished(self, found):
        """Each sector of a request that never completed may be old or new."""
        for _, offset, data in self.out:
            for at in range(0, len(data), SECTOR):
                place = slice(offset + at, offset + at + SECTOR)
                if found[place] == data[at : at + SECTOR]:
                    self.image[place] = found[place]


class Snapshotter(threading.Thread):
    """Takes and deletes snapshots until the daemon is gone."""

    def __init__(self, rig, prefix, kept):
        super().__init__(daemon=True)
        self.rig, self.prefix, self.kept = rig, prefix, list(kept)
        self.deleted, self.ending = [], None

    def run(self):
        try:
            for number in itertools.count():
                name = f"{self.prefix}-{number}"
                self.rig.call("bdev_lvol_snapshot", lvol_name="pool/disk", snapshot_name=name)
                self.kept.append(name)
                while len(self.kept) > KEPT_SNAPSHOTS:
                    name = self.kept.pop(number % KEPT_SNAPSHOTS)
                    self.rig.call("bdev_lvol_delete", name=f"pool/{name}")
                    self.deleted.append(name)
                time.sleep(0.01)
        except PenstockError as error:
            self.ending = error


def is_unlocked(file):
    with file.open("rb") as opened, suppress(BlockingIOError):
        fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True


def test_completed_writes_and_snapshots_survive_kill_9(folder, rig):
    home, file = folder / "victim", make_file(folder / "pool.img", 64 * MIB)
    home.mkdir()
    options = {"cores": sorted(os.sched_getaffinity(0))[:2]}
    options["extra_args"] = ["--state-dir", folder / "state"]
    with Rig(home, **options) as victim:
        victim.call("bdev_uring_create", name="base", filename=file, block_size=SECTOR)
        victim.call(
            "bdev_lvol_create_lvstore", bdev_name="base", lvs_name="pool", cluster_sz=CLUSTER
        )
        shape = {"size_in_mib": DISK_BYTES // MIB, "thin_provision": True}
        victim.call("bdev_lvol_create", lvs_name="pool", lvol_name="disk", **shape)
        victim.call("vhost_create_blk_controller", ctrlr="blk.disk", dev_name="pool/disk")

    dice, image, frozen = random.Random(0), bytearray(DISK_BYTES), {}
    writer = snapshotter = None
    interrupted = 0
    for turn in range(ROUNDS + 1):
        with Rig(home, **options) as victim:
            assert victim.call("penstock_state_get_pending") == []
            guest = victim.connect("blk.disk", queues=QUEUES)
            found = guest.read(0, DISK_BYTES)
            names = {entry["name"] for entry in victim.call("bdev_lvol_get_lvols")} - {"disk"}
            if writer:
                writer.accept_unfinished(found)
                assert set(snapshotter.kept) <= names
                assert names.isdisjoint(snapshotter.deleted)
            assert_same(found, image, f"the disk in round {turn}")
            for name in names & set(frozen):
                assert_same(read_all(victim, f"pool/{name}"), frozen[name], f"snapshot {name}")
            if turn == ROUNDS:
                break

            # One snapshot of known content lives through the whole of the next round.
            for name in names & set(frozen) - {f"still-{turn - 1}"}:
                victim.call("bdev_lvol_delete", name=f"pool/{name}")
            victim.call("bdev_lvol_snapshot", lvol_name="pool/disk", snapshot_name=f"still-{turn}")
            frozen = {name: frozen[name] for name in names & {f"still-{turn - 1}"}}
            frozen[f"still-{turn}"] = found
            passing = sorted(name for name in names if not name.startswith("still-"))

            writer = Writer(guest, image, dice)
            snapshotter = Snapshotter(victim, f"passing-{turn}", passing)
            snapshotter.start()
            goal, deadline = dice.randint(1, 400), time.monotonic() + DEADLINE_S
            while writer.completed < goal:
                writer.step()
                assert time.monotonic() < deadline, "the writes hang"
            victim.stop(signal.SIGKILL)
            writer.reap()
            snapshotter.join()
            assert not isinstance(snapshotter.ending, RpcError), snapshotter.ending
            snapshotter.kept += frozen
            interrupted += bool(writer.out)
        # The dead daemon's last writes hold the file, for as long as a busy disk takes.
        wait_until(lambda: is_unlocked(file))
        assert check_file(rig, file)["notes"] == []
    assert interrupted, "no kill met a request in flight"
