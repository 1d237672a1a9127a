"""Starts a fio server in a guest's cgroup, and connects a client on this host to it."""

import inspect
import secrets
import select
import socket
import threading
import xml.etree.ElementTree as ET
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError
from penstock.load import fio_bridge
from penstock.specs import VhostPlan
from penstock.vm import guest_definition, guest_limits
from penstock.vm.guests import Guest, GuestDisk

_PID_FILE = "/run/fio-server.pid"
_SERVER_SOCKET = "/run/fio-server.sock"
# The script's arguments are the port's name, the bridge's source, fio's socket, its pid file, its
# timer slack and its command.
_START_SCRIPT = """
    name=$(grep -lxF "$1" /sys/class/virtio-ports/*/name)
    bridge=$2 socket=$3 pid_file=$4 slack_ns=$5
    shift 5
    name=${name%/name}
    exec >/dev/console 2>&1 3<>"/dev/${name##*/}"
    (echo "$slack_ns" >/proc/self/timerslack_ns; exec "$@" 3>&-)
    setsid python3 -IS -c "$bridge" "$socket" "$pid_file" <&3 &
    until [ -S "$socket" ]; do sleep 0.1; done
"""
# While a job runs, three of fio's processes only wait for it, and wake 120 times a second. Under
# TCG that costs a guest five times as much as 10 IOPS do. Timer slack lets them oversleep.
_OVERSLEEP_SLACK_NS = 2_000_000_000
_DEFAULT_SLACK_NS = 50_000
# Linux picks an I/O scheduler by the number of queues, which would skew a comparison.
_PLAIN_QUEUE = 'cd "/sys/dev/block/$1/queue"; echo none >scheduler'
# These keep statistics or look for merges on each request, and writeback throttling has a timer.
_LEAN_QUEUE = """
    echo 2 >nomerges
    for it in iostats add_random wbt_lat_usec; do [ ! -e $it ] || echo 0 >$it; done
"""
_CONNECT_TIMEOUT_S = 10
# QEMU accepts a connection even if nothing in the guest listens, as after a reboot.
_FIRST_ANSWER_TIMEOUT_S = 300


@dataclass(frozen=True)
class Server:
    """A guest's fio server, and the disk that it tests."""

    guest: Guest
    socket: Path
    disk: GuestDisk


@dataclass(frozen=True)
class RemoteGuest:
    name: str
    host: str

    def failure(self, what: str) -> PenstockError:
        return PenstockError(f"{self.name} on {self.host} {what}")


@dataclass(frozen=True)
class RemoteServer:
    """A remote guest's fio server, which SSH forwards to a Unix socket of this host."""

    guest: RemoteGuest
    socket: Path
    disk: GuestDisk


AnyServer = Server | RemoteServer


def may_oversleep(plan: VhostPlan) -> bool:
    """Whether it does no harm if the plan's jobs start seconds apart, and cannot keep a pace.

    That is so if each guest is held to a rate of its own, and runs no job file.
    """
    tenants = plan.tenants()
    if any(tenant.start or tenant.load.over(plan.load).job_file for tenant in tenants):
        return False
    limits = (limit for tenant in tenants for limit in plan.limits_of(tenant))
    return all(limit and limit.rates() and not (limit.group or limit.p99) for limit in limits)


def start_server(guest: Guest, serial: str, *, oversleep: bool = False) -> Server:
    """Start a fio server in the guest, inside the cgroup that limits apply to.

    With `oversleep` it takes less CPU time, but each of its sleeps may last two seconds longer.
    Its jobs then start several seconds late, and must not pace themselves.
    """
    channel = guest_definition.fio_socket_of(ET.fromstring(guest.domain.XMLDesc()))
    if channel is None:
        raise PenstockError(f"{guest.name} has no channel for fio; bring its fleet up again")
    disk = guest.find_disk(serial)
    guest.shell(_PLAIN_QUEUE + (_LEAN_QUEUE if oversleep else ""), disk.number)
    guest_limits.create(guest)
    server = guest_limits.inside(
        "fio", f"--server=sock:{_SERVER_SOCKET}", f"--daemonize={_PID_FILE}"
    )
    bridge = inspect.getsource(fio_bridge)
    slack_ns = str(_OVERSLEEP_SLACK_NS if oversleep else _DEFAULT_SLACK_NS)
    port = guest_definition.FIO_PORT_NAME
    guest.shell(_START_SCRIPT, port, bridge, _SERVER_SOCKET, _PID_FILE, slack_ns, *server)
    return Server(guest, channel, disk)


class Relay:
    """Accepts one connection on the socket `path`, and forwards it to a guest's fio channel.

    fio's client prints nothing until every server has finished or hung up, and it cannot be told to
    give up on one. Without a relay to cut, one frozen guest would lose all the others' figures.
    """

    def __init__(self, path: Path, channel: Path) -> None:
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        self._channel = channel
        self._server = socket.socket(socket.AF_UNIX)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self.was_cut = False

    def cut(self) -> None:
        """Disconnect from the server. To the client, it looks as if the server hung up."""
        self.was_cut = self._thread.is_alive()
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Call this once the client has ended."""
        for each in (self._listener, self._server):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._server.close()
        self._listener.close()

    def _serve(self) -> None:
        with suppress(OSError), self._listener.accept()[0] as client:
            with suppress(OSError):
                self._server.settimeout(_CONNECT_TIMEOUT_S)
                self._server.connect(str(self._channel))
                self._server.settimeout(None)
                _forward(client, self._server)
            # The client exits if a write fails, but at end of file it drops only this server.
            client.shutdown(socket.SHUT_WR)
            while client.recv(fio_bridge.CHUNK_BYTES):
                pass


def _forward(client: socket.socket, channel: socket.socket) -> None:
    ours, decoder = secrets.token_hex(8).encode(), fio_bridge.Decoder()
    poller = select.poll()
    for end in (client, channel):
        poller.register(end, select.POLLIN)
    timeout_ms: int | None = 1000 * _FIRST_ANSWER_TIMEOUT_S
    while events := poller.poll(timeout_ms):
        from_client = events[0][0] == client.fileno()
        received = (client if from_client else channel).recv(fio_bridge.CHUNK_BYTES)
        if from_client:
            channel.sendall(fio_bridge.encode(ours, received))
        else:
            for connection, data in decoder.feed(received):
                if connection == ours:
                    if not data:
                        return
                    client.sendall(data)
                    timeout_ms = None
        if not received:
            return
