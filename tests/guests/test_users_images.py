"""Fleets boot a user's cloud image, which has none of the programs that they need."""

import hashlib
import json
import runpy
from pathlib import Path

import pytest

from penstock.fleets import running_fleet
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import paths, processes
from penstock.vm import guest_image

pytestmark = [pytest.mark.root, pytest.mark.slow]

RECIPE = Path(__file__).with_name("cloud-image.sh")
ROOT_OFFSET = 10 << 20
PLAN = """
[fleet]
image = "my cloud, 12.img"
stack = "scsi/lvol"
disk_size = "16MiB"
boot_timeout = "15m"
[limit]
iops = 50
tolerance = 10
[load]
runtime = 6
"""


@pytest.fixture(scope="module")
def stand_in():
    """The cached stand-in for a distribution's image, which is made from the appliance's base."""
    base = runpy.run_path(RECIPE.parents[2] / "appliance/image/build.py")["ensure_base"]()
    digest = hashlib.sha256(bytes(base) + RECIPE.read_bytes()).hexdigest()[:16]
    folder, tools = paths.cache_dir() / f"cloud-{digest}", guest_image.ensure().root

    def build(scratch, log):
        guest_image.run_step(["sh", RECIPE, base, tools, scratch], log)

    guest_image.build_once(folder, build, "cloud-build", done=folder.exists)
    return folder / "cloud.img"


@pytest.fixture
def raw_image(stand_in, tmp_path):
    processes.run("qemu-img", "convert", "-O", "raw", stand_in, tmp_path / "cloud.raw")
    yield tmp_path / "cloud.raw"
    (tmp_path / "cloud.raw").unlink()


def identity(file):
    """The time of the last status change covers a file's data, owner, mode and links."""
    return file.stat().st_ctime_ns, file.stat().st_size


@pytest.mark.quiet
def test_plan_holds_a_cloud_image_to_its_limit_and_never_changes_it(
    penstock, stand_in, tmp_path, leftovers
):
    (tmp_path / "my cloud, 12.img").symlink_to(stand_in)
    (tmp_path / "plan.toml").write_text(PLAN)
    before = identity(stand_in)

    penstock("run", tmp_path / "plan.toml", "--output", tmp_path / "out")

    results = json.loads((tmp_path / "out/results.json").read_text())
    (case,) = results["cases"]
    assert case["samples"][0]["read"]["iops"] == pytest.approx(50, rel=0.1)
    assert "cloud" not in results["environment"]["versions"]["guest kernel"], "that kernel is ours"
    assert identity(stand_in) == before
    assert leftovers() == []


def test_raw_image_that_only_uefi_boots_runs_its_own_system_with_our_tools(raw_image, leftovers):
    with raw_image.open("r+b") as file:
        file.write(bytes(440))
    spec, before = FleetSpec(image=raw_image, boot_timeout=900), identity(raw_image)

    with running_fleet("uefi", spec, TargetSpec()) as fleet:
        (guest,) = fleet.guests
        assert guest.shell("ls -d /sys/firmware/efi; cat /etc/stand-in; hostname").splitlines() == [
            "/sys/firmware/efi",
            "Stand-in cloud image",
            "uefi-0",
        ]
        assert guest.run("fio", "--version") == processes.run("fio", "--version")
        assert "DataSourceNoCloud" in guest.run("cat", "/run/cloud-init/result.json")
        assert guest.run("ls", "/sys/class/net").split() == ["lo"]

    assert identity(raw_image) == before
    assert leftovers() == []


def test_image_without_cloud_init_is_refused_at_its_login_prompt(penstock, raw_image, leftovers):
    disable = "write /dev/null /etc/cloud/cloud-init.disabled"
    processes.run("debugfs", "-w", "-R", disable, f"{raw_image}?offset={ROOT_OFFSET}")

    failed = penstock("fleet", "up", "--image", raw_image, "--boot-timeout", "30m", status=1)

    assert "without reading its seed; the image needs cloud-init" in failed.stderr
    assert leftovers() == []
