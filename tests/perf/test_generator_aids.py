"""What the benchmark needs of the generator: pacing, idle devices, the responder and memcpy."""

import json
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from penstock.target import running_target
from penstock.util import processes

from ..framework.waiting import wait_until

PERF = "penstock-perf"


@pytest.fixture
def target(folder):
    """A daemon with the blk sockets `a` and `b`."""
    with running_target(folder) as running:
        for name in "ab":
            running.client.call("bdev_null_create", name=name, num_blocks=2048, block_size=512)
            running.client.call("vhost_create_blk_controller", ctrlr=name, dev_name=name)
        yield running


@pytest.fixture
def responder(folder):
    blk, scsi = folder / "blk", folder / "scsi"
    command = [processes.find_own_program(PERF), "respond", "--blk", blk, "--scsi", scsi]
    with processes.background(command, folder / "log"):
        wait_until(lambda: processes.accepts_connections(scsi))
        yield ["--blk", blk, "--scsi", scsi]
    assert not blk.exists()


def reads(target):
    return [bdev["num_read_ops"] for bdev in target.client.call("bdev_get_iostat")["bdevs"]]


def test_batches_are_exact_and_an_idle_device_gets_none(target, perf):
    sockets = ["--blk", target.socket_dir / "a", target.socket_dir / "b"]
    before = reads(target)
    done = perf.finish(
        perf.start(*sockets, "--idle", 1, "--batches", 5, "-t", 600, "--format", "json")
    )
    assert [device["ios"] for device in json.loads(done.stdout)["devices"]] == [5 * 32]
    assert reads(target) == [before[0] + 5 * 32, before[1]]


def test_rate_is_for_the_whole_device(target, perf):
    total = perf.report("--blk", target.socket_dir / "a", "--rate", 200, "--queues", 2)["total"]
    # The first turn may be due well before the clock starts, on a busy host.
    assert total["ios"] <= 200 * total["seconds"] + 64
    assert reads(target)[0] > 0


def test_each_interval_gets_a_rate(target, perf):
    done = perf.run("--blk", target.socket_dir / "a", "--interval", 0.05, "--format", "json")
    assert len(json.loads(done.stdout)["devices"][0]["interval_iops"]) == 4


def test_paced_device_keeps_to_its_rate_beside_a_flood(target, perf):
    sockets = ["--blk", target.socket_dir / "a", target.socket_dir / "b"]
    paced, flood = perf.report(*sockets, "--rate", 100, "--paced", 1, least=4)["devices"]
    assert paced["ios"] <= 100 * paced["seconds"] + 32 < flood["ios"]


def test_starting_paced_requests_counts_as_busy_before_any_completes(target, perf):
    call = target.client.call
    call("bdev_null_create", name="c", num_blocks=2048, block_size=512)
    latencies = {f"{x}_{op}_latency": 400_000 for x in ("avg", "p99") for op in ("read", "write")}
    call("bdev_delay_create", name="slow", base_bdev_name="c", **latencies)
    call("vhost_create_blk_controller", ctrlr="slow", dev_name="slow")
    flags = ["--rate", 1000, "-t", 0.3, "--format", "json"]
    done = perf.finish(perf.start("--blk", target.socket_dir / "slow", *flags))
    assert json.loads(done.stdout)["busy_percent"] > 0


@pytest.mark.parametrize(("flags", "queues"), [([], 2), (["--vcpus", 5], 5), (["--queues", 3], 3)])
def test_each_vcpu_has_a_queue(target, perf, flags, queues):
    run = perf.start("--blk", target.socket_dir / "a", *flags, "--announce", "--rate", 1, "-t", 600)
    assert run.stderr.readline() == "connected\n"
    (session,) = target.client.controllers()["a"]["sessions"]
    assert session["max_queues"] == queues


def test_target_maps_the_inflight_region_that_it_is_handed(target, perf):
    perf.start("--blk", target.socket_dir / "a", "--rate", 100, "-t", 600)
    before = reads(target)[0]
    wait_until(lambda: reads(target)[0] > before)
    assert "penstock-inflight" in Path(f"/proc/{target.pid}/maps").read_text()


@pytest.mark.parametrize(
    "flags",
    [["--poll"], ["-w", "randrw", "-o", "128k"], ["-w", "write", "--flush", "--no-event-idx"]],
)
def test_responder_answers_blk_and_scsi_again_and_again(responder, perf, flags):
    for _ in range(2):
        done = perf.finish(perf.start(*responder, *flags, "--batches", 9, "--format", "json"))
        assert (done.returncode, done.stderr) == (0, "")
        assert [device["ios"] for device in json.loads(done.stdout)["devices"]] == [9 * 32] * 2


def test_responder_outlives_a_bad_message_and_has_no_inflight_region(responder, perf):
    with socket.socket(socket.AF_UNIX) as peer:
        peer.connect(str(responder[1]))
        peer.sendall(struct.pack("III", 1, 1, 1 << 20))
        assert peer.recv(1) == b""
    assert "leave out --inflight" in perf.run(*responder, "--inflight").stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--idle", 1], "no device to load"), (["--rate", 5, "-w", "verify"], "its own pace")],
)
def test_contradictory_flags_are_refused(perf, flags, message):
    done = perf.run("--blk", "absent", *flags)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.parametrize("disk", [["--size-mib", "1"], ["--bounce", "-o", "130k"]])
def test_memcpy_gives_each_disk_its_turn(disk):
    command = [processes.find_own_program(PERF), "memcpy", "--devices", "2", *disk]
    command += ["-w", "randwrite", "-t", "0.05", "--format", "json"]
    first, second = json.loads(subprocess.check_output(command))["devices"]
    assert first["writes"] == first["ios"] == second["ios"] > 0
