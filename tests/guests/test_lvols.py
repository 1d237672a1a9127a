"""A guest on logical volumes: frozen snapshots, booting a clone, and a pool that runs full."""

import json
import subprocess
import xml.etree.ElementTree as ET

import pytest

from penstock.fleets import lifecycle
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks, pools, snapshots
from penstock.util.units import MIB
from penstock.vm import freezing, guests
from penstock.vm.guests import GuestError

from ..framework.waiting import wait_until


@pytest.fixture(scope="module")
def fleet(state_dir):
    spec = FleetSpec(stack="scsi/lvol", thin=True, boot="clone", disk_size="64MiB")
    running = lifecycle.up("lvol", spec, TargetSpec(), keep=False)
    yield running
    # The tests leave disks and snapshots of their own in the fleet's pool.
    lifecycle.down(running.state, force=True)


@pytest.fixture
def cli(penstock, fleet):
    env = {
        "PENSTOCK_RPC_SOCKET": str(fleet.state.rpc_socket),
        "LIBVIRT_DEFAULT_URI": fleet.state.uri,
    }
    return lambda *arguments, status=0: penstock(*arguments, status=status, env=env)


def test_guest_is_thawed_when_the_snapshot_fails(fleet):
    (guest,), (member,) = fleet.guests, fleet.state.members
    disk = disks.find(fleet.target, member.boot_disk)

    with pytest.raises(KeyboardInterrupt), freezing.frozen(fleet.target, disk):
        with pytest.raises(GuestError, match="disabled"):
            guest.run("true")
        raise KeyboardInterrupt

    assert guest.shell("echo thawed >/root/note; sync; cat /root/note") == "thawed\n"


def test_freeze_that_another_tool_holds_is_left_alone(fleet, cli):
    (guest,), (member,) = fleet.guests, fleet.state.members
    frozen_count = guest.domain.fsFreeze()

    refused = cli("disk", "snapshot", member.boot_disk, status=1)

    assert guest.domain.fsThaw() == frozen_count > 0
    assert "did not freeze" in refused.stderr


def test_guest_without_an_agent_is_named(fleet, cli):
    (guest,), (member,) = fleet.guests, fleet.state.members

    def has_agent():
        definition = ET.fromstring(guest.domain.XMLDesc())
        return definition.find("devices/channel/target[@state='connected']") is not None

    # The agent comes back once the disk has grown, which is how the host can tell it to.
    device = guest.find_disk(member.disk).path.removeprefix("/dev/")
    script = """sleep 1; systemctl stop qemu-guest-agent; cd "/sys/block/$1"; old=$(cat size)
        while [ "$(cat size)" = "$old" ]; do sleep 0.5; echo 1 >device/rescan; done
        systemctl start qemu-guest-agent"""
    guest.shell('printf "%s" "$1" >/run/pause-agent', script)
    guest.run("systemd-run", "--no-block", "sh", "/run/pause-agent", device)
    wait_until(lambda: not has_agent())

    refused = cli("disk", "snapshot", member.disk, status=1)
    cli("disk", "resize", member.disk, "+1M")

    wait_until(has_agent)
    assert "lvol-0 uses disk" in refused.stderr
    assert "runs no guest agent" in refused.stderr
    assert snapshots.list_snapshots(fleet.target) == []
    assert int(guest.run("blockdev", "--getsize64", f"/dev/{device}")) == 65 * MIB


def test_clone_of_a_running_guest_boots_then_fills_a_pool_waits_and_goes_on(
    fleet, cli, verify, tmp_path
):
    (guest,), (member,) = fleet.guests, fleet.state.members
    # Nothing syncs this file, so only the freeze gets it into the snapshot.
    digest = guest.shell("head -c 1M /dev/urandom >/root/kept; sha256sum /root/kept")
    taken = cli("disk", "snapshot", member.boot_disk, "one")
    assert "Froze and thawed the file systems of lvol-0" in taken.stderr
    guest.shell("rm /root/kept; touch /root/later; sync")

    cli("disk", "export", f"{member.boot_disk}@one", tmp_path / "root.raw")
    header = subprocess.check_output(["/sbin/dumpe2fs", "-h", tmp_path / "root.raw"], text=True)
    assert "has_journal" in header
    assert "needs_recovery" not in header
    (tmp_path / "root.raw").unlink()

    cli("disk", "clone", f"{member.boot_disk}@one", "copy")
    cli("pool", "create", "small", "--path", tmp_path / "small.raw", "--size", "20M")
    guest.domain.destroy()
    cli("disk", "detach", member.boot_disk, guest.name)
    cli("disk", "attach", "copy", guest.name)
    for bus in ("blk", "scsi"):
        cli("disk", "create", bus, "--pool", "small", "--size", "64M", "--bus", bus)
        cli("disk", "attach", bus, guest.name)
    guests.boot([guest], timeout_s=300)

    in_use = {d["name"] for d in json.loads(cli("disk", "list", "--json").stdout) if d["connected"]}
    assert in_use == {"copy", "blk", "scsi", member.disk}
    assert guest.shell("test ! -e /root/later; sha256sum /root/kept") == digest

    def pool():
        return pools.find(fleet.target, "small")

    empty = pool().free_bytes
    pools.configure(fleet.target, "small", full_wait_s=600)
    for bus in ("blk", "scsi"):
        device = guest.find_disk(bus).path
        granularity = f"/sys/block/{device.removeprefix('/dev/')}/queue/discard_granularity"
        assert int(guest.run("cat", granularity)) == pool().cluster_bytes
        # The guest has as much data as the pool holds, and half of the pool is taken.
        cli("disk", "create", "ballast", "--pool", "small", "--size", str(empty // 2), "--thick")
        guest.shell('head -c "$1" /dev/urandom >/run/data; rm -f /run/status', str(empty))
        script = 'dd if=/run/data of="$1" bs=1M oflag=direct conv=fsync; echo $? >/run/status'
        guest.shell('printf "%s" "$1" >/run/fill', script)
        guest.run("systemd-run", "--no-block", "sh", "/run/fill", device)
        wait_until(lambda: pool().waiting_writes)

        # Pausing stops the rings as a migration does.
        guest.domain.suspend()
        assert pool().waiting_writes == 0
        guest.domain.resume()
        wait_until(lambda: pool().waiting_writes)
        assert pool().free_bytes == 0
        compare = 'dd if="$1" bs=1M count="$2" iflag=direct status=none | cmp -n "$2"M - /run/data'
        guest.shell(compare, device, "1")
        guest.shell("test ! -e /run/status")

        cli("disk", "delete", "ballast")

        assert guest.shell("until [ -s /run/status ]; do sleep 0.2; done; cat /run/status") == "0\n"
        guest.shell(compare, device, str(empty // MIB))
        assert (pool().waiting_writes, pool().failed_writes) == (0, 0)
        assert "I/O error" not in guest.run("dmesg")

        guest.run("blkdiscard", "--force", device)

        wait_until(lambda: pool().free_bytes == empty)
        verify(guest, device, "--name=after", "--offset=48M", "--size=4M", "--bs=64k")
        guest.run("blkdiscard", "--force", device)
        wait_until(lambda: pool().free_bytes == empty)
