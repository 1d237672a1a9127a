"""`penstock-perf vhost` against qemu-storage-daemon, a target that shares no code with it."""

import json
import os
import re
import signal
import socket
import struct
from functools import partial

import pytest


def failing(iotype, file):
    rule = {"event": "none", "iotype": iotype, "errno": 5}
    return {"driver": "blkdebug", "image": file, "inject-error": [rule]}


failing_reads = partial(failing, "read")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--poll",
        "--no-event-idx",
        "--no-event-idx --poll",
        "--indirect -q 1024",
        "--no-indirect -o 12k",
        "--flush",
        "--queues 4",
        "-q 1 -o 512",
        "-q 2 -o 1m",
        "-q 4 -o 20k --segment-size 8k",
        "--ramp 0.1",
    ],
)
def test_verify_passes_on_a_sound_disk(perf, export, flags):
    disk = export(options="writable=on,num-queues=4")
    report = perf.report("--blk", disk.socket, "-w", "verify", *flags.split())
    assert report["total"]["ios"] > 0
    assert report["total"]["errors"] == 0


@pytest.mark.parametrize("block_bytes", [512, 4096])
def test_verify_puts_each_block_where_its_header_says(perf, export, block_bytes):
    disks = [export(n, options=f"writable=on,logical-block-size={block_bytes}") for n in "ab"]
    perf.report("--blk", *(disk.socket for disk in disks), "-w", "verify", "-o", "8k")
    for number, disk in enumerate(disks):
        data = disk.image.read_bytes()
        for lba in range(32 * 8192 // block_bytes):
            header = struct.unpack_from("<8s8xQQ", data, lba * block_bytes)
            assert header == (b"PENSTOCK", number, lba)


def test_verify_names_the_device_and_block_overwritten_behind_its_back(perf, export):
    sound, damaged = export("sound"), export("damaged")
    run = perf.start("--blk", sound.socket, damaged.socket, "-w", "verify", "-t", 30)
    with damaged.image.open("r+b") as image:
        while run.poll() is None:
            os.pwrite(image.fileno(), b"not what was written", 77 * 512 + 100)
    done = perf.finish(run)
    assert done.returncode == 1
    assert f"{damaged.socket}: verify failed at block 77:" in done.stderr


@pytest.mark.parametrize(
    ("zeroes", "finding"), [(False, "did not fill the buffer"), (True, "holds zeroes")]
)
def test_verify_fails_on_a_disk_that_keeps_nothing(perf, export, zeroes, finding):
    disk = export(node=lambda _: {"driver": "null-co", "read-zeroes": zeroes})
    done = perf.run("--blk", disk.socket, "-w", "verify")
    assert done.returncode == 1
    assert finding in done.stderr


def test_verify_stops_at_an_io_error(perf, export):
    disk = export(node=failing_reads)
    assert "cannot tell whether it holds data" in perf.run("--blk", disk.socket, "-w", "rw").stderr
    done = perf.run("--blk", disk.socket, "-w", "verify", "--force")
    assert done.returncode == 1
    assert re.search(rf"{disk.socket}: read at block \d+ failed: I/O error", done.stderr)


def test_io_errors_are_counted_on_their_device_and_fail_the_run(perf, export):
    sound, broken = export("sound"), export("broken", node=failing_reads)
    done = perf.measure("--blk", sound.socket, broken.socket, status=1)
    first, second = json.loads(done.stdout)["devices"]
    assert first["errors"] == 0
    assert second["errors"] >= second["ios"] > 0
    assert done.stderr.startswith(f"penstock-perf: {broken.socket}: {second['errors']} requests")


def test_flush_that_fails_is_an_error(perf, export):
    disk = export(node=partial(failing, "flush"))
    done = perf.run("--blk", disk.socket, "-w", "write", "-q", 1, "--flush")
    assert done.returncode == 1
    assert "the flush after the write at block 0 failed: I/O error" in done.stderr


@pytest.mark.parametrize("workload", ["read", "randread", "write", "randwrite", "rw", "randrw"])
def test_workload_reads_and_writes_as_its_name_says(perf, export, workload):
    disk = export()
    total = perf.report("--blk", disk.socket, "-w", workload, least=64)["total"]
    reads, writes = not workload.endswith("write"), not workload.endswith("read")
    assert (total["reads"] > 0, total["writes"] > 0) == (reads, writes)
    assert (disk.image.stat().st_blocks > 0) == writes
    # A mixed load writes back the zeroes that it has read, and may cover all else with them.
    if reads != writes:
        assert any(disk.image.read_bytes()) == writes


def test_total_adds_up_the_devices_of_all_threads(perf, export):
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
    report = perf.report("--blk", *(export(n).socket for n in "abc"), "-m", f"[{cores}]")
    total, latency = report["total"], report["total"]["latency_us"]
    assert all(device["ios"] > 0 for device in report["devices"])
    assert total["ios"] == sum(device["ios"] for device in report["devices"])
    assert total["iops"] == pytest.approx(total["ios"] / total["seconds"])
    assert 0 < report["busy_percent"] <= 100
    assert 0 < latency["p50"] <= latency["p99"] <= latency["max"]


def test_table_has_a_row_for_each_device_and_a_total(perf, export):
    disk = export()
    rows = perf.run("--blk", disk.socket).stdout.splitlines()
    assert [row.split()[0] for row in rows] == ["device", str(disk.socket), "total"]


@pytest.mark.parametrize("ring", [[], ["--no-event-idx"]], ids=["event-idx", "flags"])
def test_calls_arrive_unless_polling(perf, export, ring):
    waiting = perf.report("--blk", export("a").socket, "-q", 1, *ring, least=8)["total"]
    polling = perf.report("--blk", export("b").socket, "--poll", *ring, least=64)["total"]
    assert waiting["calls"] > 1
    # With EVENT_IDX a target signals its first completion whatever the driver asks.
    assert polling["calls"] <= 1 < polling["ios"]


@pytest.mark.parametrize("mode", [[], ["--poll"]], ids=["calls", "poll"])
@pytest.mark.parametrize(
    ("blow", "message"),
    [(signal.SIGKILL, "the target closed the connection"), (signal.SIGSTOP, "within --timeout")],
    ids=["dies", "freezes"],
)
def test_target_that_stops_serving_ends_the_run(perf, export, mode, blow, message):
    disk = export()
    patience = ["--timeout", 2] if blow == signal.SIGSTOP else []
    run = perf.start("--blk", disk.socket, "-w", "write", "-t", 600, *patience, *mode)
    disk.await_first_write()
    disk.process.send_signal(blow)
    done = perf.finish(run)
    assert done.returncode == 1
    assert done.stderr.startswith(f"penstock-perf: {disk.socket}: ")
    assert message in done.stderr


def test_interrupt_reports_what_was_measured(perf, export):
    disk = export()
    run = perf.start("--blk", disk.socket, "-w", "write", "-t", 600, "--format", "json")
    disk.await_first_write()
    run.send_signal(signal.SIGINT)
    done = perf.finish(run)
    assert done.returncode == 130
    assert json.loads(done.stdout)["total"]["seconds"] < 600


@pytest.mark.parametrize(
    ("reply", "message"),
    [(b"", "no answer within --timeout"), (struct.pack("III", 1, 5, 1 << 30), "malformed reply")],
    ids=["silent", "oversized"],
)
def test_bad_answer_to_the_first_message_is_an_error(perf, folder, reply, message):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "odd"))
        listener.listen()
        listener.settimeout(60)
        run = perf.start("--blk", folder / "odd", "--timeout", 30 if reply else 1)
        with listener.accept()[0] as connection:
            if reply:
                connection.sendall(reply)
            done = perf.finish(run)
    assert done.returncode == 1
    assert f"GetFeatures: {message}" in done.stderr


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ("writable=off", "-w write --blk", "the device is read-only"),
        ("writable=on", "--queues 2 --blk", "--queues is 2, but the device has 1"),
        ("logical-block-size=4096", "-o 512 --blk", "not a multiple of the block size, 4096"),
        ("writable=on", "-o 8m --blk", "larger than the device"),
        ("writable=on", "-w verify -o 1m --blk", "verify needs room for 32 requests"),
        ("writable=on", "--scsi", "use --blk"),
    ],
)
def test_load_that_the_device_cannot_take_is_refused(perf, export, options, flags, message):
    disk = export(options=options)
    done = perf.run(*flags.split(), disk.socket)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
    assert not any(disk.image.read_bytes())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--blk <SOCKET>"),
        ("--blk {0} -q 0", "--queue-depth"),
        ("--blk {0} -q 1025", "-q can be at most 1024"),
        ("--blk {0} -q 31 -o 128k --no-indirect", "-q can be at most 30"),
        ("--blk {0} --flush", "this workload has none"),
        ("--blk {0} --segment-size 6k", "multiple of 4k"),
        ("--blk {0} -o 1000", "multiple of 512"),
        ("--blk {0} -w trim", "possible values"),
        ("--blk {0} -M 70", "-M applies only to"),
        ("--blk {0} -m [1023]", "names core 1023"),
        ("--blk {0} --scsi {0}:1", "is given twice"),
        ("--scsi {0}:256", "0 to 255"),
    ],
)
def test_bad_flags_are_refused_before_connecting(perf, folder, flags, message):
    done = perf.run(*flags.format(folder / "absent").split())
    assert done.returncode == 2
    assert message in done.stderr


def test_missing_socket_is_named(perf, folder):
    done = perf.run("--blk", folder / "absent")
    assert done.returncode == 1
    assert f"{folder / 'absent'}: cannot connect" in done.stderr
