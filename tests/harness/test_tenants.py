"""Plans with tenants, groups and swept limits: reading, changing, scaling and judging them."""

import pytest

from penstock.errors import PenstockError
from penstock.plans import loader
from penstock.plans.vhost import matrix, overlap, workloads
from penstock.results import judge
from penstock.results.models import PromiseCount
from penstock.specs import VhostPlan

from .made_up_runs import case, lost, sample
from .test_plan_options import SERVER, shipped, shrink

TWO = '[[tenant]]\nname = "a"\n[[tenant]]\nname = "b"\n'
GROUP = '[[group]]\nname = "g"\niops = 100\n'
MINIMUMS = GROUP + '[limit]\ngroup = "g"\nmin_iops = 40\n'


@pytest.fixture
def load(tmp_path):
    def load(text, *settings):
        (tmp_path / "plan.toml").write_text(text)
        return loader.load(tmp_path / "plan.toml", loader.parse_overrides(settings))

    return load


def titles(plan):
    return [str(each) for each in workloads.expand(plan)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TWO + "vsm = 2", ":5: tenant.b.vsm: unknown key; did you mean `vms`?"),
        (TWO + "[tenant.limit]\niops = 0", ":6: tenant.b.limit.iops: 0 is not allowed"),
        (TWO + "iops = 5", ":5: tenant.b.iops: unknown key; `iops` belongs under [tenant.limit]"),
        (TWO + "load = { runtime = 5 }", ":5: tenant.b.load.runtime: unknown key; `runtime` bel"),
        (TWO + "load.block_size = [512, 7]", ":5: tenant.b.load.block_size: 7 B is not a multiple"),
        (TWO + 'load.job_file = "no.fio"', ":5: tenant.b.load.job_file: "),
        (TWO + "limit = 5", ":5: tenant.b.limit: this is a table; write [tenant.limit]"),
        (TWO + "start = 16", ":5: tenant.b.start: the tenants need 5 s together"),
        (TWO + "start = 3590\n[load]\nruntime = 3600", "the tenants need 120 s together"),
        (TWO + "limit.iops = [1, 2]", ", or list several under [matrix.limit]"),
        (MINIMUMS + "[matrix]\nvms_per_core = 2\ncores = [1, 2]", "minimums add up to 160"),
        (MINIMUMS + "[capacity]\nmax_vms = 3", "minimums add up to 120"),
        (TWO + '[[tenant]]\nname = "a"', ":6: tenant.a.name: this name is taken"),
        (TWO + "[[tenant]]\nvms = 1", ":5: tenant.name: this key is required"),
        (TWO + "[limit]\niops = 5", ":5: limit: each tenant has its own"),
        (TWO + "[fleet]\nvms = 3", ":6: fleet.vms: each tenant's `vms` settles this too"),
        (TWO + "[capacity]\nmax_vms = 3", ":5: capacity: each tenant's `vms` settles this too"),
        (TWO + "[matrix.limit]\niops = [1, 2]", "matrix.tenant: this is the tenant whose limit is"),
        (TWO + "limit.min_iops = 5", ":5: tenant.b.limit.min_iops: this is a share of a [[group]]"),
        (TWO + 'limit.group = "g"', "tenant.b.limit.group: the plan has no such group; add a"),
        (TWO + "limit.iops = 5\nload.direct = false", ":6: tenant.b.load.direct: without direct"),
        (TWO + GROUP, ":6: group.g.name: no disk is in this group"),
        (
            GROUP + TWO + 'vms = 3\nlimit = { group = "g", min_iops = 40 }',
            ":9: tenant.b.limit.min_iops: this is for each disk, so the minimums add up to 120",
        ),
        ('[[tenants]]\nname = "a"', ":1: tenants: unknown key; did you mean `tenant`?"),
        ("tenant = 3", ":1: tenant: this is a table; write [[tenant]]"),
        ('[[tenant]]\nname = "a"\nstart = 1', ":3: tenant.a.start: every tenant starts late"),
        ('[limit]\nwhere = "guest"\np99 = "1ms"', ":2: limit.where: a cgroup has no `p99`"),
        ('[limit]\np99 = "1ms"\nburst = "1s"', ":3: limit.burst: a burst saves up a rate"),
        ("[limit]\niops = 5\n[matrix.limit]\niops = [1]", ":4: matrix.limit.iops: the limit has"),
        (
            f"[load]\nqueue_depth = {[*range(1, 200)]}\n[matrix.limit]\niops = {[*range(1, 200)]}",
            ":1: load: the lists make over 10,000 loads",
        ),
    ],
    ids=lambda value: value[-28:],
)
def test_mistake_is_named_with_its_tenant_and_line(load, text, expected):
    with pytest.raises(PenstockError) as failure:
        load(text)

    assert expected in str(failure.value)


def test_each_host_has_its_own_group_to_give_minimums_from(load):
    text = GROUP + TWO + 'vms = 4\nlimit = { group = "g", min_iops = 50 }'

    assert load(text, "hosts=one,two").tenant[1].limit.where == "target"
    with pytest.raises(PenstockError, match="add up to 150"):
        load(text, "hosts=one,two", "tenant.b.vms=5")


def test_settings_name_a_tenant_or_a_group(load):
    plan = shipped(
        "noisy-neighbour",
        *("tenant.db.limit.min_iops=", "tenant.batch.vms=7", "group.drive.iops=5k"),
    )

    assert (plan.tenant[0].limit.min_iops, plan.group[0].iops) == (None, 5000)
    assert [setup.fleet.vms for setup in matrix.setups(plan)] == [8]
    assert [each.name for each in shipped("noisy-neighbour", "tenant.batch=").tenant] == ["db"]
    assert load('[[tenant]]\nname = "a.b"', "tenant.a.b.vms=2").tenant[0].vms == 2
    with pytest.raises(PenstockError, match=r"--set tenant\.dv\.vms: no \[\[tenant\]\] has this"):
        shipped("noisy-neighbour", "tenant.dv.vms=2")
    with pytest.raises(PenstockError, match=r"--set tenant\.db\.vms: 0 is not allowed"):
        shipped("noisy-neighbour", "tenant.db.vms=0")


def test_tenants_take_the_plans_lists_in_step_and_combine_their_own(load):
    plan = load("[load]\nqueue_depth = [1, 8]\n" + TWO + 'load.pattern = ["read", "write"]')

    assert titles(plan) == [
        f"a randread at depth {depth} + b {pattern} at depth {depth}"
        for depth in (1, 8)
        for pattern in ("read", "write")
    ]


def test_tenant_has_its_own_job_file(load, tmp_path):
    (tmp_path / "log.fio").write_text("[log]\nrw=write\nbs=64k\ntime_based\nruntime=5\n")

    plan = load('[load]\npattern = "randrw"\n' + TWO + 'load.job_file = "log.fio"')

    assert [part.fio.name for part in workloads.expand(plan)[0].parts] == ["randrw", "log"]
    assert list(workloads.jobs(plan)) == ["log of b"]


def test_job_that_could_end_before_or_after_the_other_tenants_is_refused(load, tmp_path):
    (tmp_path / "once.fio").write_text("[once]\nrw=write\nio_size=1m\n")
    text = TWO + 'load.job_file = "once.fio"'

    assert len(load(text, "tenant.a=").tenant) == 1
    with pytest.raises(PenstockError, match=r":5: tenant\.b\.load\.job_file: job once ends when"):
        load(text)


def test_block_sizes_and_swept_limits_each_give_a_load_with_its_own_title():
    plan = shipped("demo", "load.block_size=4k,1m", "matrix.limit.iops=50,80")

    assert titles(plan) == [
        f"randread of {size} at depth 16 ({iops} IOPS)"
        for size in ("4 KiB", "1 MiB")
        for iops in (50, 80)
    ]
    assert VhostPlan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize(
    ("settings", "fills"),
    [
        ([], [1, 0]),
        (["tenant.batch.load.pattern=write,rw", "fleet.thin=true"], [1, 1]),
        (["target.backend=null"], [0, 0]),
        (["load.precondition=false"], [0, 0]),
        (["load.precondition=true"], [1, 1]),
        (["load.precondition=steady"], [2, 2]),
    ],
    ids=str,
)
def test_disks_that_are_read_are_filled_unless_the_plan_says_otherwise(settings, fills):
    plan = shipped("noisy-neighbour", *settings)

    assert workloads.fills(plan) == list(zip([slice(0, 1), slice(1, 4)], fills, strict=True))


def test_only_a_plan_that_reads_the_users_drive_by_default_spares_its_data(tmp_path):
    (tmp_path / "drive").touch()
    named = f"target.path={tmp_path}/drive"
    plans = [[named], [], [named, "load.pattern=read,write"], [named, "load.precondition=true"]]

    spares = [workloads.spares_data(shipped("demo", *settings)) for settings in plans]

    assert spares == [True, False, False, False]


def test_scale_keeps_the_tenants_proportions():
    small, changes = shrink(shipped("noisy-neighbour"))

    (db, batch), (group,) = small.tenant, small.group
    assert (db.vms, batch.vms) == (1, 3)
    assert group.iops == 2 * db.limit.min_iops == db.criteria.min_iops / 0.45 <= 500
    assert 0 < batch.start <= small.load.runtime - 10 <= 10
    assert any(each.startswith("tenant.db.limit.min_iops: 10,000 to ") for each in changes)
    assert shrink(shipped("noisy-neighbour"), host=SERVER)[0].group[0].iops == 20_000


def test_scale_shrinks_tenants_in_proportion_unless_one_is_set():
    plan = shipped("noisy-neighbour", "tenant.batch.vms=71")

    assert [each.vms for each in shrink(plan)[0].tenant] == [1, 3]
    assert [each.vms for each in shrink(plan, ["tenant.batch.vms"])[0].tenant] == [1, 71]


def test_scale_keeps_the_steps_of_a_sweep():
    plan = shipped("demo", "matrix.limit.iops=100,2k,5k,10k")

    assert shrink(plan)[0].matrix.limit.iops == (10, 20, 50, 100)


def test_scale_counts_a_bandwidth_in_the_tenants_own_requests(load):
    text = TWO + 'limit = { bandwidth = "200MiB/s" }\nload.block_size = "1M"'

    assert shrink(load(text))[0].tenant[1].limit.bandwidth == 100 << 20


def test_scale_leaves_time_for_the_largest_requests():
    settings = "limit.iops=", "limit.bandwidth=9M", "load.block_size=4k,64k", "load.runtime=5m"

    small, _ = shrink(shipped("demo", *settings))

    assert small.load.runtime * small.limit.bandwidth >= 350 * (64 << 10)


def test_scale_lowers_a_minimum_in_a_group_that_has_no_rate(load):
    small, _ = shrink(load(MINIMUMS, "group.g.iops=", "limit.min_iops=10k"))

    assert small.limit.min_iops == 100


def judged(limits, iops, group=None, *, alone=(0, 0), b=None, **tables):
    """Each check's name, with True, False or None for one that could not be judged."""
    tenants = [{"name": name, "limit": limit} for name, limit in zip("ab", limits, strict=True)]
    tenants[1] |= b or {}
    groups = [] if group is None else [{"name": "g", **group}]
    plan = VhostPlan.model_validate({"tenant": tenants, "group": groups, **tables})
    cases = [
        case([sample("vm", it) if isinstance(it, int) else it], tenant=own.name, limit=own.limit)
        for own, it in zip(plan.tenant, iops, strict=True)
    ]
    for each, own, by_itself in zip(cases, plan.tenant, alone, strict=True):
        each.start_s, each.alone = own.start, [sample("vm", by_itself)] if by_itself else None
    checks = judge.check_together(plan, cases, "")
    found = {check.name: check.passed if check.judged else None for check in checks}
    return {name: it for name, it in found.items() if not (it and "every VM finished" in name)}


IN_G = {"group": "g"}
GROUP_HOLDS = "group g: within 5% of the limit"


@pytest.mark.parametrize(("iops", "passed"), [(96, True), (94, False), (106, False)])
def test_limit_is_judged_though_the_plan_gives_no_tolerance(iops, passed):
    assert judged([{"iops": 100}, None], [iops, 9]) == {"a: within 5% of the limit": passed}


@pytest.mark.parametrize(("first", "held"), [(58, True), (56, False)])
def test_minimum_and_group_are_judged(first, held):
    assert judged([IN_G | {"min_iops": 60}, IN_G], [first, 100 - first], {"iops": 100}) == {
        "a: at most 5% under the minimum of 60 IOPS": held,
        GROUP_HOLDS: True,
    }


@pytest.mark.parametrize(
    ("iops", "expected"),
    [
        ([50, 50], {"a: at most 5% over the limit": True, GROUP_HOLDS: True}),
        ([90, 10], {"a: at most 5% over the limit": False, GROUP_HOLDS: True}),
        ([50, 20], {"a: within 5% of the limit": False, GROUP_HOLDS: False}),
        ([80, 40], {"a: at most 5% over the limit": True, GROUP_HOLDS: False}),
    ],
    ids=str,
)
def test_only_a_full_group_excuses_a_disk_under_its_own_limit(iops, expected):
    assert judged([IN_G | {"iops": 80}, IN_G], iops, {"iops": 100}) == expected


def test_group_need_not_be_full_if_each_disk_is_at_its_own_limit():
    found = judged([IN_G | {"iops": 30}] * 2, [30, 30], {"iops": 100})

    assert found["group g: at most 5% over the limit"] and all(found.values())


def test_each_hosts_group_is_judged_by_itself():
    here, there = (sample(host, 100).model_copy(update={"host": host}) for host in "xy")

    assert judged([IN_G, IN_G], [here, there], {"iops": 100}) == {GROUP_HOLDS: True}


def test_burst_may_come_on_top_of_the_rate():
    limits = [{"iops": 100, "burst": "2s"}] * 2

    assert list(judged(limits, [114, 116], load={"runtime": 20}).values()) == [True, False]
    assert list(judged(limits, [126, 124], b={"start": 10}).values()) == [False, True]


@pytest.mark.parametrize(
    ("more", "iops", "alone", "passed"),
    [
        ({}, [71, 29], [100, 100], True),
        ({}, [69, 31], [100, 100], False),
        ({}, [81, 19], [100, 100], False),
        ({}, [30, 70], [35, 100], None),
        ({}, [50, 50], [0, 0], None),
        ({"min_iops": 40}, [60, 40], [100, 100], None),
        ({"min_iops": 10}, [60, 40], [100, 100], False),
    ],
    ids=str,
)
def test_weights_are_judged_between_tenants_that_ask_for_their_shares(more, iops, alone, passed):
    found = judged([IN_G | {"weight": 300}, IN_G | more], iops, {"iops": 100}, alone=alone)

    assert [it for name, it in found.items() if "by weight" in name] == [passed]


@pytest.mark.parametrize(("slow", "passed"), [(9, True), (11, False)])
def test_quiet_time_before_a_late_tenant_does_not_hide_its_neighbours_p99(slow, passed):
    early = sample("vm", 100, histogram={100_000: 50_000, 9_000_000: slow})

    found = judged([None, None], [early, 5], b={"start": 10}, criteria={"p99": "3ms"})

    assert found["a: p99 at most 3,000 µs"] == passed


@pytest.mark.parametrize(("late", "kept"), [(10, True), (11, False)])
def test_promise_is_judged_by_the_targets_count_and_may_hold_the_others_back(late, kept):
    promised = sample("vm", 50)
    promised.promise = PromiseCount(requests=1000, late_requests=late, state="kept")

    assert judged([{"p99": "1ms"}, {"iops": 100}], [promised, 20]) == {
        "a: the promised p99 of 1 ms": kept,
        "b: at most 5% over the limit": True,
    }


def test_what_a_load_cannot_test_is_not_judged_and_says_so():
    limits = [{"write_iops": 5}, IN_G | {"weight": 300, "p99": "1ms"}]

    assert judged(limits, [50, 50], {"queue_depth": 8}) == dict.fromkeys(
        [
            "a: the limit of 5 write IOPS",
            "b: the promised p99 of 1 ms",
            "group g: shares by weight",
            "group g",
        ]
    )


def test_plans_criteria_hold_for_every_tenant_unless_it_has_its_own():
    tenants = [{"name": "a", "criteria": {"min_iops": 9}}, {"name": "b"}]
    plan = VhostPlan.model_validate({"tenant": tenants, "criteria": {"min_iops": 5, "p99": "1ms"}})

    assert [plan.criteria_of(name).given() for name in "ab"] == [
        {"p99": 1000, "min_iops": 9},
        {"p99": 1000, "min_iops": 5},
    ]


def test_no_tenant_passes_because_its_neighbour_dropped_out():
    found = judged([{"iops": 100}, None], [100, lost("gone")])

    assert found == {"b: every VM finished": False}


def test_rates_are_those_of_the_time_in_which_all_tenants_ran():
    early = sample("early", 250, histogram={1: 2500}, series=[400] * 5 + [100] * 5)
    late = sample("late", 300, histogram={1: 1500}, series=[0] * 5 + [300] * 5)

    overlap.keep_rates_of_overlap([early, late], 5)

    assert (early.iops, early.read.bytes_per_s, late.iops) == (100, 100 * 4096, 300)


def test_short_job_beside_a_long_one_does_not_end_the_time_in_which_all_tenants_ran():
    early = sample("early", 250, histogram={1: 2500}, series=[400] * 5 + [100] * 5)
    early.trim = sample("", 2, histogram={1: 20}, series=[10, 10]).read

    overlap.keep_rates_of_overlap([early], 5)

    assert (early.read.iops, early.trim.iops) == (100, 0)


def test_guest_that_a_late_tenant_starves_fails_the_run():
    starved = sample("starved", 50, histogram={1: 500}, series=[100] * 5 + [0] * 5)

    overlap.keep_rates_of_overlap([starved], 5)

    assert judged([{"iops": 100}, None], [starved, 9]) == {"a: every VM finished": False}
