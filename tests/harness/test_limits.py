"""`penstock limit` on a real target and the host's cgroups. Guests' limits are in tests/guests."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from penstock.fleets import limits
from penstock.storage import disks, pools, qos, snapshots
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm import guest_limits

from ..framework.commands import finish, paused
from ..framework.waiting import wait_until

# Far below what any disk here does without one, even on a busy host.
IOPS = 50


@pytest.fixture
def running(state_dir):
    with running_target(state_dir) as started:
        yield started


@pytest.fixture
def client(running):
    return running.client


@pytest.fixture
def tank(client, tmp_path):
    return pools.create(client, "tank", tmp_path / "pool.raw", size_bytes=128 * MIB)


def perf(client, name, *flags):
    """Returns once the target has seen it hang up, since a disk in use cannot be changed."""
    disk = disks.find(client, name)
    unit = f":{disk.scsi_target}" if disk.bus == "scsi" else ""
    command = [processes.find_own_program("penstock-perf"), "vhost", "--format", "json", "-q", "2"]
    command += ["-t", "0.3", f"--{disk.bus}", f"{disk.socket}{unit}", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    wait_until(lambda: not disks.find(client, name).connected)
    return done


def is_held(client, name):
    total = json.loads(perf(client, name).stdout)["total"]
    return total["ios"] <= IOPS * (total["seconds"] + 1)


def is_free(client, name):
    """A stall of the host can look like a limit, but not every time."""
    return any(not is_held(client, name) for _ in range(20))


def limits_of(client, name):
    [row] = qos.of_disks(client, [disks.find(client, name)])
    return {key: row[key] for key in qos.DISK_KEYS if row[key] and row[key] != 100}


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("iops", "10k", 10_000),
        ("iops", " 1.5K ", 1500),
        ("iops", "None", None),
        ("iops", "0k", None),
        ("bandwidth", "200MiB", 200 * MIB),
        ("bandwidth", "200 mb/s", 200 * MIB),
        ("burst", "1.5s", 1500),
        ("cpus", "0", [0]),
        ("cpus", "8, 0-2", [0, 1, 2, 8]),
        ("cpu_limit", "150%", 150),
    ],
)
def test_values_are_read_as_people_type_them(key, typed, value):
    assert qos.parse_limit(key, typed) == value


@pytest.mark.parametrize(
    ("key", "typed"),
    [
        ("iops", "-5"),
        ("iops", ""),
        ("burst", "2"),
        ("burst", "10us"),
        ("cpus", "3-1"),
        ("cpus", ""),
    ],
)
def test_value_that_could_be_misread_is_refused_with_an_example(key, typed):
    with pytest.raises(ValueError, match="write it like"):
        qos.parse_limit(key, typed)


def test_direction_with_its_own_rate_keeps_it_in_a_guest():
    rates = limits.by_direction({"iops": 100, "write_iops": None, "read_bandwidth": 5})
    assert rates == {"read_iops": 100, "write_iops": None, "read_bandwidth": 5}


@pytest.mark.parametrize(
    "output",
    [
        "io.max: 8:160 rbps=1 wbps=2 riops=3 wiops=4\n\t8:16 rbps=max wbps=9 riops=7 wiops=max\n\n",
        "blkio.throttle.read_iops_device: 8:160 3\n\t8:16 7\nblkio.throttle.write_iops_device: \n"
        "blkio.throttle.read_bps_device: 8:160 1\nblkio.throttle.write_bps_device: 8:16 9\n\n",
    ],
)
def test_only_the_disks_own_limits_are_read_from_a_cgroup(output):
    assert guest_limits.parse(output, "8:16") == guest_limits.Rates(read_iops=7, write_bandwidth=9)


def test_set_changes_only_what_it_names_and_clear_lifts_all(penstock, client):
    disks.create(client, "db", backend="null", size_bytes=MIB)
    printed = penstock("limit", "set", "disk", "db", "--iops=10k", "--read-bandwidth=200MiB").stdout
    assert "10,000" in printed and "200 MiB/s" in printed
    penstock("limit", "set", "disk", "db", "--read-bandwidth=none", "--burst=2s")
    [shown] = json.loads(penstock("limit", "show", "--json").stdout)["disks"]
    assert shown["disk"] == "db"
    assert (shown["iops"], shown["read_bandwidth"], shown["burst_ms"]) == (10_000, None, 2000)
    penstock("limit", "clear", "disk", "db")
    assert client.call("penstock_qos_get")["bdevs"] == []


@pytest.mark.parametrize(
    ("arguments", "message", "status"),
    [
        ("set disk plain", "say which limit to set; a disk takes --iops", 1),
        ("set disk plain typo --iops 5", "there is no disk named typo", 4),
        ("set disk plain --iops 5 --bandwidth fast", "--bandwidth: 'fast' is not a bandwidth", 1),
        ("set disk plain --iops 5 --group gold", "gold", 4),
        ("set vm lab-0 --burst 1s", "--burst is not for a guest; add --where target", 1),
        ("clear group gold", "there is no group named gold", 4),
    ],
)
def test_mistake_is_named_and_changes_nothing(
    penstock, unchanged_target, arguments, message, status
):
    assert message in penstock("limit", *arguments.split(), status=status).stderr


def test_what_libvirt_rejects_on_a_vhost_user_disk_is_set_in_the_target(penstock, client):
    flags = "--backend null --size 1M --serial WD-42 --readonly --block-size 4096"
    penstock("disk", "create", "db", *flags.split())
    assert disks.find(client, "db").serial == "WD-42"
    assert perf(client, "db", "-w", "randwrite").returncode == 1
    assert "4096" in perf(client, "db", "-o", "512").stderr
    assert is_free(client, "db")
    penstock("limit", "set", "disk", "db", "--iops", IOPS)
    assert is_held(client, "db")


def test_load_without_direct_io_is_refused_as_a_test_of_a_limit(penstock, tmp_path):
    (tmp_path / "job.fio").write_text("[job]\nrw=randread\nioengine=libaio\n")
    for load in ("direct = false", 'job_file = "job.fio"'):
        (tmp_path / "plan.toml").write_text(f"[limit]\niops = 100\n[load]\n{load}\n")
        refused = penstock("run", "plan.toml", "--check", status=1)
        assert "page cache would hide the limit" in refused.stderr


def test_limit_follows_its_disk(client, tank):
    disks.create_in_pool(client, "db", "tank", 16 * MIB, bus="scsi")
    client.call("vhost_create_scsi_controller", ctrlr="other")
    qos.set_group(client, "gold", {"iops": 100_000})
    wanted = {"iops": IOPS, "group": "gold", "min_iops": 10, "weight": 300}
    qos.set_disk(client, disks.find(client, "db"), wanted)
    steps = {
        "snapshot": lambda: snapshots.take(client, "db", "a"),
        "grow": lambda: disks.resize(client, "db", 32 * MIB),
        "rollback": lambda: snapshots.roll_back(client, "db", "a"),
        "shrink": lambda: disks.resize(client, "db", 8 * MIB, shrink=True),
        "delete the snapshot": lambda: snapshots.delete(client, "db@a"),
        "move": lambda: disks.move(client, disks.find(client, "db"), "other"),
    }
    for name, step in steps.items():
        step()
        assert limits_of(client, "db") == wanted, name
        assert is_held(client, "db"), name
    disks.delete(client, "db")
    disks.create_in_pool(client, "db", "tank", 16 * MIB)
    assert limits_of(client, "db") == {}
    assert qos.of_groups(client)[0]["disks"] == []


def test_pools_limit_takes_in_later_disks_and_goes_without_their_own(penstock, client, tank):
    disks.create_in_pool(client, "first", "tank", 16 * MIB)
    disks.create(client, "outside", backend="null", size_bytes=MIB)
    penstock("limit", "set", "pool", "tank", "--iops", IOPS)
    snapshots.take(client, "first", "a")
    snapshots.clone(client, "first@a", "copy")
    disks.create_in_pool(client, "later", "tank", 16 * MIB)
    assert qos.of_groups(client)[0]["disks"] == ["copy", "first", "later"]
    assert is_held(client, "copy")
    for name in ("first", "later"):
        qos.set_disk(client, disks.find(client, name), {"write_iops": 7, "weight": 5})
    qos.clear_disk(client, disks.find(client, "later"))
    assert limits_of(client, "later") == {}
    assert is_held(client, "later")
    penstock("limit", "clear", "pool", "tank")
    assert qos.of_groups(client) == []
    assert limits_of(client, "first") == {"write_iops": 7}
    assert is_free(client, "copy")


@pytest.mark.parametrize("pool_first", [True, False])
def test_disk_in_a_group_is_still_held_to_its_pools_limit(penstock, client, tank, pool_first):
    disks.create_in_pool(client, "db", "tank", 16 * MIB)
    qos.set_group(client, "gold", {"iops": 100_000})
    steps = [("pool", "tank", "--iops", IOPS), ("disk", "db", "--group", "gold")]
    for step in steps if pool_first else reversed(steps):
        penstock("limit", "set", *step)

    assert is_held(client, "db")
    shown = {each["group"]: each["disks"] for each in qos.of_groups(client)}
    assert shown == {"gold": ["db"], "pool:tank": ["db"]}


def test_limit_that_is_cleared_before_it_is_read_back_was_still_set(client, tank, tmp_path):
    def reads_back(method):
        return method == "penstock_qos_get"

    command = ["limit", "set", "pool", "tank", "--iops", IOPS]
    with paused(client, *command, cwd=tmp_path, before=reads_back) as (process, resume):
        qos.delete_group(client, "pool:tank")
        resume()
        status, printed = finish(process)

    assert status == 0 and "The change was made" in printed


def test_renamed_pool_keeps_its_limit_for_old_and_new_disks(penstock, client, tank):
    disks.create_in_pool(client, "old", "tank", 16 * MIB)
    qos.set_pool(client, "tank", {"iops": IOPS})

    client.call("bdev_lvol_rename_lvstore", old_name="tank", new_name="vat")
    penstock("disk", "create", "new", "--pool", "vat", "--size", "16M")

    assert is_held(client, "old") and is_held(client, "new")
    [shown] = json.loads(penstock("limit", "show", "pool", "vat", "--json").stdout)["groups"]
    assert (shown["group"], shown["iops"], shown["disks"]) == ("pool:vat", IOPS, ["new", "old"])


@pytest.mark.root
def test_target_is_confined_on_the_host_and_put_back(penstock, running):
    groups = Path(f"/proc/{running.pid}/cgroup")
    before, core = groups.read_text(), max(os.sched_getaffinity(0))
    try:
        penstock("limit", "set", "host", "--cpus", core, "--cpu-limit", "50%")
        assert os.sched_getaffinity(running.pid) == {core}
        assert groups.read_text() != before
        penstock("limit", "set", "host", "--cpus", "none")
        [shown] = json.loads(penstock("limit", "show", "host", "--json").stdout)["host"]
        assert (shown["pids"], shown["cpus"], shown["cpu_percent"]) == ([running.pid], None, 50)
    finally:
        penstock("limit", "clear", "host")
    assert groups.read_text() == before
