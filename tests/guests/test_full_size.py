"""The `rate-limit` plan with as many guests as the reference test has, on hugepages.

Each test prints its steps, its worst guest, and its time beside the estimate of `--dry-run`.
"""

import re
import time

import pytest
from tests.framework.hugepages import hugepages_reserved

from penstock import results
from penstock.util.units import MIB

pytestmark = pytest.mark.full_size

GUESTS = 72
GUEST_MIB = 192
SETTINGS = [
    f"matrix.vms={GUESTS}",
    f"fleet.memory={GUEST_MIB}MiB",
    "fleet.memory_backing=hugepages",
    "limit.tolerance=3%",
    "load.precondition=auto",
]


@pytest.fixture(scope="module", autouse=True)
def _guest_memory():
    with hugepages_reserved(GUESTS * GUEST_MIB * MIB):
        yield


@pytest.mark.parametrize("stack", ["scsi/split", "scsi/lvol", "blk/lvol"])
def test_every_guest_is_within_3_percent_of_its_limit(stack, penstock, tmp_path, leftovers):
    settings = [*SETTINGS, f"matrix.stack={stack}"]
    plan = ["rate-limit", "--scale", *(word for it in settings for word in ("--set", it))]
    estimate = re.search(r"about (.+?),", penstock("run", *plan, "--dry-run").stdout)[1]
    start = time.monotonic()

    steps = penstock("run", *plan, "--output", tmp_path).stderr

    print(*(line for line in steps.splitlines() if "waiting for" not in line), sep="\n")
    print(f"It took {(time.monotonic() - start) / 60:.1f} min, and the estimate was {estimate}.")
    measured = results.load(tmp_path / "results.json")
    assert measured.environment.memory_backing == "hugepages"
    assert [case.pattern for case in measured.cases] == ["randread", "randwrite"]
    for case in measured.cases:
        assert (case.stack, case.vms, case.limit.where) == (stack, GUESTS, "guest")
        assert case.limit.iops >= 10
        worst = max((sample.iops / case.limit.iops - 1 for sample in case.samples), key=abs)
        print(f"{case.pattern} at {case.limit}: {worst:+.1%} at worst")
        assert abs(worst) <= 0.03
    assert leftovers() == []
