"""What `top`, `doctor`, the metrics and the alert rules say of a target that is in trouble."""

import json
import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import prometheus_client
import yaml

from penstock import doctor
from penstock.errors import PenstockError
from penstock.monitor import metrics
from penstock.storage import disks, pools, qos
from penstock.target import Target, running_target
from penstock.util import processes
from penstock.util.units import MIB

from ..framework.waiting import wait_until

RULES = Path(__file__).parents[2] / "appliance/prometheus/penstock-alerts.yml"
QUIET = {}


def our_target():
    return Target(Path(os.environ["PENSTOCK_RPC_SOCKET"]))


def scrape():
    """What `penstock metrics` prints, without the time that a command takes to start."""
    return prometheus_client.generate_latest(metrics.registry(our_target())).decode()


def findings():
    return {check.name: check for check in doctor.examine_target(our_target())}


def series_of(text):
    """Values by series, each written as in `penstock_up{label="value"}`."""
    rows = (row.rpartition(" ") for row in text.splitlines() if not row.startswith("#"))
    return {series: float(value) for series, _, value in rows}


def assert_alerts(folder, earlier, now, firing):
    """Have promtool play one scrape for two minutes, then another for six.

    `firing` has the alerts that must then fire, each with the text that its labels must have.
    """
    old, new = series_of(earlier), series_of(now)
    inputs = [
        {"series": each, "values": " ".join([str(old.get(each, "_"))] * 2 + [str(new[each])] * 7)}
        for each in new
    ]
    expected = [
        {"labels": f'{{alertname="{name}"{labels and ","}{labels}}}', "value": 1}
        for name, each in firing.items()
        for labels in each
    ]
    query = 'count by (alertname, pool, disk, drive) (ALERTS{alertstate="firing"})'
    test = {"expr": query, "eval_time": "8m", "exp_samples": expected}
    suite = {"interval": "1m", "input_series": inputs, "promql_expr_test": [test]}
    (folder / "test.yml").write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [suite]}))
    done = subprocess.run(["promtool", "test", "rules", folder / "test.yml"], capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def write(socket, mib):
    perf = processes.find_own_program("penstock-perf")
    load = ["-w", "write", "-o", "1m", "-q", "1", "--batches", str(mib), "-t", "600"]
    return [perf, "vhost", "--blk", socket, *load, "--timeout", "600"]


def test_pool_whose_device_is_missing_is_shown_as_down_until_it_returns(
    penstock, state_dir, tmp_path
):
    file, away = tmp_path / "pool.raw", tmp_path / "away.raw"
    keep = ["--state-dir", str(state_dir / "state")]
    with running_target(state_dir, extra_args=keep):
        pools.create(our_target(), "tank", file, size_bytes=64 * MIB)
        disks.create_in_pool(our_target(), "db", "tank", 8 * MIB)
    file.rename(away)

    with running_target(state_dir, extra_args=keep):
        down, screen = scrape(), penstock("top", "-d", "0.1").stdout

        assert 'penstock_pool_up{pool="tank"} 0' in down
        assert re.search(r'penstock_disk_up\{.*disk="db"\} 0', down)
        assert re.search(r"penstock_pool_problem_info\{.*pool\.raw", down)
        assert "penstock_pool_used_bytes" not in down
        assert re.search(r"pool tank is down: .*pool\.raw", screen) and "disk db is down" in screen
        checks = {
            it["name"]: it for it in json.loads(penstock("doctor", "--json", status=1).stdout)
        }
        assert checks["pool tank"]["status"] == checks["disk db"]["status"] == "fail"
        assert "pool.raw" in checks["pool tank"]["detail"]

        away.rename(file)
        wait_until(lambda: "_problem_info" not in scrape())
        back = penstock("metrics").stdout
        assert findings()["pool tank"].status == "ok"

    firing = {
        "PenstockPoolDown": ['pool="tank"'],
        "PenstockDiskDown": ['disk="db"'],
        "PenstockCallsPending": [""],
    }
    assert_alerts(tmp_path, back, down, firing)
    assert_alerts(tmp_path, down, back, QUIET)
    gone = scrape()
    assert_alerts(tmp_path, back, gone, {"PenstockTargetDown": [""]})


def test_thin_pool_is_announced_as_it_fills(penstock, state_dir, tmp_path):
    with running_target(state_dir) as running:
        call, socket = running.client.call, running.socket_dir / "db"
        pools.create(running.client, "tank", tmp_path / "pool.raw", size_bytes=32 * MIB)
        disks.create_in_pool(running.client, "db", "tank", 64 * MIB)
        qos.set_pool(running.client, "tank", {"iops": 9000})
        empty = scrape()
        size_mib = int(series_of(empty)['penstock_pool_size_bytes{pool="tank"}']) >> 20
        assert series_of(empty)['penstock_pool_limit_iops{direction="both",pool="tank"}'] == 9000
        domain = {"name": "web", "uuid": "6695eb01-f6a4-8304-79aa-97f2502e193f", "uri": "test:///"}
        call("penstock_disk_set_domain", name="db", domain=domain)
        checks = findings()
        assert checks["pool tank"].detail.endswith("80%, critical at 95%; limited to 9,000")
        assert checks["disk db"].detail.startswith("0 B of 64 MiB used; VM web")

        used_mib = size_mib * 9 // 10
        subprocess.run(write(socket, used_mib), check=True, capture_output=True)
        low = scrape()
        used = [value for name, value in series_of(low).items() if "disk_used_bytes" in name]
        assert used == [used_mib * MIB]
        assert findings()["pool tank"].status == "warn"

        with processes.background(write(socket, 64), tmp_path / "log", grace_s=0):
            wait_until(lambda: call("penstock_pool_list")[0]["waiting_writes"])
            full, screen = scrape(), penstock("top", "-d", "0.1").stdout
            assert "1 write waiting" in findings()["pool tank"].detail
            call("penstock_pool_set", name="tank", full_wait_s=0)
            wait_until(lambda: call("penstock_pool_list")[0]["failed_writes"] > 1)
        failed = scrape()

    assert re.search(r"tank +full .*\(100%\) +80%/95% +1 +9,000", screen)
    assert re.search(rf"db +web +{size_mib} MiB +(zero-copy|copied)", screen)
    assert re.search(r'penstock_disk_info\{.*data_path="(zero-copy|copied)".*vm="web"', full)
    subprocess.run(["promtool", "check", "metrics"], input=full.encode(), check=True)
    tank = ['pool="tank"']
    assert_alerts(tmp_path, empty, empty, QUIET)
    assert_alerts(tmp_path, empty, low, {"PenstockPoolSpaceLow": tank})
    critical = {"PenstockPoolSpaceCritical": tank}
    assert_alerts(tmp_path, low, full, critical | {"PenstockWritesWaiting": tank})
    lost = {"PenstockWritesFailed": tank, "PenstockDiskErrors": ['disk="db"']}
    assert_alerts(tmp_path, full, failed, critical | lost)


def test_clean_up_that_fails_is_shown_with_its_reason(state_dir, tmp_path):
    with running_target(state_dir) as running:
        target = running.client
        target.call("bdev_malloc_create", name="drive", num_blocks=65536, block_size=512)
        target.call("bdev_error_create", base_name="drive")
        pools.create_on_bdev(target, "tank", "EE_drive")
        disks.create_in_pool(target, "db", "tank", 8 * MIB)
        well = scrape()
        fault = {"io_type": "write", "error_type": "failure", "num": 1_000_000}
        target.call("bdev_error_inject_error", name="EE_drive", **fault)
        with suppress(PenstockError):
            disks.delete(target, "db")

        ill, checks = scrape(), findings()

    assert re.search(r'penstock_cleanup_problem_info\{.*reason="[^"]', ill)
    assert checks["clean-up"].status == "warn" and "has failed: " in checks["clean-up"].detail
    # Only this series is added, because the same fault may also make the pool fail.
    rows = [row for row in ill.splitlines() if row.startswith("penstock_cleanup")]
    assert_alerts(tmp_path, well, well + rows[0], {"PenstockCleanupFailed": ['disk="db"']})


def test_drives_wear_heat_errors_and_namespaces_are_announced(state_dir, tmp_path):
    def status_after(fault, words):
        call("penstock_nvme_inject", name="D", fault=fault)
        subprocess.run(read, capture_output=True)
        checks = wait_until(
            lambda: [it for it in doctor.examine_target(our_target()) if words in it.detail]
        )
        return [(check.name, check.status) for check in checks]

    with running_target(state_dir) as running:
        call, perf = running.client.call, processes.find_own_program("penstock-perf")
        call("bdev_nvme_attach_controller", name="D", trtype="memory", traddr="size_mib=8")
        call("vhost_create_blk_controller", ctrlr="db", dev_name="Dn1")
        read = [perf, "vhost", "--blk", running.socket_dir / "db", "-q", "1", "--batches", "1"]
        wait_until(lambda: "% worn" in findings()["drive D"].detail)
        well = scrape()
        assert findings()["drive D"].status == "ok"

        assert status_after("overheat", "at 85 °C") == [("drive D", "warn")]
        assert status_after("wear_out", "short of spare blocks") == [("drive D", "fail")]
        assert status_after("media_error", "1 media error") == [("drive D", "warn")]
        assert status_after("grow", "namespace 1 was grown") == [("drive D", "warn")]
        ill = scrape()
        assert status_after("remove", "has failed or was removed") == [("drive D", "fail")]
        gone = scrape()

    figures = series_of(ill)
    assert figures['penstock_drive_temperature_celsius{drive="D"}'] == 85
    assert figures['penstock_drive_wear_ratio{drive="D"}'] == 1
    assert figures['penstock_drive_spare_ratio{drive="D"}'] == 0.05
    subprocess.run(["promtool", "check", "metrics"], input=ill.encode(), check=True)

    def of_drives(text, prefix="penstock_drive"):
        return "\n".join(row for row in text.splitlines() if row.startswith(prefix))

    names = "DriveTemperature", "DriveFailing", "DriveWorn", "DriveMediaErrors", "NamespaceChanged"
    assert_alerts(tmp_path, well, well, QUIET)
    assert_alerts(tmp_path, well, of_drives(ill), {f"Penstock{it}": ['drive="D"'] for it in names})
    down = of_drives(gone, "penstock_drive_up")
    assert_alerts(tmp_path, well, down, {"PenstockDriveDown": ['drive="D"']})
