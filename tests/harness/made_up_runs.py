"""Results of every shape that a plan can have, with made-up figures."""

import itertools
import random
from datetime import UTC, datetime

from penstock.results.models import (
    BdevCase,
    Capacity,
    Check,
    CpuUse,
    Environment,
    Flow,
    GuestCase,
    Results,
    Sample,
    Trial,
)
from penstock.specs import LimitSpec, VhostPlan
from penstock.util import histograms


def latencies(mean_us):
    return {int(mean_us * ns): n for ns, n in ((800, 9000), (2000, 900), (5000, 95), (20000, 5))}


def sample(vm, iops, stack="blk/split", mean_us=100, histogram=None, series=()):
    histogram = histogram or latencies(mean_us)
    p50, p99, p99_9 = histograms.percentiles_us(histogram, (50, 99, 99.9))
    read = Flow(
        ios=sum(histogram.values()),
        iops=iops,
        bytes_per_s=iops * 4096,
        mean_us=mean_us,
        p50_us=p50,
        p99_us=p99,
        p99_9_us=p99_9,
        histogram=histogram,
        iops_over_time=list(enumerate(series, 1)),
    )
    return Sample(vm=vm, stack=stack, read=read, write=None)


def lost(vm, why="it hung up"):
    return Sample(vm=vm, stack="blk/split", read=None, write=None, dropped=why)


def case(samples, **more):
    return GuestCase(
        **{"pattern": "randread", "queue_depth": 1, "block_size": 4096} | more, samples=samples
    )


def run(cases, plan=None, accel="tcg", cpu="Some CPU", **more):
    environment = Environment(
        cpu=cpu, cores=16, kernel="6.1", accel=accel, target_cores=[0], versions={"fio": "3.33"}
    )
    started = datetime(2025, 1, 2, tzinfo=UTC)
    return Results(
        started=started, plan=plan or VhostPlan(), environment=environment, cases=cases, **more
    )


def crowd(text="text"):
    """72 limited VMs, of which one stalls and one drops out, with `text` wherever text can be."""
    noise, limit = random.Random(1), LimitSpec(iops=1000, tolerance=5)
    series = [[noise.gauss(1000, 20) for _ in range(60)] for _ in range(71)]
    series[5][20:26] = [0] * 6
    samples = [sample(f"vm-{n}", sum(each) / 60, series=each) for n, each in enumerate(series)]
    samples[0].vm = text
    return run(
        [case([*samples, lost("vm-71", text)], limit=limit, pattern=text)],
        VhostPlan(description=text, limit=limit),
        cpu=text,
        scale=[text],
        method={text: text},
        checks=[Check(name=text, passed=False, detail=text, case=text)],
        capacity=[Capacity(label=text, vms=48, trials=[Trial(vms=72, passed=False, detail=text)])],
    )


def core_scaling(factor=1.0):
    cases = []
    stacks = {"blk/lvol": 190e3, "scsi/split": 170e3, "kernel/vhost-scsi": 30e3}
    for stack, cores, depth, repeat in itertools.product(stacks, (1, 2, 4), (1, 32), (1, 2, 3)):
        iops = factor * stacks[stack] * (0.94 + 0.03 * repeat) * depth / (depth + 9) / cores**0.2
        samples = [sample(f"vm-{n}", iops, stack, 1e6 * depth / iops) for n in range(2 * cores)]
        cpu = CpuUse(host_cores=3 * cores, target_cores=cores)
        cases.append(case(samples, target_cores=cores, queue_depth=depth, repeat=repeat, cpu=cpu))
    return run(cases, accel="kvm")


def engines(name="io_uring"):
    cases = [
        BdevCase(
            engine=engine,
            pattern="randread",
            queue_depth=depth,
            block_size=4096,
            iops=(iops := 1e9 / cost_ns * depth / (depth + 20)),
            bytes_per_s=iops * 4096,
            mean_us=1e6 * depth / iops,
            histogram=latencies(1e6 * depth / iops),
            submit_ns=0.75 * cost_ns,
            complete_ns=0.25 * cost_ns,
        )
        for engine, cost_ns in (("libaio", 1600), (name, 1000))
        for depth in (1, 8, 64)
    ]
    return run([], accel=None, bdev_cases=cases)
