"""An NVMe/TCP peer that misbehaves loses its connection, and costs the others nothing."""

import random
import re
import socket
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from ..framework import mock_host as nvme
from ..framework.exports import OTHER_HOST, Export, works
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.mock_host import blocks
from ..framework.remotes import NQN
from ..framework.rig import Rig, noise, round_trips
from ..framework.waiting import wait_until

FIELD, SEQUENCE, HEADER_DIGEST, OUT_OF_RANGE, TOO_LONG = 1, 2, 3, 4, 5
PLACE = 4 * MIB


def changed(data, at, value=None):
    data = bytearray(data)
    data[at] = data[at] ^ 1 if value is None else value
    return data


def capsule(queue):
    return queue.prepare(nvme.WRITE, 1, blocks(PLACE, 512), noise(512))[1]


def invitation(queue):
    """Begins a write of 8 KiB, and returns the ids in its R2T."""
    queue.begin_write(PLACE, noise(8 * KIB))
    kind, _, fields, _ = queue.receive()
    assert kind == nvme.R2T
    return struct.unpack_from("<HH", fields)


FAULTS = {
    "unknown kind": (FIELD, lambda it: changed(capsule(it), 0, 0x42)),
    "a target's kind": (FIELD, lambda it: it.pdu(nvme.RESPONSE, bytes(16))),
    "header length": (FIELD, lambda it: changed(capsule(it), 2, 24)),
    "data in the header": (FIELD, lambda it: changed(capsule(it), 3, 8)),
    "no digest": (FIELD, lambda it: changed(capsule(it), 1, 0)),
    "header digest": (HEADER_DIGEST, lambda it: changed(capsule(it), 20)),
    "data digest": (None, lambda it: changed(capsule(it), 100)),
    "second greeting": (SEQUENCE, lambda it: struct.pack("<BBBBI120x", 0, 0, 128, 0, 128)),
    "large capsule": (TOO_LONG, lambda it: it.pdu(nvme.COMMAND, bytes(64), bytes(9 * KIB))[:76]),
    "data unasked": (SEQUENCE, lambda it: it.data_pdu(0, 0, 0, bytes(512))),
    "wild tag": (SEQUENCE, lambda it: it.data_pdu(invitation(it)[0], 0xFFFF, 0, bytes(512))),
    "data out of order": (OUT_OF_RANGE, lambda it: it.data_pdu(*invitation(it), 512, bytes(512))),
    "surplus data": (OUT_OF_RANGE, lambda it: it.data_pdu(*invitation(it), 0, bytes(9 * KIB))[:28]),
    "queue overrun": (
        SEQUENCE,
        lambda it: b"".join(it.prepare(nvme.WRITE, 1, length=8 * KIB)[1] for _ in range(129)),
    ),
}


@pytest.fixture(scope="module")
def served():
    """A host with digests on, and a queue of it that does no wrong."""
    with tempfile.TemporaryDirectory(prefix="target-") as name, Rig(Path(name)) as rig:
        host = Export(rig, rig.bdev()).host(digests=3)
        yield host, host.queue()


@pytest.mark.parametrize("fault", FAULTS)
def test_malformed_pdu_closes_its_connection_alone_and_writes_nothing(served, fault):
    (host, sibling), (status, make) = served, FAULTS[fault]
    queue = host.queue()
    queue.send(make(queue))
    assert queue.await_end() == status
    assert sibling.read(PLACE, 512) == bytes(512) and works(sibling, 512)
    host.admin.execute(nvme.KEEP_ALIVE)


def flood(queue):
    """Asks for 16 MiB, more than the sockets hold, and reads none of it."""
    queue.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    queue.send(b"".join(queue.prepare(nvme.READ, 1, *LARGE_READ)[1] for _ in range(127)))


LARGE_READ = blocks(0, 128 * KIB), b"", 128 * KIB
STALLS = {
    "half a header": lambda it: it.send(capsule(it)[:40]),
    "half the data": lambda it: it.send(capsule(it)[:200]),
    "no data after an R2T": invitation,
    "never reads": flood,
}


def test_stalled_peers_are_closed_and_an_idle_one_is_not(rig):
    export = Export(rig, rig.bdev(), penstock_stall_timeout_ms=2000)
    host = export.host()
    idle, silent = host.queue(), [export.dial(greets=False), export.dial()]
    for stall in STALLS.values():
        stall(host.queue())
    wait_until(lambda: export.queue_count() == 2)
    for queue in silent:
        queue.await_end()
    assert works(idle)
    for reason in ("stopped reading", "stopped sending", "did not connect in time"):
        wait_until(lambda reason=reason: reason in rig.log())


def test_peers_that_hoard_buffers_stay_bounded_and_stop_nobody(rig):
    export = Export(rig, rig.bdev(), penstock_stall_timeout_ms=600_000)
    hoarder, honest, guest = export.host(), export.host(OTHER_HOST).queue(), rig.guest()
    for _ in range(24):
        flood(hoarder.queue())
    for _ in range(24):
        queue = hoarder.queue()
        queue.send(b"".join(queue.prepare(nvme.WRITE, 1, *LARGE_READ)[1] for _ in range(127)))
        assert queue.receive()[0] == nvme.R2T
    data = noise(128 * KIB)
    for write in [honest.begin_write(n * len(data), data) for n in range(8)]:
        honest.finish(write)
    assert works(honest, 128 * KIB) and works(honest) and round_trips(guest)
    assert export.queue_count() == 51
    # They asked for 762 MiB.
    resident_kib = int(re.search(r"RssAnon:\s+(\d+)", (rig.proc / "status").read_text())[1])
    assert resident_kib < 160 * KIB


def test_connections_are_bounded_and_strangers_cannot_take_them_all(rig):
    export = Export(rig, rig.bdev(), penstock_max_connections=16)
    descriptors, patient = rig.descriptor_count(), export.dial(source="127.0.0.9")
    strangers = []
    for number in range(20):
        strangers.append(export.host(nqn=nvme.DISCOVERY, source="127.0.0.2").admin)
        if number >= 3:
            strangers[number - 3].await_end()
    patient.connect(NQN, OTHER_HOST)
    host = export.host()
    queues = []
    with pytest.raises(ConnectionError):
        for _ in range(16):
            queues.append(host.queue())
    assert 10 <= len(queues) <= 11 and works(queues[-1])

    export.call("nvmf_delete_subsystem")
    wait_until(lambda: rig.descriptor_count() <= descriptors + 3)


def test_stranger_may_have_only_an_admin_queues_commands_out(rig):
    queue = Export(rig).dial()
    queue.send(b"".join(queue.prepare(nvme.WRITE, 1, length=4096)[1] for _ in range(33)))
    assert queue.await_end() == SEQUENCE


def test_random_commands_are_each_answered(rig):
    export, dice = Export(rig, rig.bdev()), random.Random(1)
    likely = [0, 0, 0, 1, 2, 3, 4, 7, 0x0B, 0x70, 0x3FF0004, 0xFF0070, 1 << 31, 0xFFFFFFFF]
    host = export.host()

    def queues():
        """Opens each when its turn comes: one that never connects is closed after a time."""
        yield host.queue()
        yield host.admin
        yield export.host(nqn=nvme.DISCOVERY).admin
        yield export.dial()

    for queue in queues():
        for _ in range(1000):
            opcode = dice.choice([0, 1, 2, 2, 6, 8, 9, 0x0A, 0x18, nvme.FABRICS])
            nsid, *words = dice.choices(likely, k=7)
            size = dice.choice([0, 16, 512, 1024, 4096])
            data = {"data": noise(size)} if dice.random() < 0.3 else {"length": size}
            if (nsid if opcode == nvme.FABRICS else opcode) & 3 == 1:
                data = {"data": noise(size)}
            with suppress(nvme.StatusError):
                queue.execute(opcode, nsid, words, **data)
    assert works(export.host(OTHER_HOST).queue())
