"""A latency promise and the histograms, as `limit`, `top`, `doctor` and Prometheus show them."""

import json
import re
import subprocess
from collections import Counter

import pytest

from penstock import doctor
from penstock.monitor import latency
from penstock.storage import disks, pools, qos, snapshots
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB

from ..framework.waiting import wait_until
from .test_health import QUIET, assert_alerts, scrape, series_of


@pytest.fixture
def client(state_dir):
    with running_target(state_dir) as running:
        yield running.client


def row_of(client, name):
    return qos.of_disks(client, [disks.find(client, name)])[0]


def test_promise_follows_its_disk_until_it_is_lifted(penstock, client, tmp_path):
    pools.create(client, "tank", tmp_path / "pool.raw", size_bytes=64 * MIB)
    for name in ("db", "neighbour"):
        disks.create_in_pool(client, name, "tank", 8 * MIB)
    assert re.search(
        r"db .* 1 ms +idle", penstock("limit", "set", "disk", "db", "--p99=1ms").stdout
    )
    assert [row["disk"] for row in qos.of_disks(client)] == ["db"]
    address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "0"}
    steps = {
        "snapshot": lambda: snapshots.take(client, "db", "a"),
        "grow": lambda: disks.resize(client, "db", 16 * MIB),
        "rollback": lambda: snapshots.roll_back(client, "db", "a"),
        "share": lambda: client.call("penstock_disk_share", name="db", listen_address=address),
        "another limit": lambda: qos.set_disk(client, disks.find(client, "db"), {"iops": 500}),
    }
    for name, step in steps.items():
        step()
        assert row_of(client, "db")["p99_us"] == 1000, name
    qos.set_disk(client, disks.find(client, "db"), {"p99_us": 2000})
    client.call("penstock_disk_unshare", name="db")
    assert row_of(client, "db")["p99_us"] == 2000
    snapshots.clone(client, "db@a", "copy")
    assert row_of(client, "copy")["promise"] is None

    penstock("limit", "set", "disk", "db", "--p99=none")
    assert [row_of(client, "db")[key] for key in ("promise", "iops")] == [None, 500]
    qos.set_disk(client, disks.find(client, "db"), {"p99_us": 2000})
    penstock("limit", "clear", "disk", "db")
    assert client.call("penstock_qos_get")["bdevs"] == []


@pytest.mark.parametrize("typed", ["1", "-1ms", "9us", "11s", "1.5us", "fast", ""])
def test_time_that_cannot_be_promised_is_refused(typed):
    with pytest.raises(ValueError, match=re.escape(repr(typed))):
        qos.parse_limit("p99", typed)


def test_only_a_disk_takes_a_promise(penstock, client):
    refused = penstock("limit", "set", "group", "gold", "--p99=1ms", status=1)
    assert "--p99 is not for a group" in refused.stderr


def test_promise_that_cannot_be_kept_is_reported_everywhere(penstock, client, tmp_path):
    address = {"trtype": "memory", "traddr": "latency_us=3000"}
    [bdev] = client.call("bdev_nvme_attach_controller", name="Slow", **address)
    disk = disks.create_on_bdev(client, "db", bdev)
    qos.set_disk(client, disk, {"p99_us": 1000})
    idle = scrape()

    def top():
        return penstock("top", "-d", "0.3").stdout

    load = [processes.find_own_program("penstock-perf"), "vhost", "-q", "2", "-t", "600"]
    with processes.background([*load, "--blk", disk.socket], tmp_path / "log"):
        wait_until(lambda: row_of(client, "db")["promise"]["requests"])
        shown, broken = penstock("limit", "show").stdout, scrape()
        [finding] = [it for it in doctor.examine_target(client) if it.name == "disk db"]
        screen = wait_until(lambda: "█" in (text := top()) and text)
        [seen] = wait_until(lambda: json.loads(penstock("top", "--json").stdout)["disks"])

    complaint = "misses its p99 of 1 ms: its drive is too slow"
    assert f"db {complaint}" in shown and "promise a longer time" in shown
    assert finding.status == "warn" and finding.detail.startswith(complaint)
    assert f"disk db {complaint}" in screen and re.search(r"p99 1 ms +unkeepable", screen)
    assert 3000 <= seen["latency_histogram"][0][0] <= seen["p50_us"] <= seen["p99_us"]

    series, labels = series_of(broken), f'bdev="{bdev}",direction="read",disk="db"'
    name = "penstock_disk_request_duration_seconds"
    within = [series[f'{name}_bucket{{{labels},le="{it}"}}'] for it in ("0.002", "16.384", "+Inf")]
    count = series[f"{name}_count{{{labels}}}"]
    assert count > 0 and within == [0, count, count]
    subprocess.run(["promtool", "check", "metrics"], input=broken.encode(), check=True)
    assert_alerts(tmp_path, idle, broken, {"PenstockPromiseBroken": ['disk="db"']})
    assert_alerts(tmp_path, broken, idle, QUIET)


def test_percentile_is_the_bound_of_its_bucket():
    histogram = latency.from_rpc([(125.0, 98), (1000.0, 1), (None, 1)])
    found = [latency.percentile_us(histogram, percent) for percent in (50, 98, 99, 100)]
    assert found == [125, 125, 1000, latency.LONGEST_US]
    assert latency.percentile_us(Counter(), 99) is None
