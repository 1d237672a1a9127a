"""A user's fio job file becomes a load on the test disk, or is refused with its line and fix."""

import codecs

import pytest

from penstock.errors import PenstockError
from penstock.load import fio_jobs
from penstock.plans import loader
from penstock.plans.vhost import matrix
from penstock.util import processes

JOBS = """\
; What our database does.
[global]
ioengine=libaio
direct=1
filename=/dev/sda
time_based
runtime=5m   ; long enough
group_reporting

[OLTP mix]
readwrite=randrw
rwmixwrite=20
bssplit=4k/80:64k/20
iodepth = 16
numjobs=2
size=50%

[log]
stonewall
rw=write
bs=128KiB
"""


@pytest.fixture
def load(tmp_path):
    def load(jobs, plan=""):
        (tmp_path / "my.fio").write_bytes(jobs if isinstance(jobs, bytes) else jobs.encode())
        (tmp_path / "plan.toml").write_text(f'[load]\njob_file = "my.fio"\n{plan}')
        return matrix.loads(loader.load(tmp_path / "plan.toml"))

    return load


def test_each_job_is_a_load_that_fio_accepts_and_names_no_file(load, tmp_path):
    mix, log = load(JOBS)

    assert (mix.name, mix.queue_depth, mix.options["rwmixread"]) == ("OLTP mix", 16, 80)
    assert (log.queue_depth, log.options["bs"], log.options["runtime"]) == (1, 128 << 10, 300)
    for each in (mix, log):
        assert "filename" not in each.options
        job = fio_jobs.job_file("job", {**each.options, "filename": "absent"})
        (tmp_path / "sent.fio").write_text(job)
        processes.run("fio", "--parse-only", tmp_path / "sent.fio")


def test_job_file_saved_on_windows_reads_the_same(load):
    assert load(codecs.BOM_UTF8 + JOBS.replace("\n", "\r\n").encode()) == load(JOBS)


def test_plans_own_time_comes_before_the_files(load):
    assert load(JOBS, "runtime = 7")[0].options["runtime"] == 7


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exec_prerun=true", "runs or reads something besides the load; remove it"),
        ("include other.fio", "runs or reads something"),
        ("directory=/srv", "reaches beyond the test disk"),
        ("write_iops_log=out", "writes files on the host"),
        ("cgroup=other", "out of the cgroup"),
        ("ioengine=external:engine.so", "use one of libaio, io_uring"),
        ("size=$mb_memory*2", "not expanded; write the value itself"),
        ("iodepth=${DEPTH}", "not expanded"),
        ("bssplit=4k/50|true", "write it like 4k/80:64k/20"),
        ("iodepht=4", "did you mean `iodepth`?"),
        ("iodepth", "this needs a value"),
        ("iodepth=0", "0 is not allowed"),
        ("rw=randtrim", "use one of randread"),
        ("[second]", "would run beside the job before it; add stonewall"),
        ("direct=0", "page cache would hide the limit; set direct=1"),
        ("buffered=1", "page cache would hide the limit"),
        ("rate_iops=50", "paces the job itself"),
    ],
)
def test_line_that_cannot_be_passed_on_is_named_with_its_fix(load, tmp_path, line, expected):
    with pytest.raises(PenstockError) as failure:
        load(f"[job]\ndirect=1\n{line}\n", "[limit]\niops = 100")

    assert str(failure.value).startswith(f"{tmp_path}/my.fio:3: ")
    assert expected in str(failure.value)


def test_job_without_direct_is_refused_only_under_a_limit(load):
    assert load("[job]\nrw=read")[0].options["direct"] == 0
    with pytest.raises(PenstockError, match=r"my.fio:1: \[job\] is buffered"):
        load("[job]\nrw=read", "[limit]\niops = 100")


def test_file_without_a_job_is_refused(load):
    with pytest.raises(PenstockError, match="there is no job"):
        load("[global]\ndirect=1")
