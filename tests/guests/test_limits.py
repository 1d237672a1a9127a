"""A cgroup in a real guest holds fio to each kind of limit, on v2 and on v1."""

import json
import time

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle, limits
from penstock.load import fio, fio_loads, fio_servers
from penstock.specs import FleetSpec, LimitSpec, LoadSpec, TargetSpec
from penstock.util.units import KIB, MIB
from penstock.vm import guest_limits
from penstock.vm.guest_definition import DomainSpec
from penstock.vm.guests import GuestError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["v2", "v1"])
def fleet(request, state_dir):
    spec = FleetSpec(cgroup=request.param, disk_size=64 * MIB)
    with lifecycle.running_fleet("lab", spec, TargetSpec(backend="null")) as started:
        has_blkio = "blkio" in started.guests[0].run("ls", "/sys/fs/cgroup").split()
        assert has_blkio == (request.param == "v1")
        yield started


@pytest.fixture(scope="module")
def server(fleet):
    [member] = fleet.state.members
    return fio_servers.start_server(fleet.guests[0], member.serial)


def iops_now(fleet):
    """As the target counts them, so the guest's own accounting plays no part."""
    start, before = time.monotonic(), sum(fleet.served_ios().values())
    time.sleep(3)
    return (sum(fleet.served_ios().values()) - before) / (time.monotonic() - start)


def await_iops(fleet, low, high):
    seen, deadline = [], time.monotonic() + 90
    while not (seen and low <= seen[-1] <= high):
        assert time.monotonic() < deadline, f"never from {low} to {high} IOPS: {seen}"
        seen.append(iops_now(fleet))


@pytest.mark.parametrize(
    ("limit", "read_iops", "write_iops"),
    [
        ({"read_iops": 100, "write_bandwidth": 200 * KIB}, 100, 50),
        ({"read_bandwidth": 240 * KIB, "write_iops": 120}, 60, 120),
    ],
)
def test_each_direction_is_held_to_its_own_limit(fleet, server, limit, read_iops, write_iops):
    limits.apply(fleet, [server], [LimitSpec(**limit)])
    for pattern, side, iops in (
        ("randread", "read", read_iops),
        ("randwrite", "write", write_iops),
    ):
        (job,) = fio_loads.of_pattern(LoadSpec(ramp=1, runtime=5), pattern, 16, 4096).jobs
        [report] = fio.run([server], job)
        assert report[side]["iops"] == pytest.approx(iops, rel=0.1)


def test_change_takes_effect_while_fio_runs(fleet, server, penstock):
    limits.apply(fleet, [server], [None])
    job = f"--name=long --filename={server.disk.path} --ioengine=libaio --direct=1 --thread"
    job += " --rw=randread --iodepth=16 --time_based --runtime=600"
    start = '"$@" >/dev/null 2>&1 & echo $!'
    pid = server.guest.shell(start, *guest_limits.inside("fio", *job.split())).strip()
    try:
        penstock("limit", "set", "vm", "lab-0", "--iops", "50")
        await_iops(fleet, 45, 55)
        penstock("limit", "set", "fleet", "lab", "--read-iops", "0.2k")
        await_iops(fleet, 180, 220)
        penstock("limit", "set", "fleet", "lab", "--where", "target", "--iops", "100")
        await_iops(fleet, 90, 110)
        shown = json.loads(penstock("limit", "show", "--json").stdout)
        assert (shown["guests"][0]["read_iops"], shown["guests"][0]["write_iops"]) == (200, 50)
        assert shown["disks"][0]["iops"] == 100
        penstock("limit", "clear", "vm", "lab-0", "--where", "target")
        penstock("limit", "clear", "fleet", "lab")
        await_iops(fleet, 400, float("inf"))
    finally:
        server.guest.shell('kill "$1"', pid)


def test_limit_that_the_kernel_cannot_hold_is_refused(server):
    guest_limits.set_iops_limit(server.guest, server.disk, 70)
    with pytest.raises(GuestError, match="choose from 2"):
        guest_limits.set_iops_limit(server.guest, server.disk, 1)
    shown = guest_limits.change_limits(server.guest, server.disk, {})
    assert (shown.read_iops, shown.write_iops) == (70, 70)


def test_fleet_that_asks_for_v1_and_gets_v2_is_refused(state_dir, monkeypatch):
    """Its guest ignores the request, as one with systemd 258 does."""
    asking = DomainSpec.kernel_command_line.fget
    ignoring = property(lambda spec: asking(spec).replace("unified_cgroup_hierarchy", "unknown"))
    monkeypatch.setattr(DomainSpec, "kernel_command_line", ignoring)
    spec = FleetSpec(cgroup="v1", setup="agent")
    with (
        pytest.raises(PenstockError, match=r'cgroup is "v1", but .* came up with v2'),
        lifecycle.running_fleet("only-v2", spec, TargetSpec(backend="null")),
    ):
        pass
