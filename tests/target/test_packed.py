"""What only packed rings have. Tests elsewhere that are marked `either_format` cover the rest."""

import signal
import struct

import pytest

from ..framework.mock_guest.packed_ring import DESC, DISABLE, ENABLE
from ..framework.mock_guest.protocol import F_PACKED, Message, frame, state
from ..framework.mock_guest.ring import NEXT, is_signalled
from ..framework.rig import Rig, noise, round_trips, spdk_rpc
from ..framework.waiting import wait_until


@pytest.fixture(autouse=True)
def offered(monkeypatch):
    monkeypatch.setattr(Rig, "offers_packed", True)


def test_they_are_offered_only_on_request_and_the_guest_may_decline(shared_rig, kind):
    rig = shared_rig
    declining = rig.guest(kind, without=F_PACKED)
    assert round_trips(declining)
    assert rig.status(declining)["packed_ring"]
    Rig.offers_packed = False
    unasked = rig.guest(kind)
    assert not unasked.features & F_PACKED
    assert not rig.status(unasked)["packed_ring"]


def test_spdks_client_can_ask_for_them(shared_rig):
    rig = shared_rig
    spdk_rpc(rig, "vhost_create_blk_controller", "--packed-ring", "blk.spdk", rig.bdev())
    assert rig.connect("blk.spdk").features & F_PACKED


@pytest.mark.parametrize("size", [3, 7, 100, 32768])
def test_ring_of_any_size_wraps_within_a_chain(shared_rig, kind, size):
    guest, index = shared_rig.guest(kind, ring_size=size, start=False), 2 * (kind == "scsi")
    ring = guest.start_ring(index, base=size - 2)
    assert all(round_trips(guest) for _ in range(5))
    assert guest.stop_ring(index) == ring.base_at(ring.next_avail)


def test_base_without_its_used_half_is_taken(shared_rig):
    guest = shared_rig.guest()
    assert round_trips(guest)
    guest.resume_ring(0, guest.stop_ring(0) & 0xFFFF)
    assert round_trips(guest)


def test_base_with_requests_out_is_refused(shared_rig):
    guest = shared_rig.guest()
    guest.link.send(frame(Message.SET_VRING_BASE, state(0, 0x8000_8003)))
    assert guest.link.await_hang_up()
    assert "ring index" in wait_until(lambda: shared_rig.status(guest)["last_error"])


@pytest.mark.parametrize("fault", ["no descriptor 9", "not been returned"])
def test_broken_ring_stops_the_device_until_a_reset(shared_rig, fault):
    guest = shared_rig.guest(ring_size=5)
    base, ring = guest.stop_ring(0), guest.ring
    if "9" in fault:
        base = 9
    else:
        guest.memory.write(ring.table, struct.pack("<QIHH", 4096, 1, 0, 0x80 | NEXT) * 5)
    guest.resume_ring(0, base)
    assert fault in wait_until(lambda: shared_rig.status(guest)["last_error"])
    guest.reset()
    assert round_trips(guest)


def test_calls_follow_the_drivers_event_structure(shared_rig):
    guest = shared_rig.guest()
    ring, calls = guest.ring, []
    is_signalled(ring.call_fd)
    # Each read takes three slots, so the fifth has the slot that is named.
    guest.memory.store16(ring.avail, ring.position(13))
    for flags in (DISABLE, ENABLE, DISABLE, DESC, DESC, DESC):
        guest.memory.store16(ring.avail + 2, flags)
        wait_until(guest.begin_read(0, 512).is_done)
        # It returns once any call has been sent.
        guest.enable_ring(0)
        calls.append(is_signalled(ring.call_fd))
    assert calls == [False, True, False, False, True, False]


def test_scsi_control_and_event_queues_outlive_the_target(start):
    rig = start()
    guest = rig.guest("scsi", ring_size=5)
    for number in range(1, 5):
        event = guest.offer_event_buffer()
        abort = guest.begin_task_management(0)
        assert abort.result() == 0
        config = rig.save_config()
        rig.stop(signal.SIGKILL if number % 2 else signal.SIGTERM)
        rig = start(config=config)
        guest.recover()
        rig.add_target(guest.path.name, number, rig.call("bdev_null_create", **null(number)))
        assert event.result()[1] == number


def null(number):
    return {"name": f"N{number}", "num_blocks": 8, "block_size": 512}


def test_migration_that_ends_while_the_target_is_dead_loses_nothing(start, kind):
    """The destination gets neither the in-flight region nor a base that is up to date."""
    rig = start()
    bdev = rig.delayed(rig.bdev("aio"), write_s=3600)
    guest = rig.guest(kind, bdev, ring_size=11)
    guest.start_logging()
    for _ in range(9):
        guest.read(0, 512)
    write, read = guest.begin_write(0, data := noise(512)), guest.begin_read(512, 512)
    wait_until(lambda: rig.iostat(bdev)["num_read_ops"] == 10)
    config = rig.save_config()
    config.write_text(config.read_text().replace("3600000000", "0"))
    rig.stop(signal.SIGKILL)
    rig = start(config=config)
    guest.recover(keep_inflight=False)
    write.result()
    read.result()
    assert [rig.iostat(bdev)[f"num_{op}_ops"] for op in ("write", "read")] == [1, 1]
    assert guest.read(0, 512) == data
