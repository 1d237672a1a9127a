"""The far side of the NVMe-oF initiator: a second daemon as its target, and a path to cut."""

import select
import signal
import socket
import struct
import threading
from contextlib import ExitStack, closing, suppress

from .mock_guest.memory import KIB, MIB
from .rig import Rig, make_file, noise, round_trips
from .waiting import wait_until

NQN = "nqn.2025-01.org.example:far"
LOOPBACK = "127.0.0.1"


def address(port):
    return {"trtype": "tcp", "traddr": LOOPBACK, "trsvcid": str(port)}


def attach(client, port, name="R", **params):
    """Attach a controller, or add a path to it. Returns its bdevs."""
    params = {"name": name, "subnqn": NQN, **address(port), **params}
    return client.call("bdev_nvme_attach_controller", **params)


def controller(client, name="R"):
    return client.call("bdev_nvme_get_controllers", name=name)[0]


def current_port(client):
    ports = [int(it["trid"]["trsvcid"]) for it in controller(client)["ctrlrs"] if it["current"]]
    return ports[0] if ports else None


def await_all_paths(client):
    wait_until(lambda: all(it["state"] == "enabled" for it in controller(client)["ctrlrs"]))


def check_every_size(guest):
    """In the capsule, by R2T and in parts, all at once. Then the commands that have no data."""
    sizes = [512, 4 * KIB, 8 * KIB, 17 * KIB, 128 * KIB, 300 * KIB]
    blocks = {n * MIB: noise(size) for n, size in enumerate(sizes)}
    for write in [guest.begin_write(offset, data) for offset, data in blocks.items()]:
        write.result()
    guest.flush()
    reads = [guest.begin_read(offset, len(data)) for offset, data in blocks.items()]
    assert [read.result() for read in reads] == list(blocks.values())
    guest.write_zeroes(5 * MIB, 200 * KIB)
    assert guest.read(5 * MIB, 300 * KIB) == bytes(200 * KIB) + blocks[5 * MIB][200 * KIB :]
    guest.discard(4 * MIB, 128 * KIB)
    assert guest.read(4 * MIB, 128 * KIB) in (bytes(128 * KIB), blocks[4 * MIB])


def is_refused(rig, served):
    """Whether a guest that starts on a blk controller is refused, and its write left undone."""
    logged = len(rig.log())
    with closing(rig.connect(served)) as guest:
        write = guest.begin_write(0, noise(512))
        wait_until(lambda: write.is_done() or "the VM is refused" in rig.log()[logged:])
        return not write.is_done()


def check_share_keeps_the_lock(rig, restart, bdev, other, served):
    """Shares a disk on `bdev`. `served` is a controller of `other` on the same storage."""
    rig.call("penstock_disk_create", name="blk.data", bdev=bdev)
    rig.call("penstock_disk_share", name="blk.data", listen_address=address(0))
    guest = rig.connect("blk.data")
    assert round_trips(guest)
    rig.upgrade()
    assert round_trips(guest)
    for number in (signal.SIGTERM, signal.SIGKILL):
        rig.stop(number)
        rig = restart()
        guest.recover()
        assert round_trips(guest)
    assert is_refused(other, served)
    guest.close()
    wait_until(lambda: not rig.status(guest)["sessions"])
    rig.call("penstock_disk_unshare", name="blk.data")
    assert round_trips(other.connect(served))


def reserve_port():
    """A socket that keeps a port from others, and does not listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    return holder


class Far(ExitStack):
    """A daemon that serves one file on two ports, and comes back on them after it is killed."""

    def __init__(self, folder, size=8 * MIB):
        super().__init__()
        folder.mkdir()
        self.folder, self.file = folder, make_file(folder / "disk.img", size)
        self.ports = [self.enter_context(reserve_port()).getsockname()[1] for _ in range(2)]
        self.start()
        self.callback(lambda: self.rig.close())
        call = self.rig.call
        call("bdev_aio_create", name="disk", filename=str(self.file), block_size=512)
        call("nvmf_create_transport", trtype="tcp")
        call("nvmf_create_subsystem", nqn=NQN)
        call("nvmf_subsystem_add_host", nqn=NQN, host=call("penstock_nvme_get_host_nqn"))
        call("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": "disk"})
        for port in self.ports:
            call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address(port))

    def start(self):
        self.rig = Rig(self.folder, extra_args=["--state-dir", self.folder / "state"])

    def kill(self):
        self.rig.stop(signal.SIGKILL)
        self.rig.close()


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Relay(ExitStack):
    """A way to a port. While it is cut, what is sent stays in the network, and nothing is told."""

    def __init__(self, far_port):
        super().__init__()
        self._far_port, self._listener = far_port, socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._lock, self._pairs, self._late = threading.Lock(), [], []
        self.is_cut = False
        self._ended = threading.Event()
        thread = threading.Thread(target=self._run)
        thread.start()
        self.callback(self._close_all)
        self.callback(thread.join)
        self.callback(self._ended.set)

    def _close_all(self):
        for each in [self._listener, *sum(self._pairs, ()), *(far for far, _ in self._late)]:
            each.close()

    def _run(self):
        while not self._ended.wait(0.02 if self.is_cut else 0):
            with self._lock:
                if not self.is_cut:
                    self._turn()

    def _turn(self):
        for ready in select.select([self._listener, *sum(self._pairs, ())], [], [], 0.02)[0]:
            if ready is self._listener:
                self._accept()
            elif pair := next((pair for pair in self._pairs if ready in pair), None):
                with suppress(OSError):
                    if data := ready.recv(MIB):
                        pair[ready is pair[0]].sendall(data)
                        continue
                self._pairs.remove(pair)
                for end in pair:
                    end.close()

    def _accept(self):
        near, _ = self._listener.accept()
        try:
            pair = (near, socket.create_connection((LOOPBACK, self._far_port)))
        except OSError:
            return reset(near)
        for end in pair:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._pairs.append(pair)

    def cut(self):
        self.is_cut = True
        with self._lock:
            pass

    def mend(self):
        self.is_cut = False

    def _waiting(self, near):
        with suppress(OSError):
            return near.recv(MIB, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return b""

    def holds(self, data):
        return any(data in self._waiting(near) for near, _ in self._pairs)

    def reset_near_side(self):
        """Tell only the initiator that a cut path is gone, and keep what it had sent."""
        for near, far in self._pairs:
            self._late.append((far, self._waiting(near)))
            reset(near)
        self._pairs.clear()

    def deliver_late(self):
        """Send what was kept, and wait until the target has closed those connections."""
        for far, data in self._late:
            with suppress(OSError):
                far.sendall(data)
        for far, _ in self._late:
            with suppress(OSError):
                while far.recv(MIB):
                    pass
