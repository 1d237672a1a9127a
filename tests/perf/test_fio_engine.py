"""The distribution's fio, with our engine."""

import json
import subprocess

import pytest

from penstock.util import processes

ENGINE = processes.find_own_program("penstock-perf").resolve().with_name("libpenstock_fio.so")
MIB = 1 << 20
VERIFIED = ["--rw=randwrite", "--verify=crc32c", "--verify_state_save=0", "--iodepth=16"]


@pytest.fixture
def fio(bdevs, folder):
    """Runs jobs. The options before the first `--name` are global."""

    def run(*options, ours=True):
        engine = [f"--ioengine={ENGINE}", f"--penstock_config={bdevs.config}"]
        engine = [*engine, "--penstock_no_huge=1"] if ours else ["--ioengine=psync"]
        command = [processes.require_program("fio"), "--output-format=json", "--output=out.json"]
        command += ["--thread=1", *engine, *options]
        if not any(option.startswith("--name") for option in options):
            command.append("--name=job")
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=folder)
        output = (folder / "out.json").read_text()
        if done.returncode != 0:
            raise FioError(done.returncode, done.stderr + output)
        return json.loads(output[output.index("{") :])["jobs"]

    return run


class FioError(Exception):
    pass


def test_data_verifies_on_every_kind_of_bdev_at_once(fio):
    names = ["ram", "file", "basep0", "basep1", "pool/volume", "driven1"]
    each = [option for name in names for option in (f"--name={name}", f"--filename={name}")]
    jobs = fio(*VERIFIED, "--bsrange=4k-64k", "--fsync=16", *each)
    assert [job["jobname"] for job in jobs] == names
    for job in jobs:
        assert job["read"]["io_bytes"] == job["write"]["io_bytes"] > 3 * MIB
        assert job["sync"]["total_ios"] > 0


def test_jobs_share_several_files_and_a_later_job_finds_their_data(fio):
    shared = ["--filename=driven1:pool/volume", "--size=4m", "--offset_increment=2m", "--numjobs=2"]
    shared += ["--rw=write", "--verify=pattern", "--verify_pattern=%o", "--iodepth=8"]
    writers = ["--name=write", "--do_verify=0", "--sync=1", "--numjobs=2"]
    readers = ["--name=read", "--rw=read", "--stonewall", "--numjobs=2"]
    jobs = fio(*shared, "--verify_state_save=0", *writers, *readers)
    assert [job["write"]["io_bytes"] for job in jobs] == [4 * MIB] * 2 + [0] * 2
    assert [job["read"]["io_bytes"] for job in jobs] == [0] * 2 + [4 * MIB] * 2


def test_stock_engine_verifies_our_writes_and_ours_finds_a_damaged_block(fio, bdevs):
    fio(*VERIFIED, "--filename=file", "--do_verify=0")
    [job] = fio(*VERIFIED, f"--filename={bdevs.image}", "--verify_only", ours=False)
    assert job["read"]["io_bytes"] == 4 * MIB
    fio(*VERIFIED, "--filename=file", "--verify_only")

    with bdevs.image.open("r+b") as file:
        file.seek(MIB + 1000)
        file.write(b"damage")
    with pytest.raises(FioError, match=f"verify failed at file file offset {MIB}, length 4096"):
        fio(*VERIFIED, "--filename=file", "--verify_only")


def test_trim_clears_exactly_its_range(fio, bdevs):
    bdevs.image.write_bytes(b"x" * (4 * MIB))
    fio("--filename=file", "--rw=randtrim", "--bs=64k", "--offset=1m", "--size=2m", "--iodepth=4")
    assert bdevs.image.read_bytes() == b"x" * MIB + bytes(2 * MIB) + b"x" * MIB


def test_known_data_is_overwritten_only_by_force(fio, bdevs):
    before = b"XFSB".ljust(4 * MIB, b"x")
    bdevs.image.write_bytes(before)
    with pytest.raises(FioError, match=r"file holds an XFS file system.*penstock_force=1"):
        fio("--filename=file", "--rw=write")
    fio("--filename=file", "--rw=read", "--bs=1m")
    assert bdevs.image.read_bytes() == before
    fio("--filename=file", "--rw=write", "--bs=1m", "--penstock_force=1")
    assert bdevs.image.read_bytes()[:4096] != before[:4096]


def test_full_store_fails_the_job_with_its_cause(fio, bdevs):
    bdevs.add(
        "bdev_lvol_create", lvs_name="pool", lvol_name="big", size_in_mib=64, thin_provision=True
    )
    with pytest.raises(FioError, match="No space left on device"):
        fio("--filename=pool/big", "--rw=write", "--bs=256k", "--iodepth=16")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--filename=ram", "--thread=0"], "add thread=1"),
        (["--filename=rom"], 'there is no bdev "rom"; the configuration has ram, '),
        (["--filename=ram", "--bs=512"], "ram has blocks of 4096 bytes, and bs=512 is not whole"),
        (["--filename=base", "--rw=write"], "base is claimed by"),
        (["--filename=ram", "--penstock_config=absent.json"], "cannot read absent.json"),
        (["--filename=ram", "--io_submit_mode=offload"], "remove io_submit_mode=offload"),
    ],
)
def test_bad_job_is_refused_with_its_cause(fio, options, message):
    with pytest.raises(FioError) as failure:
        fio(*options)
    status, output = failure.value.args
    assert status == 1
    assert message in output
