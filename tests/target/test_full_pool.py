"""A write to a full pool waits for room. It holds nothing up, and nothing loses or repeats it."""

import os
import signal
import struct
import time

import pytest

from ..framework.exports import HOST, NQN, Export, address, fails_with, works
from ..framework.lvols import CLUSTER, Store, assert_same, attached, read_all, refused
from ..framework.mock_guest import blk, scsi
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB, PAGE
from ..framework.mock_guest.ring import Framing
from ..framework.rig import AS_ROOT, Rig, either_format, make_file, noise, round_trips, run
from ..framework.waiting import wait_until
from .test_upgrade import IMPOSTOR, program

ABORT_TASK, LOGICAL_UNIT_RESET = 0, 5
CAPACITY_EXCEEDED = 0x81
# The first cluster of "disk" is its own. Any other needs room.
UNMAPPED = 4 * CLUSTER


class FullStore(Store):
    """It has no free cluster until `make_room`."""

    def __init__(self, rig):
        super().__init__(rig, rig.bdev("aio", size=16 * MIB))
        self.create("disk", 8 * MIB)
        self.write("disk", (0, CLUSTER))
        self.create("ballast", self.free() * CLUSTER, thin=False)

    def make_room(self):
        self.delete("ballast")

    def set_wait(self, seconds):
        self.rig.call("penstock_pool_set", name=self.name, full_wait_s=seconds)

    def await_counts(self, *, waiting, failed):
        def counted():
            (pool,) = self.rig.call("penstock_pool_list", name=self.name)
            return pool["waiting_writes"], pool["failed_writes"]

        wait_until(lambda: counted() == (waiting, failed))


@pytest.fixture
def store(rig):
    return FullStore(rig)


def let_the_store_answer(guest):
    """A trim follows the guest's earlier writes to the store's thread, and is answered later."""
    guest.discard(7 * CLUSTER, CLUSTER)
    guest.flush()


def begin_waiting(guest, offset=UNMAPPED, size=4 * KIB, **how):
    write = guest.begin_write(offset, data := noise(size), **how)
    let_the_store_answer(guest)
    assert not write.is_done(), "the write did not wait"
    return write, data


def stop_rings(guest):
    return {index: guest.stop_ring(index) for index in guest.rings}


def counts(rig, bdev):
    stats = rig.iostat(bdev)
    return stats["num_write_ops"], sum(stats["io_error"].values())


@either_format
def test_write_waits_while_all_else_goes_on_and_completes_once_there_is_room(rig, store, kind):
    guest = rig.guest(kind, store["disk"])
    writes_before, _ = counts(rig, store["disk"])
    write, data = begin_waiting(guest)
    # More than the ring is long, so that the held write's place in it comes round again.
    assert all(round_trips(guest) for _ in range(70))
    assert guest.read(UNMAPPED, 4 * KIB) == bytes(4 * KIB)
    assert not write.is_done()
    store.await_counts(waiting=1, failed=0)

    store.make_room()

    write.result()
    assert guest.read(UNMAPPED, 4 * KIB) == data
    assert counts(rig, store["disk"]) == (writes_before + 71, 0)
    store.await_counts(waiting=0, failed=0)


@pytest.mark.parametrize("seconds", [0, 1])
def test_write_fails_when_its_time_is_up(rig, store, kind, seconds):
    guest = rig.guest(kind, store["disk"])
    store.set_wait(seconds)
    began = time.monotonic()

    with pytest.raises(DiskError) as failure:
        guest.write(UNMAPPED, noise(4 * KIB))

    assert time.monotonic() - began >= 0.99 * seconds
    (account,) = failure.value.args
    assert account == blk.IOERR if kind == "blk" else account.sense == scsi.sense(7, 0x27, 7)
    store.await_counts(waiting=0, failed=1)
    assert counts(rig, store["disk"])[1] == 1


def test_failed_upgrade_keeps_the_pools_time(rig, store, folder):
    guest = rig.guest("blk", store["disk"])
    store.set_wait(0)
    with refused("it ended"):
        rig.upgrade(binary=program(folder, IMPOSTOR % ""))
    wait_until(guest.begin_write(UNMAPPED, noise(4 * KIB)).is_done)


def test_restarts_of_its_queue_do_not_make_a_write_wait_for_ever(rig, store):
    guest = rig.guest("blk", store["disk"])
    store.set_wait(1)
    write = guest.begin_write(UNMAPPED, noise(4 * KIB))

    # A new memory map stops and starts every queue, as a move does.
    wait_until(lambda: guest.send_memory_table() or time.sleep(0.05) or write.is_done())

    store.await_counts(waiting=0, failed=1)


def test_guest_makes_room_itself_behind_more_writes_than_a_queue_has_slots(rig, store):
    guest = rig.guest("blk", store["disk"], ring_size=1024)
    blocks = [noise(512) for _ in range(300)]
    writes = [guest.begin_write(UNMAPPED + 512 * n, block) for n, block in enumerate(blocks)]

    guest.discard(0, CLUSTER)

    for write in writes:
        write.result()
    assert guest.read(UNMAPPED, 300 * 512) == b"".join(blocks)


def test_small_write_gets_room_that_an_older_one_cannot_use_unless_they_overlap(rig, store):
    guest = rig.guest("blk", store["disk"])
    large, data = begin_waiting(guest, UNMAPPED - CLUSTER - 512, CLUSTER + 1024)
    overlapping, last = begin_waiting(guest, UNMAPPED, 512)
    apart, _ = begin_waiting(guest, 6 * CLUSTER)

    guest.discard(0, CLUSTER)

    apart.result()
    assert not large.is_done() and not overlapping.is_done()
    store.make_room()
    large.result()
    overlapping.result()
    assert_same(guest.read(UNMAPPED - CLUSTER - 512, len(data)), data[:-512] + last)


@pytest.mark.parametrize("offset", [512 * KIB, UNMAPPED], ids=["mapped", "unmapped"])
def test_write_waits_for_room_in_the_file_system_under_a_sparse_pool(
    small_file_system, rig, offset
):
    run(*AS_ROOT, "mount", "-o", "remount,size=24M", small_file_system)
    file, ballast = make_file(small_file_system / "pool.img", 32 * MIB), small_file_system / "full"
    store = Store(rig, rig.call("bdev_uring_create", name="base", filename=file, block_size=512))
    guest = rig.guest("scsi", store.create("disk", 8 * MIB))
    store.write_through(guest, "disk", 0, 4 * KIB)
    # The rest of the cluster has no blocks, as in a sparse copy of the pool's file.
    cluster_at = file.read_bytes().index(store.images["disk"][: 4 * KIB])
    run("fallocate", "--punch-hole", "-o", cluster_at + 512 * KIB, "-l", 64 * KIB, file)
    with pytest.raises(OSError, match="No space"):
        ballast.write_bytes(bytes(24 * MIB))
    write, data = begin_waiting(guest, offset)
    assert_same(guest.read(0, 8 * MIB), store.images["disk"])
    assert not write.is_done()

    ballast.unlink()

    write.result()
    assert guest.read(offset, len(data)) == data


@either_format
def test_write_waits_through_a_snapshot_a_queue_move_and_an_upgrade(start, kind):
    cores = sorted(os.sched_getaffinity(0))[:2]
    rig = start(cores=cores)
    store = FullStore(rig)
    guest = rig.guest(kind, store["disk"])
    write, data = begin_waiting(guest, framing=Framing(piece_bytes=1024))

    store.snapshot("disk", "then")
    for core in [*cores, cores[0]]:
        place = {"ctrlr": guest.path.name, "queue": guest.first_request_queue, "lcore": core}
        rig.call("penstock_vhost_move_queue", **place)
    rig.upgrade()
    let_the_store_answer(guest)
    assert not write.is_done()
    store.make_room()

    write.result()
    assert guest.read(UNMAPPED, len(data)) == data
    assert counts(rig, store["disk"]) == (1, 0)
    assert_same(read_all(rig, store["then"]), store.images["then"])


def test_write_waits_through_a_resize(rig, store, kind):
    guest = rig.guest(kind, store["disk"])
    write, data = begin_waiting(guest)

    store.resize("disk", 9 * MIB)
    if kind == "scsi":
        # The write is the next command, so it brings the news, and a driver sends it again.
        with pytest.raises(DiskError) as told:
            write.result()
        assert told.value.args[0].sense == scsi.sense(scsi.UNIT_ATTENTION, *scsi.CAPACITY_CHANGED)
        write = guest.begin_write(UNMAPPED, data)
    store.make_room()

    write.result()
    assert guest.read(UNMAPPED, len(data)) == data


@either_format
@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])
def test_write_waits_through_a_restart(start, kind, end):
    rig = start()
    store = FullStore(rig)
    guest = rig.guest(kind, store["disk"])
    write, data = begin_waiting(guest)
    config = rig.save_config()

    rig.stop(end)
    rig = store.rig = start(config=config)
    guest.recover()

    let_the_store_answer(guest)
    assert not write.is_done()
    store.make_room()
    write.result()
    assert guest.read(UNMAPPED, len(data)) == data
    assert counts(rig, store["disk"]) == (1, 0)


@either_format
def test_waiting_writes_migrate_in_the_guests_own_memory(rig, store, kind, folder):
    guest = rig.guest(kind, store["disk"], ring_size=32)
    framings = [Framing(piece_bytes=1024), Framing(direct=0)]
    waiting = [begin_waiting(guest, UNMAPPED, framing=framings[0])]
    guest.start_logging()
    waiting.append(begin_waiting(guest, UNMAPPED + CLUSTER, framing=framings[1]))
    assert all(round_trips(guest) for _ in range(20))
    # QEMU's copy of the rings is as of now, but for the pages that the target logs later.
    ring = guest.ring
    pages = {at & -PAGE for at in (ring.table, ring.avail, ring.used)}
    guest.take_dirty_pages()
    copied = {at: guest.memory.read(at, PAGE) for at in pages}

    bases = stop_rings(guest)

    changed = {at for at in pages if guest.memory.read(at, PAGE) != copied[at]}
    assert changed <= guest.take_dirty_pages()
    (folder / "b").mkdir()
    with Rig(folder / "b") as other:
        guest.link.close()
        guest.path = other.socket(other.serve(kind, bdev := other.bdev()))
        guest.connect()
        for index, base in bases.items():
            guest.resume_ring(index, base)
        for (write, data), offset in zip(waiting, (UNMAPPED, UNMAPPED + CLUSTER), strict=True):
            write.result()
            assert guest.read(offset, len(data)) == data
        assert counts(other, bdev) == (2, 0)


@either_format
def test_write_that_a_reset_has_ended_never_lands(rig, store, kind):
    guest = rig.guest(kind, store["disk"])
    begin_waiting(guest)

    guest.reset()

    store.await_counts(waiting=0, failed=0)
    later, _ = begin_waiting(guest, UNMAPPED + CLUSTER)
    store.make_room()
    later.result()
    assert guest.read(UNMAPPED, 4 * KIB) == bytes(4 * KIB)


@pytest.mark.parametrize("function", [ABORT_TASK, LOGICAL_UNIT_RESET])
def test_scsi_abort_ends_a_waiting_write_so_that_the_guest_sends_it_again(rig, store, function):
    guest = rig.guest("scsi", store["disk"])
    write = guest.begin_attempt(scsi.cdb16(0x8A, UNMAPPED // 512, 1), noise(512))
    let_the_store_answer(guest)

    assert guest.begin_task_management(function).result() == scsi.OK

    assert write.is_done()
    assert write.result().status == scsi.BUSY


def test_scsi_command_of_several_steps_waits_too_and_holds_no_other_up(rig, store):
    guest = rig.guest("scsi", store["disk"])
    swap = guest.begin(*scsi.compare_and_write(UNMAPPED // 512, bytes(512), data := noise(512)))
    guest.command(*scsi.unmap((14336, 8), (14344, 8)))
    assert not swap.is_done()

    store.make_room()

    swap.result()
    assert guest.read(UNMAPPED, 512) == data


def test_waiting_write_of_a_guest_that_is_fenced_never_lands(rig, store):
    first, second = (rig.connect(rig.serve("scsi", store["disk"], shared=True)) for _ in range(2))
    first.command(*scsi.reserve_out(scsi.REGISTER, other_key=1))
    second.command(*scsi.reserve_out(scsi.REGISTER, other_key=2))
    first.command(*scsi.reserve_out(scsi.RESERVE, 1, kind=1))
    write, _ = begin_waiting(first)

    second.command(*scsi.reserve_out(scsi.PREEMPT, 2, 1, kind=1))
    store.make_room()

    with pytest.raises(DiskError):
        write.result()
    assert second.read(UNMAPPED, 4 * KIB) == bytes(4 * KIB)


def test_nvmf_hosts_write_waits_while_its_others_go_on(rig, store):
    queue = Export(rig, store["disk"]).host().queue()
    write = queue.begin_write(UNMAPPED, data := noise(4 * KIB))
    assert works(queue)
    store.await_counts(waiting=1, failed=0)

    store.make_room()

    queue.finish(write)
    assert queue.read(UNMAPPED, len(data)) == data
    store.await_counts(waiting=0, failed=0)


def test_nvmf_hosts_write_fails_when_its_time_is_up(rig, store):
    queue = Export(rig, store["disk"]).host().queue()
    store.set_wait(1)
    with fails_with(CAPACITY_EXCEEDED):
        queue.write(UNMAPPED, noise(4 * KIB))
    store.await_counts(waiting=0, failed=1)


@pytest.mark.parametrize("end", ["disconnect", "upgrade"])
def test_nvmf_hosts_waiting_write_ends_with_its_connection(rig, store, end):
    store.set_wait(3600)
    export = Export(rig, store["disk"])
    queue = export.host().queue()
    queue.begin_write(UNMAPPED, noise(4 * KIB))
    store.await_counts(waiting=1, failed=0)

    queue.close() if end == "disconnect" else rig.upgrade()

    store.await_counts(waiting=0, failed=0)
    store.make_room()
    assert export.host().queue().read(UNMAPPED, 4 * KIB) == bytes(4 * KIB)


def test_guests_write_to_a_shared_disk_waits_on_its_own_side_of_the_fabric(rig, store):
    store.set_wait(3600)
    export = Export(rig, store["disk"])
    where = {**address(export.port), "subnqn": NQN, "hostnqn": HOST}
    (bdev,) = rig.call("bdev_nvme_attach_controller", name="share", **where)
    guest = rig.guest("blk", bdev)
    write, data = begin_waiting(guest)

    for index, base in stop_rings(guest).items():
        guest.resume_ring(index, base)
    rig.upgrade()
    assert not write.is_done()
    store.make_room()

    write.result()
    assert guest.read(UNMAPPED, len(data)) == data


def test_copy_by_the_target_fails_at_once(rig, store):
    with attached(rig, source := rig.bdev()) as guest:
        guest.write(0, noise(2 * MIB))
    extent = {"offset_bytes": 0, "length_bytes": 8 * MIB}
    with refused("No space"):
        rig.call("penstock_bdev_copy", src_name=source, dst_name=store["disk"], **extent)


def test_guest_is_told_that_space_comes_back_in_clusters(rig):
    store = Store(rig, cluster_sz=4 * MIB)
    store.create("disk")
    with attached(rig, store["disk"], "blk") as guest:
        assert guest.config(44, "<I") * blk.SECTOR == 4 * MIB
    with attached(rig, store["disk"], "scsi") as guest:
        limits = guest.command(scsi.inquiry(0xB0), room=255)
        granularity, valid_alignment = struct.unpack_from(">II", limits, 28)
        assert (granularity * guest.block_bytes, valid_alignment) == (4 * MIB, 1 << 31)
