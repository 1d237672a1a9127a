"""A host whose hugepages are all of 1 GiB, on a made-up sysfs."""

import pytest

from penstock import doctor
from penstock.errors import PenstockError
from penstock.fleets import layout
from penstock.host import facts
from penstock.host.topology import Node, Topology
from penstock.specs import FleetSpec, TargetSpec
from penstock.util.units import GIB


@pytest.fixture(autouse=True)
def only_large_pages(tmp_path, monkeypatch):
    for size_kib, counts in {2048: (0, 0, 0), 1048576: (16, 14, 2)}.items():
        (pool := tmp_path / f"hugepages-{size_kib}kB").mkdir()
        for name, count in zip(("nr", "free", "resv"), counts, strict=True):
            (pool / f"{name}_hugepages").write_text(f"{count}\n")
    monkeypatch.setattr(facts, "HUGEPAGE_POOL", tmp_path / "hugepages-2048kB")
    monkeypatch.setattr(facts, "_proc_field", lambda _, name: {"Hugepagesize": "1048576 kB"}[name])


def test_doctor_shows_them_and_its_fix_reserves_no_more_of_them():
    check = doctor._hugepages()
    assert "0 B free in 2 MiB pages" in check.detail
    assert "12 of 16 pages of 1 GiB free" in check.detail
    assert "sysctl" not in check.fix and check.fix.endswith("hugepages-2048kB/nr_hugepages")


def check_memory(**keys):
    host = Topology((Node(0, ((0,), (1,)), GIB, {GIB: facts.free_hugepage_bytes(GIB)}),))
    spec = FleetSpec(memory=GIB, memory_backing="hugepages", **keys)
    layout.check_memory(host, layout.place(layout.Setup(spec, TargetSpec()), host))


def test_plan_that_demands_small_hugepages_is_told_of_the_large_ones():
    wanted = r"`page_size` could use the 12 of 16 pages of 1 GiB.*echo 512 "
    with pytest.raises(PenstockError, match=wanted):
        check_memory()


def test_plan_may_use_the_large_ones_that_are_free():
    check_memory(page_size=GIB, vms=12)
    with pytest.raises(PenstockError, match=r"in pages of 1 GiB.*sysctl vm.nr_hugepages=17`"):
        check_memory(page_size=GIB, vms=13)
