"""What is decided about a user's cloud image and running domains before any guest is involved."""

import gzip
import shutil
import subprocess
import xml.etree.ElementTree as ET

import pytest
from pydantic import ValidationError

from penstock.errors import PenstockError
from penstock.fleets import existing
from penstock.fleets.existing import Access
from penstock.plans.vhost.existing import costs
from penstock.specs import FleetSpec, VhostPlan
from penstock.storage import disks, pools, thin_space
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import GIB, MIB
from penstock.vm import cloud_images
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guest_disks import FoundDisk

BIOS_BOOT = "21686148-6449-6E6F-744E-656564454649"


def partitioned(path, label, *types, boot_code):
    path.write_bytes((b"\xeb\x63" if boot_code else b"").ljust(8 * MIB, b"\0"))
    table = f"label: {label}\n" + "".join(f"size=1MiB, type={each}\n" for each in types)
    sfdisk = processes.require_program("sfdisk")
    subprocess.run([sfdisk, "-q", "--no-tell-kernel", path], input=table.encode(), check=True)
    return path


@pytest.mark.parametrize(
    ("label", "types", "boot_code", "firmware"),
    [
        ("dos", ["linux"], True, "bios"),
        ("dos", ["uefi", "linux"], False, "efi"),
        ("gpt", ["linux", BIOS_BOOT, "uefi"], True, "bios"),
        ("gpt", ["uefi", "linux"], True, "efi"),
        ("gpt", ["uefi", "linux"], False, "efi"),
    ],
)
def test_firmware_follows_the_partition_table_in_either_format(
    tmp_path, label, types, boot_code, firmware
):
    raw = partitioned(tmp_path / "a,b:c.img", label, *types, boot_code=boot_code)
    processes.run("qemu-img", "convert", "-c", "-O", "qcow2", raw, tmp_path / "packed.img")

    assert cloud_images.check(raw) == cloud_images.check(tmp_path / "packed.img") == firmware


def test_file_that_cannot_boot_is_refused_with_its_cause(tmp_path):
    good = partitioned(tmp_path / "good", "dos", "linux", boot_code=True)
    good.write_bytes(good.read_bytes()[:MIB] + b"data" * MIB)
    partitioned(tmp_path / "data", "gpt", "linux", boot_code=False)
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<html>Not found</html>")
    (tmp_path / "packed").write_bytes(gzip.compress(good.read_bytes()))
    processes.run("qemu-img", "create", "-fqcow2", "-Fraw", "-b", good, tmp_path / "overlay")
    processes.run("qemu-img", "convert", "-Oqcow2", good, tmp_path / "whole")
    (tmp_path / "torn").write_bytes((tmp_path / "whole").read_bytes()[: 5 << 16])

    for name, cause in {
        "missing": "is not a file",
        ".": "is not a file",
        "data": "has no boot loader",
        "empty": "has no boot loader",
        "page": "has no boot loader",
        "packed": "is a gzip archive; unpack it",
        "overlay": "names a backing file",
        "torn": "is cut short",
    }.items():
        with pytest.raises(PenstockError, match=cause):
            cloud_images.check(tmp_path / name)


def test_cloud_image_gets_more_memory_and_time_unless_the_plan_says_how_much():
    assert FleetSpec(image="a.img").boot_timeout > FleetSpec().boot_timeout
    assert FleetSpec(image="a.img").memory == GIB
    assert FleetSpec(image="a.img", memory="512MiB").memory == 512 * MIB


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ({"fleet": {"image": "a.img", "boot": "clone"}}, "boots from an overlay"),
        ({"fleet": {"domains": ["db/vdb", "db/vdc"]}}, "name each domain once"),
        ({"fleet": {"domains": "db", "memory": "1GiB"}}, "have settled this"),
        ({"fleet": {"domains": "db"}, "target": {"cores": 2}}, "tested as they run"),
        ({"fleet": {"domains": "db"}, "matrix": {"vms": [1, 2]}}, "tested as they run"),
        ({"fleet": {"domains": "db"}, "tenant": [{"name": "a", "vms": 2}]}, "domains"),
    ],
)
def test_key_that_would_be_ignored_is_refused(plan, cause):
    with pytest.raises(ValidationError, match=cause):
        VhostPlan.model_validate(plan)


def disk(name, use=None):
    return FoundDisk(f"/dev/{name}", "8:0", GIB, False, "none", f"serial-{name}", use)


ROOT, LOGS = disk("vda", "mounted on /"), disk("vdb", "mounted on /var/log")
SPARE, OTHER = disk("vdc"), disk("sda")


@pytest.mark.parametrize(
    ("wanted", "ours", "chosen"),
    [
        ("vda", [LOGS], (ROOT, False)),
        ("/dev/vda", [], (ROOT, False)),
        ("serial-vdc", [LOGS], (SPARE, False)),
        ("", [LOGS], (LOGS, False)),
        ("", [], (SPARE, True)),
    ],
)
def test_disk_is_the_named_one_or_ours_or_the_unused_one(wanted, ours, chosen):
    assert existing.choose_disk("db", [ROOT, LOGS, SPARE], wanted, ours) == chosen


def test_disk_is_not_chosen_among_equals():
    with pytest.raises(PenstockError, match=r"name the disk of db.*vdc \(1 GiB, serial-vdc\), sda"):
        existing.choose_disk("db", [ROOT, SPARE, OTHER], "", [])


@pytest.mark.parametrize(
    ("shared", "private", "serial", "expected"),
    [
        ("quorum", "", "quorum", True),
        ("quorum", "", "", False),
        ("a-serial-that-virtio-cuts-short", "", "a-serial-that-virtio", True),
        ("", "", "", True),
        ("", "", "the-luns-own", True),
        ("", "spare", "spare", False),
    ],
)
def test_disk_that_may_be_a_shareable_one_counts_as_shared(shared, private, serial, expected):
    definition = ET.fromstring(
        f"<domain><devices><disk><serial>{shared}</serial><shareable/></disk>"
        f"<disk><serial>{private}</serial></disk></devices></domain>"
    )

    assert existing.may_be_shareable(definition, serial) == expected


@pytest.fixture
def target(state_dir):
    with running_target(state_dir) as running:
        yield running.client


def test_thin_disks_are_short_of_space_if_together_they_outgrow_their_pool_or_file_system(
    target, tmp_path
):
    pools.create(target, "tank", tmp_path / "tank.raw", size_bytes=128 * MIB)
    thick = disks.create_in_pool(target, "thick", "tank", 64 * MIB, thin=False)
    thin = [disks.create_in_pool(target, name, "tank", 40 * MIB, thin=True) for name in "ab"]
    small = disks.create(target, "small", path=tmp_path / "small.raw", size_bytes=MIB)
    too_many_bytes = (shutil.disk_usage(tmp_path).total // MIB + 1) * MIB
    huge = disks.create(target, "huge", path=tmp_path / "huge.raw", size_bytes=too_many_bytes)

    assert thin_space.shortages(target, [thick, thin[0], small]) == {}
    short = thin_space.shortages(target, [thick, *thin, huge])
    assert short.keys() == {"a", "b", "huge"}
    assert "pool tank" in short["a"] and "file system" in short["huge"]


def test_estimate_counts_each_pass_over_a_disk():
    plan = VhostPlan.model_validate({"fleet": {"domains": "db"}})

    def seconds(access):
        return costs(plan, [500 * GIB], [access])[0].seconds - costs(plan)[0].seconds

    assert seconds(Access()) == 0
    assert seconds(Access(may_write=True)) == pytest.approx(1024)
    assert seconds(Access(may_write=True, was_blank=True)) == pytest.approx(2048)


def test_guest_on_a_cloud_image_is_not_migrated(penstock, target, state_dir):
    """libvirt's test driver has one running domain, which is named "test"."""
    state = FleetState(
        name="lab",
        id="0" * 32,
        folder=state_dir / "lab",
        uri="test:///default",
        rpc_socket=target.rpc_socket,
        accel="tcg",
        hugepages=False,
        target_cores=[0],
        members=[Member(name="test", stack="blk/split", disk="test", cpus=[0])],
    )
    state.folder.mkdir()
    state.save()
    (state.folder / cloud_images.COPY_NAME).touch()

    # Without ssh in PATH, a command that is not refused can reach no host.
    refused = penstock("fleet", "migrate", "test", "localhost", status=1, env={"PATH": "/none"})

    assert "test boots a cloud image of yours" in refused.stderr
