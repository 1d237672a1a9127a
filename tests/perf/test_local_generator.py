"""`penstock-perf bdev` and `penstock-perf nvme`, which drive devices in their own process."""

import json
import os

import pytest

MIB = 1 << 20
CORES = json.dumps(sorted(os.sched_getaffinity(0))[:2])


def names(report):
    return [device["name"] for device in report["devices"]]


def test_verify_passes_on_every_free_bdev_with_several_queues_and_cores(perf_bdev, bdevs):
    flags = ["-w", "verify", "-o", "16k", "-q", 4, "--queues", 2, "-m", CORES]
    report = perf_bdev.report("--json", bdevs.config, *flags)
    assert names(report) == ["ram", "file", "basep0", "basep1", "pool/volume", "driven1"]
    assert bdevs.image.read_bytes().startswith(b"PENSTOCK")


@pytest.mark.parametrize("workload", ["read", "randread", "write", "randwrite", "rw", "randrw"])
def test_workload_reads_and_writes_as_it_says(perf_bdev, bdevs, workload):
    flags = ["--json", bdevs.config, "-T", "ram", "-w", workload]
    total = perf_bdev.report(*flags, least=64)["total"]
    assert (total["reads"] > 0, total["writes"] > 0) == (
        "write" not in workload,
        "read" not in workload,
    )


def test_histogram_holds_every_request_and_cpu_time_is_reported(perf_bdev, bdevs):
    flags = ["--json", bdevs.config, "-T", "ram", "basep0", "--histogram"]
    report = perf_bdev.report(*flags)
    for figures in (report["total"], *report["devices"]):
        assert sum(bucket["ios"] for bucket in figures["histogram"]) == figures["ios"] > 0
        assert figures["histogram"][-1]["up_to_us"] >= figures["latency_us"]["max"]
    assert min(report["cpu_ns"].values()) > 0
    table = perf_bdev.run(*flags).stdout
    assert "ns to submit" in table
    assert table.endswith("100.0000%\n")


def test_verify_fails_on_a_device_that_keeps_nothing(perf_bdev, bdevs):
    bdevs.add("bdev_null_create", name="void", block_size=512, num_blocks=8192)
    done = perf_bdev.finish(perf_bdev.start("--json", bdevs.config, "-w", "verify", "-t", 500))
    assert done.returncode == 1
    assert "void: verify failed at block" in done.stderr


def test_failed_requests_are_counted_and_explained(perf_bdev, bdevs):
    bdevs.add(
        "bdev_lvol_create", lvs_name="pool", lvol_name="big", size_in_mib=64, thin_provision=True
    )
    done = perf_bdev.run("--json", bdevs.config, "-T", "pool/big", "-w", "write", "-o", "1m")
    assert done.returncode == 1
    assert "failed: no space is left" in done.stderr


def test_stalled_device_ends_the_run(perf_bdev, bdevs):
    latencies = {f"{x}_{op}_latency": 10**9 for x in ("avg", "p99") for op in ("read", "write")}
    bdevs.add("bdev_delay_create", name="slow", base_bdev_name="ram", **latencies)
    done = perf_bdev.run("--json", bdevs.config, "-T", "slow", "--timeout", 0.1)
    assert done.returncode == 1
    assert "slow: no request has completed within --timeout" in done.stderr


def test_known_data_is_overwritten_only_by_force(perf_bdev, bdevs):
    before = b"XFSB".ljust(4 * MIB, b"x")
    bdevs.image.write_bytes(before)
    flags = ["--json", bdevs.config, "-T", "file"]
    done = perf_bdev.run(*flags, "-w", "randrw", "-M", 99)
    assert done.returncode == 1
    assert "file holds an XFS file system" in done.stderr
    perf_bdev.report(*flags, "-w", "read")
    assert bdevs.image.read_bytes() == before
    perf_bdev.report(*flags, "-w", "verify", "--force")
    assert bdevs.image.read_bytes().startswith(b"PENSTOCK")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-T", "rom"], 'there is no bdev "rom"'),
        (["-T", "ram", "ram"], "ram is given twice"),
        (["-T", "store", "-w", "write", "--force"], "store is claimed by"),
        (["-o", 512], "ram: its blocks have 4096 bytes"),
        (["-o", "8m"], "ram: it has only 4194304 bytes"),
        (["-w", "verify", "-o", "1m"], "ram: verify needs room for 32 requests"),
    ],
)
def test_load_that_does_not_fit_is_refused(perf_bdev, bdevs, flags, message):
    done = perf_bdev.run("--json", bdevs.config, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


def memory(shape):
    return f"trtype:memory traddr:size_mib=8,{shape}"


def test_bare_driver_verifies_several_drives_and_namespaces_beyond_mdts(perf_nvme):
    drives = [memory("namespaces=2,mdts_kib=16"), memory("block=4096,sgl=off")]
    flags = ["-w", "verify", "-o", "64k", "-q", 4, "--queues", 2, "-m", CORES]
    report = perf_nvme.report("-r", *drives, *flags)
    assert names(report) == ["Nvme0n1", "Nvme0n2", "Nvme1n1"]
    assert {device["protocol"] for device in report["devices"]} == {"nvme"}


def test_bare_driver_serves_a_queue_deeper_than_the_drives(perf_nvme):
    flags = ["-q", 5000, "-o", 512, "-w", "randrw"]
    report = perf_nvme.report("-r", memory("data=off"), *flags, least=64)
    assert min(report["total"]["reads"], report["total"]["writes"]) > 0


def test_bare_verify_fails_on_a_drive_that_keeps_nothing(perf_nvme):
    done = perf_nvme.run("-r", memory("data=off"), "-w", "verify")
    assert done.returncode == 1
    assert "Nvme0n1: verify failed at block" in done.stderr


@pytest.mark.parametrize(
    ("drive", "message"),
    [("nvme0", "is not a PCI address"), ("trtype:PCIe port:1", "is neither trtype:TYPE")],
)
def test_malformed_drive_is_a_usage_error(perf_nvme, drive, message):
    done = perf_nvme.run("-r", drive)
    assert done.returncode == 2
    assert message in done.stderr
