"""Judging cases, writing the verdict as JUnit XML, and running and resuming a plan."""

import xml.etree.ElementTree as ET
from contextlib import nullcontext
from datetime import datetime
from unittest import mock

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.load import fio
from penstock.plans import runner
from penstock.plans.protocol import RunOptions
from penstock.plans.vhost import preflight, remote
from penstock.plans.vhost.local import Counters
from penstock.report import exports
from penstock.results.judge import check_together
from penstock.results.models import Environment, Flow, GuestCase, Results, Sample
from penstock.specs import VhostPlan
from penstock.vm.guests import GuestDisk

PLAN = VhostPlan.model_validate(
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
    return check_together(PLAN, [case_of(samples, control)], "the case")


def case_of(samples, control=None):
    load = {"pattern": "randread", "queue_depth": 1, "block_size": 4096}
    return GuestCase(**load, limit=PLAN.limit, samples=samples, control=control)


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

    exports.write_junit(tmp_path / "exports.xml", "plan", checks, error="stopped\n\x1b[0m<\x00&")

    suite = ET.parse(tmp_path / "exports.xml").find("testsuite")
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


def test_checkpoint_gives_back_whole_cases_though_its_last_write_was_cut_short(tmp_path):
    first = runner.Checkpoint(tmp_path, {"load": {"runtime": 5}})
    for count in (1, 2, 3):
        first.save(results_of(count))
    first.file.write_bytes(first.file.read_bytes()[:-20])

    second = runner.Checkpoint(tmp_path, {"load": {"runtime": 5}}, resume=True)
    assert second.latest == results_of(2)
    second.save(results_of(3))
    second.save(results_of(4))

    assert runner.Checkpoint(tmp_path, {"load": {"runtime": 5}}, resume=True).latest == results_of(
        4
    )


def test_changed_plan_is_not_resumed_and_loses_nothing(tmp_path):
    runner.Checkpoint(tmp_path, {"load": {"runtime": 5}}).save(results_of(1))
    before = (tmp_path / runner.CHECKPOINT_FILE).read_bytes()

    with pytest.raises(PenstockError, match=r"another plan: load\.runtime was 5 and is now 6"):
        runner.Checkpoint(tmp_path, {"load": {"runtime": 6}}, resume=True)
    with pytest.raises(PenstockError, match="add --resume"):
        runner.Checkpoint(tmp_path, {"load": {"runtime": 5}})

    assert (tmp_path / runner.CHECKPOINT_FILE).read_bytes() == before


@pytest.fixture
def booted(monkeypatch):
    """Replaces real fleets with guests that share 5,500 IOPS. Lists the size of each fleet."""
    sizes = []

    def boot(_name, spec, *_, **__):
        sizes.append(spec.vms)
        return nullcontext(spec.vms)

    def fleet(vms, *_, **__):
        blanks = [Sample(vm=f"vm{n}", stack="blk/split") for n in range(vms)]
        made = mock.Mock(servers=blanks, blank_samples=blanks, target_cores=1, placements={})
        made.environment, made.stop_counting = results_of(0).environment, Counters
        return made

    def measure(servers, *_, **__):
        return [fio.Outcome(sample("", min(1000, 5500 / len(servers))).read) for _ in servers]

    monkeypatch.setattr(lifecycle, "running_fleet", boot)
    monkeypatch.setattr("penstock.plans.vhost.testbed.LocalFleet", fleet)
    monkeypatch.setattr(fio, "measure", measure)
    monkeypatch.setattr(fio, "run", lambda *_, **__: [])
    monkeypatch.setattr(preflight, "before_boot", lambda *_: None)
    monkeypatch.setattr(preflight, "refusals", lambda *_: [])
    return sizes


def run(tables, **more):
    """Returns the results, and a copy of them as they were saved after each case."""
    limit, saved = {"limit": {"iops": 1000, "tolerance": 5, "control": False}}, []
    plan = VhostPlan.model_validate(PLAN.model_dump() | limit | tables)

    def save(results):
        saved.append(results.model_copy(deep=True))

    return runner.run(plan, RunOptions(), save=save, **more), saved


def test_search_bisects_on_its_last_fleet_and_resumes_to_the_same_answer(booted):
    whole, saved = run({"capacity": {"max_vms": 8}})

    (found,) = whole.capacity
    assert (found.vms, [trial.vms for trial in found.trials]) == (5, [1, 2, 4, 8, 6, 5])
    assert found.bounded_by.startswith("with 6, not within 5% of the limit")
    assert (booted, whole.failures()) == ([1, 2, 4, 8], [])

    booted.clear()
    assert run({"capacity": {"max_vms": 8}}, earlier=saved[3])[0] == whole
    assert booted == [6]


def test_search_ends_at_the_largest_fleet_that_the_host_can_hold(booted, monkeypatch):
    monkeypatch.setattr(preflight, "refusals", lambda *given: ["full"] * (given[-1].fleet.vms > 3))

    whole, saved = run({"capacity": {"max_vms": 8}})

    (found,) = whole.capacity
    assert (found.vms, found.bounded_by, booted) == (3, "Up to 3, not 8: full", [1, 2, 3])
    assert run({"capacity": {"max_vms": 8}}, earlier=saved[0])[0] == whole


def test_loads_share_a_fleet_and_a_drop_out_gets_a_new_one(booted, monkeypatch):
    good = fio.Outcome(sample("", 1000).read)
    outcomes = iter([good, fio.Outcome(dropped="it hung up"), good, good])
    monkeypatch.setattr(fio, "measure", lambda *_, **__: [next(outcomes)])

    whole, _ = run({"load": {"queue_depth": [1, 2, 3, 4]}})

    assert [bool(case.dropped) for case in whole.cases] == [False, True, False, False]
    assert (booted, whole.verdict()) == ([1, 1], "Failed: 1 VM dropped out.")


def test_run_is_not_resumed_on_another_cpu(booted):
    _, (earlier, _) = run({"matrix": {"repeats": 2}})
    earlier.environment.cpu = "older"

    with pytest.raises(PenstockError, match="the CPU was older for the earlier cases"):
        run({"matrix": {"repeats": 2}}, earlier=earlier)


def test_guests_of_several_hosts_are_listed_in_their_own_order(tmp_path):
    def part(label, *vms):
        host = mock.Mock(label=label, reach=lambda sockets: [tmp_path / s for s in sockets])
        return host, remote._BootedPart(
            environment=results_of(0).environment,
            blank_samples=[Sample(vm=vm, stack="blk/split") for vm in vms],
            sockets=vms,
            disks=[GuestDisk(path=f"/dev/{vm}", number="254:0") for vm in vms],
        )

    fleet = remote.RemoteFleet(dict([part("a", "vm0", "vm2"), part("b", "vm1")]), tmp_path)

    expected = [("vm0", "a"), ("vm1", "b"), ("vm2", "a")]
    assert [(blank.vm, blank.host) for blank in fleet.blank_samples] == expected
    assert [(s.socket.name, s.guest.host) for s in fleet.servers] == expected
    assert [s.disk.path for s in fleet.servers] == ["/dev/vm0", "/dev/vm1", "/dev/vm2"]
