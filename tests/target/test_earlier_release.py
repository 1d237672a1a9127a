"""This daemon takes over from the one in $PENSTOCK_EARLIER, whose `penstock` package is in
$PENSTOCK_EARLIER_PACKAGE. `make test-release` provides both.
"""

import os
import signal
import sys
from pathlib import Path

import pytest

from penstock.util.processes import find_own_program

from ..framework.loads import steady_load
from ..framework.rig import noise, run
from . import first_release
from .test_upgrade import all_is_well, guests_with_data

pytestmark = pytest.mark.release


@pytest.fixture
def start_earlier(start, monkeypatch):
    earlier = Path(os.environ["PENSTOCK_EARLIER"]).resolve()
    assert earlier != find_own_program("penstockd").resolve()

    def starter(**options):
        with monkeypatch.context() as patch:
            patch.setenv("PENSTOCKD", str(earlier))
            rig = start(**options)
        assert (rig.proc / "exe").resolve() == earlier
        return rig

    return starter


def test_upgrade_in_place_keeps_guests_and_their_data(start_earlier, kind):
    rig = start_earlier()
    guests, idle = guests_with_data(rig, kind), rig.serve(kind)
    busy = rig.serve(kind, rig.bdev("thin-aio"))
    with steady_load(rig, [busy], "-w", "verify"):
        rig.upgrade(binary=find_own_program("penstockd"))
        assert all_is_well(guests)
    assert (rig.proc / "exe").resolve() == find_own_program("penstockd").resolve()
    assert rig.connect(idle).read(0, 512) == bytes(512)


def test_every_feature_of_the_earlier_release_is_still_offered(start_earlier, start, kind):
    """QEMU refuses to migrate or restore a guest that has accepted a feature which is gone."""
    earlier = start_earlier()
    features = earlier.guest(kind).features
    assert earlier.stop() == 0
    assert start().guest(kind).features & features == features


@pytest.mark.parametrize("stack", ["split-aio", "thin-aio", "clone-uring"])
def test_state_and_requests_in_flight_survive_a_crash(start_earlier, start, folder, kind, stack):
    flags = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start_earlier(**flags)
    guest = rig.guest(kind, rig.delayed(rig.bdev(stack), write_s=0.5))
    guest.write(0, finished := noise(4096))
    rig.await_idle(guest)
    write = guest.begin_write(4096, cut_short := noise(4096))
    rig.await_taken(guest, write)
    rig.stop(signal.SIGKILL)
    rig = start(**flags)
    guest.recover()
    write.result()
    assert guest.read(0, 8192) == finished + cut_short
    assert rig.call("penstock_state_get_pending") == []


def earlier_command(rig):
    def penstock(*words):
        variables = {
            "PYTHONPATH": os.environ["PENSTOCK_EARLIER_PACKAGE"],
            "PENSTOCK_RPC_SOCKET": str(rig.client.rpc_socket),
        }
        program = "from penstock.cli import main; main()"
        run(sys.executable, "-c", program, *words, env=os.environ | variables)

    return penstock


@pytest.mark.parametrize("how", ["upgrade", "stop", "crash"])
def test_pools_disks_snapshots_and_limits_open_whole(start_earlier, start, folder, how):
    flags = {"extra_args": ["--state-dir", str(folder / "state")]}
    rig = start_earlier(**flags)
    first_release.populate(rig, earlier_command(rig))
    if how == "upgrade":
        rig.upgrade(binary=find_own_program("penstockd"))
    else:
        rig.stop(signal.SIGKILL if how == "crash" else signal.SIGTERM)
        rig = start(**flags)
    ids = first_release.check_is_whole(rig)
    rig.stop()
    rig = start(**flags)
    assert first_release.check_is_whole(rig) == ids
    first_release.check_can_be_taken_apart(rig)
