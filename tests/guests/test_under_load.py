"""Guests go on verifying their disks while the target, the host and their hardware change.

One guest runs on the system's QEMU and one on the backported. Each is booted once, so the tests
that use a guest up come last.
"""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import libvirt
import pytest

from penstock.errors import PenstockError
from penstock.storage import disks, files
from penstock.target import RpcError
from penstock.util.units import MIB
from penstock.vm import attachments, hypervisor
from penstock.vm.guests import GuestError

from ..framework.waiting import wait_until
from .lab import BUSES, UNEVEN_US, Machine, Site, await_hang_ups, backported_qemu
from .loads import BLOCK_BYTES, Fio, reading_pages, verifying

RESTARTS = int(os.environ.get("PENSTOCK_GUEST_RESTARTS", "3"))
MIGRATIONS = int(os.environ.get("PENSTOCK_GUEST_MIGRATIONS", "1"))
DIMM = '<memory model="dimm"><target><size unit="MiB">128</size><node>0</node></target></memory>'


def on(*qemus):
    return pytest.mark.parametrize("machine", qemus, indirect=True)


on_both = on("system", "backported")
on_one_or_in_a_soak_both = on_both if os.environ.get("PENSTOCK_GUEST_ALL") else on("system")


@pytest.fixture(scope="module")
def machines():
    booted = {}
    yield booted
    with ExitStack() as all_of_them:
        for machine in booted.values():
            all_of_them.push(machine)


@pytest.fixture
def machine(request, machines, state_dir):
    """A guest in good order. One that a test has failed on or used up is replaced."""
    qemu = request.param
    if qemu not in machines:
        folder = state_dir / f"m{len(list(state_dir.iterdir()))}"
        if qemu == "system":
            machines[qemu] = Machine(folder, "blk")
        else:
            machines[qemu] = Machine(folder, "scsi", backported_qemu(state_dir))
        try:
            machines[qemu].boot()
        except BaseException:
            print(machines[qemu].site.logs())
            machines.pop(qemu).close()
            raise
    failures = request.session.testsfailed
    yield machines[qemu]
    print(machines[qemu].site.logs())
    if machines[qemu].spent or request.session.testsfailed > failures:
        machines.pop(qemu).close()


@pytest.fixture
def cli(penstock, machine):
    return lambda *arguments, status=0: penstock(*arguments, status=status, env=machine.site.env)


def both_splits(guest):
    """As fio takes them. It gives each half of a job's size."""
    return ":".join(guest.find_disk(bus).path for bus in BUSES)


def has_disk(guest, serial):
    try:
        return guest.find_disk(serial, timeout_s=0)
    except GuestError:
        return None


@on_both
def test_firmware_boots_on_one_queue_of_four_and_the_kernel_goes_on_with_two(machine):
    guest, site = machine.guest, machine.site
    four = {"blk": "queues='4'", "scsi": "num_queues=4"}[machine.boot_bus]

    assert four in site.virsh("dumpxml", guest.name)
    assert "BOOT_IMAGE=kernel" in guest.run("cat", "/proc/cmdline")
    assert guest.run("findmnt", "-no", "SOURCE", "/").strip() == guest.find_disk("root").path
    script = """ls "/sys/block/${1##*/}/mq"
        for cpu in 0 1; do taskset -c $cpu dd if="$1" iflag=direct count=1 | md5sum; done
        """
    *queues, first, _, second, _ = guest.shell(script, guest.find_disk("boot").path).split()
    assert (queues, first) == (["0", "1"], second)
    assert hypervisor.qemu_of(site.connection, machine.emulator).reconnects_scsi == bool(
        machine.emulator
    )


@on("system")
def test_the_load_notices_a_lost_write(machine):
    fio = Fio(machine, ["blk"])
    fio.goes_on()

    with machine.drive.open("r+b", buffering=0) as drive:
        # Only what fio has written by now. It would reject zeroes for having no header at all.
        blocks = {at: drive.read(BLOCK_BYTES) for at in range(0, 2 * MIB, BLOCK_BYTES)}
        old = {at: block for at, block in blocks.items() if any(block[:2])}
        fio.goes_on()

        def noticed():
            for at, block in old.items():
                os.pwrite(drive.fileno(), block, at)
            return fio.ending()

        assert "verify: bad header" in wait_until(noticed)


@on_one_or_in_a_soak_both
@pytest.mark.slow
def test_disks_come_grow_and_go(machine, cli, verify):
    guest, site = machine.guest, machine.site
    stored = site.virsh("dumpxml", "--inactive", guest.name)
    site.define("other")
    serials = {f"new-{bus}": f"<{bus} & b>" for bus in BUSES}

    def size_of(device):
        return int(guest.run("blockdev", "--getsize64", device))

    with verifying(machine):
        for bus, (name, serial) in zip(BUSES, serials.items(), strict=True):
            disks.create_in_pool(site.target, name, "tank", 4 * MIB, bus=bus, serial=serial)
            assert cli("disk", "attach", name, guest.name).stdout.endswith(f"has disk {name}.\n")
            device = guest.find_disk(serial).path
            assert size_of(device) == 4 * MIB

            disks.resize(site.target, name, 6 * MIB)

            wait_until(lambda device=device: size_of(device) == 6 * MIB, "the new size")
            verify(guest, device, "--name=grown", "--bs=64k", "--offset=4m", "--size=2m")
            with pytest.raises(PenstockError, match=f"penstock disk detach {name}"):
                disks.delete(site.target, name)
            with pytest.raises(PenstockError, match=f"attached to {guest.name}"):
                attachments.attach(site.target, site.connection, name, "other")

            assert "no longer has" in cli("disk", "detach", name, guest.name).stdout

            disks.delete(site.target, name)
            wait_until(lambda serial=serial: not has_disk(guest, serial), "the disk to go")

    assert site.virsh("dumpxml", "--inactive", guest.name) == stored
    assert not serials.keys() & site.target.controllers().keys()


@on_one_or_in_a_soak_both
@pytest.mark.slow
def test_guest_is_paused_and_resumed_then_saved_and_restored(machine):
    site = machine.site

    with verifying(machine) as fio:
        site.virsh("suspend", machine.name)
        assert [site.in_flight(bus) for bus in BUSES] == [0, 0]
        site.virsh("resume", machine.name)
        fio.goes_on(writes=16)

        machine.save_and_restore()


@on("backported")
def test_guest_migrates_there_and_back(machine):
    here = machine.site
    with Site(here.folder.with_name(f"{machine.name}b")) as there:
        there.learn_from(here)
        machine.serve(there)
        try:
            with reading_pages(machine) as finishes_a_lap, verifying(machine) as fio:
                for site in [there, here] * MIGRATIONS:
                    left = machine.site

                    machine.migrate_to(site)

                    finishes_a_lap()
                    fio.goes_on(writes=16)
                    await_hang_ups(left.target)
        finally:
            print(there.logs())


# After the migration: under TCG, QEMU itself misses the vCPUs' writes to a DIMM while it migrates.
@on_one_or_in_a_soak_both
@pytest.mark.slow
def test_memory_is_plugged_in(machine, verify):
    guest = machine.guest

    def memory_kib():
        return int(guest.run("grep", "MemTotal", "/proc/meminfo").split()[1])

    before = memory_kib()
    with verifying(machine):
        flags = libvirt.VIR_DOMAIN_AFFECT_LIVE | libvirt.VIR_DOMAIN_AFFECT_CONFIG
        guest.domain.attachDeviceFlags(DIMM, flags)
        wait_until(lambda: memory_kib() - before == 128 * 1024, "the new memory")

    # New pages are handed out first, so these buffers lie in the memory that was plugged in.
    verify(guest, both_splits(guest), "--name=after", "--bs=2m", "--size=32m")


@pytest.mark.parametrize(
    ("machine", "how"), [("system", "reboot"), ("backported", "reset")], indirect=["machine"]
)
@pytest.mark.slow
def test_guest_starts_anew_with_requests_in_flight_and_finds_its_data(machine, verify, how):
    guest = machine.guest

    def on_each_disk(*options):
        job = ["--name=kept", "--bs=256k", "--offset=8m", "--size=8m"]
        (done,) = verify(guest, both_splits(guest), *job, *options)
        assert done["read"]["io_bytes"] == 8 * MIB

    on_each_disk()
    boot_id = guest.shell("sync; cat /proc/sys/kernel/random/boot_id")
    Fio(machine, BUSES).goes_on(writes=16)

    if how == "reboot":
        guest.reboot()
    else:
        guest.run("rm", "/run/penstock-ready")
        machine.site.virsh("reset", machine.name)
        wait_until(guest.is_up, "the boot", timeout_s=400)

    assert guest.run("cat", "/proc/sys/kernel/random/boot_id") != boot_id
    on_each_disk("--verify_only")
    with verifying(machine):
        pass


@on_both
def test_target_is_upgraded(machine):
    site = machine.site
    with machine.with_lvols() as lvols, verifying(machine, BUSES + lvols) as fio:
        pids = [site.running.pid]
        with pytest.raises(RpcError):
            site.target.upgrade(Path("/bin/false"))
        assert site.running.pid == pids[0]
        for _ in range(RESTARTS):
            fio.goes_on(writes=16)

            pids.append(site.upgrade_target().pid)

            assert site.running.pid == pids[-1] != pids[-2]


@on_both
def test_target_is_killed_and_restarted(machine):
    # The system's QEMU loses its scsi controller for good.
    buses = BUSES if machine.emulator else ["blk"]
    machine.spent = not machine.emulator
    site = machine.site
    with machine.with_lvols(buses) as lvols, verifying(machine, buses + lvols) as fio:
        # libvirt 9.0 leaves reconnecting out of a hot-plugged disk, until it next starts QEMU.
        machine.save_and_restore()
        for _ in range(RESTARTS):
            fio.goes_on(writes=16)
            wait_until(lambda: all(map(site.in_flight, buses)), "requests in flight")

            site.crash_and_restart_target()

    assert site.target.call("penstock_state_get_pending") == []


@on("backported")
def test_disks_in_use_are_not_deleted_and_qemu_is_killed_with_requests_in_flight(machine):
    site, target = machine.site, machine.site.target
    machine.spent = True
    names = [f"stuck-{bus}" for bus in BUSES]
    slow_writes = dict.fromkeys(UNEVEN_US, 0)
    slow_writes |= dict.fromkeys(("avg_write_latency", "p99_write_latency"), 4_000_000)
    for bus, name in zip(BUSES, names, strict=True):
        files.create_bdev(target, f"under-{name}", "malloc", 512, 4 * MIB)
        target.call("bdev_delay_create", name=name, base_bdev_name=f"under-{name}", **slow_writes)
        disks.create_on_bdev(target, name, name, bus=bus)
        attachments.attach(target, site.connection, name, machine.name)

    with verifying(machine):
        for bus, bdev in zip(BUSES, names, strict=True):
            with pytest.raises(RpcError, match="claimed"):
                target.call("bdev_delay_delete", name=bdev)
            with pytest.raises(RpcError, match=bus):
                target.call("vhost_delete_controller", ctrlr=bus)
        with pytest.raises(RpcError, match="claimed"):
            target.call("bdev_split_delete", base_bdev="slow")

    Fio(machine, names)
    wait_until(lambda: all(site.in_flight(name) > 1 for name in names), "requests in flight")
    pid = site.running.pid

    os.kill(int((site.home / f"qemu/run/{machine.name}.pid").read_text()), signal.SIGKILL)

    await_hang_ups(target)
    for name in names:
        disks.delete(target, name, force=True)
        target.call("bdev_delay_delete", name=name)
    assert site.running.pid == pid
