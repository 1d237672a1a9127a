"""From fio's output to the verdict, the table and the page."""

import json
import re
from datetime import UTC, datetime

import pytest

from penstock import points, results
from penstock.errors import PenstockError
from penstock.load import fio, fio_jobs, fio_loads
from penstock.report import tables
from penstock.results import judge
from penstock.results.models import Environment, Flow, GuestCase, Results, Sample
from penstock.specs import LimitSpec, LoadSpec, VhostPlan
from penstock.util import processes


def flow(iops):
    return Flow(ios=1, iops=iops, bytes_per_s=1, mean_us=10, p50_us=9, p99_us=20, p99_9_us=30)


def sample(read, write=None, vm="vm-0"):
    return Sample(
        vm=vm, stack="blk/split", read=flow(read), write=write and flow(write), target_ios=1
    )


def run_of(limited, control, description=""):
    run = Results(
        started=datetime(2025, 1, 2, tzinfo=UTC),
        plan=VhostPlan(description=description, limit=LimitSpec(iops=1000, tolerance=5)),
        environment=Environment(
            cpu="cpu",
            cores=2,
            kernel="6.1",
            accel="tcg",
            memory_backing="memfd",
            target_cores=[0],
            guest_cores=[1],
            versions={},
        ),
        cases=[
            GuestCase(
                pattern="randread",
                queue_depth=1,
                block_size=4096,
                limit=LimitSpec(iops=1000),
                samples=[limited],
                control=[control],
            )
        ],
    )
    run.checks = judge.check_together(run.plan, run.cases, "the case")
    return run


@pytest.mark.parametrize(
    ("limited", "control", "complaint"),
    [
        (960, 3000, None),
        (940, 3000, "-6.0% from its limit"),
        (1060, 3000, "+6.0% from its limit"),
        (990, 1020, "the limit is not what held it"),
    ],
)
def test_run_passes_only_if_the_limit_is_met_and_is_the_cause(limited, control, complaint):
    run = run_of(sample(limited), sample(control))

    assert run.verdict().startswith("Failed" if complaint else "Passed")
    assert [complaint in failure for failure in run.failures()] == ([True] if complaint else [])


def test_mixed_load_is_judged_by_its_busier_direction():
    run = run_of(sample(430, 1000), sample(1300, 3000))

    read, write = tables.by_vm(points.of(run)[0], run.cases[0]).rows

    assert run.failures() == []
    assert read[:6] == ["vm-0 read", "blk/split", "430", "1,000", "", "1,300"]
    assert write[:6] == ["vm-0 write", "blk/split", "1,000", "1,000", "+0.0%", "3,000"]


def test_saved_run_gives_an_offline_page_in_which_text_stays_text(penstock, tmp_path):
    name = "[bold]$x_{$<i>"
    run = run_of(sample(990, vm=name), sample(3000, vm=name), "<script>alert(1)</script>")
    results.save(run, tmp_path / "results.json")

    printed = penstock("report", tmp_path).stdout

    page = (tmp_path / "report.html").read_text()
    assert results.load(tmp_path / "results.json") == run
    assert re.search(re.escape(name) + r" +blk/split +990 +1,000 +-1.0% +3,000", printed)
    assert "<script" not in page
    assert "<i>" not in page
    assert "&lt;script&gt;" in page
    assert "emulated" in page
    assert re.findall(r'(?:src|href)="([^;"]*)', page) == ["data:image/svg+xml"] * 2


@pytest.mark.parametrize(
    "text", ["{}", "[]", "{", '{"format": 1}', '{"format": 3}', "[" * 99999], ids=len
)
def test_other_json_is_not_taken_for_results(penstock, tmp_path, text):
    (tmp_path / "other.json").write_text(text)

    assert "is not the results.json of a run" in penstock("report", "other.json", status=1).stderr


def test_text_in_results_cannot_control_the_terminal(penstock, tmp_path):
    run = run_of(sample(900, vm="\x1b[2J"), sample(3000, vm="\x1b[2J"))
    run.scale, run.cases[0].pattern = ["\x1b[2J"], "\x1b[2J"
    results.save(run, tmp_path / "results.json")

    printed = penstock("report", tmp_path).stdout

    assert "\x1b" not in printed and r"\x1b[2J: 900.0 IOPS" in printed


def test_fio_takes_our_job_and_its_figures_are_found_among_warnings(tmp_path):
    options = dict(fio_loads.of_pattern(LoadSpec(ramp=0, runtime=1), "randread", 1, 4096).jobs[0])
    options |= {"ioengine": "null", "size": "1m", "rate_iops": 100}
    (tmp_path / "job.fio").write_text(fio_jobs.job_file("vm-0", options))
    jobs = json.loads(processes.run("fio", "--output-format=json", tmp_path / "job.fio"))["jobs"]
    output = f"<vm-0> note: {{odd}}\n{{ warning\n{json.dumps({'client_stats': jobs})}\nbye\n"

    found, messages = fio.parse_output(output)

    read, write = (fio_jobs.read_flow(found["vm-0"][way]) for way in ("read", "write"))
    assert write is None
    assert read.ios == jobs[0]["read"]["total_ios"] > 0
    assert 0 < read.p50_us <= read.p99_us <= read.p99_9_us
    assert messages.split() == ["<vm-0>", "note:", "{odd}", "{", "warning", "bye"]


@pytest.mark.parametrize("value", ["/dev/vda\nrw=write", "${HOME}", "$ncpus*2"])
def test_value_that_fio_would_interpret_is_refused(value):
    with pytest.raises(PenstockError, match="cannot be written safely"):
        fio_jobs.job_file("vm", {"filename": value})
