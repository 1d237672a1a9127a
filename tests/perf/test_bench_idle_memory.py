"""An idle device costs under 1 MiB, however many there are."""

import pytest

from penstock.bench.case import Context, probe_machine
from penstock.bench.cases import idle_memory


@pytest.mark.parametrize("devices", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_idle_device_costs_under_a_mebibyte_and_no_more_among_many(folder, devices):
    case = idle_memory.IdleCase("idle-memory", devices)
    report = case.run([case], Context(probe_machine(), folder, 1, 1))
    print(*report.paragraphs)
    for figure in report.records["scale"][1:]:
        assert figure.goal_met
        assert idle_memory.DESCRIPTOR_KIB < figure.full < 1.25 * figure.tenth
