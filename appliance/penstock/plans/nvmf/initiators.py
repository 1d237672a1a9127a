"""The initiator's end of a plan, on this host: `penstock-perf`, fio on the kernel's, or SPDK's."""

import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from penstock.baselines import spdk
from penstock.errors import PenstockError
from penstock.host import facts, kernel_nvmf
from penstock.host.endpoints import Endpoint
from penstock.host.kernel_nvmf import Tag
from penstock.host.workspace import Workspace
from penstock.load import commands
from penstock.plans.bdev import engines, specs
from penstock.plans.bdev.devices import Device
from penstock.plans.nvmf import targets
from penstock.plans.nvmf.specs import End, NvmfPlan, Point
from penstock.plans.nvmf.targets import Offer
from penstock.util import processes

_SPDK_PERF = "spdk_nvme_perf"


def offer(plan: NvmfPlan) -> Offer:
    """What this host has as an initiator."""
    fabric = plan.fabric
    missing: dict[End, str | None] = {
        "penstock": targets.why_not(lambda: processes.find_own_program("penstock-perf")),
        "kernel": kernel_nvmf.obstacle(f"nvme_{fabric.transport}")
        or targets.why_not(lambda: processes.require_program("fio"))
        or (None if processes.find_program("nvme") else "nvme-cli is not installed"),
        "spdk": targets.why_not(lambda: targets.spdk_program(fabric, _SPDK_PERF)),
    }
    return targets.offer_here(fabric, missing)


def measure(
    plan: NvmfPlan,
    point: Point,
    where: Endpoint,
    tag: Tag,
    space: Workspace,
    begin: Callable[[], None],
) -> dict[str, Any]:
    """The figures of one run. `begin` is called just before the load starts."""
    load, count = plan.load.of(point.pattern), plan.matrix.subsystems
    engine: specs.Engine = "libaio" if point.initiator == "kernel" else "nvme"
    job = specs.Point(
        engine, point.pattern, point.queue_depth, point.initiator_cores, count, point.repeat
    )
    if point.initiator == "kernel":
        try:
            paths = kernel_nvmf.connect(tag, count, where)
            # A core has a connection of its own to each device, and the cores take these in turn.
            drives = [Device(str(path), path) for path in paths for _ in range(point.connections)]
            begin()
            return engines.run_fio(job, load, drives, space)
        finally:
            with processes.uninterrupted():
                kernel_nvmf.disconnect(tag)
    address = " ".join(f"{key}:{value}" for key, value in where.parameters.items())
    names = [f"{address} subnqn:{tag.subsystem(n)} hostnqn:{tag.host}" for n in range(count)]
    begin()
    if point.initiator == "spdk":
        return _spdk(plan, point, load, names, space)
    command: commands.Command = [processes.find_own_program("penstock-perf"), "nvme", "-r", *names]
    command += ["--queues", str(point.connections)]
    return engines.run_perf(command, job, load, space, hugepages=False)


def _spdk(
    plan: NvmfPlan, point: Point, load: specs.LoadSpec, names: list[str], space: Workspace
) -> dict[str, Any]:
    # It pairs cores with namespaces until each has been used. A pair's queues share one depth.
    queues = point.connections * len(names) // max(point.initiator_cores, len(names))
    cores = ",".join(map(str, facts.choose_target_cores(point.initiator_cores)))
    command: commands.Command = [targets.spdk_program(plan.fabric, _SPDK_PERF), "-c", f"[{cores}]"]
    command += ["-P", str(queues), "-q", str(point.queue_depth * queues), "-w", point.pattern]
    command += ["-o", str(load.block_size), "-t", str(load.runtime), "-a", str(load.ramp), "-LL"]
    command += ["--no-huge", "-s", str(targets.SPDK_MEMORY_MIB * point.initiator_cores)]
    if point.pattern in ("rw", "randrw"):
        command += ["-M", str(load.read_percent)]
    command += [word for name in names for word in ("-r", name)]
    output, _ = engines.run(command, space, load, env=spdk.environment(space.folder))
    return read_spdk_report(output, load.block_size)


def read_spdk_report(output: str, block_size: int) -> dict[str, Any]:
    """The total and the histograms that `spdk_nvme_perf -LL` prints."""
    total = re.search(r"^Total\s*:\s*([\d.]+)\s+[\d.]+\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        raise PenstockError(f"{_SPDK_PERF} printed no total:\n{processes.tail(output)}")
    histogram: Counter[int] = Counter()
    for up_to_us, ios in re.findall(r"[\d.]+ - +([\d.]+): +[\d.]+% +\( *(\d+)\)", output):
        histogram[math.ceil(float(up_to_us) * 1000)] += int(ios)
    iops = float(total[1])
    return {
        "iops": iops,
        "bytes_per_s": iops * block_size,
        "mean_us": float(total[2]),
        "histogram": histogram,
    }
