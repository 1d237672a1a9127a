"""The `penstock:` section of user data: what is read, and what each mistake is told."""

from pathlib import Path

import pytest

from penstock.appliance import config, drives, status
from penstock.errors import PenstockError

EXAMPLE = Path(__file__).parents[2] / "appliance/image/user-data.example"
DRIVE = "#cloud-config\npenstock:\n  drives: [{name: d, serial: S}]\n"


def test_example_is_valid(penstock):
    done = penstock("appliance", "check", EXAMPLE)
    assert "drives: 2, pools: 1, disks: 3" in done.stdout and not done.stderr
    section = config.parse(EXAMPLE.read_bytes().replace(b"\n", b"\r\n"))
    assert (section.hugepages, section.limits.iops) == (48 << 30, 10_000)
    assert section.fleet.mix == ("blk/split", "scsi/lvol")


def test_addresses_and_serials_that_look_like_numbers_stay_text():
    text = b"#cloud-config\npenstock:\n  drives:\n  - {name: d, address: 00:04.0, serial: 0123}\n"
    (drive,) = config.parse(text).drives
    assert (drive.address, drive.serial) == ("0000:00:04.0", "0123")


@pytest.mark.parametrize("text", ["", "\nhostname: a\n", "\npenstock:\n"])
def test_user_data_without_a_section_asks_for_nothing(text):
    assert config.parse(f"#cloud-config{text}".encode()) == config.Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("penstock: {}\n", ":1: cloud-init ignores this file; make #cloud-config its first"),
        ("#cloud-config\npenstock:\n\tdrives: []\n", ":3: this is not valid YAML"),
        ("#cloud-config\npenstok: {}\n", ":2: penstok: unknown key; did you mean `penstock`"),
        ("#cloud-config\npenstock:\ndrives: []\n", ":3: drives: this belongs under `penstock:`"),
        ("#cloud-config\npenstock: &a {drives: [*a]}\n", ":2: this is not valid YAML"),
        (DRIVE + "  pool: []\n", ":4: penstock.pool: unknown key; did you mean `pools`"),
        (DRIVE + "  drives: []\n", ":4: penstock.drives: this is given twice"),
        (DRIVE + "  pools: {name: p}\n", "penstock.pools: this is a list; start each entry"),
        (DRIVE + "  pools: [p]\n", "penstock.pools[0]: this needs keys of its own"),
        (DRIVE + "  pools:\n  - name: p\n", ":5: penstock.pools[0].bdev: this key is required"),
        (DRIVE + "  pools: [{name: p, bdev: d}]\n", "bdev: 'd' is no namespace of a drive"),
        (DRIVE + "  pools: [{name: p, bdev: dn1p0}]\n", "put a split of dn1 before it"),
        (DRIVE + "  hugepages: lots\n", "penstock.hugepages: 'lots' is not a size"),
        (DRIVE + "  disks: [{name: x, pool: p, size: 1G}]\n", "disks[0].pool: no pool is named p"),
        (DRIVE + "  disks: [{name: x, pool: p}]\n", "disks[0].size: a disk in a pool needs a size"),
        (DRIVE + "  disks: [{name: x, bdev: dn1, size: 1G}]\n", "size: this disk is the whole"),
        (DRIVE + "  disks: [{name: ../x, bdev: dn1}]\n", "disks[0].name: '../x' is not a valid"),
        (DRIVE + "  limits: {iops: 5}\n", "penstock.limits: limits are set inside a fleet's"),
        (DRIVE + "  fleet: {bdev: dn1, vm: 2}\n", "fleet.vm: unknown key; did you mean `vms`"),
        (DRIVE.replace(", serial: S", ""), "drives[0].serial: say which drive this is"),
        (DRIVE.replace("serial", "address"), "drives[0].address: 'S' is not a PCI address"),
        (DRIVE.replace("]", ", {name: e, serial: S}]"), "drives[1].serial: S is given twice"),
        (
            DRIVE + "  splits: [{bdev: dn1, parts: 2}]\n  disks: [{name: x, bdev: dn1p2}]\n",
            ":5: penstock.disks[0].bdev: the parts of dn1 are p0 to p1",
        ),
        (
            DRIVE + "  pools: [{name: p, bdev: dn1}]\n  disks: [{name: x, bdev: dn1}]\n",
            "disks[0].bdev: pools.0.bdev has dn1 already",
        ),
    ],
)
def test_mistake_is_named_with_its_place_and_fix(text, message):
    with pytest.raises(PenstockError) as caught:
        config.parse(text.encode())
    assert message in str(caught.value)


def aliases(levels, width):
    lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * width)}]" for n in range(1, levels + 1)]
    return "\n".join(["a0: &a0 [x]", *lines, f"penstock: {{drives: *a{levels}}}"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (aliases(12, 9), "with its aliases expanded, this has over 50,000 values"),
        (aliases(2000, 1), "nested over 32 deep"),
        ("penstock: " + "[" * 200 + "]" * 200, ":2: this is nested over 32 deep"),
        ("penstock:\n" + "".join(f" k{n}: 1\n" for n in range(500)), "first of 500 mistakes"),
    ],
    ids=["wide aliases", "deep aliases", "nested", "unknown keys"],
)
def test_user_data_beyond_a_bound_gets_one_line(text, message):
    with pytest.raises(PenstockError, match=message) as caught:
        config.parse(f"#cloud-config\n{text}".encode())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("offset", "content", "kind"),
    [
        (0, b"PENSLVOL", "Penstock pool"),
        (0, b"SPDKBLOB", "SPDK blobstore"),
        (70_000, b"x", "of no known kind"),
        ((4 << 20) - 1, b"x", "of no known kind"),
    ],
)
def test_drive_that_is_not_blank_counts_as_data(tmp_path, offset, content, kind):
    device = tmp_path / "namespace"
    for erased in (b"\xff", b"\0"):
        device.write_bytes(erased * (4 << 20))
        assert drives.contents(device, may_be_pool=False) == drives.EMPTY
    with device.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    with pytest.raises(PenstockError, match=rf"holds data \({kind}\)"):
        drives.contents(device, may_be_pool=False)


def test_status_screen_shows_no_control_characters():
    screen = status.render(status.Status(problems=["drive \x1b[2Jx: gone\nsecond line"]))
    assert screen.endswith("  ! drive ?[2Jx: gone\n  ! second line\n")
