"""libiscsi's SCSI suites, sg3-utils and Linux's own driver, in a guest with two paths to a disk.

The suites in `TWINS` run only if PENSTOCK_SCSI_ALL is set, to save time.
"""

import os
import re
import time

import pytest

from penstock.storage import disks
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm import domains, guest_definition, guest_image, guests, hypervisor

pytestmark = pytest.mark.slow

PATHS = ["left", "right"]
DISK_BYTES = 64 * MIB
FLAGS = re.MULTILINE | re.DOTALL


def quick_image(folder):
    """The image without cloud-init, which is most of its boot and has nothing to set up here."""
    image, stand_in = guest_image.ensure().share(folder), folder / "cloud-init"
    # It is a link to the cached file, which must not change.
    image.root.unlink()
    processes.run("cp", "--sparse=always", "--preserve=mode", guest_image.ensure().root, image.root)
    stand_in.write_text(f"#!/bin/sh\n: >{guest_definition.READY_FILE}\n")
    stand_in.chmod(0o755)
    (folder / "edits").write_text(f"cd /usr/bin\nrm cloud-init\nwrite {stand_in} cloud-init\n")
    processes.run("/sbin/debugfs", "-w", "-f", folder / "edits", image.root)
    return image


@pytest.fixture(scope="module")
def target(state_dir):
    """The first path's controller also has a read-only disk, and one that can grow."""
    with running_target(state_dir) as running:
        target = running.client

        def add(controller, bdev, name, **terms):
            where = {"ctrlr": controller, "scsi_target_num": -1, "bdev_name": bdev}
            target.call(
                "vhost_scsi_controller_add_target", **where, serial=name, label=name, **terms
            )

        bdev = target.call("bdev_malloc_create", num_blocks=DISK_BYTES // 512, block_size=512)
        for path in PATHS:
            target.call("vhost_create_scsi_controller", ctrlr=path)
            add(path, bdev, path, shared=True)
        for name in ("readonly", "growing"):
            target.call("bdev_null_create", name=name, num_blocks=2048, block_size=512)
            add(PATHS[0], name, name, readonly=name == "readonly")
        yield target


@pytest.fixture(scope="module")
def libvirt(state_dir):
    libvirtd = hypervisor.start_private(state_dir)
    yield hypervisor.connect(hypervisor.private_uri(state_dir))
    processes.stop(libvirtd)


@pytest.fixture(scope="module")
def guest(state_dir, target, libvirt):
    spec = guest_definition.DomainSpec(
        name="conformance",
        fleet_id="conformance",
        folder=state_dir / "guest",
        image=quick_image(state_dir / "image"),
        accel="tcg",
        hugepages=False,
        memory_bytes=320 * MIB,
        cpus=[max(os.sched_getaffinity(0))],
        agent_socket=hypervisor.private_home(state_dir) / "agent",
    )
    qemu_uid = hypervisor.qemu_uid(libvirt)
    guest_definition.write_files(spec, qemu_uid)
    definition = guest_definition.render(spec)
    # Pinned, it would wait for a busy core while the other is free.
    definition.remove(definition.find("cputune"))
    for path in PATHS:
        disk = disks.find(target, path)
        disks.grant(target, disk, qemu_uid)
        domains.add_disk(definition, "scsi", disk.socket)
    guest = guests.Guest(libvirt.defineXML(domains.to_text(definition)), spec.console_log)
    try:
        guests.boot([guest], timeout_s=400)
        yield guest
    finally:
        if guest.domain.isActive():
            guest.domain.destroy()


@pytest.fixture(scope="module")
def paths(guest):
    return [guest.find_disk(serial).path for serial in PATHS]


def named(suite, tests):
    return {f"{suite}.{test}" for test in tests.split()}


TYPES = ["EA", "WE", "EARO", "WERO", "EAAR", "WEAR"]
# By the words in which the tool gives its reason.
SKIPS = {
    "EXTENDEDCOPY is not implemented": named(
        "ExtendedCopy", "Simple ParamHdr DescrType ValidTgtDescr ValidSegDescr"
    ),
    "RECEIVECOPYRESULT is not implemented": named("ExtendedCopy", "DescrLimits")
    | named("ReceiveCopyResults", "CopyStatus OpParams"),
    "WRITEATOMIC16 is not implemented": named(
        "WriteAtomic16", "Simple BeyondEol ZeroBlocks WriteProtect DpoFua VPD"
    ),
    "--allow-sanitize flag is not set": named(
        "Sanitize",
        "BlockErase BlockEraseReserved CryptoErase CryptoEraseReserved ExitFailureMode "
        "InvalidServiceAction Overwrite OverwriteReserved Readonly Reservations Reset",
    ),
    "not removable": named("StartStopUnit", "Simple")
    | named(
        "PreventAllow", "Simple Eject ITNexusLoss Logout WarmReset ColdReset LUNReset 2ITNexuses"
    ),
    "LBPPB < 2": named("CompareAndWrite", "InvalidDataOutSize")
    | named("WriteSame10", "UnmapUnaligned InvalidDataOutSize")
    | named("WriteSame16", "UnmapUnaligned InvalidDataOutSize"),
    "does not support 0-blocks": named("WriteSame10", "ZeroBlocks UnmapUntilEnd")
    | named("WriteSame16", "ZeroBlocks UnmapUntilEnd"),
    "only supported for iSCSI": named("ProutPreempt", "RemoveRegistration")
    | {f"ProutReserve.{test}{kind}" for test in ("Access", "Ownership") for kind in TYPES}
    | named("Reserve6", "2Initiators Logout ITNexusLoss TargetColdReset TargetWarmReset LUNReset"),
    "Non-iSCSI multipath": named("MultipathIO", "Reset CompareAndWriteAsync"),
}
# Each differs from a suite that always runs only in the length of its command.
TWINS = {"Read12", "Write12", "Verify12", "Verify16", "WriteVerify12", "WriteVerify16"}
TWINS |= {"WriteSame10"}


def check_suites(guest, suites, *devices):
    """Every test passes, and exactly those in `SKIPS` have something to say."""
    chosen = ",".join(f"SCSI.{suite}" for suite in suites)
    script = 'iscsi-test-cu --dataloss --test "$@" 2>&1 || echo "ended with $?"'
    output = guest.shell(script, chosen, *devices, timeout_s=1800)
    results = {}
    for suite, text in re.findall(r"^Suite: (\w+)\n(.*?)(?=^Suite|^Run Summary)", output, FLAGS):
        for test, words in re.findall(r"^  Test: (\S+) \.\.\.(.*?)(?=^  Test|\Z)", text, FLAGS):
            results[f"{suite}.{test}"] = words.strip()
    assert {name.split(".")[0] for name in results} == set(suites), output
    assert re.search(rf"tests( +{len(results)}){{3}} +0 ", output), output
    assert "FAILED" not in output and "ended with" not in output, output
    expected = {
        name: reason
        for reason, names in SKIPS.items()
        for name in names
        if name.split(".")[0] in suites
    }
    assert {name for name, words in results.items() if words != "passed"} == set(expected), output
    assert all(reason in results[name] for name, reason in expected.items()), output


def attentions(guest, device):
    """Takes a path's unit attentions, which the tool does not expect."""
    output = guest.shell('for try in 1 2 3 4; do sg_turs "$1" 2>&1 && break; done', device)
    return re.findall(r"Additional sense: (.*)", output)


def test_libiscsi_suites_pass(guest, paths):
    left, right = paths
    listed = re.findall(r"^SCSI\.(\w+)$", guest.run("iscsi-test-cu", "--list"), re.MULTILINE)
    apart = {"MultipathIO", "ReadOnly"} | (set() if "PENSTOCK_SCSI_ALL" in os.environ else TWINS)
    assert apart < set(listed)
    check_suites(guest, [suite for suite in listed if suite not in apart], left)
    # One of them has turned write protection on and off.
    assert attentions(guest, right) == ["Mode parameters changed"]
    # Its CompareAndWrite expects 257 blocks of zeroes, and writes only 256.
    guest.run("dd", "if=/dev/zero", f"of={left}", "bs=1M", "count=1", "oflag=direct")
    check_suites(guest, ["MultipathIO"], left, right)


def test_libiscsi_finds_a_read_only_disk_protected(guest):
    # The tool opens its device for writing, which only the generic driver allows here.
    script = 'modprobe sg; ls "/sys/block/${1##*/}/device/scsi_generic"'
    generic = guest.shell(script, guest.find_disk("readonly").path).strip()
    check_suites(guest, ["ReadOnly"], f"/dev/{generic}")


def test_one_path_fences_the_other_with_sg_persist(guest, paths):
    left, right = paths
    attentions(guest, right)
    output = guest.shell(
        """
        write() { dd if=/dev/zero of="$1" bs=4k count=1 oflag=direct status=none 2>&1; }
        sg_persist -n --out --register --param-sark=0xa "$1"
        sg_persist -n --out --register --param-sark=0xb "$2"
        sg_persist -n --out --reserve --param-rk=0xa --prout-type=5 "$1"
        write "$1"
        sg_persist -n --out --preempt-abort --param-rk=0xb --param-sark=0xa --prout-type=5 "$2"
        write "$1" || true
        write "$2"
        sg_persist -n --in --read-full-status "$2"
        sg_persist -n --out --clear --param-rk=0xb "$2"
        """,
        left,
        right,
    )
    assert f"error writing '{left}': Invalid exchange" in output
    status = re.findall(r"Key=(\w+).*?(Reservation holder).*?iSCSI name: (\w+)", output, FLAGS)
    assert status == [("0xb", "Reservation holder", "right")]
    assert attentions(guest, left) == ["Registrations preempted"]


def test_linux_switches_the_write_cache_and_follows_a_resize_unasked(guest, target):
    device = guest.find_disk("growing").path
    script = """
        cd /sys/block/"${1##*/}"/device/scsi_disk/*
        for mode in through back; do echo "write $mode" >cache_type; cat cache_type; done
        cat provisioning_mode
    """
    assert guest.shell(script, device).splitlines() == ["write through", "write back", "unmap"]
    target.call("bdev_null_resize", name="growing", new_size=3)
    sectors = ["cat", f"/sys/block/{device.removeprefix('/dev/')}/size"]
    deadline = time.monotonic() + 120
    while int(guest.run(*sectors)) != 3 * MIB // 512:
        assert time.monotonic() < deadline, "the guest never saw the new size"
