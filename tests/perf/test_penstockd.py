"""`penstock-perf vhost` against penstockd, which adds scsi to what the other tests cover."""

import json

import pytest

from penstock.target import running_target


@pytest.fixture
def target(folder):
    with running_target(folder, memory_mib=256, extra_args=["-u"]) as running:
        yield running


def serve_blk(target, bdev, **options):
    target.client.call("vhost_create_blk_controller", ctrlr="blk", dev_name=bdev, **options)
    return target.socket_dir / "blk"


def serve_scsi(target, bdev, number=0, **options):
    call = target.client.call
    call("vhost_create_scsi_controller", ctrlr="scsi", **options)
    call("vhost_scsi_controller_add_target", ctrlr="scsi", scsi_target_num=number, bdev_name=bdev)
    return f"{target.socket_dir / 'scsi'}:{number}"


@pytest.mark.parametrize("block_bytes", [512, 4096])
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--poll",
        "--no-event-idx",
        "--no-indirect",
        "--no-inflight",
        "--queues 4",
        "-q 1",
        "-q 4 -o 1m",
    ],
)
def test_verify_passes_over_blk_and_scsi_at_once(perf, target, block_bytes, flags):
    call = target.client.call
    call("bdev_malloc_create", name="M", block_size=block_bytes, num_blocks=2**24 // block_bytes)
    first, second = call("bdev_split_create", base_bdev="M", split_count=2)
    sockets = ["--blk", serve_blk(target, first), "--scsi", serve_scsi(target, second, 3)]
    devices = perf.report(*sockets, "-w", "verify", *flags.split())["devices"]
    assert [(d["protocol"], d["ios"] > 0) for d in devices] == [("blk", True), ("scsi", True)]


@pytest.mark.parametrize(
    "flags", ["", "--poll -q 128", "--no-event-idx -q 1", "--no-indirect -o 8k --flush"]
)
def test_verify_passes_on_packed_rings(perf, target, flags):
    call = target.client.call
    call("bdev_malloc_create", name="M", block_size=512, num_blocks=2**15)
    first, second = call("bdev_split_create", base_bdev="M", split_count=2)
    sockets = ["--blk", serve_blk(target, first, packed_ring=True)]
    sockets += ["--scsi", serve_scsi(target, second, packed_ring=True)]
    devices = perf.report(*sockets, "--packed", "-w", "verify", *flags.split())["devices"]
    assert [device["ios"] > 0 for device in devices] == [True, True]


def test_packed_rings_that_are_not_offered_are_named(perf, target):
    target.client.call("bdev_null_create", name="N", block_size=512, num_blocks=1 << 20)
    done = perf.run("--blk", serve_blk(target, "N"), "--packed")
    assert done.returncode == 1
    assert "make the controller with packed_ring" in done.stderr


def test_generator_and_target_count_the_same_reads(perf, target):
    target.client.call("bdev_null_create", name="N", block_size=512, num_blocks=1 << 20)
    done = perf.run("--blk", serve_blk(target, "N"), "-q", 8, "--format", "json")
    assert (done.returncode, done.stderr) == (0, "")
    counted = json.loads(done.stdout)["total"]["reads"]
    served = target.client.call("bdev_get_iostat", name="N")["bdevs"][0]["num_read_ops"]
    # The requests in flight when the time is up are served but not measured.
    assert served == counted + 8


@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_each_write_is_followed_by_one_flush(perf, target, bus):
    call = target.client.call
    call("bdev_malloc_create", name="M", block_size=512, num_blocks=2**15)
    call("bdev_error_create", base_name="M")
    address = {"blk": serve_blk, "scsi": serve_scsi}[bus](target, "EE_M")
    call("bdev_error_inject_error", name="EE_M", io_type="flush", error_type="failure", num=1000)
    flags = ["-w", "write", "--flush", "-q", 4, "--batches", 3, "-t", 600, "--format", "json"]
    total = json.loads(perf.finish(perf.start(f"--{bus}", address, *flags)).stdout)["total"]
    assert (total["ios"], total["writes"], total["errors"]) == (12, 12, 12)
    assert call("bdev_get_iostat", name="M")["bdevs"][0]["num_write_ops"] == 12


def test_scsi_reaches_blocks_beyond_32_bits(perf, target):
    target.client.call("bdev_null_create", name="N", block_size=512, num_blocks=1 << 36)
    total = perf.report("--scsi", serve_scsi(target, "N"), "-w", "randrw", least=64)["total"]
    assert total["reads"] > 0
    assert total["writes"] > 0


def test_verify_over_scsi_fails_on_a_null_bdev(perf, target):
    target.client.call("bdev_null_create", name="N", block_size=512, num_blocks=1 << 20)
    address = serve_scsi(target, "N")
    done = perf.run("--scsi", address, "-w", "verify")
    assert done.returncode == 1
    assert f"{address}: verify failed at block" in done.stderr


def test_absent_scsi_target_is_named(perf, target):
    target.client.call("vhost_create_scsi_controller", ctrlr="empty")
    done = perf.run("--scsi", f"{target.socket_dir / 'empty'}:5")
    assert done.returncode == 1
    assert "empty:5: READ CAPACITY (16): the controller has no such target" in done.stderr
