"""`nvmf-latency` with the kernel at each end, in a guest that has Debian's."""

import pytest

from penstock import results

from .linux import ADDRESS

pytestmark = pytest.mark.slow

RUN = "penstock run nvmf-latency --scale --set load.pattern=randrw --set load.ramp=0"
KERNELS_OBJECTS = (
    "find /sys/kernel/config/nvmet/* /sys/kernel/config/nullb /sys/class/nvme "
    "-mindepth 1 -maxdepth 1 ! -name features 2>/dev/null || true"
)


def test_each_initiator_loads_each_target(linux):
    before, folder = linux.sh(KERNELS_OBJECTS), linux.share / "latency"

    printed = linux.sh(
        f"{RUN} --set fabric.address={ADDRESS} --set fabric.transport=tcp -o {folder}"
    )

    cases = results.load(folder / results.FILE_NAME).bdev_cases
    ends = ("penstock", "kernel")
    assert [case.engine for case in cases] == [
        f"{one} to {other}" for one in ends for other in ends
    ]
    assert all(case.iops > 0 for case in cases)
    assert f"NVMe/TCP to {ADDRESS}." in printed
    assert linux.sh(KERNELS_OBJECTS) == before
