"""The shipped NVMe-oF plans, in a guest that has Debian's kernel and soft RoCE."""

import pytest

from penstock import results

from .linux import ADDRESS

pytestmark = pytest.mark.slow

KERNELS_OBJECTS = (
    "find /sys/kernel/config/nvmet/* /sys/kernel/config/nullb /sys/class/nvme "
    "-mindepth 1 -maxdepth 1 ! -name features 2>/dev/null || true"
)
ENDS = ("penstock", "kernel")
EACH_TO_EACH = [f"{one} to {other}" for one in ENDS for other in ENDS]


def run(linux, plan, *settings):
    """Run a plan scaled down, with reads and writes mixed. Returns its cases and its output."""
    before, folder = linux.sh(KERNELS_OBJECTS), linux.sh(f"mktemp -dp {linux.share}").strip()
    settings = (f"fabric.address={ADDRESS}", "load.pattern=randrw", "load.ramp=0", *settings)
    flags = " ".join(f"--set {setting}" for setting in settings)

    printed = linux.sh(f"penstock run {plan} --scale {flags} -o {folder}")

    cases = results.load(linux.share / folder / results.FILE_NAME).bdev_cases
    assert all(case.iops > 0 and case.histogram for case in cases)
    assert linux.sh(KERNELS_OBJECTS) == before
    return cases, printed


def run_over_rdma(linux, plan, *settings):
    def packets():
        return int(linux.sh("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts"))

    before = packets()
    cases, printed = run(linux, plan, *settings)
    assert f"NVMe/RDMA to {ADDRESS}. RDMA was EMULATED" in " ".join(printed.split())
    assert packets() - before > sum(sum(case.histogram.values()) for case in cases)
    return cases


def test_each_initiator_loads_each_target_over_tcp(linux):
    cases, printed = run(linux, "nvmf-latency", "fabric.transport=tcp")

    assert [case.engine for case in cases] == EACH_TO_EACH
    assert f"NVMe/TCP to {ADDRESS}." in printed


def test_each_initiator_loads_each_target_over_rdma(linux):
    assert [case.engine for case in run_over_rdma(linux, "nvmf-latency")] == EACH_TO_EACH


def test_target_scaling_has_small_and_large_requests_over_rdma(linux):
    cases = run_over_rdma(linux, "nvmf-target-scaling", "load.pattern=randrw,rw")

    assert {(case.pattern, case.block_size) for case in cases} == {("randrw", 4096), ("rw", 131072)}


def test_initiator_scaling_runs_over_rdma(linux):
    cases = run_over_rdma(linux, "nvmf-initiator-scaling")

    assert {(case.engine, case.drives) for case in cases} == {("penstock to penstock", 2)}


def test_both_targets_take_many_connections_over_rdma(linux):
    cases = run_over_rdma(linux, "nvmf-connections")

    assert [(case.connections, case.engine) for case in cases] == [
        (count, f"penstock to {target}") for count in (2, 8, 32) for target in ENDS
    ]
