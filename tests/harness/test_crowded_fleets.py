"""What is done differently when dozens of emulated guests share a few cores."""

import pytest

from penstock.load import fio_servers
from penstock.specs import VhostPlan
from penstock.util import waiting
from penstock.vm import fleet_state

OWN_RATE = {"iops": 10}


def tenants(**second):
    return {"tenant": [{"name": "a", "limit": OWN_RATE}, {"name": "b", **second}]}


@pytest.mark.parametrize(
    ("accel", "vms", "is_crowded"), [("tcg", 8, False), ("tcg", 9, True), ("kvm", 72, False)]
)
def test_only_many_emulated_guests_crowd_two_cpus(accel, vms, is_crowded):
    assert fleet_state.is_crowded(accel, vms, 2) == is_crowded


@pytest.mark.parametrize(
    ("tables", "may_oversleep"),
    [
        ({"limit": OWN_RATE}, True),
        (tenants(limit=OWN_RATE), True),
        ({}, False),
        ({"limit": OWN_RATE, "load": {"job_file": "paced.fio"}}, False),
        ({"limit": OWN_RATE | {"p99": "1ms"}}, False),
        (tenants(), False),
        (tenants(limit=OWN_RATE, start=5), False),
        (tenants(limit=OWN_RATE | {"group": "g"}) | {"group": [{"name": "g", "iops": 99}]}, False),
    ],
)
def test_fio_oversleeps_only_if_no_figure_depends_on_when_jobs_start(tables, may_oversleep):
    assert fio_servers.may_oversleep(VhostPlan.model_validate(tables)) == may_oversleep


def test_costly_checks_come_less_often_up_to_a_bound(monkeypatch):
    sleeps = []
    monkeypatch.setattr(waiting.time, "sleep", sleeps.append)

    waiting.wait_until(lambda: len(sleeps) == 20, 60, interval_s=0.1, backs_off_to_s=0.5)

    assert sleeps == sorted(sleeps)
    assert (sleeps[0], sleeps[-1]) == (0.1, 0.5)
