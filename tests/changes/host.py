"""A daemon with a pool, a guest that verifies its data, a libvirt, and a look at all they hold."""

import fcntl
import itertools
import os
import random
import signal
import subprocess
import xml.etree.ElementTree as ET
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import libvirt

from penstock.errors import PenstockError
from penstock.target import start_target
from penstock.vm import domains

from ..framework.mock_guest.blk import Blk
from ..framework.mock_guest.memory import MIB
from ..framework.mock_guest.ring import Framing
from ..framework.mock_libvirt import MockLibvirt, definition
from ..framework.rig import DRIVERS, Successor, make_file, run
from ..framework.waiting import wait_until
from .model import BUSY, DOMAIN, GROUP, POOL, ZEROES, Disk, State

BLOCK = 4096
TAG_PLACES = (0, MIB + BLOCK)


def bytes_of(tag):
    return bytes(BLOCK) if tag == ZEROES else tag.to_bytes(8, "little") * (BLOCK // 8)


def tag_in(read):
    """The tag at both places. `read` takes an offset."""
    blocks = [read(offset) for offset in TAG_PLACES]
    tag = int.from_bytes(blocks[0][:8], "little")
    assert blocks == [bytes_of(tag)] * 2, "the data is torn or foreign"
    return tag


class Load:
    """Keeps reads and writes in flight, and holds each read to the last write of its block."""

    DEPTH, BLOCKS = 4, 1024

    def __init__(self, socket, seed):
        self.guest, self._random = Blk(socket), random.Random(seed)
        self._tags, self._out, self.verified = {}, {}, 0
        self._buffers = self.guest.memory.allocate(self.BLOCKS * BLOCK, BLOCK)

    def _framing(self, block):
        """Each block has one buffer, since a soak would use up the guest's memory on new ones."""
        return Framing(data_at=self._buffers + block * BLOCK)

    def step(self):
        for block in [block for block, (request, _) in self._out.items() if request.is_done()]:
            self._finish(block)
        if len(self._out) < self.DEPTH:
            if (block := self._random.randrange(self.BLOCKS)) in self._out:
                return
            if self._random.random() < 0.5:
                self._tags[block] = self._random.getrandbits(63)
                data, framing = bytes_of(self._tags[block]), self._framing(block)
                self._out[block] = self.guest.begin_write(block * BLOCK, data, framing=framing), b""
            else:
                self._read(block)

    def _read(self, block):
        expected = bytes_of(self._tags.get(block, ZEROES))
        read = self.guest.begin_read(block * BLOCK, BLOCK, framing=self._framing(block))
        self._out[block] = read, expected

    def _finish(self, block):
        request, expected = self._out.pop(block)
        assert request.result() == expected, f"block {block} of the busy disk is wrong"
        self.verified += 1

    def drain(self):
        for block in list(self._out):
            self._finish(block)

    def verify_all(self):
        self.drain()
        for block in range(self.BLOCKS):
            self._read(block)
            self._finish(block)


class Host(ExitStack):
    def __init__(self, folder, seed):
        super().__init__()
        self.folder, self._numbers = folder, itertools.count()
        self.data, self.images, self.scratch = (folder / it for it in ("data", "images", "scratch"))
        for each in (self.data, self.images, self.scratch, folder / "libvirt"):
            each.mkdir()
        self._snapshot_tags = {}
        self.config = folder / "state" / "config.json"
        self.callback(self._stop)
        self._start()
        self.call("penstock_pool_create", name=POOL, path=folder / "tank", size_bytes=256 * MIB)
        busy = self.call("penstock_disk_create", name=BUSY, pool=POOL, size_bytes=4 * MIB)
        self._busy_socket, self.libvirt_crashes = busy["socket"], 0
        self._start_libvirt()
        self.domain = self.libvirt.qemu.defineXML(definition(DOMAIN))
        self.load = Load(Path(busy["socket"]), seed)
        self.callback(self.load.guest.close)
        self.environment = {
            "PENSTOCK_RPC_SOCKET": str(self.running.client.rpc_socket),
            "PENSTOCK_STATE_DIR": str(self.scratch),
            "LIBVIRT_DEFAULT_URI": self.libvirt.qemu_uri,
        }

    def _start(self):
        self.running = start_target(self.folder, extra_args=["--state-dir", self.config.parent])
        self.call, self.daemon = self.running.client.call, Successor(self.running.process.pid)

    def _start_libvirt(self):
        self.libvirt = self.enter_context(MockLibvirt(self.folder / "libvirt"))
        self.busy_domain = self.libvirt.start_guest(BUSY, self._busy_socket)

    def ask_libvirt(self, question):
        """Calls `question`, and again on a new libvirtd if the old one has crashed.

        libvirtd 9.0 dies in `virNetServerClientCloseLocked`, as it frees a client that has gone,
        about once in a thousand rounds.
        """
        try:
            return question()
        except libvirt.libvirtError:
            if not self._has_libvirt_crashed():
                raise
        self.libvirt_crashes += 1
        with suppress(libvirt.libvirtError):
            self.libvirt.close()
        self._start_libvirt()
        self.domain = self.libvirt.qemu.lookupByName(DOMAIN)
        return question()

    def _has_libvirt_crashed(self):
        with suppress(subprocess.TimeoutExpired):
            return self.libvirt.process.wait(5) == -signal.SIGSEGV

    def _stop(self):
        self.running.stop()
        assert "panicked" not in self.running.log.read_text()

    def _pid(self):
        with suppress(PenstockError):
            return self.running.pid

    def _is_state_free(self):
        descriptor = os.open(self.config.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        finally:
            os.close(descriptor)
        return True

    def kill_daemon(self):
        self.daemon.send_signal(signal.SIGKILL)

    def revive(self):
        """After a kill. In an upgrade, the new process may have taken over just in time."""
        self.daemon.wait()
        self.running.process.wait()
        wait_until(lambda: self._is_state_free() or self._pid())
        if self._is_state_free():
            assert "panicked" not in self.running.log.read_text()
            self._start()
            self.load.guest.recover()

    def settle(self):
        """Wait for the calls of clients that were killed, and for the jobs that they began."""

        def is_calm():
            # This call is accepted after theirs, so their threads exist once it has returned.
            if not (pid := self._pid()):
                return False
            names = []
            for task in Path(f"/proc/{pid}/task").glob("*/comm"):
                with suppress(FileNotFoundError, ProcessLookupError):
                    names.append(task.read_text().strip())
            if not names or {"rpc_client", "job"} & set(names):
                return False
            jobs = self.call("penstock_job_list")
            return not any(job["kind"] == "cleanup" or job["state"] == "running" for job in jobs)

        wait_until(lambda: (self.load.step(), is_calm())[1])
        if (pid := self.running.pid) != self.daemon.pid:
            self.daemon.wait()
            self.daemon = Successor(pid)
        self.load.drain()
        # The watchdog of a killed command removes its scratch folder.
        wait_until(lambda: not [*self.scratch.glob(".penstock-*"), *self.data.glob(".*")])

    def make_image(self, tag, size_bytes, suffix):
        raw = make_file(self.images / f"{next(self._numbers)}.raw", size_bytes)
        with raw.open("r+b") as file:
            for offset in TAG_PLACES if tag != ZEROES else ():
                os.pwrite(file.fileno(), bytes_of(tag), offset)
        if suffix == "qcow2":
            run("qemu-img", "convert", "-O", "qcow2", raw, raw.with_suffix(".qcow2"))
        return raw.with_suffix(f".{suffix}")

    def _on_disk(self, disk, action):
        with closing(DRIVERS[disk["bus"]](Path(disk["socket"]))) as guest:
            result = action(guest)
        wait_until(lambda: not self.call("penstock_disk_list", name=disk["name"])[0]["connected"])
        return result

    def write_tag(self, name, tag):
        [disk] = self.call("penstock_disk_list", name=name)
        self._on_disk(disk, lambda guest: [guest.write(at, bytes_of(tag)) for at in TAG_PLACES])

    def _tag_of_disk(self, disk):
        if disk["name"] == BUSY:
            return ZEROES
        return self._on_disk(disk, lambda guest: tag_in(lambda at: guest.read(at, BLOCK)))

    def _tag_of_snapshot(self, snapshot):
        """It is read once, when it is new. A clone, an export or a rollback checks it again."""
        uuid = snapshot["uuid"]
        if snapshot["disk"] == BUSY:
            return ZEROES
        if uuid not in self._snapshot_tags:
            self.call("vhost_create_blk_controller", ctrlr="look", dev_name=uuid, readonly=True)
            [disk] = self.call("penstock_disk_list", name="look")
            self._snapshot_tags[uuid] = self._tag_of_disk(disk)
            self.call("vhost_delete_controller", ctrlr="look")
        return self._snapshot_tags[uuid]

    def _tag_of_file(self, path):
        if path.suffix == ".qcow2":
            run("qemu-img", "convert", "-f", "qcow2", path, path := self.images / "unpacked")
        elif path.suffix != ".raw":
            return None
        data = path.read_bytes()
        return tag_in(lambda at: data[at : at + BLOCK])

    def observe(self):
        """The state that the lists show. Nothing may be there that they do not."""
        pools, disks = self.call("penstock_pool_list"), self.call("penstock_disk_list")
        snapshots, limits = self.call("penstock_snapshot_list"), self.call("penstock_qos_get")
        assert {each["state"] for each in pools + disks} == {"up"}, pools + disks
        self._check_nothing_is_unlisted(pools, disks, snapshots)
        own = {each["name"]: each for each in limits["bdevs"]}
        rates = {it["name"]: it["rw_ios_per_sec"] for it in limits["groups"] + limits["pools"]}
        domain = ET.fromstring(self.ask_libvirt(lambda: self.domain.XMLDesc()))
        state = State(
            snapshots={each["name"]: each["size_bytes"] for each in snapshots},
            snapshot_tags={each["name"]: self._tag_of_snapshot(each) for each in snapshots},
            pools={each["name"]: each["warn_percent"] for each in pools},
            pool_iops=rates.get(POOL),
            group_iops=rates.get(GROUP),
            files={path.name: self._tag_of_file(path) for path in self.data.iterdir()},
        )
        for disk in disks:
            limit = own.pop(disk["bdev"], {})
            state.disks[disk["name"]] = Disk(
                size_bytes=disk["size_bytes"],
                tag=self._tag_of_disk(disk),
                bus=disk["bus"],
                thin=disk["thin"],
                file=disk["path"] and Path(disk["path"]).name,
                shared=bool(disk["share"]),
                attached=domains.uses_socket(domain, Path(disk["socket"])),
                iops=limit.get("rw_ios_per_sec") or None,
                in_group=limit.get("group") == GROUP,
            )
            assert disk["domain"] or not state.disks[disk["name"]].attached
        assert not own, "a limit is on a bdev that is no disk's"
        entries = ET.tostring(domain, encoding="unicode").count(str(self.running.socket_dir))
        assert entries == sum(disk.attached for disk in state.disks.values())
        return state

    def _check_nothing_is_unlisted(self, pools, disks, snapshots):
        shares = [disk["share"] for disk in disks if disk["share"]]
        bdevs = {each["bdev"] for each in pools + disks + shares} | {it["uuid"] for it in snapshots}
        assert set(self.running.client.bdevs()) == bdevs
        names = {disk["name"] for disk in disks}
        assert set(self.running.client.controllers()) == names
        assert {path.name for path in self.running.socket_dir.iterdir()} == names
        stores = {each["uuid"] for each in self.call("bdev_lvol_get_lvstores")}
        assert stores == {pool["uuid"] for pool in pools}
        subsystems = [it for it in self.call("nvmf_get_subsystems") if it["subtype"] == "NVMe"]
        assert {it["nqn"] for it in subsystems} == {share["nqn"] for share in shares}
        assert len(self.call("bdev_nvme_get_controllers")) == len(shares)
        assert all(disk["volume"] == f"disk-{disk['name']}" for disk in disks if disk["pool"])
        assert all(snapshot["disk"] for snapshot in snapshots)
        assert self.call("penstock_state_get_pending") == []
