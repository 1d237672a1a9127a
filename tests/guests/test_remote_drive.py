"""A real guest on a volume whose store is on another daemon, over NVMe/TCP."""

import signal

import pytest

from penstock.storage import disks
from penstock.util.units import MIB
from penstock.vm import attachments

from ..framework.remotes import Far, Relay, attach, await_all_paths, controller, current_port
from ..framework.waiting import wait_until
from .lab import Machine
from .loads import verifying


@pytest.mark.slow
def test_fio_verifies_while_a_path_is_cut_and_while_the_target_is_killed(state_dir):
    with (
        Far(state_dir / "far", 64 * MIB) as far,
        Relay(far.ports[0]) as relay,
        Machine(state_dir / "near", "blk") as machine,
    ):
        machine.boot()
        site, target = machine.site, machine.site.target
        (bdev,) = attach(target, relay.port, hdgst=True, ddgst=True)
        attach(target, far.ports[1])
        target.call("bdev_lvol_create_lvstore", bdev_name=bdev, lvs_name="remote")
        disks.create_in_pool(target, "disk", "remote", 16 * MIB, bus="blk")
        assert attachments.attach(target, site.connection, "disk", machine.name)

        with verifying(machine, ["disk"]) as fio:
            assert current_port(target) == relay.port
            relay.cut()
            wait_until(lambda: current_port(target) == far.ports[1], "the other path")
            fio.goes_on()
            relay.mend()
            await_all_paths(target)

            # Stopped first, so that it dies with requests that it has not answered.
            far.rig.process.send_signal(signal.SIGSTOP)
            wait_until(lambda: site.in_flight("disk"), "a request")
            far.kill()
            wait_until(lambda: controller(target)["state"] == "resetting", "the loss")
            far.start()
            fio.goes_on()

        assert target.call("penstock_nvme_get_stats", name="R")["resets"] >= 2
