"""Whole runs of plans with tenants, on stand-in guests: rounds, resuming, and what is reported."""

import xml.etree.ElementTree as ET
from contextlib import nullcontext

import pytest

from penstock import points, results
from penstock.fleets import lifecycle
from penstock.load import fio
from penstock.plans import runner
from penstock.plans.protocol import RunOptions
from penstock.plans.vhost import preflight
from penstock.plans.vhost.local import Counters
from penstock.report import charts, comparisons, exports, html

from .made_up_runs import run, sample
from .test_plan_options import shipped
from .test_report import browser, check_page, rows_of  # noqa: F401

DRIVE_IOPS = 20_000


class Guests:
    """Stands in for a fleet and for fio. Busy guests get their minimums, and share the rest."""

    environment, scratch, target_cores, placements = run([]).environment, None, 1, {}
    stop_counting = Counters
    start_counting = tick = check_alive = lambda *_: None

    def __init__(self):
        self.filled, self.rounds, self.corrupt, self.with_data = [], [], None, []

    def boot(self, vms, *_, **__):
        self.servers, self.limits = list(range(vms)), [None] * vms
        self.blank_samples = [sample(f"vm-{n}", 0) for n in self.servers]
        return self

    def set_limits(self, limits, _groups):
        self.limits = limits

    def fill(self, servers, *_, **__):
        assert not any(self.limits)
        self.filled += servers

    def measure(self, servers, loads, **_):
        if "verify_pattern" in loads[0].jobs[0]:
            written = self.with_data + self.filled
            return [fio.Outcome(dropped="not zeros" if n in written else None) for n in servers]
        self.rounds.append({n: str(self.limits[n] or "") for n in servers})
        runtime_s = max(load.runtime_s for load in loads)
        jobs = {n: load.jobs[0] for n, load in zip(servers, loads, strict=True)}
        steps = [
            self._share([n for n in servers if at_s >= runtime_s - jobs[n]["runtime"]])
            for at_s in range(runtime_s)
        ]
        return [self._outcome(n, [step.get(n, 0) for step in steps]) for n in servers]

    def _share(self, busy):
        limits = {n: self.limits[n].given() if self.limits[n] else {} for n in busy}
        even = DRIVE_IOPS / len(busy)
        sure = {n: it["min_iops"] for n, it in limits.items() if it.get("min_iops", 0) > even}
        rest = (DRIVE_IOPS - sum(sure.values())) / (len(busy) - len(sure))
        return {n: min(sure.get(n, rest), limits[n].get("iops", DRIVE_IOPS)) for n in busy}

    def _outcome(self, number, series):
        if number == self.corrupt:
            return fio.Outcome(dropped="it read back other data", corruption="bad block at 4096")
        iops = sum(series) / sum(map(bool, series))
        return fio.Outcome(sample("", iops, mean_us=16e6 / iops, series=series).read)


@pytest.fixture
def guests(monkeypatch):
    made = Guests()
    monkeypatch.setattr(lifecycle, "running_fleet", lambda _, spec, *a, **k: nullcontext(spec.vms))
    monkeypatch.setattr("penstock.plans.vhost.testbed.LocalFleet", made.boot)
    monkeypatch.setattr(fio, "measure", made.measure)
    monkeypatch.setattr(fio, "run", made.fill)
    monkeypatch.setattr(preflight, "before_boot", lambda *_: None)
    monkeypatch.setattr(preflight, "refusals", lambda *_: [])
    return made


def measure(*settings, plan="noisy-neighbour", **more):
    return runner.run(shipped(plan, *settings), RunOptions(), **more)


def test_tenants_run_together_then_alone_and_then_without_their_rates(guests):
    measured = measure("tenant.batch.limit.iops=3500")

    db, batch = "at least 10,000 IOPS, group drive", "3,500 IOPS, group drive"
    assert guests.filled == [0]
    assert guests.rounds == [
        {0: db, 1: batch, 2: batch, 3: batch},
        {0: db},
        {1: batch, 2: batch, 3: batch},
        {1: "", 2: "", 3: ""},
    ]
    assert [(p.setup.tenant, round(p.iops), round(p.alone.iops)) for p in points.of(measured)] == [
        ("db", 10_000, 20_000),
        ("batch", 10_000, 10_500),
    ]
    assert measured.failures() == []


@pytest.mark.parametrize(
    ("with_data", "filled", "unfilled"), [([], [0, 1, 2, 3], 0), ([0], [], 4), ([3], [0, 1], 4)]
)
def test_plan_that_only_reads_fills_no_split_beside_the_users_data(
    guests, tmp_path, with_data, filled, unfilled
):
    (tmp_path / "drive").touch()
    guests.with_data = with_data
    settings = f"target.path={tmp_path}/drive", "fleet.stack=blk/split", "matrix.vms=2,4"

    measured = measure(*settings, plan="demo")

    assert (guests.filled, len(measured.unfilled)) == (filled, unfilled)


def test_time_before_the_neighbour_starts_does_not_save_a_tenant(guests):
    (failure,) = measure("tenant.db.limit.min_iops=").failures()

    assert failure.endswith("db: at least 9,000 IOPS: vm-0: 5,000.0 IOPS")


def test_run_with_tenants_resumes_after_its_last_whole_step(guests, tmp_path):
    sweep = "matrix.tenant=batch", "matrix.limit.iops=4k,5k,6k"
    first = runner.Checkpoint(tmp_path, {})
    whole = measure(*sweep, save=first.save)
    first.file.write_bytes(first.file.read_bytes()[:-20])
    guests.rounds.clear()

    resumed = measure(*sweep, earlier=runner.Checkpoint(tmp_path, {}, resume=True).latest)

    assert resumed == whole
    assert [each[1] for each in guests.rounds if len(each) == 4] == ["6,000 IOPS, group drive"]


def test_corruption_fails_the_run_and_spoils_the_other_tenants_figures(guests):
    guests.corrupt = 2

    measured = measure()

    assert any("batch: data verified: vm-2: bad block at 4096" in it for it in measured.failures())
    assert [point.iops for point in points.of(measured)] == [None, None]
    assert len(guests.rounds) == 1


def test_corruption_fails_a_whole_search_and_not_one_trial(guests):
    guests.corrupt = 1

    measured = measure("capacity.min_vms=1", "criteria=", plan="capacity")

    assert measured.capacity[0].vms == 1
    assert any("data verified" in each for each in measured.failures())


def test_files_and_comparisons_keep_the_tenants_apart(guests, penstock, tmp_path):
    short = "load.runtime=8", "tenant.batch.start=2"
    kept, taken = measure(*short), measure(*short, "tenant.db.limit.min_iops=")
    results.save(kept, tmp_path / "results.json")

    printed = penstock("report", tmp_path).stdout

    assert results.load(tmp_path / "results.json") == kept
    assert "IOPS together" in printed
    rows = rows_of(tmp_path / "report.csv")
    assert [(row["tenant"], float(row["iops"]), float(row["alone_iops"])) for row in rows] == [
        ("db", 10_000, 20_000),
        ("batch", pytest.approx(10_000), pytest.approx(20_000)),
    ]
    by_vm = [(row["tenant"], row["run"]) for row in rows_of(tmp_path / "report-vms.csv")]
    assert by_vm[:3] == [("db", "measured"), ("db", "alone"), ("batch", "measured")]
    changes = [pair.row() for pair in comparisons.pairs(kept, taken)]
    assert [(row["tenant"], round(row["iops_change_percent"])) for row in changes] == [
        ("db", -50),
        ("batch", 50),
    ]


def test_sweeps_are_drawn_against_what_varied(guests):
    sweep = "matrix.limit.iops=50,80", "matrix.limit.where=guest,target", "load.block_size=4k,64k"
    every = points.of(measure(*sweep, plan="demo"))
    beside = points.of(measure("matrix.tenant=batch", "matrix.limit.iops=1k,2k"))

    assert len(every) == 8
    drawn = charts.sections(every) | {"beside": charts.sections(beside)["Against the neighbours"]}
    assert {name: list(drawn[name][0].x.ticks.values()) for name in drawn if "Lat" not in name} == {
        "Against block size": ["4 KiB", "64 KiB"],
        "Against the limit": [f"{n} IOPS {at}" for at in ("guest", "target") for n in (50, 80)],
        "beside": ["1,000 IOPS", "2,000 IOPS"],
    }


def test_limit_that_was_not_judged_and_reads_of_holes_are_shown(guests, penstock, tmp_path):
    settings = "limit.iops=", "limit.write_iops=5", "load.precondition=false"
    measured = measure(*settings, plan="demo")
    results.save(measured, tmp_path / "results.json")
    exports.write_junit(tmp_path / "junit.xml", "demo", measured.checks)

    printed = penstock("report", tmp_path).stdout

    for text in (printed, (tmp_path / "report.html").read_text()):
        assert "Passed: 1 of 1 checks held." in text
        assert "Not judged: the limit of 5 write IOPS: none of its rates applies" in text
        assert "The disks were not filled first, so reads may" in text
    junit = ET.parse(tmp_path / "junit.xml").getroot()
    assert len(junit.findall("testsuite[@skipped='1']/testcase/skipped")) == 1
    assert junit.attrib.keys() == {"tests", "failures", "errors"}


@pytest.mark.browser
def test_browser_shows_each_tenant_alone_and_beside_the_others(guests, browser, tmp_path):  # noqa: F811
    html.write(measure(), tmp_path / "page.html")

    check_page(browser, tmp_path / "page.html", charts=10, width=400)

    legends = browser.evaluate(
        "[...document.querySelectorAll('figure')].slice(0, 3)"
        ".map(each => [...each.querySelectorAll('b, span')].map(it => it.innerText))"
    )
    assert legends == [
        ["Together", "all", "db", "batch", "limit of group drive"],
        ["db", "alone", "beside the others", "minimum"],
        ["batch", "alone", "beside the others"],
    ]
