"""An idle device costs under 1 MiB, however many there are."""

import pytest

from penstock.bench import cases, idle_memory, machine, scale


@pytest.mark.parametrize("devices", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_idle_device_costs_under_a_mebibyte_and_no_more_among_many(folder, devices):
    case = cases.IdleCase("idle-memory", devices)
    figures = idle_memory.measure(case, machine.probe(), folder)
    print(scale.table(figures))
    for figure in figures[1:]:
        assert figure.goal_met
        assert idle_memory.THREAD_KIB < figure.full < 1.25 * figure.tenth
