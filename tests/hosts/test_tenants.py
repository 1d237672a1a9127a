"""Tenants across two hosts, each of which has its own copy of their group."""

import pytest

from penstock import results

PLAN = """
name = "two"
hosts = ["a", "b"]
fleet = { memory = "192MiB", disk_size = "16MiB", setup = "agent", memory_backing = "memfd" }
load = { queue_depth = 16, runtime = 10 }
matrix = { alone = false }
group = [{ name = "drive", iops = 100, tolerance = "10%" }]
tenant = [
    { name = "db", limit = { group = "drive", min_iops = 80 } },
    { name = "batch", vms = 2, limit = { group = "drive" }, load.pattern = "randwrite" },
]
"""


@pytest.mark.slow
@pytest.mark.guest
@pytest.mark.quiet
def test_each_host_limits_its_own_guests_of_each_tenant(lan):
    (plan := lan.folder / "plan.toml").write_text(PLAN)

    lan.desk.penstock("run", plan, "-o", lan.folder / "out")

    cases = results.load(lan.folder / "out" / "results.json").cases
    assert [(case.tenant, each.host, each.iops) for case in cases for each in case.samples] == [
        ("db", "a", pytest.approx(80, abs=8)),
        ("batch", "b", pytest.approx(100, abs=8)),
        ("batch", "a", pytest.approx(20, abs=8)),
    ]
