"""Two targets share a file. One VM writes to it at a time, and a migration hands that right on."""

import signal

import pytest

from penstock.target import RpcError

from ..framework.exports import Export, works
from ..framework.mock_guest import scsi
from ..framework.mock_guest.protocol import Message, u64
from ..framework.remotes import check_share_keeps_the_lock
from ..framework.rig import Rig, noise, round_trips
from ..framework.waiting import wait_until


@pytest.fixture
def other(folder):
    (folder / "b").mkdir()
    with Rig(folder / "b") as rig:
        yield rig


def shared_bdev(rig, file):
    return rig.call("bdev_aio_create", name="F", filename=file, shared=True)


def begin_write(guest, data):
    if isinstance(guest, scsi.Scsi):
        return guest.begin_attempt(scsi.cdb16(0x8A, 0, 1), data)
    return guest.begin_write(0, data)


def refused_guest(rig, controller, file):
    """A guest that has tried to write, and been turned away."""
    before = file.read_bytes()[:512]
    guest = rig.connect(controller)
    write = begin_write(guest, noise(512))
    wait_until(lambda: last_error(rig, guest) or write.is_done())
    assert file.read_bytes()[:512] == before
    assert "another writer" in wait_until(lambda: last_error(rig, guest))
    return guest


def last_error(rig, guest):
    return rig.status(guest)["last_error"]


def stop_rings(guest):
    return {index: guest.stop_ring(index) for index in guest.rings}


def resume_rings(guest, bases):
    for index, base in bases.items():
        guest.resume_ring(index, base)


def test_second_vm_is_refused_until_the_first_has_left(rig, other, kind):
    file = rig.file("shared")
    first = rig.guest(kind, shared_bdev(rig, file))
    controller = other.serve(kind, shared_bdev(other, file))
    assert round_trips(first)
    first.reset()
    paused = stop_rings(first)

    second = refused_guest(other, controller, file)

    assert "another writer" in other.log()
    # QEMU waits for these with its monitor locked.
    second.reset()
    resume_rings(first, paused)
    assert round_trips(first)
    first.close()
    second.reconnect()
    assert round_trips(second)


def test_export_and_a_vm_of_another_target_keep_each_other_out(rig, other):
    file = rig.file("shared")
    export = Export(rig, shared_bdev(rig, file))
    guest = refused_guest(other, other.serve("blk", shared_bdev(other, file)), file)
    assert works(export.host().queue())

    export.call("nvmf_subsystem_remove_ns", nsid=1)
    guest.reconnect()
    assert round_trips(guest)
    with pytest.raises(RpcError, match="another target writes"):
        export.add("F")
    export.add("F", readonly=True)


def test_two_targets_export_one_file_only_if_that_is_asked_for(rig, other):
    file = rig.file("shared")
    exports = [Export(rig, shared_bdev(rig, file)), Export(other)]
    with pytest.raises(RpcError, match="another target writes"):
        exports[1].add(shared_bdev(other, file))
    exports[1].add("F", penstock_allow_unlocked=True)
    other.upgrade()
    assert all(works(export.host().queue()) for export in exports)


def test_shared_disk_keeps_its_file_locked_through_an_upgrade_and_restarts(start, folder, other):
    flags = {"extra_args": ["--state-dir", folder / "state"]}
    rig = start(**flags)
    file = rig.file("shared")
    controller = other.serve("blk", shared_bdev(other, file))
    check_share_keeps_the_lock(
        rig, lambda: start(**flags), shared_bdev(rig, file), other, controller
    )


def test_refused_vm_does_not_get_in_while_either_target_is_replaced(start, other):
    rig = start()
    file = rig.file("shared")
    first = rig.guest("blk", shared_bdev(rig, file))
    first.write(0, data := noise(512))
    second = refused_guest(other, other.serve("blk", shared_bdev(other, file)), file)

    rig.upgrade()
    config = rig.save_config()
    rig.stop(signal.SIGKILL)
    other.upgrade()
    second.reset()
    write = begin_write(second, noise(512))
    rig = start(config=config)
    first.recover()

    assert first.read(0, 512) == data
    assert round_trips(first)
    assert not write.is_done()
    assert "another writer" in last_error(other, second)


def test_paused_vm_keeps_its_disk_through_an_upgrade(rig, other):
    file = rig.file("shared")
    stop_rings(rig.guest("blk", shared_bdev(rig, file)))
    rig.upgrade()
    refused_guest(other, other.serve("blk", shared_bdev(other, file)), file)


def test_migration_hands_the_disk_on_and_a_failed_one_takes_it_back(rig, other, kind):
    file = rig.file("shared")
    guest = rig.guest(kind, shared_bdev(rig, file))
    controller = other.serve(kind, shared_bdev(other, file))
    assert round_trips(guest)
    guest.start_logging()
    bases = stop_rings(guest)

    # The source stays connected, as QEMU does until the destination runs.
    destination = other.connect(controller)
    assert round_trips(destination)

    guest.link.tell(Message.SET_FEATURES, u64(guest.features))
    resume_rings(guest, bases)
    write = guest.begin_write(0, data := noise(512))
    assert all(round_trips(destination) for _ in range(20))
    assert not write.is_done()
    destination.close()
    write.result()
    assert guest.read(0, 512) == data


def test_refused_scsi_disk_leaves_the_vms_others_working(rig, other):
    file = rig.file("shared")
    assert round_trips(rig.guest("blk", shared_bdev(rig, file)))
    guest = other.guest("scsi")
    assert round_trips(guest)

    other.add_target(guest.path.name, 1, shared_bdev(other, file))

    answer = guest.attempt(scsi.cdb16(0x8A, 0, 1), noise(512), target=1)
    assert answer.response == scsi.BAD_TARGET
    assert round_trips(guest)


def test_readers_and_scsi_disks_that_ask_to_be_shared_need_no_lock(rig, other):
    file = rig.file("shared")
    ours, theirs = shared_bdev(rig, file), shared_bdev(other, file)
    first = rig.connect(rig.serve("scsi", ours, shared=True))
    second = other.connect(other.serve("scsi", theirs, shared=True))
    assert round_trips(first) and round_trips(second)
    other.detach(second)
    first.write(0, data := noise(512))
    assert other.connect(other.serve("blk", theirs, readonly=True)).read(0, 512) == data
