"""The appliance image, and through it the NVMe driver on real VFIO.

A boot is slow under emulation, so the tests share one machine and run in the order of this file:
first boot by BIOS, a reboot by UEFI, and a power cut.
"""

import hashlib
import json
import random
import re
import time
from contextlib import contextmanager

import pytest

from penstock.util import processes

from ..framework.waiting import wait_until
from .machine import DEADLINE_S, DISK_GIB, IMAGES, MIB, AgentError, Drive

KIB = 1 << 10
MDTS = 512 * KIB

SPLIT_DRIVE = Drive("SPLIT-512", ((64, 512),))
POOL_DRIVE = Drive("POOL-4096", ((128, 4096),))
USED_DRIVE = Drive("USED", ((16, 512),))
SPARE_DRIVE = Drive("SPARE", ((16, 512), (16, 4096)))
BLOCKS = {1: 512, 2: 4096}

SPLIT_DISKS, POOL_DISKS = ["split-blk", "split-scsi"], ["lvol-blk", "lvol-scsi"]
DISKS = SPLIT_DISKS + POOL_DISKS

USER_DATA = """
penstock:
  hugepages: 256MiB
  drives:
    - {name: a, address: 0000:01:00.0}
    - {name: b, serial: POOL-4096}
    - {name: c, serial: USED}
  splits:
    - {bdev: an1, parts: 2}
  pools:
    - {name: fast, bdev: bn1, cluster_size: 1MiB}
    - {name: late, bdev: cn1, cluster_size: 1MiB}
  disks:
    - {name: split-blk, bdev: an1p0}
    - {name: split-scsi, bdev: an1p1, bus: scsi}
    - {name: lvol-blk, pool: fast, size: 8MiB}
    - {name: lvol-scsi, pool: fast, size: 8MiB, bus: scsi, thin: false}
    - {name: late-blk, pool: late, size: 4MiB}
"""


def sha(data):
    return hashlib.sha256(data).hexdigest()


def data_of(step):
    return random.Random(step["seed"]).randbytes(step["size"])


def write(offset, size, seed, **more):
    return {"do": "write", "offset": offset, "size": size, "seed": seed, **more}


def reads(writes):
    return [step | {"do": "read", "how": {}} for step in writes]


def hashes(writes):
    return [sha(data_of(step)) for step in writes]


def on_host(file, writes):
    """The hashes of what QEMU's backing file holds, as a witness that is neither driver."""
    content = file.read_bytes()
    return [sha(content[step["offset"] :][: step["size"]]) for step in writes]


def load(disks, *flags):
    """A command that puts verified I/O on hugepages through these disks."""
    sockets = (f"--{disk.rpartition('-')[2]} /run/penstock/{disk}" for disk in disks)
    common = "-w verify --hugepages --timeout 300 --format json"
    return f"exec penstock-perf vhost {' '.join(sockets)} {common} {' '.join(flags)}"


@contextmanager
def under_load(machine, disks):
    """Keeps verified I/O going. After the block, the list holds its exit status and output."""
    pid_file, ended = f"/run/load-{disks[0]}", []
    job = machine.call("start", "sh", f"echo $$ >{pid_file}; {load(disks, '-q 4 -t 3000')}")
    try:
        await_io(machine, disks)
        yield ended, job
    finally:
        if not machine.call("is_done", job):
            machine.call("sh", f"kill $(cat {pid_file})")
        ended += machine.call("finish", job)


def await_io(machine, disks):
    """Wait until each disk has read and written some more."""

    def counts():
        bdevs = []
        for entry in machine.rpc("vhost_get_controllers"):
            if entry["ctrlr"] in disks:
                backend = entry["backend_specific"]
                scsi = backend.get("scsi")
                bdevs.append(scsi[0]["luns"][0]["bdev_name"] if scsi else backend["block"]["bdev"])
        stats = machine.rpc("bdev_get_iostat", names=bdevs)["bdevs"]
        return [each[key] for each in stats for key in ("num_read_ops", "num_write_ops")]

    before = counts()
    assert len(before) == 2 * len(disks)
    wait_until(
        lambda: all(now > then + 16 for now, then in zip(counts(), before, strict=True)),
        "I/O",
        DEADLINE_S,
    )


def assert_stopped_without_errors(ended):
    status, output = ended
    assert status == 130, output
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert all(device["errors"] == 0 < device["reads"] for device in report["devices"])
    return report


def stats(machine, name):
    return machine.rpc("penstock_nvme_get_stats", name=name)


@contextmanager
def traced(machine, *events):
    """After the block, the list holds what QEMU's drives logged of these events."""
    log, lines = machine.folder / "qemu.log", []
    start = log.stat().st_size
    for event in events:
        machine.qmp("trace-event-set-state", name=f"pci_nvme_{event}", enable=True)
    yield lines
    machine.qmp("trace-event-set-state", name="pci_nvme_*", enable=False)
    lines += log.read_bytes()[start:].decode().splitlines()


def drivers(machine):
    listing = json.loads(machine.penstock("nvme", "list", "--json"))
    return {drive["serial"]: drive["driver"] for drive in listing}


def kernel_device(machine, number):
    """Linux's device for a namespace of the spare drive."""
    link = f"/dev/disk/by-path/pci-{machine.address(SPARE_DRIVE)}-nvme-{number}"
    wait_until(lambda: machine.call("exists", link), link, DEADLINE_S)
    return link


@contextmanager
def spare_in_target(machine, **options):
    """Serve the spare drive as spare1-blk and spare2-scsi, and then give it back to Linux."""
    address = machine.address(SPARE_DRIVE)
    machine.call("nvme", "bind", address)
    machine.rpc(
        "bdev_nvme_set_options", **{"penstock_use_sgl": True, "timeout_us": 300_000_000} | options
    )
    made = machine.rpc("bdev_nvme_attach_controller", name="s", trtype="PCIe", traddr=address)
    assert made == ["sn1", "sn2"]
    disks = {1: "spare1-blk", 2: "spare2-scsi"}
    machine.rpc("vhost_create_blk_controller", ctrlr=disks[1], dev_name="sn1")
    machine.rpc("vhost_create_scsi_controller", ctrlr=disks[2])
    machine.rpc(
        "vhost_scsi_controller_add_target", ctrlr=disks[2], scsi_target_num=0, bdev_name="sn2"
    )
    try:
        yield disks
    finally:
        for disk in disks.values():
            wait_until(
                lambda d=disk: not machine.rpc("vhost_get_controllers", name=d)[0]["sessions"],
                disk,
                DEADLINE_S,
            )
            machine.rpc("vhost_delete_controller", ctrlr=disk)
        machine.rpc("bdev_nvme_detach_controller", name="s")
        machine.rpc("bdev_nvme_set_options", penstock_use_sgl=True, timeout_us=300_000_000)
        machine.call("nvme", "release", address)
        # The kernel finds the namespaces in the background, and the next test needs them all.
        for number in BLOCKS:
            kernel_device(machine, number)


@pytest.fixture(scope="module")
def machine(new_machine):
    machine = new_machine([SPLIT_DRIVE, POOL_DRIVE, USED_DRIVE, SPARE_DRIVE])
    processes.run("mke2fs", "-q", "-t", "ext4", machine.file(USED_DRIVE))
    machine.used_hash = sha(machine.file(USED_DRIVE).read_bytes())
    machine.write_seed(USER_DATA)
    machine.boot()
    return machine


def test_raw_and_qcow2_are_the_same_disk():
    image = IMAGES / "penstock-appliance"
    formats = ["-f", "raw", "-F", "qcow2"]
    assert "identical" in processes.run(
        "qemu-img", "compare", *formats, f"{image}.raw", f"{image}.qcow2"
    )


def test_first_boot_builds_the_split_the_pool_and_their_disks(machine):
    assert not machine.call("exists", "/sys/firmware/efi")
    bdevs = {bdev["name"]: bdev for bdev in machine.rpc("bdev_get_bdevs")}
    assert (bdevs["an1p1"]["block_size"], bdevs["an1p1"]["num_blocks"]) == (512, 32 * MIB // 512)
    (store,) = machine.rpc("bdev_lvol_get_lvstores")
    assert (store["name"], store["base_bdev"], store["block_size"]) == ("fast", "bn1", 4096)
    owners = machine.sh(f"cd /run/penstock && stat -c %U {' '.join(DISKS)}")
    assert owners.split() == ["libvirt-qemu"] * 4
    assert drivers(machine) == {
        "SPLIT-512": "vfio-pci",
        "POOL-4096": "vfio-pci",
        "USED": "nvme",
        "SPARE": "nvme",
    }


def test_drive_with_a_file_system_is_left_alone_and_both_consoles_say_so(machine):
    (problem,) = machine.setup()["problems"]
    assert re.match(r"drive c: /dev/nvme\d+n1 holds data \(ext4\)", problem)
    assert sha(machine.file(USED_DRIVE).read_bytes()) == machine.used_hash
    wanted = ("needs attention", "holds data (ext4)", "lvol-blk, lvol-scsi")
    for screen in (machine.console, lambda: machine.call("read", "/dev/vcs1")):
        wait_until(
            lambda s=screen: all(text in s() for text in wanted), "the status screen", DEADLINE_S
        )


def test_host_is_set_up_and_has_no_password_key_or_open_port(machine):
    assert machine.sh("systemctl is-system-running --wait").strip() == "running"
    assert machine.call("read", "/proc/sys/vm/nr_hugepages") == "128\n"
    assert int(machine.sh("df --output=size -BM /").split()[1][:-1]) > (DISK_GIB - 0.5) * 1024
    shadow = machine.call("read", "/etc/shadow").splitlines()
    assert any(line.startswith("admin:") for line in shadow)
    assert [line for line in shadow if not re.match(r"[^:]+:[!*]+:", line)] == []
    assert machine.sh("find /root /home /etc/ssh -name 'authorized_keys*' -size +0") == ""
    wait_until(lambda: "10.0.2.15" in machine.sh("ip address"), "DHCP", DEADLINE_S)
    listening = [line.split() for line in machine.sh("ss -Hlntu").splitlines()]
    dhcp_ports = ("68", "546")
    assert [
        s for s in listening if s[0] != "udp" or s[4].rpartition(":")[2] not in dhcp_ports
    ] == []
    assert machine.sh("find /etc/libvirt -path '*/autostart/*'") == ""


def test_verified_io_goes_from_hugepages_to_the_drives_without_a_copy(machine):
    # A store's own I/O is copied, so have the volumes' clusters in place first.
    for disk in POOL_DISKS:
        machine.call("through_vhost", disk, [write(0, 8 * MIB, disk)])
    began = time.monotonic()
    before = {name: stats(machine, name) for name in "ab"}
    with under_load(machine, DISKS) as (ended, _):
        pass
    report = assert_stopped_without_errors(ended)
    for name, kind in (("a", "split"), ("b", "lvol")):
        after = stats(machine, name)
        ios = sum(device["ios"] for device in report["devices"] if kind in device["name"])
        assert after["commands"] - before[name]["commands"] >= ios > 0
        # A store reads its owner's record once a second.
        own_reads = time.monotonic() - began + 1 if kind == "lvol" else 0
        bounced = after["bounced_commands"] - before[name]["bounced_commands"]
        assert bounced <= own_reads and bounced < ios


def awkward_writes(block, seed):
    """Transfers at odd blocks, from buffers that need PRP lists, SGLs, splitting or a copy."""
    layouts = [
        (block, {}),
        (3 * block, {"skew": 4}),
        (5 * block, {"skew": 1}),
        (17 * block, {"piece_bytes": 1000, "skew": 3}),
        (9 * block, {"merged": True}),
        (64 * KIB, {"piece_bytes": 1536}),
        (64 * KIB, {"piece_bytes": 4096, "direct": 0}),
        (MDTS, {"data_at": 24 * MIB}),
        (MDTS + block, {"data_at": 24 * MIB + 512}),
        (2 * MDTS + 3 * block, {"piece_bytes": 12 * KIB + 512, "skew": 8}),
        (MDTS + 7 * block, {"skew": 2}),
    ]
    steps, offset = [], block
    for number, (size, framing) in enumerate(layouts):
        steps.append(write(offset, size, f"{seed}-{block}-{number}", framing=framing))
        offset += size
    return steps


@pytest.mark.parametrize("pointers", ["sgl", "prp"])
def test_our_driver_and_linux_read_each_others_data(machine, pointers):
    theirs = {n: awkward_writes(block, f"linux-{pointers}") for n, block in BLOCKS.items()}
    ours = {n: awkward_writes(block, f"ours-{pointers}") for n, block in BLOCKS.items()}
    for number in BLOCKS:
        machine.call("through_kernel", kernel_device(machine, number), theirs[number])
    with spare_in_target(machine, penstock_use_sgl=pointers == "sgl") as disks:
        for number, disk in disks.items():
            steps = reads(theirs[number]) + ours[number]
            # Ordinary pages too, which lie scattered behind the IOMMU.
            with traced(machine, "map_sgl") as sgls:
                got = machine.call("through_vhost", disk, steps, pointers == "sgl")
            assert bool(sgls) == (pointers == "sgl")
            assert got == hashes(theirs[number])
        counts = stats(machine, "s")
        assert counts["split_requests"] > 0
        assert 0 < counts["bounced_commands"] < counts["commands"]
    for number, steps in ours.items():
        assert machine.call(
            "through_kernel", kernel_device(machine, number), reads(steps)
        ) == hashes(steps)
        assert on_host(machine.file(SPARE_DRIVE, number), steps) == hashes(steps)


def test_flush_fua_deallocate_write_zeroes_and_the_health_log_reach_the_drive(machine):
    zeroed = {"do": "write_zeroes", "offset": 8 * MIB + 4 * KIB, "size": 60 * KIB}
    freed = {"do": "discard", "offset": 8 * MIB + 256 * KIB, "size": 256 * KIB}
    with spare_in_target(machine) as disks:
        for number, disk in disks.items():
            first = write(8 * MIB, MIB, disk, how={"fua": True} if disk.endswith("scsi") else {})
            steps = [first, zeroed, freed, {"do": "flush"}, *reads([first])]
            with traced(machine, "io_cmd") as commands:
                got = machine.call("through_vhost", disk, steps)
            expected = bytearray(data_of(first))
            for step in (zeroed, freed):
                start = step["offset"] - first["offset"]
                expected[start : start + step["size"]] = bytes(step["size"])
            assert got == on_host(machine.file(SPARE_DRIVE, number), [first]) == [sha(expected)]
            opcodes = set(re.findall(r"NVME_NVM_CMD_(\w+)", "\n".join(commands)))
            assert opcodes == {"WRITE", "WRITE_ZEROES", "DSM", "FLUSH", "READ"}
        health = machine.rpc("bdev_nvme_get_controller_health_info", name="s")
        assert health["serial_number"] == "SPARE"
        assert health["temperature_celsius"] == 50  # QEMU's drive is always at 323 K.
        assert health["host_write_commands"] > 0


def test_stalled_drive_times_out_is_reset_and_loses_nothing(machine):
    def throttle(bps):
        unlimited = dict.fromkeys(("bps_rd", "bps_wr", "iops", "iops_rd", "iops_wr"), 0)
        machine.qmp("block_set_io_throttle", device=SPARE_DRIVE.backend(1), bps=bps, **unlimited)

    options = {"timeout_us": 2_000_000, "action_on_timeout": "reset", "bdev_retry_count": 100}
    steps = [write(12 * MIB + index * 64 * KIB, 64 * KIB, index) for index in range(3)]
    with spare_in_target(machine, **options) as disks:
        throttle(1)
        job = machine.call("start", "through_vhost", disks[1], steps + reads(steps))
        try:
            wait_until(lambda: stats(machine, "s")["resets"], "a reset", DEADLINE_S)
        finally:
            throttle(0)
        assert machine.call("finish", job) == hashes(steps)
        assert stats(machine, "s")["timeouts"] > 0
    assert on_host(machine.file(SPARE_DRIVE), steps) == hashes(steps)


def test_nvme_commands_refuse_a_drive_in_use_or_with_data(machine):
    used = machine.address(USED_DRIVE)
    assert "holds data (ext4" in machine.penstock("nvme", "bind", used, status=1)
    assert "holds data (ext4" in machine.penstock("nvme", "precondition", used, status=1)
    machine.sh(f"mount -o ro,noload /dev/disk/by-path/pci-{used}-nvme-1 /mnt")
    assert "/mnt" in machine.penstock("nvme", "bind", "--force", used, status=1)
    machine.sh("umount /mnt")
    assert "penstockd" in machine.penstock("nvme", "release", machine.address(POOL_DRIVE), status=1)
    assert sha(machine.file(USED_DRIVE).read_bytes()) == machine.used_hash


def test_precondition_fills_every_namespace_and_bind_and_release_move_the_drive(machine):
    address = machine.address(SPARE_DRIVE)
    machine.penstock("nvme", "precondition", address)
    for number in BLOCKS:
        assert bytes(512) not in machine.file(SPARE_DRIVE, number).read_bytes()
    assert "vfio-pci" in machine.penstock("nvme", "bind", address)
    assert " nvme " in machine.penstock("nvme", "release", address)


def test_uring_bdev_polls_a_device_that_has_poll_queues(machine):
    params = {"name": "u", "filename": "/dev/nullb0", "iopoll": True}
    machine.sh("modprobe null_blk poll_queues=2 memory_backed=1 gb=1 && udevadm settle")
    machine.rpc("bdev_uring_create", **params)
    machine.rpc("vhost_create_blk_controller", ctrlr="polled-blk", dev_name="u")
    steps = [write(index * MIB, 64 * KIB, index) for index in range(4)]
    got = machine.call("through_vhost", "polled-blk", [*steps, {"do": "flush"}, *reads(steps)])
    assert got == hashes(steps)
    wait_until(
        lambda: not machine.rpc("vhost_get_controllers", name="polled-blk")[0]["sessions"],
        "it",
        DEADLINE_S,
    )
    machine.rpc("vhost_delete_controller", ctrlr="polled-blk")
    machine.rpc("bdev_uring_delete", name="u")


def store(machine, seed, offset):
    for disk in DISKS:
        machine.call(
            "through_vhost", disk, [write(offset, 256 * KIB, seed + disk), {"do": "flush"}]
        )


def assert_stored(machine, stored):
    for disk in DISKS:
        steps = [write(offset, 256 * KIB, seed + disk) for seed, offset in stored.items()]
        assert machine.call("through_vhost", disk, reads(steps)) == hashes(steps), disk


def test_reboot_by_uefi_brings_data_back_and_takes_the_drive_that_was_erased(machine):
    store(machine, "reboot", 6 * MIB)
    machine.qmp("trace-event-set-state", name="pci_nvme_mmio_shutdown_set", enable=True)
    machine.shut_down("reboot")
    # Two drives are told by our driver, and two by Linux's.
    assert (machine.folder / "qemu.log").read_text().count("pci_nvme_mmio_shutdown_set") == 4
    assert sha(machine.file(USED_DRIVE).read_bytes()) == machine.used_hash
    machine.file(USED_DRIVE).write_bytes(bytes(16 * MIB))
    machine.seed.unlink()
    assert machine.boot(uefi=True, network=False) == []
    assert machine.call("exists", "/sys/firmware/efi")
    assert_stored(machine, {"reboot": 6 * MIB})
    assert machine.call("exists", "/run/penstock/late-blk")


def test_power_cut_under_load_keeps_flushed_data_even_if_the_drives_change_slots(machine):
    # From here on, each drive has a queue pair on each of two reactors.
    machine.sh("echo 'PENSTOCKD_FLAGS=-m0x3' >/etc/default/penstockd && sync")
    machine.cores = 2
    store(machine, "cut", 7 * MIB)
    machine.call("start", "sh", load(["late-blk"], "-q 4 -t 3000"))
    await_io(machine, ["late-blk"])
    machine.cut_power()
    machine.drives = [POOL_DRIVE, USED_DRIVE, SPLIT_DRIVE]
    assert machine.boot(network=False) == []
    assert_stored(machine, {"reboot": 6 * MIB, "cut": 7 * MIB})
    assert {pool["name"] for pool in machine.rpc("bdev_lvol_get_lvstores")} == {"fast", "late"}
    wait_until(
        lambda: re.search(r"Status +ready", machine.console()), "the status screen", DEADLINE_S
    )


def test_resets_under_load_lose_nothing(machine):
    assert len(machine.rpc("framework_get_reactors")["reactors"]) == 2
    with under_load(machine, DISKS) as (ended, _):
        for name in "abab":
            before = stats(machine, name)["resets"]
            machine.rpc("bdev_nvme_reset_controller", name=name)
            assert stats(machine, name)["resets"] == before + 1
            await_io(machine, DISKS)
    assert_stopped_without_errors(ended)


def test_upgrade_under_load_passes_the_drives_on_and_systemd_follows(machine):
    main_pid = "systemctl show --value -p MainPID penstockd"
    with under_load(machine, DISKS) as (ended, _):
        before = int(machine.sh(main_pid))
        reply = machine.rpc("penstock_upgrade", timeout_ms=200_000, drain_timeout_ms=200_000)
        await_io(machine, DISKS)
        assert int(machine.sh(main_pid)) == reply["pid"] != before
    assert_stopped_without_errors(ended)


def test_removing_a_drive_under_load_fails_its_disks_and_no_others(machine):
    with under_load(machine, POOL_DISKS) as (survivor, _):
        with under_load(machine, SPLIT_DISKS) as (victim, job):
            machine.qmp("device_del", id=SPLIT_DRIVE.serial)
            wait_until(lambda: machine.call("is_done", job), "the load to fail", DEADLINE_S)
        assert victim[0] == 1 and "failed" in victim[1], victim
        gone = f"/sys/bus/pci/devices/{machine.address(SPLIT_DRIVE)}"
        wait_until(
            lambda: not machine.call("exists", gone), "the kernel to drop the drive", DEADLINE_S
        )
        for disk in SPLIT_DISKS:
            with pytest.raises(AgentError, match="DiskError"):
                machine.call("through_vhost", disk, reads([write(0, 4 * KIB, 0)]))
        await_io(machine, POOL_DISKS)
    assert_stopped_without_errors(survivor)
    states = {c["name"]: c["ctrlrs"][0]["state"] for c in machine.rpc("bdev_nvme_get_controllers")}
    assert states == {"a": "failed", "b": "enabled", "c": "enabled"}
    wait_until(lambda: "drive a has failed" in machine.console(), "the status screen", DEADLINE_S)
