"""`penstock top` and the Prometheus metrics, on a real target under penstock-perf's load."""

import http.client
import json
import os
import pty
import re
import select
import socket
import subprocess
import sys
import termios
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from penstock.errors import PenstockError
from penstock.monitor import activity, metrics, readings, top
from penstock.monitor.readings import Traffic
from penstock.storage import disks, qos
from penstock.target import running_target
from penstock.util import processes
from penstock.vm import disk_owners

from ..framework.waiting import wait_until

PENSTOCK = Path(sys.executable).with_name("penstock")
HOSTILE = '[bold]"a\\\n\x1b[2J'


@pytest.fixture
def target(state_dir):
    """With the disks `held`, which is limited and in a group, and `idle`."""
    with running_target(state_dir) as running:
        for name in ("held", "idle"):
            disks.create(running.client, name, backend="null", size_bytes=1 << 20)
        qos.set_group(running.client, "gold", {"iops": 5000})
        held = disks.find(running.client, "held")
        qos.set_disk(running.client, held, {"iops": 200, "group": "gold"})
        yield running.client


@pytest.fixture
def loaded(target, tmp_path):
    perf = [processes.find_own_program("penstock-perf"), "vhost", "-q", "8", "-t", "600"]
    with processes.background(
        [*perf, "--blk", disks.find(target, "held").socket], tmp_path / "log"
    ):
        wait_until(lambda: readings.take(target).disks[0].read.ios > 50)
        yield target


def add_hostile_disk(target):
    target.call("bdev_null_create", name="odd", num_blocks=8, block_size=512)
    target.call("vhost_create_scsi_controller", ctrlr="scsi")
    unit = {"ctrlr": "scsi", "scsi_target_num": 0, "bdev_name": "odd", "label": HOSTILE}
    target.call("vhost_scsi_controller_add_target", **unit)


def series_of(text):
    return {
        (sample.name.removeprefix("penstock_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_top_shows_which_disk_a_limit_holds_back(penstock, loaded):
    def look():
        seen = json.loads(penstock("top", "--json", "-d", "0.3").stdout)
        return seen["disks"][0]["throttled_wait_us"] and seen["disks"][0]["read_iops"] and seen

    seen = wait_until(look)

    held, idle = seen["disks"]
    assert (held["connected"], held["limits"]["iops"], held["write_iops"]) == (True, 200, 0)
    assert held["throttled_percent"] > 0
    assert held["bytes_per_s"] == pytest.approx(4096 * held["read_iops"], rel=0.1)
    assert (idle["connected"], idle["read_iops"], idle["read_latency_us"]) == (False, 0, None)
    assert [(each["name"], each["iops"]) for each in seen["groups"]] == [
        ("gold", held["read_iops"])
    ]
    # The generator sets up a queue for each of a guest's two vCPUs.
    assert [reactor["queues"] for reactor in seen["reactors"]] == [2]


def test_rates_are_of_the_interval_and_a_restart_gives_none(target):
    old = readings.take(target)
    first = old.disks[0]
    limits = first.limits | {"throttled_ios": 100, "throttled_us": 5000}
    busy = replace(first, read=Traffic(400, 4000, 0.004), limits=limits)
    busy = replace(busy, disk=replace(first.disk, connected=True))
    new = replace(old, at_s=old.at_s + 2, disks=[busy])

    seen = activity.between(old, new, {"held": "web"})

    [disk] = seen.disks
    figures = disk.iops, disk.read_latency_us, disk.throttled_percent, disk.throttled_wait_us
    assert figures == pytest.approx((200, 10, 25, 50))
    assert [(vm.name, round(vm.bytes_per_s)) for vm in seen.vms] == [("web", 2000)]
    assert activity.between(old, replace(new, pid=1), {}) is None


def test_screen_fits_a_small_terminal_and_a_name_cannot_drive_it(target):
    add_hostile_disk(target)
    for index in range(30):
        disks.create(target, f"many-{index}", backend="null", size_bytes=1 << 20)
    seen = activity.between(readings.take(target), readings.take(target), {})
    console = Console(width=80, color_system=None)

    with console.capture() as captured:
        console.print(top.screen(seen, top.Order.NAME, 80, 24))

    lines = captured.get().splitlines()
    assert len(lines) == 24
    assert any(line.startswith(' [bold]"a\\??[2J') for line in lines)
    assert lines[-1].startswith("17 more disks")


def test_disk_of_a_users_domain_gets_its_name(target, tmp_path):
    disk = replace(disks.find(target, "held"), connected=True)
    (tmp_path / "node.xml").write_text(
        "<node><domain type='test'><name>web</name><memory>8192</memory><os><type>hvm</type></os>"
        "<devices><disk type='vhostuser'><driver name='qemu' type='raw'/>"
        f"<source type='unix' path='{disk.socket}'/><target dev='vda' bus='virtio'/>"
        "</disk></devices></domain></node>"
    )

    assert disk_owners.find(target.rpc_socket, [disk], f"test://{tmp_path}/node.xml") == {
        "held": "web"
    }


def test_live_screen_outlasts_its_target_and_gives_the_terminal_back(target):
    ours, theirs = pty.openpty()
    settings, shown = termios.tcgetattr(theirs), bytearray()

    def shows(text):
        if select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 1 << 16))
        return text in shown

    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "30"}
    with subprocess.Popen([PENSTOCK, "top"], stdin=theirs, stdout=theirs, env=env) as process:
        try:
            wait_until(lambda: shows(b"held"))
            target.stop()
            wait_until(lambda: shows(b"Still watching"))
            os.write(ours, b"q")
            wait_until(lambda: shows(b"\x1b[?1049l"))
            assert process.wait(120) == 0
        finally:
            process.kill()
    assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)


def test_exporter_serves_on_loopback_and_says_when_the_target_is_down(loaded, tmp_path):
    add_hostile_disk(loaded)
    log = tmp_path / "exporter.log"

    def reads():
        return next(it.read.ios for it in readings.take(loaded).disks if it.disk.name == "held")

    def scrape():
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("GET", "/metrics")
            return series_of(connection.getresponse().read().decode())

    with processes.background([PENSTOCK, "metrics", "--listen", "0"], log):
        port = int(wait_until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)/", log.read_text()))[1])
        before = reads()
        series = scrape()
        after = reads()
        loaded.stop()
        assert scrape() == {("up",): 0}

    assert series["up",] == 1
    assert before <= series["disk_requests_total", "disk-held", "held", "read"] <= after
    assert series["disk_throttled_seconds_total", "disk-held", "held"] > 0
    assert series["disk_limit_iops", "both", "disk-held", "held"] == 200
    assert series["group_limit_iops", "both", "gold"] == 5000
    assert series["disk_connected", HOSTILE, "odd"] == 0


def test_missing_target_and_busy_port_are_errors(penstock):
    assert "no target listens" in penstock("top", "--once", status=6).stderr
    down = penstock("metrics", status=6)
    assert "penstock_up 0" in down.stdout and "no target listens" in down.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        failed = penstock("metrics", "--listen", taken.getsockname()[1], status=1)
    assert "choose another --listen" in failed.stderr


def test_address_is_loopback_unless_it_names_a_host():
    texts = ("9000", ":9000", "0.0.0.0:80", "[::1]:80", "localhost")

    assert list(map(metrics.parse_address, texts)) == [
        ("127.0.0.1", 9000),
        ("127.0.0.1", 9000),
        ("0.0.0.0", 80),
        ("::1", 80),
        ("localhost", metrics.DEFAULT_PORT),
    ]
    for text in ("70000", "a:b", "::1", "http://localhost:1"):
        with pytest.raises(PenstockError, match="is not an address"):
            metrics.parse_address(text)
