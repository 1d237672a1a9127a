"""A virtio-scsi controller: several targets, targets that come and go, and task management."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ..framework.mock_guest import scsi
from ..framework.mock_guest.memory import MIB
from ..framework.mock_guest.protocol import Message
from ..framework.mock_guest.ring import Framing
from ..framework.mock_guest.scsi import inquiry, sense
from ..framework.rig import DISK_BYTES, noise, round_trips

TRANSPORT_RESET, RESCAN, REMOVED, EVENTS_MISSED = 1, 1, 2, 1 << 31
PARAM_CHANGE = 3
ABORT_TASK, CLEAR_ACA, CLEAR_TASK_SET, NEXUS_RESET, LUN_RESET, QUERY_TASK = 0, 2, 3, 4, 5, 6


@pytest.fixture
def rig(shared_rig):
    return shared_rig


def remove_target(rig, guest, number):
    rig.call("vhost_scsi_controller_remove_target", ctrlr=guest.path.name, scsi_target_num=number)


def test_eight_targets_each_keep_their_own_data(rig):
    controller = rig.serve("scsi", serial="disk-0")
    for number in range(1, 8):
        bdev = rig.bdev(["malloc", "aio", "uring"][number % 3])
        assert rig.add_target(controller, -1, bdev, serial=f"disk-{number}") == number
    guest, blocks = rig.connect(controller), [noise(512) for _ in range(8)]
    for write in [guest.begin_write(0, block, target=n) for n, block in enumerate(blocks)]:
        write.result()
    assert [guest.read(0, 512, target=n) for n in range(8)] == blocks
    assert [guest.serial(target=n) for n in range(8)] == [f"disk-{n}" for n in range(8)]


def test_target_comes_and_goes_with_an_event(rig):
    guest, bdev = rig.guest("scsi"), rig.bdev()
    added, removed = guest.offer_event_buffer(), guest.offer_event_buffer()
    rig.add_target(guest.path.name, 5, bdev)
    assert added.result() == (TRANSPORT_RESET, 5, RESCAN)
    assert round_trips(guest, target=5)
    assert not removed.is_done()
    assert guest.attentions() == []

    remove_target(rig, guest, 5)
    assert removed.result() == (TRANSPORT_RESET, 5, REMOVED)
    assert guest.attempt(inquiry(), room=255, target=5).response == scsi.BAD_TARGET
    assert not rig.client.bdevs()[bdev]["claimed"]
    assert round_trips(guest)


def test_event_waits_for_a_buffer(rig):
    guest = rig.guest("scsi")
    for number in (2, 3):
        rig.add_target(guest.path.name, number, rig.bdev())
    for number in (2, 3):
        assert guest.offer_event_buffer().result() == (TRANSPORT_RESET, number, RESCAN)


def test_guest_is_told_when_events_were_dropped(rig):
    guest, bdev = rig.guest("scsi"), rig.bdev()
    for _ in range(40):
        rig.add_target(guest.path.name, 1, bdev)
        remove_target(rig, guest, 1)
    assert any(guest.offer_event_buffer().result()[0] & EVENTS_MISSED for _ in range(64))
    assert guest.attentions() == [scsi.LUNS_CHANGED]


def test_no_kick_is_lost_when_buffers_come_as_fast_as_events_go(rig):
    guest, bdev = rig.guest("scsi"), rig.bdev()
    for _ in range(24):
        for _ in range(16):
            rig.add_target(guest.path.name, 1, bdev)
            remove_target(rig, guest, 1)
        reasons = [guest.offer_event_buffer().result()[2] for _ in range(32)]
        assert reasons == [RESCAN, REMOVED] * 16


def test_driver_without_hotplug_gets_an_attention_and_no_event(rig):
    guest = rig.guest("scsi", without=scsi.F_HOTPLUG)
    event = guest.offer_event_buffer()
    rig.add_target(guest.path.name, 1, rig.bdev())
    assert guest.attentions() == [scsi.LUNS_CHANGED]
    assert round_trips(guest, target=1)
    assert not event.is_done()


@pytest.mark.parametrize("without", [0, scsi.F_CHANGE])
def test_resize_is_told_once_and_only_for_its_own_target(rig, without):
    guest, bdev = rig.guest("scsi", queues=2, without=without), rig.bdev("null")
    rig.add_target(guest.path.name, 1, bdev)
    guest.offer_event_buffer().result()
    event, read = guest.offer_event_buffer(), (scsi.cdb10(0x28, DISK_BYTES // 512, 1), b"", 512)
    rig.call("bdev_null_resize", name=bdev, new_size=2 * DISK_BYTES // MIB)
    guest.command(inquiry(), room=255, target=1)
    assert guest.attempt(*read, target=1).sense == sense(6, *scsi.CAPACITY_CHANGED)
    assert [guest.attempt(*read, target=1, queue=n).status for n in (1, 0)] == [scsi.GOOD] * 2
    assert guest.attentions() == []
    assert not event.is_done() if without else event.result() == (PARAM_CHANGE, 1, 0x092A)


def test_removal_waits_for_the_targets_request(rig):
    base, data = rig.bdev("aio"), noise(4096)
    guest = rig.guest("scsi", rig.delayed(base, write_s=0.3))
    write = guest.begin_write(0, data)
    rig.await_taken(guest, write)
    remove_target(rig, guest, 0)
    assert write.is_done()
    write.result()
    assert (rig.folder / f"{base}.img").read_bytes()[:4096] == data


@pytest.mark.parametrize(
    ("function", "attentions"),
    [
        (ABORT_TASK, []),
        (CLEAR_TASK_SET, []),
        (NEXUS_RESET, [scsi.NEXUS_RESET]),
        (LUN_RESET, [scsi.UNIT_RESET]),
    ],
)
def test_abort_and_reset_are_answered_only_after_earlier_commands(rig, function, attentions):
    guest = rig.guest("scsi", rig.delayed(rig.bdev(), write_s=0.2), queues=2)
    writes = [guest.begin_write(512 * n, noise(512), queue=n % 2) for n in range(6)]
    writes.append(guest.begin(scsi.cdb16(0x93, 8, 8), noise(512)))
    assert guest.begin_task_management(function).result() == scsi.OK
    assert all(write.is_done() for write in writes)
    assert guest.attentions() == attentions
    assert guest.read(0, 512, queue=1) == guest.read(0, 512)


def test_abort_waits_for_a_queue_that_is_parked_while_memory_is_reshaped(rig):
    guest = rig.guest("scsi")
    region = guest.memory.regions[1]
    guest.unplug(region)
    write = guest.begin_write(0, noise(512), framing=Framing(data_at=region.address))
    abort = guest.begin_task_management(ABORT_TASK)
    # The second reply shows that the target has had a look at its control queue.
    for _ in "12":
        guest.link.ask_number(Message.GET_FEATURES)
    assert not abort.is_done()
    guest.plug(region)
    assert abort.result() == scsi.OK
    assert write.is_done()


@pytest.mark.parametrize(
    ("function", "target", "lun", "response"),
    [
        (QUERY_TASK, 0, 0, scsi.OK),
        (CLEAR_ACA, 0, 0, scsi.FUNCTION_REJECTED),
        (99, 0, 0, scsi.FUNCTION_REJECTED),
        (LUN_RESET, 4, 0, scsi.BAD_TARGET),
        (LUN_RESET, 0, 1, scsi.INCORRECT_LUN),
    ],
)
def test_task_management_gets_its_response(rig, function, target, lun, response):
    guest = rig.guest("scsi")
    assert guest.begin_task_management(function, target, lun).result() == response
    assert round_trips(guest)


def test_vm_waits_at_a_delayed_controller_until_it_is_started(rig):
    rig.call("vhost_create_scsi_controller", ctrlr="scsi.late", delay=True)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(rig.connect, "scsi.late")
        rig.add_target("scsi.late", 0, rig.bdev())
        early, _ = wait([connecting], timeout=0.2)
        rig.call("vhost_start_scsi_controller", ctrlr="scsi.late")
    assert not early
    assert round_trips(connecting.result())
