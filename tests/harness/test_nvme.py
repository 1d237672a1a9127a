"""`penstock.host.nvme` on a made-up sysfs, whose attributes act as the kernel's do."""

import json
import os
import shutil
import subprocess
from functools import partial

import pytest
from typer.testing import CliRunner

from penstock import cli
from penstock.errors import PenstockError
from penstock.host import nvme, pci
from penstock.load import preconditioning
from penstock.load.qualify import qualification, steps
from penstock.util.units import MIB

ADDRESS = "0000:5e:00.0"
SIZE = 4 * MIB


class Host:
    """A root folder with one unused drive, which has one namespace with one partition."""

    def __init__(self, root):
        self.root, self.writes, self.refusing = root, [], set()
        self.write("proc/self/mountinfo", "20 1 8:1 / /boot rw - ext4 /dev/sda1 rw\n")
        self.write("proc/swaps", "Filename Type Size Used Priority\n")
        for driver in ("nvme", "vfio-pci", "pcieport", "ixgbe", "uio_pci_generic"):
            self.write(f"sys/bus/pci/drivers/{driver}/unbind")
        self.drive = self.add_device(ADDRESS, "0x010802", "nvme")
        self.add_disk("nvme0n1", "259:0")
        self.add_disk("nvme0n1p1", "259:1")
        self.write("sys/class/block/nvme0n1/nvme0n1p1/partition", "1")
        self.disk = root / "dev/nvme0n1"

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).symlink_to(target)

    def add_device(self, address, class_code, driver, group=7):
        folder = self.root / "sys/bus/pci/devices" / address
        for name, text in {"class": class_code, "numa_node": "1", "driver_override": ""}.items():
            self.write(folder / name, text + "\n")
        self.link(f"sys/kernel/iommu_groups/{group}/devices/{address}", folder)
        self.link(folder / "iommu_group", self.root / f"sys/kernel/iommu_groups/{group}")
        self.attach(folder, driver)
        return folder

    def attach(self, folder, driver):
        self.link(folder / "driver", self.root / "sys/bus/pci/drivers" / driver)
        self.write(folder / "power/control", "auto" if driver == "vfio-pci" else "on")
        if driver == "nvme":
            for name, text in {"model": "Fast 9 ", "serial": "S1  ", "state": "live"}.items():
                self.write(folder / "nvme/nvme0" / name, text + "\n")
            (folder / "nvme/nvme0/nvme0n1").mkdir()

    def add_disk(self, name, number):
        self.write(f"sys/class/block/{name}/dev", number + "\n")
        self.write(f"sys/class/block/{name}/size", f"{SIZE // 512}\n")
        self.write(f"dev/{name}")
        os.truncate(self.root / "dev" / name, SIZE)

    def mount(self, number, where, source):
        with (self.root / "proc/self/mountinfo").open("a") as file:
            file.write(f"30 1 {number} / {where} rw shared:1 - fs {source} rw\n")

    def open(self, path, command="fio"):
        self.write("proc/41/comm", command + "\n")
        self.link("proc/41/fd/3", path)

    def write_attribute(self, file, value):
        self.writes.append(file.name)
        folder = self.root / "sys/bus/pci/devices" / value
        if file.name == "unbind":
            (folder / "driver").unlink()
            shutil.rmtree(folder / "nvme", ignore_errors=True)
        elif file.name == "drivers_probe":
            driver = (folder / "driver_override").read_text().strip() or "nvme"
            if driver not in self.refusing:
                self.attach(folder, driver)
        else:
            file.write_text(value)


@pytest.fixture
def host(tmp_path, monkeypatch):
    made = Host(tmp_path / "root")
    monkeypatch.setattr(pci, "write_attribute", made.write_attribute)
    return made


def root_on_lvm(host):
    host.add_disk("dm-0", "254:0")
    host.write("sys/class/block/nvme0n1p1/holders/dm-0")
    host.mount("254:0", "/", "/dev/mapper/vg-root")


def mounted_through_multipath(host):
    (host.drive / "nvme/nvme0/nvme3c0n2").mkdir()
    host.add_disk("nvme3n2", "259:5")
    host.mount("259:5", "/srv", "/dev/nvme3n2")


def on_another_driver(host):
    host.write_attribute(host.drive / "driver/unbind", ADDRESS)
    host.attach(host.drive, "uio_pci_generic")
    host.writes.clear()


USES = {
    "nvme0n1 is mounted on /srv": lambda host: host.mount("259:0", "/srv", "/dev/nvme0n1"),
    "nvme0n1p1 is mounted on /btrfs": lambda host: host.mount("0:33", "/btrfs", "/dev/nvme0n1p1"),
    "nvme0n1p1 holds the root file system": lambda host: host.mount("259:1", "/", "/dev/root"),
    "dm-0 holds the root file system": root_on_lvm,
    "nvme3n2 is mounted on /srv": mounted_through_multipath,
    "nvme0n1 is part of md0": lambda host: host.write("sys/class/block/nvme0n1/holders/md0"),
    "nvme0n1p1 is swap": lambda host: host.write("proc/swaps", "/dev/nvme0n1p1 partition 1 0 -2"),
    "nvme0n1 is behind loop3": lambda host: host.write(
        "sys/class/block/loop3/loop/backing_file", "/dev/nvme0n1\n"
    ),
    "has /dev/nvme0n1p1 open": lambda host: host.open("/dev/nvme0n1p1"),
    "has /dev/ng0n1 open": lambda host: host.open("/dev/ng0n1"),
    "has /dev/nvme0 open": lambda host: host.open("/dev/nvme0"),
    "0000:5e:00.1 shares its IOMMU group and is on ixgbe": lambda host: host.add_device(
        "0000:5e:00.1", "0x020000", "ixgbe"
    ),
    "the uio_pci_generic driver has it": on_another_driver,
}


@pytest.mark.parametrize("before", ["on", "auto"])
def test_bound_drive_stays_powered_until_it_is_released(host, before):
    control = host.drive / "power/control"
    control.write_text(before)
    nvme.bind(ADDRESS, root=host.root)
    assert control.read_text() == "on"
    nvme.release(ADDRESS, root=host.root)
    assert control.read_text() == before


@pytest.mark.parametrize("mend", ["bind", "restore"])
def test_drive_that_was_bound_and_may_be_suspended_is_found_and_kept_powered(host, mend):
    nvme.keep(nvme.bind(ADDRESS, root=host.root), root=host.root)
    (host.drive / "power/control").write_text("auto")
    assert nvme.may_lose_power(root=host.root) == [ADDRESS]
    nvme.bind(ADDRESS, root=host.root) if mend == "bind" else nvme.restore(root=host.root)
    assert nvme.may_lose_power(root=host.root) == []


def test_list_describes_drives_and_nothing_else(host):
    host.add_device("0000:01:00.0", "0x020000", "ixgbe", group=2)
    assert nvme.list_drives(root=host.root) == [
        nvme.Drive(ADDRESS, "Fast 9", "S1", SIZE, 1, "nvme", 7, ["nvme0n1"], [])
    ]


@pytest.mark.parametrize("spelling", [ADDRESS, "5E:00.0"])
def test_bound_drive_keeps_its_description_and_comes_back(host, spelling):
    before = nvme.list_drives(root=host.root)
    bound = nvme.bind(spelling, root=host.root)
    assert bound == nvme.Drive(ADDRESS, "Fast 9", "S1", SIZE, 1, "vfio-pci", 7, [], [])
    assert [nvme.release(spelling, root=host.root)] == before


def test_binding_or_releasing_twice_changes_nothing(host):
    nvme.release(ADDRESS, root=host.root)
    assert not host.writes
    nvme.bind(ADDRESS, root=host.root)
    host.open("/dev/vfio/7", "penstockd")
    nvme.bind(ADDRESS, root=host.root)
    assert host.writes == ["driver_override", "unbind", "drivers_probe", "control"]


@pytest.mark.parametrize("use", USES)
def test_drive_in_use_is_refused_even_when_forced(host, use):
    USES[use](host)
    with pytest.raises(PenstockError, match=use):
        nvme.bind(ADDRESS, force=True, root=host.root)
    assert not host.writes


@pytest.mark.root
def test_drive_that_is_open_exclusively_is_refused(host):
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    backing = host.disk.rename(host.root / "backing")
    loop = subprocess.check_output([*sudo, "losetup", "-f", "--show", backing], text=True).strip()
    try:
        subprocess.run([*sudo, "cp", "-a", loop, host.disk], check=True)
        subprocess.run([*sudo, "chown", str(os.geteuid()), host.disk], check=True)
        with (
            nvme.claim(nvme.find(ADDRESS, root=host.root), root=host.root),
            pytest.raises(PenstockError, match="nvme0n1 is open exclusively"),
        ):
            nvme.bind(ADDRESS, force=True, root=host.root)
        assert not host.writes
    finally:
        subprocess.run([*sudo, "losetup", "-d", loop], check=True)


def test_bridges_udev_and_other_drives_mounts_are_no_obstacle(host):
    host.add_device("0000:5d:00.0", "0x060400", "pcieport")
    host.open("/dev/nvme0n1", "(udev-worker)")
    host.mount("259:10", "/", "/dev/nvme0n10")
    assert nvme.bind(ADDRESS, root=host.root).driver == "vfio-pci"


def test_drive_with_a_file_system_is_bound_only_when_forced(host):
    subprocess.run(["/sbin/mke2fs", "-q", "-t", "ext2", host.disk], check=True)
    with pytest.raises(PenstockError, match=r"ext2 on nvme0n1.*--force"):
        nvme.bind(ADDRESS, root=host.root)
    assert not host.writes
    assert nvme.bind(ADDRESS, force=True, root=host.root).driver == "vfio-pci"


def test_drive_with_a_pool_is_bound_without_force(host):
    host.disk.write_bytes(b"PENSLVOL".ljust(SIZE, b"\0"))
    assert nvme.bind(ADDRESS, root=host.root).driver == "vfio-pci"


def test_bind_without_an_iommu_or_vfio_says_so(host):
    shutil.rmtree(host.root / "sys/bus/pci/drivers/vfio-pci")
    with pytest.raises(PenstockError, match="no vfio-pci driver"):
        nvme.bind(ADDRESS, root=host.root)
    (host.drive / "iommu_group").unlink()
    with pytest.raises(PenstockError, match="intel_iommu=on"):
        nvme.bind(ADDRESS, root=host.root)
    assert not host.writes


def test_drive_that_vfio_refuses_goes_back_to_the_kernel(host):
    host.refusing.add("vfio-pci")
    with pytest.raises(PenstockError, match="did not take"):
        nvme.bind(ADDRESS, root=host.root)
    assert nvme.find(ADDRESS, root=host.root).driver == "nvme"


@pytest.mark.parametrize("path", ["/dev/vfio/7", "/dev/vfio/devices/vfio2"])
def test_release_refuses_a_drive_that_a_process_has_open(host, path):
    nvme.bind(ADDRESS, root=host.root)
    host.write(host.drive / "vfio-dev/vfio2/dev")
    host.open(path, "penstockd")
    with pytest.raises(PenstockError, match=r"penstockd \(pid 41\)"):
        nvme.release(ADDRESS, root=host.root)
    assert nvme.find(ADDRESS, root=host.root).driver == "vfio-pci"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("../0000:5e:00.0", "not a PCI address"),
        ("/dev/nvme0n1", "not a PCI address"),
        ("0000:5f:00.0", "no NVMe drive"),
        ("0000:01:00.0", "no NVMe drive"),
    ],
)
@pytest.mark.parametrize("change", [nvme.bind, nvme.release])
def test_only_an_nvme_drive_changes_driver(host, change, address, message):
    host.add_device("0000:01:00.0", "0x020000", "ixgbe", group=2)
    with pytest.raises(PenstockError, match=message):
        change(address, root=host.root)
    assert not host.writes


def reboot(host):
    host.write_attribute(host.drive / "driver/unbind", ADDRESS)
    host.attach(host.drive, "nvme")
    shutil.rmtree(host.root / "run")


def test_kept_drive_is_bound_at_boot_whatever_guests_wrote_until_it_is_released(host):
    nvme.keep(nvme.bind(ADDRESS, root=host.root), root=host.root)
    subprocess.run(["/sbin/mke2fs", "-q", host.disk], check=True)
    reboot(host)
    assert nvme.restore(root=host.root) == []
    assert nvme.find(ADDRESS, root=host.root).driver == "vfio-pci"

    nvme.release(ADDRESS, root=host.root)
    assert nvme.restore(root=host.root) == []
    assert nvme.find(ADDRESS, root=host.root).driver == "nvme"


def test_another_drive_in_a_kept_slot_is_left_to_the_host(host):
    nvme.keep(nvme.bind(ADDRESS, root=host.root), root=host.root)
    reboot(host)
    host.write(host.drive / "nvme/nvme0/serial", "S2")
    host.write("etc/penstock/nvme/0000:00:01.0", "S0")
    gone, swapped = nvme.restore(root=host.root)
    assert "no NVMe drive at 0000:00:01.0" in gone
    assert "is drive S2, not S1" in swapped
    assert nvme.find(ADDRESS, root=host.root).driver == "nvme"


def test_precondition_writes_every_block_of_every_namespace(host):
    (host.drive / "nvme/nvme0/nvme0n2").mkdir()
    host.add_disk("nvme0n2", "259:2")
    os.truncate(host.disk, SIZE + 12288)
    steps = []

    assert not preconditioning.run(ADDRESS, progress=steps.append, root=host.root)

    for disk, size in ((host.disk, SIZE + 12288), (host.disk.with_name("nvme0n2"), SIZE)):
        data = disk.read_bytes()
        assert len({data[at : at + 4096] for at in range(0, len(data), 4096)}) == size // 4096
        assert bytes(4096) not in data
        assert f"Fill 2 of 2 on {disk.name}: 100%" in steps


@pytest.mark.parametrize(
    ("tolerance", "limit_s", "steady"), [("1000%", 600, True), ("0", 3, False)]
)
def test_random_writes_end_when_steady_or_at_the_limit(
    host, monkeypatch, tolerance, limit_s, steady
):
    monkeypatch.setattr(preconditioning, "STEADY_WINDOW_S", 2)
    monkeypatch.setattr(preconditioning, "STEADY_TOLERANCE", tolerance)
    assert preconditioning.run(ADDRESS, random_s=limit_s, root=host.root) == steady


@pytest.mark.parametrize("use", USES)
def test_precondition_refuses_a_drive_in_use_even_when_forced(host, use):
    USES[use](host)
    with pytest.raises(PenstockError, match=use):
        preconditioning.run(ADDRESS, force=True, root=host.root)
    assert host.disk.read_bytes() == bytes(SIZE)


def test_precondition_destroys_a_pool_only_when_forced(host):
    pool = b"PENSLVOL".ljust(SIZE, b"\0")
    host.disk.write_bytes(pool)
    with pytest.raises(PenstockError, match=r"Penstock pool.*--force"):
        preconditioning.run(ADDRESS, root=host.root)
    assert host.disk.read_bytes() == pool
    preconditioning.run(ADDRESS, force=True, root=host.root)
    assert not host.disk.read_bytes().startswith(b"PENSLVOL")


def test_precondition_of_a_bound_drive_says_to_release_it(host):
    nvme.bind(ADDRESS, root=host.root)
    with pytest.raises(PenstockError, match="penstock nvme release"):
        preconditioning.run(ADDRESS, root=host.root)


def test_precondition_reports_what_fio_said(host):
    os.truncate(host.disk, SIZE + 1)  # Direct I/O cannot write the last byte.
    with pytest.raises(PenstockError, match=r"(?s)fio failed on nvme0n1.*Invalid argument"):
        preconditioning.run(ADDRESS, root=host.root)


def qualify(host, **options):
    return qualification.run(ADDRESS, host.root / "report.json", root=host.root, **options)


@pytest.mark.parametrize("use", USES)
def test_qualify_refuses_a_drive_in_use_even_when_forced(host, use):
    USES[use](host)
    with pytest.raises(PenstockError, match=use):
        qualify(host, force=True)
    assert not host.writes and not (host.root / "report.json").exists()


def test_qualify_refuses_a_pool_and_a_report_that_it_cannot_write(host):
    with pytest.raises(PenstockError, match="cannot write the report"):
        qualification.run(ADDRESS, host.root / "missing/report.json", root=host.root)
    (earlier := host.root / "earlier.json").write_text("kept")
    with pytest.raises(PenstockError, match="exists already"):
        qualification.run(ADDRESS, earlier, root=host.root)
    assert earlier.read_text() == "kept"
    host.disk.write_bytes(b"PENSLVOL".ljust(SIZE, b"\0"))
    with pytest.raises(PenstockError, match=r"Penstock pool.*--force"):
        qualify(host)
    assert not host.writes


@pytest.mark.parametrize("driver", ["nvme", "vfio-pci"])
def test_interrupted_qualification_leaves_the_drive_bound_as_it_was(host, monkeypatch, driver):
    def interrupt(_trial):
        assert nvme.find(ADDRESS, root=host.root).driver == "vfio-pci"
        raise KeyboardInterrupt

    monkeypatch.setattr(steps.Trial, "start_target", interrupt)
    nvme.keep(nvme.find(ADDRESS, root=host.root), root=host.root)
    if driver == "vfio-pci":
        nvme.bind(ADDRESS, root=host.root)

    with pytest.raises(KeyboardInterrupt):
        qualify(host)

    assert nvme.find(ADDRESS, root=host.root).driver == driver
    assert (host.root / "etc/penstock/nvme" / ADDRESS).exists()
    report = json.loads((host.root / "report.json").read_text())
    assert (report["passed"], report["drive"]["model_number"]) == (False, "Fast 9")


def test_command_prints_drives_as_a_table_and_as_json(host, monkeypatch):
    host.mount("259:1", "/", "/dev/root")
    monkeypatch.setattr(nvme, "list_drives", partial(nvme.list_drives, root=host.root))
    row = CliRunner().invoke(cli.app, ["nvme", "list"]).stdout.splitlines()[-1]
    assert " ".join(row.split()) == (
        f"{ADDRESS} Fast 9 S1 4 MiB 1 nvme 7 nvme0n1p1 holds the root file system"
    )
    [drive] = json.loads(CliRunner().invoke(cli.app, ["nvme", "list", "--json"]).stdout)
    assert (drive["address"], drive["size_bytes"], drive["iommu_group"]) == (ADDRESS, SIZE, 7)
