"""A real Ceph cluster on loopback: one monitor, one OSD that stores in memory, and no manager."""

import base64
import itertools
import json
import os
import signal
import socket
import struct
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path

from penstock.util import processes

# Ceph's bindings come only as the distribution's packages, which a virtual environment hides.
# They are imported where they are used, since runs without Ceph collect this file too.
sys.path.append("/usr/lib/python3/dist-packages")

POOL, USER = "vms", "penstock"
TIMEOUT_S = 120
# The target's user has no more than Ceph's manual gives to a hypervisor.
CAPS = {
    "mon.": {"mon": "allow *"},
    "osd.0": {"mon": "allow profile osd", "osd": "allow *", "mgr": "allow profile osd"},
    "client.admin": {"mon": "allow *", "osd": "allow *"},
    f"client.{USER}": {"mon": "profile rbd", "osd": f"profile rbd pool={POOL}"},
}
CONFIG = """\
[global]
fsid = {fsid}
mon_host = {mon_host}
keyring = {folder}/keyring
run_dir = {folder}
crash_dir = {folder}
admin_socket =
log_file =
mon_cluster_log_to_file = false
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0
ms_async_op_threads = 1
[mon]
mon_data = {folder}/mon
mon_data_avail_crit = 0
paxos_propose_interval = 0.1
[osd]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
osd_data = {folder}/osd
osd_objectstore = memstore
memstore_device_bytes = 4294967296
osd_op_num_shards = 1
osd_class_load_list = rbd lock
[client]
# What the target must override: writes that complete long before they are sent.
rbd_cache = true
rbd_cache_policy = writeback
rbd_cache_writethrough_until_flush = false
rbd_cache_max_dirty_age = 1000
"""


def new_key():
    """An AES key in Ceph's encoding: type, time of making, length and bytes."""
    return base64.b64encode(struct.pack("<HQH", 1, 0, 16) + os.urandom(16)).decode()


class Cluster(ExitStack):
    def __init__(self):
        super().__init__()
        self._numbers = itertools.count()
        self.keys = {name: new_key() for name in CAPS}
        self.key = self.keys[f"client.{USER}"]
        with ExitStack() as undo:
            undo.push(self)
            self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ceph-")))
            self.conf, self.keyring = self.folder / "ceph.conf", self.folder / "keyring"
            self.log = self.folder / "log"
            undo.callback(lambda: print(processes.tail_of_file(self.log, 40)))
            self._start()
            undo.pop_all()

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.mon_host = f"[v2:127.0.0.1:{free.getsockname()[1]}]"
        fsid, osd, monmap = str(uuid.uuid4()), str(uuid.uuid4()), self.folder / "monmap"
        self.conf.write_text(CONFIG.format(fsid=fsid, mon_host=self.mon_host, folder=self.folder))
        with self.keyring.open("w") as keyring:
            for name, caps in CAPS.items():
                keyring.write(f"[{name}]\nkey = {self.keys[name]}\n")
                keyring.writelines(f'caps {kind} = "{cap}"\n' for kind, cap in caps.items())
        members = ["--addv", "a", self.mon_host]
        processes.run("monmaptool", "-c", self.conf, "--create", "--fsid", fsid, *members, monmap)
        self._daemons = [self._make_and_run("mon", "a", "--monmap", monmap)]
        limits = ("client_mount_timeout", "rados_mon_op_timeout", "rados_osd_op_timeout")
        options = {"rbd_cache": "false", **dict.fromkeys(limits, str(TIMEOUT_S))}
        rados, self.rbd = import_module("rados"), import_module("rbd")
        self._admin = self.enter_context(rados.Rados(conffile=str(self.conf), conf=options))
        self.command("osd new", uuid=osd)
        self._daemons.append(self._make_and_run("osd", "0", "--osd-uuid", osd))
        self.command("osd pool create", pool=POOL, pg_num=1)
        self._admin.wait_for_latest_osdmap()
        self.pool = self.enter_context(self._admin.open_ioctx(POOL))
        self.rbd.RBD().pool_init(self.pool, False)

    def _make_and_run(self, kind, name, *making):
        (self.folder / kind).mkdir()
        command = [f"ceph-{kind}", "-c", self.conf, "-i", name]
        processes.run(*command, "--mkfs", *making)
        return self.enter_context(processes.background([*command, "-f"], self.log, grace_s=0))

    def command(self, prefix, **arguments):
        text = json.dumps({"prefix": prefix, "format": "json", **arguments})
        status, output, message = self._admin.mon_command(text, b"")
        assert status == 0, message
        return output

    def new_image(self, size, **options):
        name = f"image{next(self._numbers)}"
        self.rbd.RBD().create(self.pool, name, size, **options)
        return name

    def open(self, image, read_only=True):
        """The image as another client sees it."""
        return self.rbd.Image(self.pool, image, read_only=read_only)

    def access(self):
        """The parameters of `bdev_rbd_create` that reach the pool by the files."""
        return {"pool_name": POOL, "user_id": USER, "config_file": str(self.conf)}

    def options(self):
        """Those that take the place of the files."""
        return {"mon_host": self.mon_host, "key": self.key}

    @contextmanager
    def stopped(self, *, monitor=True):
        daemons = self._daemons if monitor else self._daemons[1:]
        for daemon in daemons:
            daemon.send_signal(signal.SIGSTOP)
            os.waitpid(daemon.pid, os.WUNTRACED)
        try:
            yield
        finally:
            for daemon in daemons:
                daemon.send_signal(signal.SIGCONT)
