"""Plans over a fabric, on loopback with Penstock at both ends. No speed is judged."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from penstock import results
from penstock.errors import PenstockError
from penstock.load import perf, spdk
from penstock.plans import loader
from penstock.plans.nvmf.specs import NvmfPlan

from ..framework.waiting import wait_until

SHIPPED = ["nvmf-target-scaling", "nvmf-initiator-scaling", "nvmf-latency", "nvmf-connections"]
OURS = ["--set=matrix.target=penstock", "--set=matrix.initiator=penstock"]
BRIEF = ["--scale", "--set=load.ramp=0", "--set=load.runtime=1", *OURS]


def run(penstock, tmp_path, name, *flags):
    printed = penstock("run", name, *BRIEF, *flags, "-o", "out").stdout
    measured = results.load(tmp_path / "out/results.json")
    for case in measured.bdev_cases:
        assert case.iops > 0 < case.mean_us and sum(case.histogram.values()) > 0
        assert case.cpu.target_cores > 0 < case.cpu.host_cores
    return measured, printed


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_plan_is_for_rdma_and_names_no_address(name):
    plan = loader.load(loader.find(name))

    assert (plan.name, plan.fabric.transport, plan.fabric.address) == (name, "rdma", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_plan_runs_on_loopback_once_scaled(penstock, tmp_path, state_dir, name):
    measured, printed = run(penstock, tmp_path, name)

    plan = NvmfPlan.model_validate(measured.bdev_plan)
    assert [(case.pattern, case.block_size) for case in measured.bdev_cases] == [
        (point.pattern, 4096 if "rand" in point.pattern else 131072) for point in plan.steps()
    ]
    assert "NVMe/TCP to 127.0.0.1. Both ends ran on this host" in printed
    assert not list(state_dir.iterdir())


def test_report_sets_iops_a_core_against_connections(penstock, tmp_path):
    flags = [
        "--set=load.pattern=randwrite",
        "--set=matrix.connections=1,4",
        "--set=storage.scratch=4M",
        "--set=load.runtime=4",  # Other suites can keep every write waiting for a second.
    ]

    measured, printed = run(
        penstock,
        tmp_path,
        "nvmf-connections",
        *flags,
        "--set=matrix.initiator_cores=1",
        "--set=matrix.target_cores=1",
    )

    assert [(case.drives, case.connections) for case in measured.bdev_cases] == [(2, 2), (2, 8)]
    assert "Connections" in printed and "penstock to penstock" in printed
    assert "IOPS a busy core against connections" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_dry_run_says_what_is_missing(penstock):
    def obstacle(*flags):
        done = penstock("run", "nvmf-latency", "--dry-run", "--json", *OURS, *flags, status=1)
        return json.loads(done.stdout)["obstacles"][0]

    assert "set fabric.address" in obstacle()
    on_loopback = ["--set=fabric.address=127.0.0.1", "--set=fabric.transport=tcp"]
    assert "no SPDK is named" in obstacle(*on_loopback, "--set=matrix.target=spdk")


@pytest.mark.slow
def test_killed_run_leaves_no_target(penstock, tmp_path, state_dir):
    command = [Path(sys.executable).with_name("penstock"), "run", "nvmf-latency", *BRIEF]
    process = subprocess.Popen([*command, "--set=load.runtime=5m"], cwd=tmp_path)

    def running():
        found = subprocess.run(["pgrep", "-f", str(state_dir)], capture_output=True, check=False)
        return found.stdout.split()

    wait_until(lambda: running() and list(state_dir.glob("*/output.log")))
    process.send_signal(signal.SIGKILL)
    process.wait()

    wait_until(lambda: not running() and len(list(state_dir.iterdir())) == 2)
    penstock("run", "--list")
    assert not list(state_dir.iterdir())


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"fabric": {"address": "0.0.0.0"}}, "one interface"),
        ({"fabric": {"port": True}}, "True is not a count"),
        ({"fabric": {"target_host": "-oProxyCommand=x"}}, "is not a host"),
        ({"matrix": {"initiator_cores": 2}}, "needs a connection"),
        ({"matrix": {"initiator": "kernel", "connections": 2}}, "for each core"),
        ({"matrix": {"target": "kernel"}, "storage": {"nvme": "0000:5e:00.0"}}, "list its own"),
    ],
)
def test_plan_that_cannot_mean_what_it_says_is_refused(tables, cause):
    with pytest.raises(ValueError, match=cause):
        NvmfPlan(**tables)


def test_kernels_target_runs_once_whatever_the_cores():
    plan = NvmfPlan(matrix={"target": ["penstock", "kernel"], "target_cores": [1, 2]})

    found = [(point.target, point.target_cores) for point in plan.steps()]

    assert found == [("penstock", 1), ("penstock", 2), ("kernel", 2)]


def test_each_pattern_runs_at_each_of_its_block_sizes():
    sizes = {"block_size": ["4k", "16k"], "sequential_block_size": ["128k", "1m"]}
    plan = NvmfPlan(load={"pattern": ["write", "randread"], **sizes})

    found = [(point.pattern, point.block_size >> 10) for point in plan.steps()]

    assert found == [("randread", 4), ("randread", 16), ("write", 128), ("write", 1024)]


def test_spdks_depth_is_that_of_all_the_queues_of_a_pair():
    workload = perf.Workload("randrw", 4096, 8, [0, 1], runtime_s=5, ramp_s=1, read_percent=70)

    _, *words, _, _, _ = spdk.nvme_perf_command(Path("perf"), ["a"], workload, 4, 512)

    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert (flags["-q"], flags["-P"], flags["-c"], flags["-M"]) == ("32", "4", "[0,1]", "70")


def test_spdks_report_is_read():
    output = (
        "Total                        :   25000.50      97.66      39.90      20.10     900.00\n"
        "   20.000 -    20.500:    1.0000%  (        7)\n"
        " 1000.000 -  1024.000:  100.0000%  (123456789)\n"
    )

    figures = spdk.read_nvme_perf(output, 4096)

    assert (figures.iops, figures.mean_us) == (25000.5, 39.9)
    assert figures.histogram == {20608: 7, 1019904: 123456789}
    with pytest.raises(PenstockError, match="no total"):
        spdk.read_nvme_perf("No valid NVMe controllers found", 4096)
