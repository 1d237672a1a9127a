"""Judging cases, writing the verdict as JUnit XML, and keeping cases for a resumed run."""

import xml.etree.ElementTree as ET
from contextlib import nullcontext
from datetime import datetime

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.plans import criteria, journal
from penstock.plans.vhost import preflight, runner
from penstock.report import junit
from penstock.results import Case, Environment, Flow, Results, Sample
from penstock.specs import Plan
from penstock.vm import guest_image

PLAN = Plan.model_validate(
    {
        "limit": {"iops": 1000, "tolerance": "5%"},
        "criteria": {"p99": "2ms", "fairness": "95%", "min_iops": 900},
    }
)


def sample(vm, iops, slow=0):
    """`slow` of its 1,000 requests took 9 ms. With no IOPS, it dropped out."""
    if iops is None:
        return Sample(vm=vm, stack="blk/split", read=None, write=None, dropped="stopped")
    latencies = dict.fromkeys(("mean_us", "p50_us", "p99_us", "p99_9_us"), 100)
    histogram = {100_000: 1000 - slow, 9_000_000: slow}
    flow = Flow(ios=1000, iops=iops, bytes_per_s=iops * 4096, histogram=histogram, **latencies)
    return Sample(vm=vm, stack="blk/split", read=flow, write=None)


def judge(second, control=None):
    samples = [sample("a", 1000), second]
    return criteria.judge(PLAN, case_of(samples, control), "the case")


def case_of(samples, control=None):
    load = {"pattern": "randread", "queue_depth": 1, "block_size": 4096}
    return Case(**load, limit=PLAN.limit, samples=samples, control=control)


@pytest.mark.parametrize(
    ("second", "failed"),
    [
        (sample("b", 960, slow=10), []),
        (sample("b", 1051), ["within 5% of the limit"]),
        (sample("b", 1000, slow=11), ["p99 at most 2,000 µs"]),
        (sample("b", 949), ["within 5% of the limit", "fairness at least 95%"]),
        (
            sample("b", 899),
            ["within 5% of the limit", "at least 900 IOPS", "fairness at least 95%"],
        ),
        (sample("b", None), ["every VM finished"]),
    ],
)
def test_one_vm_that_misses_a_criterion_fails_it_by_name(second, failed):
    misses = [check for check in judge(second) if not check.passed]

    assert [check.name for check in misses] == failed
    assert all(check.detail.startswith("b") for check in misses)


def test_limit_that_was_not_what_held_a_vm_fails():
    checks = judge(sample("b", 1000), control=[sample("a", 5000), sample("b", 1040)])

    (miss,) = (check for check in checks if not check.passed)
    assert miss.detail.startswith("b: only 1,040 IOPS without the limit")


def test_junit_has_a_test_for_each_check_and_survives_a_console_log(tmp_path):
    checks = judge(sample("b", 1051))

    junit.write(tmp_path / "junit.xml", "plan", checks, error="stopped\n\x1b[0m<\x00&")

    suite = ET.parse(tmp_path / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite.get("errors")) == ("6", "1", "1")
    assert len(suite.findall("testcase")) == 6
    assert suite.find("testcase[failure]").get("name") == "the case: within 5% of the limit"
    assert suite.find("testcase/error").text.endswith("<?&")


def results_of(count):
    return Results(
        started=datetime(2026, 1, 1),
        plan=PLAN,
        environment=Environment(cpu="any", cores=1, kernel="any", versions={}),
        cases=[case_of([sample("a", 1000 + n)]) for n in range(count)],
    )


def test_journal_gives_back_whole_cases_though_its_last_write_was_cut_short(tmp_path):
    first = journal.Journal(tmp_path, {"load": {"runtime": 5}})
    for count in (1, 2, 3):
        first.save(results_of(count))
    first.file.write_bytes(first.file.read_bytes()[:-20])

    second = journal.Journal(tmp_path, {"load": {"runtime": 5}})
    assert second.resume() == results_of(2)
    second.save(results_of(4))

    assert journal.Journal(tmp_path, {"load": {"runtime": 5}}).resume() == results_of(4)


def test_changed_plan_is_not_resumed_and_loses_nothing(tmp_path):
    journal.Journal(tmp_path, {"load": {"runtime": 5}}).save(results_of(1))
    before = (tmp_path / journal.FILE_NAME).read_bytes()

    with pytest.raises(PenstockError, match=r"another plan: load\.runtime was 5 and is now 6"):
        journal.Journal(tmp_path, {"load": {"runtime": 6}}).resume()

    assert (tmp_path / journal.FILE_NAME).read_bytes() == before


def test_search_bisects_on_its_last_fleet_and_resumes_to_the_same_answer(monkeypatch):
    booted = []

    class SharedPool:
        """Stands in for a fleet whose guests share 5,500 IOPS, as no real host does on demand."""

        steady, environment = None, results_of(0).environment

        def __init__(self, _plan, setup, _fleet, _progress):
            self.setup = setup
            booted.append(setup.fleet.vms)

        def measure(self, _load, vms):
            return case_of([sample(f"vm{n}", min(1000, 5500 / vms)) for n in range(vms)])

    monkeypatch.setattr(runner, "Rig", SharedPool)
    monkeypatch.setattr(lifecycle, "running_fleet", lambda *_, **__: nullcontext())
    monkeypatch.setattr(guest_image, "ensure", lambda **_: None)
    monkeypatch.setattr(preflight, "check_fio", lambda _: None)
    monkeypatch.setattr(preflight, "memory_shortage", lambda *_: None)
    search = {"capacity": {"max_vms": 8}, "fleet": {"memory": "192M"}}
    plan, saved = Plan.model_validate(PLAN.model_dump() | search), []

    whole = runner.run(plan, save=saved.append)

    (found,) = whole.capacity
    assert (found.vms, [trial.vms for trial in found.trials]) == (5, [1, 2, 4, 8, 6, 5])
    assert found.bounded_by.startswith("with 6, not within 5% of the limit")
    assert (booted, whole.failures()) == ([1, 2, 4, 8], [])

    booted.clear()
    assert runner.run(plan, earlier=saved[3]) == whole
    assert booted == [6]
