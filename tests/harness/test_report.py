"""The figures of a report, its CSV files, a comparison, and the pages in a real browser."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from penstock import points, results
from penstock.plans.bdev.specs import BdevPlan
from penstock.plans.nvmf.specs import NvmfPlan
from penstock.report import charts, comparisons, exports, html
from penstock.specs import LimitSpec
from penstock.util import histograms

from ..framework.browser import running_browser
from .made_up_runs import case, core_scaling, crowd, engines, lost, run, sample

FIXTURES = Path(__file__).with_name("fixtures")
HOSTILE = """=1+1"'></td></style><script>x=1</script><img src=x id=made>&amp;{{7*7}}[bold]"""


def rows_of(file):
    with file.open(newline="") as stream:
        return list(csv.DictReader(stream))


def test_percentiles_come_from_all_requests_and_not_from_each_vms_percentile():
    quick = sample("quick", 1, histogram={10_000: 9_950})
    slow = sample("slow", 1, histogram={5_000_000: 50})
    [point] = points.of(run([case([quick, slow]), case([quick, slow], repeat=2)]))

    assert [point.percentile_us(each) for each in (99, 99.5, 99.6)] == [10, 10, 5000]
    assert histograms.percentile_us({1000: 999, 2000: 1}, 99.9) == 1
    assert histograms.percentile_us({}, 50) is None


def test_vm_that_dropped_out_fails_the_run_and_is_in_no_average(penstock, tmp_path):
    whole = case([sample("a", 100), sample("b", 100)])
    broken = case([sample("a", 150), lost("b")], repeat=2)
    results.save(measured := run([whole, broken], checks=[]), tmp_path / "results.json")

    printed = penstock("report", tmp_path).stdout

    assert measured.failures() == ["b, randread at depth 1: dropped out: it hung up"]
    assert "Failed: 1 VM dropped out" in printed
    assert re.search(r"b +blk/split +dropped out", printed)
    [row] = rows_of(tmp_path / "report.csv")
    assert (row["iops"], row["whole_repeats"], row["dropped"]) == ("200.0", "1", "b")
    by_vm = [(row["iops"], row["dropped"]) for row in rows_of(tmp_path / "report-vms.csv")]
    assert by_vm[2:] == [("150.0", ""), ("", "it hung up")]


def test_run_from_which_every_vm_dropped_out_has_a_report(tmp_path):
    gone = [
        case([lost("a")], queue_depth=depth, limit=LimitSpec(iops=5), control=[lost("a")])
        for depth in (1, 2)
    ]

    html.write(run(gone), tmp_path / "page.html")

    assert "dropped out" in (tmp_path / "page.html").read_text()


def test_results_of_format_1_are_judged_on_loading_and_give_a_report(penstock, tmp_path):
    shutil.copy(FIXTURES / "results-v1.json", tmp_path / "old.json")

    printed = penstock("report", "old.json").stdout

    assert "Passed: 3 of 3 checks held" in printed
    assert len(rows_of(tmp_path / "report-vms.csv")) == 8
    [row] = rows_of(tmp_path / "report.csv")
    assert (row["cores"], row["limit"], row["p99_us"]) == ("1", "100 IOPS", "")
    assert "is not one" in penstock("report", "old.json", "-o", "old.json", status=1).stderr


def test_results_of_format_1_fail_if_they_missed_their_tolerance(tmp_path):
    document = json.loads((FIXTURES / "results-v1.json").read_text())
    document["cases"][0]["samples"][0]["read"]["iops"] = 90
    (tmp_path / "old.json").write_text(json.dumps(document))

    [failure] = results.load(tmp_path / "old.json").failures()

    assert "90.0 IOPS is -10.0% from its limit of 100" in failure


def with_keys_of(old, new):
    """A document without the keys that were added since `old` was written."""
    if isinstance(old, dict) and isinstance(new, dict) and not all(map(str.isdecimal, old)):
        return {key: with_keys_of(old[key], new[key]) for key in old}
    if isinstance(old, list) and isinstance(new, list):
        return [with_keys_of(*pair) for pair in zip(old, new, strict=True)]
    return new


@pytest.mark.parametrize("kind", ["vhost", "bdev", "nvmf"])
def test_released_results_open_whole_and_give_the_same_csv(tmp_path, kind):
    """The release dd5b2cc wrote these files."""
    file = FIXTURES / f"results-v2-{kind}.json"
    stored, loaded = json.loads(file.read_text()), results.load(file)

    results.save(loaded, tmp_path / "again.json")
    html.write(loaded, tmp_path / f"{file.stem}.html")
    written = exports.write_csv_beside(loaded, tmp_path / f"{file.stem}.html")

    stored["checks"] = stored["checks"] or []  # The release wrote null in a run without guests.
    assert with_keys_of(stored, json.loads((tmp_path / "again.json").read_text())) == stored
    assert {each.name: rows_of(each) for each in written} == {
        each.name: rows_of(each) for each in FIXTURES.glob(f"{file.stem}*.csv")
    }
    assert all(point.iops and point.percentile_us(99) for point in points.of(loaded))
    if stored["bdev_plan"]:
        model = BdevPlan if kind == "bdev" else NvmfPlan
        again = model(**loaded.bdev_plan).model_dump(mode="json")
        assert with_keys_of(stored["bdev_plan"], again) == stored["bdev_plan"]


def test_spreadsheet_gets_text_for_a_formula_and_a_number_for_a_negative(tmp_path):
    names = ["=cmd()", "+1", "-1", "@x", " =1", "\t1", 'a,"b"\n']
    measured = run([case([sample(name, 90) for name in names], limit=LimitSpec(iops=100))])

    _, by_vm = exports.write_csv_beside(measured, tmp_path / "page.html")

    assert [row["vm"] for row in rows_of(by_vm)] == [f"'{each}" for each in names[:-1]] + names[-1:]
    assert float(rows_of(by_vm)[0]["off_percent"]) == pytest.approx(-10)


@pytest.mark.parametrize(
    ("limit", "off"),
    [
        (LimitSpec(iops=100), 0),
        (LimitSpec(iops=100, where="target"), 50),
        (LimitSpec(iops=1000, write_bandwidth=100 * 4096), -50),
    ],
)
def test_vm_is_judged_by_the_rate_that_held_it(limit, off):
    mixed = sample("a", 100)
    mixed.write = sample("a", 50).read

    assert points.deviations(case([mixed], limit=limit)) == [off]


def test_strip_grades_each_stretch_against_the_limit():
    vm = sample("a", 80, series=[100, 96, 110, 80, 50, 0, 0])

    strip = charts.strip(case([vm], limit=LimitSpec(iops=100)), vm, tolerance=5)

    assert strip == [("held", 2), ("over", 1), ("under", 1), ("low", 1), ("stalled", 2)]


def test_curves_follow_what_the_plan_varied():
    scaling, guestless = (charts.sections(points.of(each)) for each in (core_scaling(), engines()))

    loads = [chart.subtitle for chart in scaling["Against cores"]]
    assert loads == ["randread, 4 KiB, depth 1", "randread, 4 KiB, depth 32"]
    assert "Against VMs" not in scaling
    assert list(guestless) == ["Against depth", "Latency against IOPS", "Latency percentiles"]


@pytest.mark.parametrize(
    ("factor", "remark"), [(1.02, "within the spread"), (1.2, "B is faster"), (0.8, "B is slower")]
)
def test_comparison_calls_a_change_only_beyond_the_spread(factor, remark):
    rows = [pair.row() for pair in comparisons.pairs(core_scaling(), core_scaling(factor))]

    assert [row["remark"] for row in rows] == [remark] * 18
    assert rows[0]["iops_change_percent"] == pytest.approx(100 * (factor - 1))


def test_two_runs_are_compared_with_what_differed_between_them(penstock, tmp_path):
    def runs_of(stack, iops, depths, accel):
        return run([case([sample("a", iops, stack)], queue_depth=n) for n in depths], accel=accel)

    results.save(runs_of("blk/split", 100, (1, 2), "tcg"), tmp_path / "a.json")
    results.save(runs_of("qsd/blk", 150, (1, 4), "kvm"), tmp_path / "b.json")
    results.save(engines(), tmp_path / "c.json")

    printed = penstock("report", "a.json", "b.json").stdout
    data = json.loads(penstock("report", "a.json", "b.json", "--json").stdout)

    assert re.search(r"blk/split → qsd/blk .* 100 +150 +\+50.0%", printed)
    assert [row["remark"] for row in data["cases"]] == [
        "spread not known",
        "only in A",
        "only in B",
    ]
    assert list(data["differences"]) == ["Acceleration"]
    assert len(rows_of(tmp_path / "comparison.csv")) == 3
    assert "no case in common" in penstock("report", "a.json", "c.json", status=1).stderr


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with running_browser(tmp_path_factory.mktemp("chromium")) as running:
        yield running


def check_page(browser, page, charts, width=1280):
    """Opens it, with all unfolded, and returns its text."""
    browser.open(page, width)
    browser.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    sizes = browser.evaluate(
        "Promise.all([...document.images].map(i => i.decode().then(() => [i.width, i.height])))"
    )
    urls = [each["request"]["url"] for each in browser.seen("Network.requestWillBeSent")]
    assert [url for url in urls if not url.startswith("data:")] == [page.as_uri()]
    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled")
    assert len(sizes) == charts
    assert all(across > 300 and up > 180 for across, up in sizes)
    assert browser.evaluate("document.querySelectorAll('script, #made').length") == 0
    assert browser.evaluate("document.documentElement.scrollWidth") <= width
    return browser.evaluate("document.body.innerText")


@pytest.mark.browser
def test_browser_shows_72_vms_over_time_and_hostile_names_as_text(browser, tmp_path):
    html.write(crowd(HOSTILE), tmp_path / "page.html")

    text = check_page(browser, tmp_path / "page.html", charts=3)

    assert text.count(HOSTILE) >= 11
    assert "Failed: 1 VM dropped out" in text
    assert "emulated" in text
    assert browser.evaluate("document.querySelector('.vms .lost').cells[0].innerText") == "vm-71"
    assert browser.evaluate("document.querySelectorAll('.strip:has(i)').length") == 71
    stalled = browser.evaluate(
        "[...document.querySelectorAll('.strip .stalled')]"
        ".map(each => each.offsetWidth / each.parentNode.offsetWidth)"
    )
    assert stalled == [pytest.approx(6 / 60, abs=0.01)]


@pytest.mark.browser
def test_browser_fits_a_plan_without_guests_on_a_phone(browser, tmp_path):
    html.write(engines(HOSTILE), tmp_path / "page.html")

    text = check_page(browser, tmp_path / "page.html", charts=7, width=400)

    assert HOSTILE in text
    assert "Submit ns" in text


@pytest.mark.browser
def test_browser_shows_a_comparison(browser, tmp_path):
    other = core_scaling(1.2)
    other.environment.cpu = HOSTILE
    html.write_comparison(core_scaling(), other, tmp_path / "page.html")

    text = check_page(browser, tmp_path / "page.html", charts=20)

    assert text.count("+20.0%") == 18
    assert HOSTILE in text


@pytest.mark.browser
def test_browser_check_notices_a_page_that_asks_for_another_file(browser, tmp_path):
    (tmp_path / "page.html").write_text('<!doctype html><link rel="stylesheet" href="other.css">')

    with pytest.raises(AssertionError, match=r"other\.css"):
        check_page(browser, tmp_path / "page.html", charts=0)
