"""The `rate-limit` plan with as many guests as the reference test has.

Each test prints its worst guest, and its time beside the estimate of `--dry-run`.
"""

import re
import time

import pytest
from tests.framework.hugepages import hugepages_reserved

from penstock import results
from penstock.util.units import MIB

pytestmark = pytest.mark.full_size

GUEST_MIB = 256


@pytest.fixture
def check_limits_hold(penstock, tmp_path, leftovers):
    def check(stack, vms, *more):
        settings = [f"matrix.stack={stack}", f"matrix.vms={vms}", "limit.tolerance=3%", *more]
        settings.append("load.precondition=auto")
        plan = ["rate-limit", "--scale", *(word for it in settings for word in ("--set", it))]
        estimate = re.search(r"about (.+?),", penstock("run", *plan, "--dry-run").stdout)[1]
        start = time.monotonic()

        penstock("run", *plan, "--output", tmp_path)

        print(f"\nIt took {(time.monotonic() - start) / 60:.1f} min; the estimate was {estimate}.")
        measured = results.load(tmp_path / "results.json")
        assert [case.pattern for case in measured.cases] == ["randread", "randwrite"]
        for case in measured.cases:
            assert (case.stack, case.vms, case.limit.where) == (stack, vms, "guest")
            assert case.limit.iops >= 10
            worst = max((sample.iops / case.limit.iops - 1 for sample in case.samples), key=abs)
            print(f"{stack}, {vms} guests, {case.pattern} at {case.limit}: {worst:+.1%} at worst")
            assert abs(worst) <= 0.03
        assert leftovers() == []
        return measured

    return check


@pytest.mark.parametrize("stack", ["scsi/split", "scsi/lvol", "blk/lvol"])
def test_72_guests_are_each_within_3_percent_of_their_limit(check_limits_hold, stack):
    check_limits_hold(stack, 72)


def test_24_guests_hold_their_limits_on_hugepages(check_limits_hold):
    with hugepages_reserved(24 * GUEST_MIB * MIB):
        measured = check_limits_hold(
            "blk/lvol", 24, f"fleet.memory={GUEST_MIB}MiB", "fleet.memory_backing=hugepages"
        )

    assert measured.environment.memory_backing == "hugepages"
