"""`run --dry-run --on`: a plan is tried on a host that a file describes."""

import json
from collections import Counter
from pathlib import Path

import pytest

from penstock.errors import PenstockError
from penstock.plans import described_hosts
from penstock.report import placement
from penstock.results.placement import Placement
from penstock.util import templates

REFERENCE = Path(__file__).with_name("fixtures") / "reference-host.toml"
NODE = '[[node]]\ncores = 4\nmemory = "8G"\n'


@pytest.fixture
def dry_run(penstock, tmp_path):
    def run(*flags, plan="rate-limit", changes=(), status=0):
        text = REFERENCE.read_text()
        (tmp_path / "host.toml").write_text(text.replace(*changes) if changes else text)
        done = penstock("run", plan, "--dry-run", "--on", "host.toml", *flags, status=status)
        return done.stdout + done.stderr

    return run


def test_rate_limit_cuts_each_reference_drive_into_one_two_and_three_parts(dry_run):
    preview = json.loads(dry_run("--json"))

    assert (len(preview["placements"]), preview["obstacles"]) == (12, [])
    for title, placed in preview["placements"].items():
        parts = {"24": 1, "48": 2, "72": 3}[title.split()[-2]]
        assert Counter(it["drive"] for it in placed["guests"]) == dict.fromkeys(range(24), parts)
        assert Counter(it["node"] for it in placed["guests"]) == {0: 6 * parts, 1: 18 * parts}
    assert all(it["storage_bytes"] > 0.99 * 24 * (1490 << 30) for it in preview["fleets"])


def test_dry_run_draws_the_placement(dry_run):
    said = dry_run()
    assert "72 guests on 24 drives, 3 guests a drive, with hugepages of 2 MiB." in said
    assert "Node 0: 6 drives, 1 reactor, 18 guests with 72 GiB\n    qR111" in said
    assert "Node 1: 18 drives, 3 reactors, 54 guests with 216 GiB\n    RRR444" in said


def test_report_draws_it_too_with_names_as_text(dry_run):
    placed = Placement(**list(json.loads(dry_run("--json"))["placements"].values())[-1])
    placed.drives[0].name = "<b>"

    page = templates.render("placement.html.j2", placements=placement.drawings({"a": placed}))

    assert page.count('title="CPU ') == 80 and page.count('"cpu reactor" title') == 4
    assert page.count(": 3 guests<") == 24 and "&lt;b&gt;: 3 guests" in page


def test_plan_may_name_some_of_the_drives(dry_run):
    said = dry_run("--set", "target.path=/dev/nvme0n1,/dev/nvme23n1", "--set", "fleet.vms=3")
    assert "3 guests on 2 drives, 1 or 2 guests a drive" in said


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        (("256GiB", "64GiB"), [], "need 216 GiB on node 1 and 64 GiB are free"),
        (("threads", "hugepages_2m = '200G'\nthreads"), ["--set=fleet.page_size=1G"], "of 1 GiB"),
        (("# A", "kvm = false\n#"), [], "the host has no KVM"),
        (("1490GiB", "20GiB"), ["--set=matrix.divide=false"], "too small for 2 disks of 16 GiB"),
        ((), ["--set=target.path=/dev/sda"], "the described host has no drive /dev/sda"),
        ((), ["--set=target.cpuset=78-81"], "no usable CPU 80-81"),
        ((), ["--set=hosts=a"], "--on cannot describe what `hosts` names"),
        ((), ["--scale"], "without --scale"),
    ],
)
def test_what_the_described_host_cannot_do_is_said(dry_run, changes, flags, message):
    assert message in dry_run(*flags, changes=changes, status=1)


def test_description_never_starts_a_run(penstock, dry_run):
    assert "with --dry-run" in penstock("run", "demo", "--on", REFERENCE, status=1).stderr
    assert "for plans with guests" in dry_run(plan="kernel-io", status=1)


def test_description_of_this_host_places_a_plan_as_the_host_does(penstock, tmp_path):
    (tmp_path / "here.toml").write_text(penstock("doctor", "--describe").stdout)
    (tmp_path / "plan.toml").write_text('[fleet]\nvms = 3\nmemory_backing = "memfd"')
    run = ("run", "plan.toml", "--dry-run", "--json", "--set", "target.backend=null")

    here, described = (json.loads(penstock(*run, *on).stdout) for on in ([], ["--on", "here.toml"]))

    (ours,), (theirs,) = here["placements"].values(), described["placements"].values()
    assert (ours["reactors"], ours["guests"]) == (theirs["reactors"], theirs["guests"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"write \[\[node\]\] above"),
        (NODE + NODE + "thread = 2", r"number 2: node.thread: unknown key; did you mean `threads`"),
        (NODE.replace("cores = 4", ""), "node.cores: this key is required"),
        (NODE.replace("4", "9999999"), "less than or equal to 8192"),
        (NODE.replace("4", "8000") * 2, "16,000 CPUs; describe 1 to 8,192"),
        ("isolated = '2-4'\n" + NODE, ":1: isolated: no node has CPU 4"),
        (NODE + "[[node]]\nsiblings = ['3-4']\nmemory = 0", "a CPU is in two cores"),
        (NODE + "id = 1\n" + NODE, "two nodes have the same number"),
        (NODE + "hugepages_1g = '9G'", "this includes the hugepages"),
        (NODE + "[[node.drive]]\nsize = '1T'", "needs `path` or `nvme`"),
        (f"{NODE}drives = 1\n{NODE}[[node.drive]]\npath = '/dev/nvme0n1'", "two drives are called"),
        (NODE + "drive_size = 1.6TB", 'write drive_size = "1.6TB"'),
    ],
)
def test_mistake_in_a_description_is_one_line_with_its_fix(tmp_path, text, message):
    (tmp_path / "host.toml").write_text(text)
    with pytest.raises(PenstockError, match=message) as caught:
        described_hosts.read(tmp_path / "host.toml")
    assert "\n" not in str(caught.value)
