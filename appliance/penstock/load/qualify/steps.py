"""The checks of a drive. Each ends by reading back all that every disk must hold.

The namespace is split in five. The middle part holds a pool with four volumes, and the others are
disks, so that the drive's first and last blocks are used too.
"""

import random
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.host.workspace import Workspace
from penstock.load import perf
from penstock.load.qualify.checked_disk import WINDOW_BYTES, CheckedDisk, DataPath, batches
from penstock.load.qualify.front_end import TIMEOUT_S
from penstock.load.qualify.requests import Request
from penstock.storage import drives
from penstock.target import start_target
from penstock.util import processes, units
from penstock.util.units import GIB, KIB, MIB
from penstock.util.waiting import wait_until

MIN_NAMESPACE_BYTES = 64 * MIB
PATHS = [
    DataPath(bus, layout, memory)
    for memory in ("copied", "pinned")
    for layout in ("split", "lvol")
    for bus in ("blk", "scsi")
]

_POOL = "qualify"
_RESTORE_TIMEOUT_S = 60


class NotApplicable(Exception):
    """A step cannot be taken on this drive. The text says why."""


class Trial:
    """A target of our own with one drive. Each step returns what it has shown, or raises."""

    def __init__(self, workspace: Workspace, address: str, seed: int, load_s: float) -> None:
        self._workspace, self._address, self._load_s = workspace, address, load_s
        self._is_simulated = drives.transport(address)[0] == "memory"
        self._chance = random.Random(seed)
        self._connections = ExitStack()
        self._disks: list[CheckedDisk] = []
        self.controller = ""
        self.bdev: dict[str, Any] = {}

    def steps(self) -> dict[str, Callable[[], str]]:
        """The steps that follow `attach`, in order. All of them write."""
        return {
            "create disks": self.create_disks,
            "write and read": self.write_and_read,
            "trim": self.trim,
            "write zeroes": self.write_zeroes,
            "flush": self.flush,
            "controller reset": self.reset,
            "daemon crash": self.crash,
            "load": self.load,
            "erase and detach": self.erase_and_detach,
        }

    def start_target(self) -> None:
        with processes.uninterrupted():
            self._running = start_target(
                self._workspace.folder,
                # The host's own target takes the first core by default.
                cores=facts.usable_cores()[-1:],
                hugepages=not self._is_simulated,
                extra_args=["--state-dir", str(self._workspace.folder / "state")],
            )
            self._workspace.adopt(self._running.process.pid)
        self.target = replace(self._running.client, timeout_s=TIMEOUT_S)

    def disconnect(self) -> None:
        self._connections.close()

    def attach(self, namespace: int | None) -> str:
        with drives.attaching(self.target, self._address, namespace) as name:
            self.bdev = self.target.bdevs()[name]
        self.controller, _, number = name.rpartition("n")
        size = units.format_size(size_of(self.bdev))
        return f"namespace {number} has {size} in blocks of {self.bdev['block_size']} bytes"

    def create_disks(self) -> str:
        call = self.target.call
        parts = self.target.call_unexamined(
            "bdev_split_create", base_bdev=self.bdev["name"], split_count=5
        )
        call("bdev_lvol_create_lvstore", bdev_name=parts.pop(2), lvs_name=_POOL, force=True)
        (pool,) = call("bdev_lvol_get_lvstores")
        volume_mib = min(GIB, pool["free_clusters"] // 4 * pool["cluster_size"]) // MIB
        for path in PATHS:
            name = str(path)
            if path.layout == "split":
                bdev = parts.pop(0)
            else:
                volume = {"lvol_name": name, "size_in_mib": volume_mib, "thin_provision": True}
                bdev = call("bdev_lvol_create", lvs_name=_POOL, **volume)
            if path.bus == "blk":
                call("vhost_create_blk_controller", ctrlr=name, dev_name=bdev)
            else:
                call("vhost_create_scsi_controller", ctrlr=name)
                add = "vhost_scsi_controller_add_target"
                call(add, ctrlr=name, scsi_target_num=0, bdev_name=bdev)
            mode = "always" if path.memory == "pinned" else "never"
            call("penstock_vhost_set_pinning", ctrlr=name, mode=mode)
            (made,) = call("bdev_get_bdevs", name=bdev)
            self._disks.append(CheckedDisk(path, size_of(made), made["block_size"], self._chance))
        self._connect()
        return ", ".join(map(str, PATHS))

    def write_and_read(self) -> str:
        def write_first_block(disk: CheckedDisk) -> None:
            # The rest of a volume's new cluster must read as zeroes, whatever the drive held.
            if disk.path.layout == "lvol":
                disk.run([disk.write(window, disk.block_bytes) for window in disk.windows])
                disk.verify()

        self._on_each_disk(write_first_block)
        self._write(1)
        self._verify()
        self._write(0.5)
        return self._verify()

    def trim(self) -> str:
        def trim(disk: CheckedDisk) -> None:
            for window in disk.windows:
                # This is a volume's whole cluster, and a part of the one before.
                size_bytes = MIB + 3 * disk.block_bytes
                request = Request("trim", window + WINDOW_BYTES - size_bytes, size_bytes)
                disk.run([request])
                if disk.path.layout == "lvol":
                    disk.settle(request)
                    disk.run([disk.write(window + MIB, disk.block_bytes)])
                else:  # A drive need not say what trimmed blocks hold until they are written.
                    disk.run([disk.write(request.offset, size_bytes)])

        can_trim = self.bdev["supported_io_types"]["unmap"]
        self._on_each_disk(lambda it: trim(it) if can_trim or it.path.layout == "lvol" else None)
        return self._verify() + ("" if can_trim else "; only volumes were trimmed")

    def write_zeroes(self) -> str:
        def zero(disk: CheckedDisk) -> None:
            block_bytes = disk.block_bytes
            for at in disk.windows:
                disk.run(
                    [
                        Request("write zeroes", at + block_bytes, 256 * KIB + block_bytes),
                        Request("write zeroes", at + 384 * KIB, block_bytes),
                        Request("write zeroes and unmap", at + 512 * KIB + block_bytes, MIB),
                    ]
                )

        self._write(1)
        self._on_each_disk(zero)
        return self._verify()

    def flush(self) -> str:
        self._write(0.5)
        self._on_each_disk(lambda disk: disk.run([Request("flush")]))
        return self._verify()

    def reset(self) -> str:
        self._leave_writes_unflushed()
        self._start_writes()
        self.target.call("bdev_nvme_reset_controller", name=self.controller)
        self._on_each_disk(lambda disk: disk.front_end.wait())
        self._on_each_disk(CheckedDisk.record_completed)
        return self._verify()

    def crash(self) -> str:
        """A write that has completed must outlast the target, although it was never flushed."""
        if self._is_simulated:
            raise NotApplicable("a simulated drive's data ends with the target")
        self._leave_writes_unflushed()
        unfinished = self._start_writes()
        self._running.process.kill()
        self._running.process.wait()
        self._on_each_disk(lambda it: unfinished[it].difference_update(it.record_completed()))
        self.disconnect()
        self.start_target()
        if not wait_until(lambda: not self._pending(), _RESTORE_TIMEOUT_S, interval_s=0.5):
            raise PenstockError(f"the disks did not come back: {'; '.join(self._pending()[:1])}")
        self._connect()
        self._on_each_disk(lambda disk: disk.settle(*unfinished[disk]))
        in_flight = units.plural(sum(map(len, unfinished.values())), "write")
        return f"killed with {in_flight} in flight; {self._verify()}"

    def load(self) -> str:
        """`penstock-perf` verifies too, and keeps the drive's queue full, which Python cannot."""
        self.disconnect()
        sockets = perf.on_sockets((path.bus, self._socket(path)) for path in PATHS)
        requests = 0
        for size_bytes, depth in ((max(4 * KIB, self.bdev["block_size"]), 32), (256 * KIB, 8)):
            self._await_hang_ups()
            cores = facts.usable_cores()[:1]
            workload = perf.Workload("verify", size_bytes, depth, cores, self._load_s / 2)
            flags = "--force", "--timeout", str(TIMEOUT_S)
            done = processes.capture(perf.command(sockets, workload, *flags))
            if done.returncode:
                raise PenstockError(f"penstock-perf failed:\n{processes.tail(done.stderr)}")
            requests += perf.find_report(done.stdout)["total"]["ios"]
        return f"{requests:,} verified requests in {self._load_s:g} s"

    def erase_and_detach(self) -> str:
        """Leave nothing that a later command would take for data."""

        def erase(disk: CheckedDisk) -> None:
            disk.run([Request("write zeroes", window, WINDOW_BYTES) for window in disk.windows])

        self._await_hang_ups()
        self._connect()
        self._on_each_disk(erase)
        verified = self._verify()
        self.disconnect()
        self._await_hang_ups()
        for path in PATHS:
            self.target.call("vhost_delete_controller", ctrlr=str(path))
        self.target.call("bdev_lvol_delete_lvstore", lvs_name=_POOL)
        self.target.call("bdev_split_delete", base_bdev=self.bdev["name"])
        self.target.call("bdev_nvme_detach_controller", name=self.controller)
        self.controller = ""
        return verified

    def _socket(self, path: DataPath) -> Path:
        return self._running.socket_dir / str(path)

    def _connect(self) -> None:
        def connect(disk: CheckedDisk) -> None:
            disk.connect(self._socket(disk.path))
            self._connections.callback(disk.front_end.close)
            (entry,) = self.target.call("vhost_get_controllers", name=str(disk.path))
            backend = entry["backend_specific"]
            served = backend.get("block") or backend["scsi"][0]["luns"][0]
            if served["data_path"] != ("copied" if disk.path.memory == "copied" else "zero-copy"):
                raise PenstockError(
                    "its data is {data_path}: {data_path_reason}".format_map(served)
                )

        self._on_each_disk(connect)

    def _await_hang_ups(self) -> None:
        controllers = self.target.controllers
        if not wait_until(
            lambda: not any(it["sessions"] for it in controllers().values()), TIMEOUT_S
        ):
            raise PenstockError("the target has not noticed that its disks were disconnected")

    def _pending(self) -> list[str]:
        return [call["error"] for call in self.target.call("penstock_state_get_pending")]

    def _write(self, share: float) -> None:
        self._on_each_disk(
            lambda disk: disk.run([it for at in disk.windows for it in disk.writes(at, share)])
        )

    def _leave_writes_unflushed(self) -> None:
        """The pool may flush the whole drive when it allocates, so all of that is done first."""
        self._write(1)
        self._on_each_disk(lambda disk: disk.run([Request("flush")]))
        self._write(0.5)

    def _start_writes(self) -> dict[CheckedDisk, set[Request]]:
        """Start a batch on all disks at the same moment, and do not wait for them."""
        started = {}
        for disk in self._disks:
            started[disk] = set(batch := next(batches(disk.writes(disk.windows[-1], 0.7))))
            disk.front_end.prepare(batch)
        for disk in self._disks:
            disk.front_end.publish()
        return started

    def _verify(self) -> str:
        self._on_each_disk(CheckedDisk.verify)
        total_bytes = WINDOW_BYTES * sum(len(disk.windows) for disk in self._disks)
        return f"{units.format_size(total_bytes)} read back as written"

    def _on_each_disk(self, work: Callable[[CheckedDisk], object]) -> None:
        for disk in self._disks:
            try:
                work(disk)
            except (PenstockError, OSError) as error:
                raise PenstockError(f"{disk.path}: {error}") from error


def size_of(bdev: dict[str, Any]) -> int:
    return int(bdev["num_blocks"] * bdev["block_size"])
