"""Matrices, shipped plans, `--set`, `--scale` and `--dry-run`, none of which needs a guest."""

import json

import pytest

from penstock.errors import PenstockError
from penstock.host.facts import Obstacle
from penstock.plans import capacity, loader, scaler
from penstock.plans.vhost import estimates, matrix, scaling, workloads
from penstock.storage import files
from penstock.util.units import GIB, MIB
from penstock.vm import fleet_storage

LAPTOP = scaling.Resources(
    cores=2,
    kvm=False,
    memory_bytes=22 * GIB,
    hugepage_bytes=0,
    storage_bytes=50 * GIB,
    obstacles={"kernel/vhost-scsi": Obstacle("no module", "load it")},
)
SERVER = scaling.Resources(
    cores=112, kvm=True, memory_bytes=64 * GIB, hugepage_bytes=300 * GIB, storage_bytes=2000 * GIB
)
WITH_GUESTS = ["core-scaling", "rate-limit", "per-drive", "capacity", "demo"]


def shipped(name, *settings):
    return loader.load(loader.find(name), loader.parse_overrides(settings))


def shrink(plan, pinned=(), host=LAPTOP):
    return scaler.shrink(plan, lambda each: scaling.fit(each, host), pinned)


def shapes(plan):
    return [(setup.target.cores, setup.fleet.vms) for setup in matrix.setups(plan)]


def test_core_scaling_has_six_vms_a_core_and_36_at_most():
    plan = shipped("core-scaling")

    published = [(1, 6), (2, 12), (3, 18), (4, 24), (5, 30), (6, 36), (8, 36), (10, 36), (12, 36)]
    assert shapes(plan) == published * 4
    assert matrix.setups(plan)[-1].stacks == "kernel/vhost-scsi"
    assert len(workloads.expand(plan)) == 3 * 4 * 3


def test_divided_drive_gives_each_vm_the_most_that_fits(tmp_path):
    files.create_file(tmp_path / "drive", 1000 * MIB)

    split, lvol, *_ = matrix.setups(shipped("per-drive", f"target.path={tmp_path}/drive"))

    assert split.fleet.disk_size == 500 * MIB
    assert 998 * MIB <= fleet_storage.needed_bytes(lvol.fleet) <= 1000 * MIB


def test_setting_a_key_replaces_the_range_that_the_plan_gave_it():
    plan = shipped("rate-limit", "fleet.vms=5", "matrix.stack=blk/split, blk/lvol", "limit.iops=2k")

    assert [str(setup) for setup in matrix.setups(plan)] == [
        "blk/split, 4 cores, 5 VMs",
        "blk/lvol, 4 cores, 5 VMs",
    ]
    assert (plan.limit.iops, plan.limit.tolerance) == (2000, 5)
    assert shipped("rate-limit", "limit=").limit is None
    assert shapes(shipped("core-scaling", "matrix.vms=[2, 3]", "target.cores=2"))[:2] == [
        (2, 2),
        (2, 3),
    ]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("fleet.vsm=4", "--set fleet.vsm: unknown key; did you mean `vms`?"),
        ("flete.vms=4", "--set flete: unknown key; did you mean `fleet`?"),
        ("vms=4", "--set vms: unknown key; `vms` belongs under [fleet]"),
        ("limit.iops=10,000", "--set limit.iops: [10, '000'] is not a count; write it like"),
        ("fleet.vms", "--set fleet.vms: write it like --set fleet.vms=4"),
        ("name.first=a", "`name` is not a table"),
    ],
)
def test_bad_setting_is_named_as_the_flag(setting, expected):
    with pytest.raises(PenstockError) as failure:
        shipped("rate-limit", setting)

    assert expected in str(failure.value)


def test_misspelt_plan_name_is_not_found_and_gets_a_suggestion(penstock):
    done = penstock("run", "rate_limit", "--json", status=4)

    assert "did you mean rate-limit" in json.loads(done.stdout)["error"]["message"]


@pytest.mark.parametrize("name", WITH_GUESTS)
def test_scaled_plan_fits_a_small_host_and_every_change_is_listed(name):
    plan = shipped(name)

    small, changes = shrink(plan, host=LAPTOP.model_copy(update={"memory_bytes": 3 * GIB}))

    assert all(cores == 1 and vms <= 4 for cores, vms in shapes(small))
    assert max(cost.memory_bytes for cost in estimates.costs(small)) < 3 * GIB
    assert sum(cost.seconds for cost in estimates.costs(small)) < 20 * 60
    assert (small.load.pattern, small.load.queue_depth) == (
        plan.load.pattern,
        plan.load.queue_depth,
    )
    before, after = plan.model_dump(), small.model_dump()
    assert {change.partition(":")[0] for change in changes} == {
        f"{table}.{key}"
        for table, keys in before.items()
        if isinstance(keys, dict)
        for key in keys
        if keys[key] != after[table][key]
    }


def test_stack_that_the_host_cannot_run_is_dropped_with_the_reason():
    small, changes = shrink(shipped("rate-limit"))

    assert small.matrix.stack == ("scsi/split", "scsi/lvol", "blk/lvol")
    assert any("kernel/vhost-scsi: no module" in change for change in changes)
    with pytest.raises(PenstockError, match="none of the plan's stacks"):
        shrink(shipped("rate-limit", "matrix.stack=kernel/vhost-scsi"))


def test_scale_fits_the_rest_around_what_was_set():
    small, _ = shrink(shipped("rate-limit", "fleet.vms=72"), ["fleet.vms"])

    assert (small.fleet.vms, small.fleet.memory, small.limit.iops) == (72, 192 * MIB, 10)
    assert small.load.runtime * small.limit.iops >= 400


@pytest.mark.parametrize(
    ("settings", "iops", "where"),
    [
        (["fleet.vms=4"], 100, "guest"),
        (["fleet.vms=24"], 30, "guest"),
        (["fleet.vms=72"], 10, "guest"),
        (["fleet.vms=100"], 5, "target"),
        (["fleet.vms=200"], 2, "target"),
        (["fleet.vms=100", "limit.iops=10"], 10, "guest"),
        (["fleet.vms=100", "limit.where=guest"], 10, "guest"),
        (["fleet.vms=100", "matrix.stack=blk/lvol,qsd/blk"], 10, "guest"),
    ],
    ids=str,
)
def test_scaled_limit_falls_with_the_guests_but_in_a_cgroup_not_under_ten(settings, iops, where):
    small, _ = shrink(shipped("rate-limit", *settings), loader.parse_overrides(settings))

    assert (small.limit.iops, small.limit.where) == (iops, where)


def test_large_host_keeps_the_published_fleet():
    plan = shipped("rate-limit")

    small, _ = shrink(plan, host=SERVER)

    assert (shapes(small), small.limit, small.fleet.memory) == (shapes(plan), plan.limit, 4 * GIB)


def test_search_finds_every_answer_without_trying_twice_or_far_beyond():
    for answer in range(41):
        tried = []

        def passes(vms, answer=answer, tried=tried):
            tried.append(vms)
            return vms <= answer

        assert capacity.search(3, 37, passes) == (min(answer, 37) if answer >= 3 else 0)
        assert len(set(tried)) == len(tried) <= len(capacity.longest_search(3, 37)) <= 9
        assert max(tried) <= max(3, 2 * answer)


def test_dry_run_estimates_and_says_what_this_host_lacks(penstock, tmp_path, state_dir):
    flags = ["--set", "target.cores=9999", "--set", "fleet.accel=auto"]
    flags += ["--set", "fleet.memory_backing=auto", "--set", "matrix.vms=1,2"]
    flags += ["--set", "fleet.memory=256M"]

    estimate = json.loads(
        penstock("run", "rate-limit", *flags, "--dry-run", "--json", status=1).stdout
    )

    assert estimate["cases"] == 4 * 2 * 2 * 3
    assert estimate["seconds"] > estimate["cases"] * 310
    assert estimate["memory_bytes"] > 2 * 256 * MIB
    assert "lower `cores`" in estimate["obstacles"][0]
    assert not [*tmp_path.iterdir(), *state_dir.iterdir()]


def test_scaled_plan_passes_a_dry_run_here(penstock):
    done = penstock("run", "core-scaling", "--scale", "--dry-run")

    assert "load.runtime: 240 s to 10 s" in done.stderr
    assert " cases in about " in done.stdout


def test_shipped_plans_are_listed(penstock):
    listed = json.loads(penstock("run", "--list", "--json").stdout)

    assert {plan["name"] for plan in listed} >= set(WITH_GUESTS)


def test_setting_that_the_scaled_plan_cannot_keep_is_named(penstock):
    failed = penstock("run", "capacity", "--scale", "--set", "load.block_size=2G", status=1)

    assert "once the plan is scaled, load.block_size: 2 GiB is more than a disk" in failed.stderr


def test_plan_without_guests_takes_the_same_flags(penstock):
    flags = ["--scale", "--set", "load.runtime=1m", "--check"]

    plan = json.loads(penstock("run", "kernel-io", *flags).stdout)

    assert (plan["kind"], plan["load"]["runtime"], plan["matrix"]["repeats"]) == ("bdev", 60, 1)
    failed = penstock("run", "kernel-io", "--set", "matrix.engines=libaio", status=1)
    assert "did you mean `engine`?" in failed.stderr
