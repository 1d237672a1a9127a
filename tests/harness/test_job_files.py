"""A user's fio job file becomes loads on the test disk, or is refused with its line and fix."""

import codecs

import pytest

from penstock.errors import PenstockError
from penstock.load import job_files
from penstock.specs import LimitSpec, LoadSpec
from penstock.util.units import GIB, KIB, MIB

JOBS = """\
; What our database does.
[global]
ioengine=libaio
direct=1
filename=/dev/sda
time_based
runtime=5m   ; long enough
group_reporting
write_bw_log=/tmp/database

[OLTP mix]
readwrite=randrw
rwmixwrite=20
bssplit=8k/80:64k/20
iodepth = 16
numjobs=2
size=50%

[log]
rw=write
bs=128KiB

[discard]
stonewall
rw=randtrim
bsrange=64k-1m
"""


@pytest.fixture
def load(tmp_path):
    def load(jobs, *, limited=False, **plan):
        (tmp_path / "my.fio").write_bytes(jobs if isinstance(jobs, bytes) else jobs.encode())
        spec = job_files.with_times(LoadSpec(job_file=tmp_path / "my.fio", **plan))
        return job_files.loads(spec, limited=limited)

    return load


def test_jobs_between_stonewalls_are_one_load_that_names_no_file(load):
    both, discard = load(JOBS)

    assert (both.name, both.queue_depth, both.block_size) == ("OLTP mix + log", 16, 8 * KIB)
    assert (both.jobs[1]["bs"], both.runtime_s) == (str(128 * KIB), 300)
    assert (discard.block_size, discard.reads, discard.writes) == (64 * KIB, False, True)
    assert "/dev" not in both.describe() and "/tmp" not in both.describe()


def test_job_file_saved_on_windows_reads_the_same(load):
    assert load(codecs.BOM_UTF8 + JOBS.replace("\n", "\r\n").encode()) == load(JOBS)


def test_plans_own_time_comes_before_the_files_and_delays_shrink_with_it(load):
    jobs = "[a]\nruntime=100\n[b]\nruntime=40\nstartdelay=50"

    def times(**plan):
        return [(job["runtime"], job.get("startdelay")) for job in load(jobs, **plan)[0].jobs]

    assert times() == [(100, None), (40, 50)]
    assert times(runtime=10) == [(10, None), (10, 5)]


@pytest.mark.parametrize(
    ("lines", "sent"),
    [
        ("blocksize=4k-64k", "bs=4096-65536"),
        ("bs=(4 * 1k)", "bs=4096"),
        ("kb_base=1000\nsize=2m\nbs=4Ki", "size=2000000 bs=4096"),
        ("fsync_on_close=1", "fsync_on_close=1"),
        ("directory=scratch\nnrfiles=4", "runtime=20"),
        ("iodepth=(2 * 0x10)\nverify_backlog=1k", "iodepth=32 verify_backlog=1024"),
        ("cpus_allowed=1000\nnuma_cpu_nodes=60", "cpus_allowed=1000"),
        ("timeout=7", "runtime=7"),
        ("verify=0", "time_based=1"),
        ("verify=null:1\nfill_device=0\nnumber_ios=0", "time_based=1"),
        ("verify=md5\ndo_verify=0\ncontinue_on_error=all", "do_verify=0 verify_fatal=1"),
        ("rw=read:-8k", "rw=read:-8k"),
        ("norandommap\nbuffered=0", "norandommap direct=1"),
        ("ioengine=io_uring\nfixedbufs", "fixedbufs"),
        ('rw=write\nverify_pattern=0xff"abc"%o', "verify_fatal=1"),
        ("iodepth=${DEPTH}", "iodepth=12"),
        ("include more/options.fio", "iodepth=3"),
    ],
)
def test_ordinary_option_is_passed_on(load, tmp_path, monkeypatch, lines, sent):
    monkeypatch.setenv("DEPTH", "12")
    (tmp_path / "more").mkdir()
    (tmp_path / "more/options.fio").write_text("iodepth=3\n")

    assert sent in load(f"[job]\n{lines}\n")[0].describe()


@pytest.mark.parametrize(
    ("lines", "requests"),
    [
        ("loops=3", 3 * 256),
        ("filesize=64k\nloops=1", 16),
        ("size=50%\ntime_based=0", 128),
        ("io_size=4m\nnumjobs=2", 2 * 1024),
        ("number_ios=10", 10),
        ("size=1t\nloops=1", 256),
        ("rw=write\nverify=crc32c", 2 * 256),
        ("rw=write\nverify=crc32c\ndo_verify=0", 256),
    ],
)
def test_job_with_an_amount_of_work_has_the_time_that_the_work_takes(load, lines, requests):
    (job,) = load(f"[job]\n{lines}\n")

    assert (job.runtime_s, job.ramp_s) == (None, 0)
    assert job.expected_s(MIB, iops=100, bytes_per_s=GIB) == pytest.approx(requests / 100)
    assert job.longest_s(MIB, LimitSpec(iops=2)) == pytest.approx(requests)


def test_runtime_ends_a_job_whose_work_is_not_done(load):
    assert load("[job]\nio_size=1t\nruntime=30")[0].longest_s(MIB, None) == 30


def test_job_that_waits_for_another_is_the_next_load_and_names_stay_apart(load):
    loads = load("[a]\n[b]\nwait_for=a\n[a]\nwait_for_previous")

    assert [each.name for each in loads] == ["a", "b", "a (2)"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("exec_prerun=true", "runs something besides the load; remove it"),
        ("Exec_Postrun = true", "runs something besides the load"),
        ("exec_pre=true", "runs something besides the load"),
        ("ioengine=exec", "would not load the test disk"),
        ("ioengine=external:engine.so", "use one of libaio, io_uring"),
        ("ioengine=null", "would not load the test disk"),
        ("include ../other.fio", "there is no such file in"),
        ("include my.fio", "does a file include itself?"),
        ("include=other.fio", "a file besides the test disk"),
        ("read_iolog=trace", "a file besides the test disk"),
        ("opendir=folder", "a file besides the test disk"),
        ("iomem=mmap:buffer", "names a file besides the test disk"),
        ("buffer_pattern='secret'", "names a file besides the test disk"),
        ("cgroup=other", "out of the cgroup"),
        ("size=$mb_memory*2", "in a shell; write the value itself"),
        ("iodepth=${NOT_SET}", "NOT_SET is not in the environment"),
        ("rwmixread=${TWO_LINES}", "'\\n' cannot be passed to fio safely"),
        ("bssplit=4k/50|true", "'|' cannot be passed to fio safely"),
        pytest.param(f"rw={'x' * 9000}", "characters long", id="long line"),
        pytest.param(f"bssplit={'1p:' * 600}", "characters long", id="long once written out"),
        ("iodepht=4", "did you mean `iodepth`?"),
        ("fixedbufs=1", "no such option for this engine"),
        ("rw=sideways", "`fio --cmdhelp=rw` shows what it takes"),
        ("iodepth", "this needs a value"),
        ("iodepth=0", "0 is not allowed"),
        ("numjobs=5000", "run fewer"),
        ("direct=0", "page cache would hide the limit; set direct=1"),
        ("buffered=1", "page cache would hide the limit"),
        ("ioengine=mmap", "would go around the limit"),
        ("rate_iops=50", "paces the job itself"),
        ("rate_iops=0xa", "paces the job itself"),
    ],
)
def test_line_that_cannot_be_passed_on_is_named_with_its_fix(
    load, tmp_path, monkeypatch, line, expected
):
    monkeypatch.setenv("TWO_LINES", "50\nloops=2")
    with pytest.raises(PenstockError) as failure:
        load(f"[job]\ndirect=1\n{line}\n", limited=True)

    assert str(failure.value).startswith(f"{tmp_path}/my.fio:3: ")
    assert expected in str(failure.value)


def test_job_whose_options_conflict_is_named(load):
    with pytest.raises(PenstockError, match=r"(?s)my.fio:4: \[b\]: .*mutually exclusive"):
        load("[a]\nrate=1m\nnumjobs=2\n[b]\nrate=1m\nrate_iops=5\n[c]")


def test_section_is_global_as_in_fio(load):
    assert load("[Global]\nbs=8k\n[global2]\nrw=write\n[Global scan]")[0].name == "Global scan"


def test_link_does_not_include_a_file_from_elsewhere(load, tmp_path, tmp_path_factory):
    (elsewhere := tmp_path_factory.mktemp("elsewhere") / "options").write_text("iodepth=3\n")
    (tmp_path / "link").symlink_to(elsewhere)

    with pytest.raises(PenstockError, match="there is no such file in"):
        load("[job]\ninclude link")


def test_job_without_direct_is_refused_only_under_a_limit(load):
    assert "direct" not in load("[job]\nrw=read")[0].describe()
    with pytest.raises(PenstockError, match=r"my.fio:1: \[job\]: the guest's page cache"):
        load("[job]\nrw=read", limited=True)


def test_verifying_jobs_with_files_of_their_own_need_parts_of_the_disk(load):
    verifying = "[global]\nrw=write\nverify=md5\nsize=1m\n"
    for jobs, fix in (("[a]\nnumjobs=2\n", "offset_increment"), ("[a]\n[b]\n", "offset")):
        with pytest.raises(PenstockError, match=f"would overwrite .* {fix}"):
            load(verifying + jobs)
        assert load(f"{verifying}{jobs}{fix}=1m")[0].verifies


def test_file_without_a_job_is_refused(load):
    with pytest.raises(PenstockError, match="there is no job"):
        load("[global]\ndirect=1")
    assert [each.name for each in load("[global]\nrw=randread")] == ["my"]
