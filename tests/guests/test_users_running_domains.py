"""Plans test domains that the user already runs, and leave them and the target as they were.

Neither guest has cgroup-tools or Python. "db" has cgroups v2 and a blank thin volume. The other has
cgroups v1, a mounted scsi disk with limits of its own, and a name that fio could not take.
"""

import base64
import hashlib
import json
import os
import signal
import struct
import subprocess
import zlib
from pathlib import Path

import pytest

from penstock.storage import disks, image_files, pools, qos
from penstock.util.units import MIB
from penstock.vm import attachments, guest_definition, guest_image, guests

from ..framework.waiting import wait_until
from .lab import Site

WEB = "web <$1> é"
GUEST_STATE = """
    find /run /tmp /root /sys/fs/cgroup -xdev ! -type l ! -path '/run/systemd/*' \
        ! -path '/run/mount*' ! -path '/sys/fs/cgroup/*/*' | sort
    ls /sys/fs/cgroup/blkio 2>/dev/null || cat /sys/fs/cgroup/cgroup.subtree_control
    grep -H . /sys/block/[sv]d*/queue/scheduler
    cat /proc/[0-9]*/comm 2>/dev/null | grep -xE 'fio|dd|cmp' || true
"""
ON_BOTH = f'[fleet]\ndomains = ["db", "{WEB}"]\n'
ON_DB = '[fleet]\ndomains = "db"\n'
READS = "[load]\nramp = 0\nruntime = 1\n"
WRITES = '[load]\npattern = "randwrite"\nramp = 0\nruntime = 1\n'


class Host(Site):
    """A user's host, with two guests that boot from overlays which libvirt serves."""

    def boot(self):
        self.image = guest_image.ensure().share(self.folder / "image")
        pools.create(self.target, "tank", self.folder / "tank.raw", size_bytes=64 * MIB)
        disks.create_in_pool(self.target, "blank", "tank", 16 * MIB, thin=True)
        self.web_file = self.folder / "files.raw"
        files = disks.create(
            self.target, "files", path=self.web_file, size_bytes=16 * MIB, bus="scsi"
        )
        qos.set_group(self.target, "gold", {"iops": 100_000})
        qos.set_disk(self.target, files, {"write_iops": 5000, "group": "gold", "weight": 300})
        self.db = self._define("db", "blank", "")
        self.web = self._define(WEB, "files", "systemd.unified_cgroup_hierarchy=0")
        guests.boot([self.db, self.web], timeout_s=600)
        for guest in (self.db, self.web):
            guest.shell("rm /usr/bin/cg* /usr/bin/python3*")
        self.db.shell("echo mq-deadline >/sys/block/vdb/queue/scheduler")
        self.web.shell("mkfs.ext4 -q /dev/sda; mount -o ro /dev/sda /mnt")

    def _define(self, name, disk, arguments):
        root = self.home / f"{disk}.qcow2"
        image_files.create_overlay(root, self.image.root)
        os.chown(root, self.home.stat().st_uid, -1)
        line = f"{guest_image.EMULATED_COMMAND_LINE} {guest_definition.NO_CLOUD_INIT} {arguments}"
        boot = f"<kernel>{self.image.kernel}</kernel><initrd>{self.image.initrd}</initrd>"
        device = f"<driver type='qcow2'/><source file='{root}'/><target dev='vda' bus='virtio'/>"
        self.define(
            disk,
            lambda xml: (
                xml.replace("</os>", f"{boot}<cmdline>{line}</cmdline></os>")
                .replace("<devices>", f"<devices><disk type='file'>{device}</disk>")
                .replace(f"<name>{disk}<", f"<name>{name.replace('<', '&lt;')}<")
            ),
        )
        attachments.attach(self.target, self.connection, disk, name)
        return guests.Guest(self.connection.lookupByName(name), self.home / f"{disk}.log")

    def limits(self):
        rows = qos.of_disks(self.target, disks.list_disks(self.target))
        return [{key: row[key] for key in qos.DISK_KEYS} for row in rows], qos.of_groups(
            self.target
        )

    def state(self):
        """All that a run must leave as it was."""
        return {
            **{
                each.name: set(each.shell(GUEST_STATE).splitlines()) for each in (self.db, self.web)
            },
            "definitions": [each.domain.XMLDesc() for each in (self.db, self.web)],
            "limits": self.limits(),
            "files": hashlib.sha256(self.web_file.read_bytes()).hexdigest(),
            "records": sorted(self.folder.parent.iterdir()),
        }

    def db_checksum(self):
        return self.db.shell("dd if=/dev/vdb bs=1M iflag=direct 2>/dev/null | md5sum").split()[0]


@pytest.fixture(scope="module")
def booted(state_dir):
    with Host(state_dir / "host") as running:
        running.boot()
        yield running


@pytest.fixture
def host(booted):
    """Each test starts with a blank disk in db, and must leave all else as it was."""
    booted.db.shell("blkdiscard -f -z /dev/vdb")
    before = booted.state()
    yield booted
    for part, after in booted.state().items():
        assert after == before[part], part


@pytest.fixture
def run(penstock, host, tmp_path):
    """Runs a plan, and returns its results, or its error if the status is not 0."""

    def run(plan, *flags, status=0):
        (tmp_path / "plan.toml").write_text(plan)
        folder = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        done = penstock(
            "run", tmp_path / "plan.toml", "-o", folder, *flags, status=status, env=host.env
        )
        if status:
            return done.stderr
        report = (folder / "report.html").read_text()
        return json.loads((folder / "results.json").read_text()) | {"report": report}

    return run


def test_read_test_fills_only_the_blank_disk_and_gives_its_space_back(host, run):
    def written_bytes():
        (counts,) = host.target.call("bdev_get_iostat", name=blank.bdev)["bdevs"]
        return counts["bytes_written"]

    blank = disks.find(host.target, "blank")
    before = written_bytes()

    results = run(ON_BOTH + READS)

    (case,) = results["cases"]
    assert [(it["vm"], it["stack"]) for it in case["samples"]] == [
        ("db", "blk/lvol"),
        (WEB, "scsi/file"),
    ]
    assert all(it["target_ios"] >= it["read"]["ios"] > 0 for it in case["samples"])
    assert written_bytes() - before >= 16 * MIB
    assert "mq-deadline scheduler. It was filled first" in results["report"]
    assert "not filled, because it is mounted on /mnt" in results["report"]
    assert "web <$1>" not in results["report"]
    assert host.db_checksum() == hashlib.md5(bytes(16 * MIB)).hexdigest()
    assert disks.find(host.target, "blank").used_bytes == 0


@pytest.mark.slow
@pytest.mark.quiet
def test_either_version_of_cgroups_holds_a_limit(run):
    results = run(f"{ON_BOTH}[limit]\niops = 50\ntolerance = 10\n[load]\nramp = 2\nruntime = 10")

    (case,) = results["cases"]
    assert [it["read"]["iops"] for it in case["samples"]] == pytest.approx([50, 50], rel=0.1)
    assert all(it["read"]["iops_over_time"] for it in case["samples"])


@pytest.mark.slow
def test_dry_run_says_which_disks_would_be_written(host, penstock, tmp_path):
    (plan := tmp_path / "plan.toml").write_text(ON_BOTH)

    said = penstock("run", plan, "--dry-run", env=host.env).stdout
    refused = penstock(
        "run", plan, "--dry-run", "--set", "load.pattern=write", status=1, env=host.env
    ).stdout

    assert "db/vdb (16 MiB) will be read in full, and written only if it is blank" in said
    assert "/sda (16 MiB) will only be read, as it is mounted on /mnt" in said
    assert "/sda is mounted on /mnt" in refused and "--scale" not in refused


@pytest.mark.slow
def test_blank_disk_that_could_fill_its_pool_is_left_unwritten(host, run):
    free_bytes = pools.find(host.target, "tank").free_bytes
    disks.create_in_pool(host.target, "other", "tank", free_bytes - 8 * MIB, thin=False)
    try:
        assert "db/vdb could use up the 8 MiB that pool tank" in run(ON_DB + WRITES, status=1)
        assert "not filled, because it could use up" in run(ON_DB + READS)["report"]
    finally:
        disks.delete(host.target, "other")


@pytest.fixture
def rows(host):
    """The checksum of db's disk, which has data in its middle and no signature."""
    host.db.shell("echo rows | dd of=/dev/vdb bs=1M seek=9 conv=fsync")
    return host.db_checksum()


def test_data_without_a_signature_stops_a_write_test(host, run, rows):
    assert "db/vdb holds data; only read, or pass --force" in run(ON_DB + WRITES, status=1)
    assert host.db_checksum() == rows


@pytest.mark.slow
def test_force_overwrites_data_only_in_a_write_test(host, run, rows):
    read = run(f"{ON_DB}{READS}precondition = true", "--force")
    assert "not filled, because it holds data" in read["report"]
    assert host.db_checksum() == rows

    assert run(ON_DB + WRITES, "--force")["cases"][0]["samples"][0]["write"]["ios"] > 0
    assert host.db_checksum() != rows


def lvm_label():
    """The second sector of a physical volume. See lib/label/label.h in LVM."""
    body = struct.pack("<I8s32s", 32, b"LVM2 001", b"a" * 32).ljust(492, b"\0")
    checksum = zlib.crc32(body, 0xF597A6CF ^ 0xFFFFFFFF) ^ 0xFFFFFFFF
    return base64.b64encode(struct.pack("<8sQI", b"LABELONE", 1, checksum) + body).decode()


USES = {
    "mounted on /mnt": ("mkfs.ext4 -q /dev/vdb; mount /dev/vdb /mnt", "umount /mnt"),
    "used as swap": ("mkswap -q /dev/vdb; swapon /dev/vdb", "swapoff /dev/vdb"),
    "open in process": ("sleep 999 </dev/vdb >/dev/null 2>&1 & echo $! >/pid", "kill $(cat /pid)"),
    "mounted;": (
        "mkfs.ext4 -q /dev/vdb; unshare -m sh -ec "
        "'mount /dev/vdb /mnt; sleep 999 >/dev/null 2>&1 & echo $! >/pid'",
        "nsenter -t $(cat /pid) -m umount /mnt; kill $(cat /pid)",
    ),
    "a part of md0": (
        "modprobe md_mod; echo md0 >/sys/module/md_mod/parameters/new_array; cd /sys/block/md0/md; "
        "echo none >metadata_version; cat /sys/block/vdb/dev >new_dev",
        "echo clear >/sys/block/md0/md/array_state",
    ),
    "a part of LVM": (f"echo {lvm_label()} | base64 -d | dd of=/dev/vdb seek=1 conv=fsync", ":"),
}


@pytest.mark.parametrize(
    "use", [it if "/mnt" in it else pytest.param(it, marks=pytest.mark.slow) for it in USES]
)
def test_disk_in_use_is_not_written_even_if_forced(host, run, use):
    begin, end = USES[use]
    host.db.shell(begin)
    try:
        assert f"db/vdb is {use}" in run(ON_DB + WRITES, "--force", status=1)
    finally:
        host.db.shell(end)


@pytest.mark.slow
def test_shareable_disk_is_not_written_even_if_forced(host, run):
    file = host.home / "quorum.raw"
    file.write_bytes(bytes(MIB))
    os.chown(file, host.home.stat().st_uid, -1)
    options = ("--mode", "shareable", "--serial", "quorum-of-the-first-cluster")
    host.virsh("attach-disk", "db", file, "vdc", *options)
    try:
        wait_until(lambda: host.db.shell("ls /dev/vdc 2>/dev/null || true"), "vdc", 60)
        refusal = run(f'[fleet]\ndomains = "db/vdc"\n{WRITES}', "--force", status=1)
        assert "db/vdc may be shared" in refusal
    finally:
        host.virsh("detach-disk", "db", "vdc")
        wait_until(lambda: "quorum" not in host.db.domain.XMLDesc(), "the unplugging", 60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        ('domains = "bd"', "has no domain named bd; `virsh list`"),
        ('domains = "db/vdz"', "db has no disk vdz; it has vda (1 GiB, mounted on /), vdb (16 MiB"),
        ('domains = "db/vda"\n[limit]\nwhere = "target"\niops = 9', "not a disk of the target"),
    ],
    ids=["domain", "disk", "limit"],
)
def test_mistake_is_refused_with_its_cause(run, plan, cause):
    assert cause in run(f"[fleet]\n{plan}", status=1)


@pytest.mark.slow
def test_guest_without_fio_is_told_to_install_it(host, run):
    host.db.shell("mv /usr/bin/fio /usr/bin/away")
    try:
        assert "db has no fio" in run(ON_DB, status=1)
    finally:
        host.db.shell("mv /usr/bin/away /usr/bin/fio")


INTERRUPTED = f"""
{ON_BOTH}
[load]
runtime = "10m"
precondition = false
[[group]]
name = "test"
iops = 40
[[tenant]]
name = "guest"
limit = {{ iops = 20 }}
[[tenant]]
name = "target"
limit = {{ group = "test", min_iops = 10 }}
"""


@pytest.mark.parametrize(
    "victims",
    ["run", *(pytest.param(it, marks=pytest.mark.slow) for it in ("ctrl-c", "run and watchdog"))],
)
def test_interrupted_run_is_undone(host, penstock, penstock_command, tmp_path, victims):
    (plan := tmp_path / "plan.toml").write_text(INTERRUPTED)
    own_limits, records = host.limits(), host.folder.parent
    command = [penstock_command, "run", plan, "-o", tmp_path / "out"]

    def is_loading(guest):
        assert process.poll() is None
        # fio creates its report as it starts.
        return guest.shell("ls /run/penstock-*/report 2>/dev/null || true")

    with subprocess.Popen(command, env=os.environ | host.env, start_new_session=True) as process:
        try:
            wait_until(lambda: is_loading(host.db) and is_loading(host.web), "fio", 300)
            assert host.limits() != own_limits
            assert "riops=20" in host.db.shell("cat /sys/fs/cgroup/penstock-*/io.max")
            if victims == "ctrl-c":
                second = penstock("run", plan, "-o", tmp_path / "second", status=1, env=host.env)
                assert "another run is testing db" in second.stderr
                os.killpg(process.pid, signal.SIGINT)
                process.wait(300)
            if victims == "run and watchdog":
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
                os.kill(int(children), signal.SIGKILL)
        finally:
            process.kill()

    if victims == "run and watchdog":
        assert "left by a command that was killed" in penstock("fleet", "list").stderr
    wait_until(
        lambda: not any(records.glob(".domains-*")), "the undo", 120 if victims == "run" else 1
    )
    assert host.limits() == own_limits
