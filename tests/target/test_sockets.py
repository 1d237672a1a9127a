"""A controller's socket over time: who may connect, and what is left when they have gone."""

import os
import time

import pytest

from penstock.target import RpcError

from ..framework.mock_guest.protocol import Connection
from ..framework.rig import AS_NOBODY, NOBODY, noise, round_trips, run
from ..framework.waiting import wait_until


def nobody_can_connect(path):
    # The system's Python, because another user may have no way into ours.
    script = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])"
    done = run(*AS_NOBODY, "/usr/bin/python3", "-c", script, path, check=False, cwd="/")
    assert done.returncode == 0 or "PermissionError" in done.stderr, done.stderr
    return done.returncode == 0


@pytest.mark.root
def test_another_user_can_connect_only_once_given_access(rig, kind):
    rig.folder.chmod(0o755)
    controller = rig.serve(kind)
    assert not nobody_can_connect(rig.socket(controller))
    access = {"uid": NOBODY} if os.geteuid() == 0 else {"mode": 0o666}
    rig.call("penstock_vhost_set_socket_access", ctrlr=controller, **access)
    assert nobody_can_connect(rig.socket(controller))
    assert not nobody_can_connect(rig.client.rpc_socket)


def test_second_vm_is_refused_and_the_first_goes_on(rig, kind):
    guest = rig.guest(kind)
    second = Connection(guest.path)
    assert second.await_hang_up()
    second.close()
    assert "second VM" in rig.log()
    assert round_trips(guest)


def test_next_vm_is_served_only_after_the_last_ones_write(rig):
    controller, data = rig.serve("blk", rig.delayed(rig.bdev(), write_s=0.3)), noise(4096)
    first = rig.connect(controller)
    rig.await_taken(first, first.begin_write(0, data))
    first.close()
    assert rig.connect(controller).read(0, 4096) == data


def test_controller_with_a_vm_cannot_be_deleted(rig, kind):
    guest = rig.guest(kind)
    with pytest.raises(RpcError, match="VM is connected"):
        rig.call("vhost_delete_controller", ctrlr=guest.path.name)
    assert round_trips(guest)
    guest.close()
    rig.call("vhost_delete_controller", ctrlr=guest.path.name)
    assert not guest.path.exists()


@pytest.mark.parametrize("leaf", ["aio", "uring"])
def test_descriptors_and_mappings_return_to_their_level(rig, kind, leaf):
    controller = rig.serve(kind, rig.bdev(leaf))

    def visit(number):
        guest = rig.connect(controller, queues=4)
        assert round_trips(guest)
        if number % 3 == 1:
            guest.reset()
        guest.begin_write(0, noise(4096))
        if number % 3 == 2:
            guest.link.send(bytes(12), [guest.memory.regions[0].fd])
        guest.close()

    def mapping_count():
        return len((rig.proc / "maps").read_text().splitlines())

    descriptors = rig.descriptor_count()
    visit(0)
    mappings = mapping_count()
    for number in range(40):
        visit(number)
    wait_until(lambda: rig.guest_mappings() == 0 and rig.descriptor_count() <= descriptors)
    # The allocator may keep a few more, but not one for each visit.
    assert mapping_count() < mappings + 20


def test_idle_target_with_queues_attached_sleeps_between_rounds_of_upkeep(rig):
    stacks = ["malloc", "aio", "split-uring"]
    bdevs = [rig.bdev(stack) for stack in stacks] + [rig.delayed(rig.bdev(), read_s=0.001)]
    guests = [
        rig.guest(kind, bdev, queues=4)
        for kind, bdev in zip(2 * ["blk", "scsi"], bdevs, strict=True)
    ]
    assert all(round_trips(guest, queue=3) for guest in guests)

    def stays_asleep():
        before = rig.context_switches(), rig.cpu_ticks()
        time.sleep(1)
        return (rig.context_switches(), rig.cpu_ticks()) == before

    time.sleep(0.1)
    assert any(stays_asleep() for _ in range(10))
    assert all(round_trips(guest, queue=1) for guest in guests)
