"""A disk that guests share: reservations, fencing and COMPARE AND WRITE.

These include the checks for which libiscsi needs a second iSCSI session.
"""

import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from ..framework.lvols import refused
from ..framework.mock_guest import scsi
from ..framework.mock_guest.scsi import (
    CHECK_CONDITION,
    CLEAR,
    CONFLICT,
    GOOD,
    MOVE,
    PREEMPT,
    PREEMPT_AND_ABORT,
    REGISTER,
    REGISTER_ANYWAY,
    RELEASE,
    RESERVE,
    cdb10,
    cdb16,
    compare_and_write,
    reserve_out,
    sense,
)
from ..framework.rig import noise, round_trips
from ..framework.waiting import wait_until
from .test_upgrade import preview_of_an_upgrade_that_fails

A, B, C = 0xA, 0xB, 0xFEDC_BA98_7654_3210
WE, EA, WE_RO, EA_RO, WE_AR, EA_AR = KINDS = 1, 3, 5, 6, 7, 8
RESERVE_6, RELEASE_6 = b"\x16", b"\x17"
NEXUS_RESET, LUN_RESET = 4, 5
READS = [
    (cdb10(0x28, 0, 1), b"", 512),
    (cdb10(0x2F, 0, 1),),
    (cdb16(0x9E, 0, 24, 0x12), b"", 24),
    (bytes([0x1A, 0, 0x3F, 0, 255]), b"", 255),
]
WRITES = [
    (cdb10(0x2A, 0, 1), bytes(512)),
    (cdb10(0x35, 0, 0),),
    (cdb16(0x93, 1, 1), b"x" * 512),
    scsi.unmap((2, 1)),
    compare_and_write(0, bytes(512), bytes(512)),
]


@pytest.fixture
def rig(shared_rig):
    return shared_rig


def share(rig, count=2, bdev=None, **options):
    bdev = bdev or rig.bdev()
    return [rig.connect(rig.serve("scsi", bdev, shared=True), **options) for _ in range(count)]


def out(guest, *order, **named):
    return guest.attempt(*reserve_out(*order, **named)).status


def reserved(guests, kind):
    """The first two guests register, and the first reserves."""
    for guest, key in zip(guests, (A, B), strict=False):
        assert out(guest, REGISTER, 0, key) == GOOD
    assert out(guests[0], RESERVE, A, kind=kind) == GOOD
    return guests


def access(guest):
    """Of "r" and "w", those kinds of command that no reservation keeps from the guest."""
    allowed = ""
    for letter, commands in (("r", READS), ("w", WRITES)):
        (status,) = {guest.attempt(*command).status for command in commands}
        assert status in (GOOD, CONFLICT)
        allowed += letter * (status == GOOD)
    return allowed


def faulty(rig):
    base = rig.bdev()
    rig.call("bdev_error_create", base_name=base)
    return f"EE_{base}"


@contextmanager
def holding(rig, bdev, io_type):
    """The next such request does not reach the medium until the block ends."""
    fault = {"io_type": io_type, "error_type": "pending", "penstock_timeout_ms": 600_000}
    rig.call("bdev_error_inject_error", name=bdev, **fault)
    try:
        yield
    finally:
        rig.call("bdev_error_inject_error", name=bdev, io_type="clear", error_type="failure")
        rig.call("bdev_error_resume_pending", name=bdev)


def await_quiesce(guest, **how):
    """Returns a read that the disk has taken and holds back."""

    def held_read():
        read = guest.begin_attempt(cdb10(0x28, 0, 1), room=512, **how)
        # A queue takes its requests in order, and answers this one itself. Each costs the reactor
        # a turn, and a read that is let through an error bdev needs three.
        for _ in range(8):
            assert guest.attempt(b"\0", target=7, **how).response == scsi.BAD_TARGET
        return not read.is_done() and read

    return wait_until(held_read)


def test_sharers_see_one_disk_with_one_name(rig):
    one, other = share(rig)
    data = noise(4096)
    one.write(0, data)
    assert other.read(0, 4096) == data
    names = {guest.command(scsi.inquiry(0x83), room=255) for guest in (one, other)}
    assert len(names) == 1
    assert rig.status(one)["backend_specific"]["scsi"][0]["luns"][0]["shared"]


def test_all_must_say_shared_and_the_bdev_is_free_after_the_last(rig):
    sole, bdev = rig.bdev(), rig.bdev()
    rig.serve("scsi", sole)
    with refused("claimed by vhost controller"):
        rig.serve("scsi", sole, shared=True)
    guests = share(rig, bdev=bdev)
    for kind, options in (("scsi", {}), ("scsi", {"readonly": True}), ("blk", {})):
        with refused("all say shared"):
            rig.serve(kind, bdev, **options)
    with refused("second controller"):
        rig.add_target(guests[0].path.name, 1, bdev, shared=True)
    for guest in reserved(guests, WE_AR):
        assert round_trips(guest)
        rig.detach(guest)
    assert not rig.client.bdevs()[bdev]["claimed"]
    assert rig.guest("scsi", bdev).keys() == []


def test_read_only_sharer_cannot_write(rig):
    bdev = rig.bdev()
    reader = rig.connect(rig.serve("scsi", bdev, shared=True, readonly=True))
    assert round_trips(*share(rig, 1, bdev))
    assert {reader.attempt(*write).sense for write in WRITES[2:] + WRITES[:1]} == {sense(7, 0x27)}


def test_readers_of_one_image_cannot_reserve_it_or_disturb_each_other(rig):
    bdev = rig.bdev()
    one, other = (rig.connect(rig.serve("scsi", bdev, readonly=True)) for _ in "12")
    for command in ((RESERVE_6,), reserve_out(REGISTER, 0, A)):
        assert one.attempt(*command).sense == sense(5, 0x20)
    assert one.begin_task_management(LUN_RESET).result() == scsi.OK
    assert other.attentions() == []


@pytest.mark.parametrize(
    ("kind", "registrant", "stranger"),
    [
        (WE, "r", "r"),
        (EA, "", ""),
        (WE_RO, "rw", "r"),
        (EA_RO, "rw", ""),
        (WE_AR, "rw", "r"),
        (EA_AR, "rw", ""),
    ],
)
def test_each_type_admits_whom_it_should_until_it_is_released(rig, kind, registrant, stranger):
    holder, *others = guests = reserved(share(rig, 3), kind)
    assert [access(guest) for guest in guests] == ["rw", registrant, stranger]
    assert others[1].reservation() == (0 if kind >= WE_AR else A, kind)
    assert others[1].geometry() and others[1].attempt(b"\0").status == GOOD
    assert out(others[0], RESERVE, B, kind=kind) == (GOOD if kind >= WE_AR else CONFLICT)
    wrong = reserve_out(RELEASE, A, kind=EA if kind == WE else WE)
    assert holder.attempt(*wrong).sense == sense(5, 0x26, 4)

    assert out(holder, RELEASE, A, kind=kind) == GOOD
    told = [scsi.RESERVATIONS_RELEASED] * (kind >= WE_RO)
    assert [guest.attentions() for guest in guests] == [[], told, []]
    assert {access(guest) for guest in guests} == {"rw"}


@pytest.mark.parametrize("kind", KINDS)
def test_reservation_ends_when_its_last_holder_unregisters(rig, kind):
    first, second = reserved(share(rig), kind)
    assert out(first, REGISTER, A, 0) == GOOD
    assert second.attentions() == [scsi.RESERVATIONS_RELEASED] * (kind in (WE_RO, EA_RO))
    assert second.reservation() == ((0, kind) if kind >= WE_AR else None)
    assert out(second, REGISTER_ANYWAY, 0x99, 0) == GOOD
    assert (first.reservation(), first.keys(), first.reserve_in(0)[0]) == (None, [], 4)


def test_wrong_key_changes_nothing(rig):
    holder, other, stranger = reserved(share(rig, 3), WE)
    before = holder.reserve_in(3)
    for action in (REGISTER, RESERVE, RELEASE, CLEAR, PREEMPT):
        assert {out(guest, action, A, A, WE) for guest in (other, stranger)} == {CONFLICT}
    assert out(stranger, CLEAR) == out(other, PREEMPT, B, C, WE) == CONFLICT
    assert other.attempt(*reserve_out(PREEMPT, B, 0, WE)).sense == sense(5, 0x26)
    assert out(other, RELEASE, B, kind=WE) == GOOD
    assert holder.reserve_in(3) == before


def test_clear_removes_everything_and_tells_the_registrants(rig):
    guests = reserved(share(rig, 3), EA)
    assert out(guests[1], CLEAR, B) == GOOD
    assert [guest.attentions() for guest in guests] == [[scsi.RESERVATIONS_PREEMPTED], [], []]
    assert (guests[0].keys(), guests[0].reservation()) == ([], None)


@pytest.mark.parametrize(
    ("kind", "victim", "keys", "reservation", "bystander"),
    [
        (WE_RO, A, [B, C], (B, EA), [scsi.RESERVATIONS_RELEASED]),
        (EA, A, [B, C], (B, EA), []),
        (WE_RO, C, [A, B], (A, WE_RO), [scsi.REGISTRATIONS_PREEMPTED]),
        (WE_AR, A, [B, C], (0, WE_AR), []),
        (WE_AR, 0, [B], (B, EA), [scsi.REGISTRATIONS_PREEMPTED]),
    ],
)
def test_preempt_takes_what_its_key_names(rig, kind, victim, keys, reservation, bystander):
    first, second, third = reserved(share(rig, 3), kind)
    assert out(third, REGISTER, 0, C) == out(second, PREEMPT, B, victim, EA) == GOOD
    assert (second.keys(), second.reservation()) == (keys, reservation)
    assert first.attentions() == [scsi.REGISTRATIONS_PREEMPTED] * (A not in keys)
    assert third.attentions() == bystander


def test_full_status_names_controllers_and_a_reservation_moves_to_one(rig):
    holder, heir = share(rig)
    reserved([holder], WE)

    def move(name):
        port = struct.pack(">BxH20s", 5, 20, name.encode())
        return out(holder, MOVE, A, B, rest=struct.pack(">xBHI", 0x02, 1, len(port)) + port)

    assert move("nobody") == move(holder.path.name) == CHECK_CONDITION
    assert move(heir.path.name) == GOOD
    status = struct.unpack(">Q4xBB4xHIBxH20s", holder.reserve_in(3)[1])
    assert status == (B, 1, WE, 1, 24, 5, 20, heir.path.name.encode().ljust(20, b"\0"))
    assert (access(holder), access(heir)) == ("r", "rw")


@pytest.mark.parametrize("action", [PREEMPT, PREEMPT_AND_ABORT])
def test_preempt_waits_for_the_victims_write_and_none_lands_after_it(rig, action):
    bdev = faulty(rig)
    victim, fencer = reserved(share(rig, bdev=bdev, queues=2), WE_RO)
    early = noise(512)
    with holding(rig, bdev, "write"):
        slow = victim.begin_write(0, early)
        rig.await_taken(victim, slow)
        preempt = fencer.begin(*reserve_out(action, B, A, WE_RO))
        await_quiesce(victim, queue=1)
        late = [victim.begin_attempt(*write, queue=1) for write in WRITES]
        assert not preempt.is_done()
    preempt.result()
    assert slow.is_done()
    assert {write.result().status for write in late} == {CONFLICT}
    assert fencer.read(0, 1024) == early + bytes(512)


def test_backlog_of_long_commands_neither_delays_nor_escapes_fencing(rig):
    bdev = faulty(rig)
    victim, fencer = reserved(share(rig, bdev=bdev), WE_RO)
    with holding(rig, bdev, "write"):
        backlog = [victim.begin_attempt(cdb16(0x93, n, 1), b"x" * 512) for n in range(20)]
        victim.command(b"\0")
        preempt = fencer.begin(*reserve_out(PREEMPT, B, A, WE_RO))
        fencer.command(b"\0")
    preempt.result()
    statuses = [write.result().status for write in backlog]
    landed = statuses.count(GOOD)
    assert landed <= 2
    assert statuses[landed:] == [CONFLICT] * (20 - landed)
    assert fencer.read(0, 20 * 512) == (b"x" * 512 * landed).ljust(20 * 512, b"\0")


def test_no_write_comes_between_a_compare_and_its_write(rig):
    bdev = faulty(rig)
    one, other = share(rig, bdev=bdev)
    rig.add_target(other.path.name, 1, rig.bdev())
    assert round_trips(other, target=1)
    swapped, written = noise(512), noise(512)
    with holding(rig, bdev, "write"):
        swap = one.begin(*compare_and_write(0, bytes(512), swapped))
        read = await_quiesce(other)
        write = other.begin(cdb10(0x2A, 1, 1), written)
        assert round_trips(other, target=1), "the controller's other disks go on"
        assert not write.is_done()
    for request in (swap, write):
        request.result()
    assert read.result().data == swapped
    assert one.read(0, 1024) == swapped + written


def test_compare_sees_a_write_that_was_in_flight(rig):
    bdev = faulty(rig)
    (one, other), written = share(rig, bdev=bdev), noise(512)
    with holding(rig, bdev, "write"):
        rig.await_taken(other, other.begin_write(0, written))
        swap = one.begin_attempt(*compare_and_write(0, bytes(512), noise(512)))
        await_quiesce(one)
    assert swap.result().sense[2] == 0x0E
    assert one.read(0, 512) == written


def test_counter_that_guests_on_two_reactors_raise_loses_no_step(start):
    rig, steps = start(cores=sorted(os.sched_getaffinity(0))[:2]), 100
    guests = share(rig, 3, rig.bdev("aio"), queues=2)

    def count(guest):
        for step in range(steps):
            while True:
                old = guest.read(0, 512, queue=step % 2)
                new = (int.from_bytes(old) + 1).to_bytes(512)
                if guest.attempt(*compare_and_write(0, old, new)).status == GOOD:
                    break

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, guests))
    assert int.from_bytes(guests[0].read(0, 512)) == steps * len(guests)


@pytest.mark.parametrize("end", ["release", "unit reset", "nexus reset", "leaving", "removal"])
def test_reserve_6_keeps_others_out_until(rig, end):
    holder, other = share(rig)
    holder.command(RESERVE_6)
    other.command(RELEASE_6)
    assert (access(holder), access(other)) == ("rw", "")
    assert other.attempt(RESERVE_6).status == out(holder, REGISTER, 0, A) == CONFLICT
    if end == "release":
        holder.command(RELEASE_6)
    elif end == "unit reset":
        other.begin_task_management(LUN_RESET).result()
        assert holder.attentions() == other.attentions() == [scsi.UNIT_RESET]
    elif end == "nexus reset":
        holder.begin_task_management(NEXUS_RESET).result()
    elif end == "leaving":
        holder.reconnect()
    else:
        rig.call("vhost_scsi_controller_remove_target", ctrlr=holder.path.name, scsi_target_num=0)
    assert access(other) == "rw"


def test_persistent_reservation_outlasts_resets_and_its_vm_and_excludes_reserve_6(rig):
    holder, other = reserved(share(rig), WE)
    other.begin_task_management(LUN_RESET).result()
    holder.reconnect()
    assert other.attempt(*WRITES[0]).sense == sense(6, *scsi.UNIT_RESET)
    assert [guest.attempt(RESERVE_6).status for guest in (holder, other)] == [GOOD, CONFLICT]
    assert (access(holder), access(other)) == ("rw", "r")


def test_mode_change_is_told_to_the_others(rig):
    guests = share(rig)
    guests[0].command(*scsi.mode_select(bytes([0x08, 18]) + bytes(18)))
    assert [guest.attentions() for guest in guests] == [[], [scsi.MODE_CHANGED]]


def test_operator_reads_and_clears_the_state_and_a_bad_one_is_refused(rig):
    bdev = rig.bdev()
    holder, other = reserved(share(rig, bdev=bdev), EA)
    state = rig.call("penstock_scsi_get_state", bdev_name=bdev)["persistent"]
    assert state["registrations"] == {holder.path.name: "0xa", other.path.name: "0xb"}
    assert state["reservation"] == {"type": "exclusive_access", "holder": holder.path.name}
    for words, bad in [
        ("registered holder", {"reservation": state["reservation"]}),
        ("not a reservation key", {"registrations": {"x": "0x0"}}),
        ("at most 64", {"registrations": {str(n): "0x1" for n in range(65)}}),
        ("unknown field", {"keys": {}}),
    ]:
        with refused(words):
            rig.call("penstock_scsi_set_state", bdev_name=bdev, state={"persistent": bad})
    assert access(other) == ""
    rig.call("penstock_scsi_set_state", bdev_name=bdev, state={})
    assert access(other) == "rw"


@pytest.fixture
def boot(start, folder):
    return lambda: start(extra_args=["--state-dir", folder / "state"])


def test_fence_and_its_untold_attention_survive_kill_9_and_no_other_appears(boot):
    rig = boot()
    guests = reserved(share(rig, bdev=rig.bdev("aio")), WE_RO)
    assert out(guests[1], PREEMPT, B, A, WE_RO) == GOOD
    before = guests[1].reserve_in(3)
    rig.stop(signal.SIGKILL)

    rig = boot()
    victim, fencer = (rig.connect(guest.path.name) for guest in guests)
    assert fencer.reserve_in(3) == before
    assert victim.attentions() == [scsi.REGISTRATIONS_PREEMPTED]
    assert (access(victim), access(fencer)) == ("r", "rw")
    calls = [call["method"] for call in rig.config()["vhost_scsi"]]
    assert calls[0] == "penstock_scsi_set_state", "no guest may be served before it"


@pytest.mark.parametrize("fails", [False, True])
def test_upgrade_keeps_reservations_and_raises_no_attention(boot, folder, fails):
    rig = boot()
    holder, other = reserved(share(rig, bdev=rig.bdev("aio")), EA)
    old_style, outsider = share(rig)
    old_style.command(RESERVE_6)
    before = (folder / "state/config.json").read_text()
    if fails:
        with refused("old process goes on"):
            rig.upgrade(binary="/bin/false")
    else:
        rig.upgrade()
    assert [access(guest) for guest in (holder, other, old_style, outsider)] == ["rw", ""] * 2
    assert (folder / "state/config.json").read_text() == before


def test_failed_upgrade_does_not_take_a_state_back_to_before_its_preview(boot):
    rig = boot()
    victim, fencer = reserved(share(rig), WE_RO)
    assert out(fencer, PREEMPT, B, A, WE_RO) == GOOD
    with preview_of_an_upgrade_that_fails(rig):
        assert victim.attentions() == [scsi.REGISTRATIONS_PREEMPTED]
    assert victim.attentions() == []


def test_no_change_is_lost_to_an_upgrade(boot):
    rig = boot()
    (guest,), key = share(rig, 1), 0
    with ThreadPoolExecutor() as pool:
        upgrades = pool.submit(lambda: [rig.upgrade() for _ in range(2)])
        while not upgrades.done():
            status = out(guest, REGISTER, key, key + 1)
            assert status in (GOOD, scsi.BUSY)
            key += status == GOOD
    upgrades.result()
    assert out(guest, REGISTER, key, key + 1) == GOOD
    rig.stop(signal.SIGKILL)
    assert boot().connect(guest.path.name).keys() == [key + 1]


def test_fence_waits_with_a_disk_that_is_missing_at_start(boot, folder):
    rig = boot()
    bdev = rig.bdev("aio")
    names = [guest.path.name for guest in reserved(share(rig, bdev=bdev), EA)]
    assert rig.stop() == 0
    hidden = (folder / f"{bdev}.img").rename(folder / "hidden")
    rig = boot()
    hidden.rename(folder / f"{bdev}.img")
    rig.call("penstock_state_retry")
    assert [access(rig.connect(name)) for name in names] == ["rw", ""]


def test_registration_that_cannot_be_saved_fails_and_is_not_made(boot, folder):
    (guest,) = share(boot(), 1)
    obstacle = folder / "state/config.json.new"
    obstacle.unlink()
    obstacle.mkdir()
    assert guest.attempt(*reserve_out(REGISTER, 0, A)).sense == sense(4, 0x44)
    assert guest.keys() == []
    obstacle.rmdir()
    assert out(guest, REGISTER, 0, A) == GOOD


def test_long_commands_that_are_stuck_on_many_disks_hold_up_no_other(rig):
    """More disks are stuck than the thread pool has busy workers."""
    write_same = cdb16(0x93, 0, 2), b"x" * 512
    with ExitStack() as held:
        stuck = []
        for _ in range(20):
            bdev = faulty(rig)
            guest = rig.guest("scsi", bdev)
            held.enter_context(holding(rig, bdev, "write"))
            stuck.append(guest.begin(*write_same))
            guest.command(b"\0")
        other = rig.guest("scsi")
        other.command(*write_same)
        assert other.read(0, 1024) == b"x" * 1024
        assert not any(command.is_done() for command in stuck)
    for command in stuck:
        command.result()
