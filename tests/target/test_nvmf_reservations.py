"""The NVMe-oF target's reservations, as mock hosts see them."""

import signal
import struct

import pytest

from ..framework.exports import HOST, OTHER_HOST, Export, fails_with, works
from ..framework.mock_host import WRITE_ZEROES, StatusError, blocks
from ..framework.remotes import reserve_port
from ..framework.rig import noise

REGISTER, REPORT, ACQUIRE, RELEASE = 0x0D, 0x0E, 0x11, 0x15
WRITE_EXCLUSIVE, ALL_REGISTRANTS = 1, 5
CONFLICT, INVALID_FIELD = 0x83, 0x02
PERSIST = 3 << 30


class Registrant:
    """A host's I/O queue, with its reservation key."""

    def __init__(self, export, name, key):
        self.queue, self.key = export.host(name).queue(), key

    def send(self, opcode, word, *keys):
        return self.queue.execute(opcode, 1, [word], struct.pack(f"<{len(keys)}Q", *keys))

    def register(self, flags=0):
        self.send(REGISTER, flags, 0, self.key)

    def unregister(self):
        self.send(REGISTER, 1, self.key, 0)

    def acquire(self, kind=WRITE_EXCLUSIVE):
        self.send(ACQUIRE, kind << 8, self.key, 0)

    def preempt(self, victim_key, kind=WRITE_EXCLUSIVE):
        self.send(ACQUIRE, 2 | kind << 8, self.key, victim_key)

    def release(self, kind=WRITE_EXCLUSIVE):
        self.send(RELEASE, kind << 8, self.key)

    def report(self):
        """The reservation's type, and whether each key holds it."""
        data = self.queue.execute(REPORT, 1, (1023, 1), length=4096).incoming
        kind, count = struct.unpack_from("<BH", data, 4)
        entries = [struct.unpack_from("<2xB5xQ", data, 64 * (1 + n)) for n in range(count)]
        return kind, {key: bool(status & 1) for status, key in entries}


def pair(export):
    return Registrant(export, HOST, 0xA), Registrant(export, OTHER_HOST, 0xB)


def rights(queue):
    def allows(letter, request):
        try:
            request()
        except StatusError as error:
            assert str(error) == hex(CONFLICT)
            return ""
        return letter

    zeroes = allows("w", lambda: queue.execute(WRITE_ZEROES, 1, blocks(0, 512)))
    assert allows("w", lambda: queue.write(0, noise(512))) == zeroes
    return allows("r", lambda: queue.read(0, 512)) + zeroes


def test_each_type_gives_registrants_and_strangers_their_rights(rig):
    holder, other = pair(Export(rig, rig.bdev()))
    holder.register()
    table = {
        1: ("r", "r"),
        2: ("", ""),
        3: ("r", "rw"),
        4: ("", "rw"),
        5: ("r", "rw"),
        6: ("", "rw"),
    }
    for kind, (as_stranger, as_registrant) in table.items():
        holder.acquire(kind)
        assert (rights(holder.queue), rights(other.queue)) == ("rw", as_stranger)
        other.register()
        assert rights(other.queue) == as_registrant
        assert other.report() == (kind, {0xA: True, 0xB: kind >= ALL_REGISTRANTS})
        other.unregister()
        holder.release(kind)
        assert (rights(other.queue), other.report()) == ("rw", (0, {0xA: False}))


def test_wrong_keys_types_and_fields_change_nothing(rig):
    holder, other = pair(Export(rig, rig.bdev()))
    with fails_with(CONFLICT):
        holder.acquire()
    holder.register()
    holder.acquire()
    other.register()
    for status, request in [
        (CONFLICT, other.acquire),
        (CONFLICT, lambda: other.preempt(0xC)),
        (CONFLICT, lambda: holder.acquire(2)),
        (CONFLICT, lambda: holder.send(REGISTER, 0, 0, 0xC)),
        (CONFLICT, lambda: holder.send(RELEASE, 1, 0xC)),
        (INVALID_FIELD, lambda: holder.release(2)),
        (INVALID_FIELD, lambda: holder.acquire(7)),
        (INVALID_FIELD, lambda: other.preempt(0)),
        (0x0F, lambda: holder.send(ACQUIRE, 1 << 8, 0xA)),
        (0x18, lambda: holder.queue.execute(REPORT, 1, (1023, 0), length=4096)),
    ]:
        with fails_with(status):
            request()
    other.release()
    assert other.report() == (WRITE_EXCLUSIVE, {0xA: True, 0xB: False})
    other.send(RELEASE, 1, 0xB)
    assert (other.report(), rights(other.queue)) == ((0, {}), "rw")


def test_preempt_is_answered_only_after_the_holders_writes_have_landed(rig):
    bdev = rig.bdev("aio")
    holder, other = pair(Export(rig, rig.delayed(bdev, write_s=0.3)))
    holder.register()
    holder.acquire()
    other.register()
    write = holder.queue.begin_write(0, data := noise(4096))
    holder.queue.read(8192, 512)

    other.preempt(holder.key)

    assert (rig.folder / f"{bdev}.img").read_bytes()[:4096] == data
    holder.queue.finish(write)
    assert (rights(holder.queue), other.report()) == ("r", (WRITE_EXCLUSIVE, {0xB: True}))


@pytest.mark.parametrize("flags", [PERSIST, 0], ids=["persistent", "volatile"])
def test_reservation_that_persists_outlasts_the_daemon_but_not_its_namespace(start, folder, flags):
    options = {"extra_args": ["--state-dir", folder / "state"]}
    rig = start(**options)
    export = Export(rig, bdev := rig.bdev("aio"))
    holder, _ = pair(export)
    holder.register(flags)
    holder.acquire()
    with reserve_port() as port:
        export.port = export.listen(port.getsockname()[1])
        rig.upgrade()
        rig.stop(signal.SIGKILL)
        export.rig = start(**options)
        holder, other = pair(export)

    assert (rights(holder.queue), rights(other.queue)) == ("rw", "r" if flags else "rw")
    export.call("nvmf_subsystem_remove_ns", nsid=1)
    export.add(bdev)
    assert works(other.queue)
    assert not list((folder / "state").glob("nvme-reservation-*"))


def test_id_that_is_used_again_reaches_no_data_until_the_host_has_identified_it(rig):
    export = Export(rig, rig.bdev())
    host = export.host()
    queue = host.queue()
    assert works(queue)
    export.call("nvmf_subsystem_remove_ns", nsid=1)
    assert export.add(rig.bdev()) == 1

    with fails_with(0x0B):
        queue.write(0, noise(512))
    host.identify(0, 1)
    assert works(queue)
