"""Plans across two hosts, each with an sshd, a libvirt and a target of its own."""

import csv
import json
import os
import signal
from functools import partial

import pytest

from penstock import results
from penstock.fleets.layout import per_host
from penstock.plans import scaler
from penstock.plans.vhost import matrix, scaling
from penstock.specs import VhostPlan
from penstock.util import host_names
from penstock.util.units import GIB

from ..framework.waiting import wait_until

PLAN = """
name = "two"
description = "$(touch injected) `touch injected` 'x"
hosts = ["a", "ssh://root@b"]
[fleet]
vms = 2
mix = ["blk/split", "scsi/lvol"]
memory = "192MiB"
disk_size = "16MiB"
setup = "agent"
memory_backing = "memfd"
[limit]
where = "target"
iops = 100
control = false
[load]
pattern = ["randread", "randwrite", "randrw"]
ramp = 0
runtime = 6
"""
# It has a target and a libvirt when this shows, and no guest has spent CPU time yet.
BOOTING = "b: Booting"


def read_up_to(process, text):
    seen = ""
    for line in process.stderr:
        seen += line
        if text in line:
            return
    pytest.fail(f"it ended without {text!r}:\n{seen}")


@pytest.mark.parametrize(
    ("text", "label", "arguments", "uri"),
    [
        ("node1", "node1", "-- node1", None),
        ("ssh://me@[2001:db8::1]:2222", "[2001:db8::1]:2222", "-l me -p 2222 -- 2001:db8::1", None),
        ("qemu+ssh://root@node1/system", "node1", "-l root -- node1", "qemu+unix:///system"),
        ("qemu+ssh://n/session?socket=/s", "n", "-- n", "qemu+unix:///session?socket=/s"),
        ("local", "local", "", None),
    ],
)
def test_host_is_named_as_for_ssh_or_libvirt(text, label, arguments, uri):
    assert host_names.parse(text) == host_names.HostName(label, tuple(arguments.split()), uri)


@pytest.mark.parametrize(
    "text",
    ["-oProxyCommand=x", "a;b", "a b", "$(a)", "", "a:0", "qemu:///system", "ssh://a?command=x"],
)
def test_name_that_is_no_host_is_refused(text):
    with pytest.raises(ValueError, match=r"write it like|ssh/config"):
        VhostPlan(hosts=[text])


def test_guests_are_dealt_out_in_turn_with_their_stacks():
    fleet = {"vms": 5, "mix": ["blk/split", "scsi/lvol"], "thin": True}
    [setup] = matrix.setups(VhostPlan(hosts=["a", "b"], fleet=fleet))

    (first, even), (second, odd) = per_host(setup, 2)

    assert (even, first.fleet.mix, first.fleet.thin) == ([0, 2, 4], ("blk/split",) * 3, False)
    assert (odd, second.fleet.mix, second.fleet.thin) == ([1, 3], ("scsi/lvol",) * 2, True)
    assert len(per_host(setup.with_vms(1), 2)) == 1


def test_scaling_fills_every_host():
    sizes = {"memory_bytes": 64 * GIB, "hugepage_bytes": 0, "storage_bytes": 64 * GIB}
    fit = partial(scaling.fit, host=scaling.Resources(cores=4, kvm=False, **sizes))
    alone, three = (VhostPlan(hosts=hosts, fleet={"vms": 100}) for hosts in ([], ["a", "b", "c"]))

    vms = [scaler.shrink(plan, fit)[0].fleet.vms for plan in (alone, three)]

    assert vms == [6, 18]


def test_dry_run_names_the_host_that_would_refuse(lan):
    (plan := lan.folder / "plan.toml").write_text(PLAN)
    odd = lan.folder / "$(touch injected); 'x"

    said = lan.desk.penstock("run", plan, "--dry-run", f"--set=target.path={odd}", status=1)

    assert f"a: {odd} does not exist" in said and f"b: {odd} does not exist" in said
    assert not list(lan.folder.rglob("injected"))


@pytest.mark.slow
def test_other_versions_and_missing_hosts_are_refused_first(lan):
    (plan := lan.folder / "plan.toml").write_text(PLAN)
    (tools := lan.folder / "bin").mkdir()
    (tools / "fio").write_text("#!/bin/sh\necho fio-2.0\n")
    (tools / "fio").chmod(0o755)
    (other := tools / "penstock-9.9.dist-info").mkdir()
    (other / "METADATA").write_text("Name: penstock\nVersion: 9.9\n")

    said = lan.desk.penstock("run", plan, status=1, env={"PATH": f"{tools}:{os.environ['PATH']}"})
    assert "this host has fio-2.0, but fio talks only to its own version" in said
    said = lan.desk.penstock("run", plan, status=1, env={"PYTHONPATH": str(tools)})
    assert "this host has 9.9; install the same release" in said
    said = lan.desk.penstock("run", plan, "--set=hosts=a,b:23", status=1)
    assert "cannot reach b:23" in said and "Connection refused" in said
    assert not any(each.state.joinpath("two").exists() for each in lan.hosts)


@pytest.mark.slow
@pytest.mark.guest
def test_plan_runs_across_two_hosts_and_shows_the_one_that_drops_out(lan):
    (plan := lan.folder / "plan.toml").write_text(PLAN)
    folder = lan.folder / "out"
    run = lan.desk.start("run", plan, "-o", folder, env={"PENSTOCK_HOST_TIMEOUT": "20s"})
    read_up_to(run, "Running randread")
    for number, host in enumerate(lan.hosts):
        running = " ".join(host.processes().values())
        assert "libvirtd" in running and "penstockd" in running
        assert f"guest=two-{number}" in running and f"guest=two-{1 - number}" not in running
        assert "org.penstock.fio.0" in running and "hostfwd" not in running

    read_up_to(run, "Running randwrite")
    lan.b.unplug()
    printed, errors = run.communicate()

    assert run.returncode == 1, printed + errors
    measured = results.load(folder / "results.json")
    whole, cut = measured.cases
    assert [(each.vm, each.host, each.stack) for each in whole.samples] == [
        ("two-0", "a", "blk/split"),
        ("two-1", "b", "scsi/lvol"),
    ]
    for sample in whole.samples:
        assert 0 < sample.read.ios <= sample.target_ios and sample.iops < 110
    assert whole.cpu_by_host.keys() == measured.environment.hosts.keys() == {"a", "b"}
    assert cut.samples[0].write.ios > 0
    assert cut.samples[1].dropped == "host b dropped out: it was silent for 20 s"
    assert "two-1 on b, randwrite at depth 1: dropped out: host b" in printed
    assert "every case ran: cannot reach b" in printed
    page = (folder / "report.html").read_text()
    assert "It ran two-1." in page and "host b dropped out" in page
    with (folder / "report-vms.csv").open() as table:
        assert [row["host"] for row in csv.DictReader(table)] == ["a", "b"] * 2
    lan.b.plug_in()  # Its sshd learns only now that the connection is gone.
    wait_until(lambda: not lan.a.leftovers() + lan.desk.leftovers(), "a to be clean")
    wait_until(lambda: all("sshd" in each for each in lan.b.leftovers()), "b to be clean")
    assert not list(lan.folder.rglob("injected"))


@pytest.mark.slow
@pytest.mark.guest
@pytest.mark.parametrize("victim", ["Ctrl-C", "the command", "an agent"])
def test_interrupted_run_leaves_nothing_on_any_host(lan, victim):
    (plan := lan.folder / "plan.toml").write_text(PLAN.replace('"a", ', "").replace("= 2", "= 1"))
    run = lan.desk.start("run", plan)
    read_up_to(run, BOOTING)
    wait_until(lambda: "qemu-system" in str(lan.b.processes()), "the guest")

    if victim == "an agent":
        [pid] = lan.b.agents()
        os.kill(pid, signal.SIGKILL)
    else:
        run.send_signal(signal.SIGINT if victim == "Ctrl-C" else signal.SIGKILL)
    _, errors = run.communicate()

    assert run.returncode == {"Ctrl-C": 130, "the command": -9, "an agent": 1}[victim], errors
    if victim != "the command":
        assert not list(lan.b.state.glob("*"))
    wait_until(lambda: not lan.b.leftovers(), "b to be clean")
    assert json.loads(lan.desk.penstock("fleet", "list", "--json")) == []
    wait_until(lambda: not lan.desk.leftovers(), "the desk to be clean")
