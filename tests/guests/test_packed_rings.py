"""Linux on packed virtqueues, through all that can happen to its target."""

import os

import pytest

from ..framework.waiting import wait_until
from .lab import BUSES, Machine, Site, backported_qemu
from .loads import reading_pages, verifying

RING_PACKED = 34
# QEMU 7.2 cannot reconnect scsi, so only blk goes on after the kill there.
ON_SYSTEM_QEMU = bool(os.environ.get("PENSTOCK_GUEST_SYSTEM_QEMU"))


def packed_devices(guest):
    features = guest.shell("cat /sys/bus/virtio/drivers/virtio_[bs][lc][ks]*/virtio*/features")
    return [bits[RING_PACKED] == "1" for bits in features.split()]


def kill_under_load(machine, fio):
    fio.goes_on(writes=16)
    wait_until(lambda: all(map(machine.site.in_flight, fio.names)), "requests in flight")
    machine.site.crash_and_restart_target()


@pytest.mark.slow
def test_verified_load_goes_through_an_upgrade_a_migration_and_kills(state_dir):
    emulator = None if ON_SYSTEM_QEMU else backported_qemu(state_dir)
    with (
        Site(state_dir / "b") as there,
        Machine(state_dir / "a", "blk", emulator, packed=True) as machine,
    ):
        here = machine.site
        try:
            machine.boot()
            assert packed_devices(machine.guest) == [True] * 4
            there.learn_from(here)
            machine.serve(there)
            with reading_pages(machine) as finishes_a_lap, verifying(machine) as fio:
                here.upgrade_target()
                fio.goes_on(writes=16)
                machine.migrate_to(there)
                finishes_a_lap()
            with verifying(machine, ["blk"] if ON_SYSTEM_QEMU else BUSES) as fio:
                for _ in range(3):
                    kill_under_load(machine, fio)
        finally:
            print(here.logs(), there.logs())
