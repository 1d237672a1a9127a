"""Plans with a user's fio job file, on a real guest's disk."""

import pytest

from penstock import results

pytestmark = pytest.mark.slow

JOBS = """\
[global]
ioengine=libaio
direct=1
iodepth=8
directory=/data

[integrity]
rw=randwrite
blocksize_range=4k-512k
size=1G
io_size=48M
verify=md5
verify_backlog=64
fsync_on_close=1

[reader]
stonewall
rw=randread
timeout=3

[discard]
rw=randtrim
bs=64k
number_ios=50
startdelay=1
"""


def run(penstock, tmp_path, jobs, tables, status):
    (tmp_path / "my.fio").write_text(jobs)
    (tmp_path / "plan.toml").write_text(
        f'{tables}\n[fleet]\nsetup = "agent"\ndisk_size = "32M"\n'
        '[load]\njob_file = "my.fio"\nramp = 0\n'
    )
    done = penstock("run", tmp_path / "plan.toml", "--output", tmp_path, status=status)
    return results.load(tmp_path / "results.json"), done.stdout + done.stderr


def test_jobs_verify_trim_and_run_side_by_side(penstock, tmp_path):
    measured, _ = run(penstock, tmp_path, JOBS, "", status=0)

    integrity, both = measured.cases
    assert integrity.samples[0].read.ios > 50 < integrity.samples[0].write.ios
    assert (both.pattern, both.samples[0].trim.ios) == ("reader + discard", 50)
    assert both.samples[0].read.iops_over_time
    assert [check.case for check in measured.checks if check.name == "data verified"] != []


@pytest.mark.quiet
def test_limit_is_seen_by_a_job_that_writes_and_then_verifies(penstock, tmp_path):
    job = "[check]\nioengine=libaio\ndirect=1\niodepth=4\nrw=randwrite\nsize=2m\nverify=crc32c\n"

    measured, _ = run(penstock, tmp_path, job, "[limit]\niops = 50\ncontrol = false", status=0)

    assert measured.cases[0].iops == pytest.approx(50, rel=0.1)
    assert any("of the limit" in check.name for check in measured.checks)


def test_disk_that_keeps_no_data_fails_the_run(penstock, tmp_path):
    job = "[check]\ndirect=1\nrw=write\nsize=1m\nverify=crc32c\n"

    measured, printed = run(penstock, tmp_path, job, '[target]\nbackend = "null"', status=1)

    assert "verify: bad" in measured.cases[0].samples[0].corruption
    assert "data verified" in printed
