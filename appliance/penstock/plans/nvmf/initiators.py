"""The initiator of a plan, on this host: `penstock-perf`, fio on the kernel's driver, or SPDK's."""

from dataclasses import replace

from penstock.host import facts, kernel_nvmf
from penstock.host.endpoints import Endpoint
from penstock.host.kernel_nvmf import Tag
from penstock.host.workspace import Workspace
from penstock.load import perf, spdk
from penstock.plans.bdev import engines
from penstock.plans.bdev.devices import Device
from penstock.plans.nvmf import targets
from penstock.plans.nvmf.specs import NvmfPlan, Step
from penstock.plans.nvmf.targets import Support
from penstock.plans.protocol import why_not
from penstock.results.models import Totals
from penstock.ssh.connection import Host
from penstock.util import processes


def support(plan: NvmfPlan) -> Support:
    """Find out which initiators this host can run."""
    return Support.here(
        penstock=why_not(perf.program),
        kernel=kernel_nvmf.obstacle(f"nvme_{plan.fabric.transport}")
        or why_not(lambda: processes.require_program("fio"))
        or (None if processes.find_program("nvme") else "nvme-cli is not installed"),
        spdk=why_not(lambda: spdk.find_program(plan.fabric.spdk_dir, spdk.NVME_PERF)),
    )


def measure(
    plan: NvmfPlan, step: Step, endpoint: Endpoint, tag: Tag, workspace: Workspace, host: Host
) -> Totals:
    """Run one load. The target's `host` starts to count its CPU time just before the load."""
    count, cores = plan.matrix.subsystems, facts.choose_target_cores(step.initiator_cores)
    workload = perf.Workload.of(plan.load, step.pattern, step.queue_depth, cores)
    workload = replace(workload, block_size=plan.load.block_size_of(step.pattern))
    if step.initiator == "kernel":
        try:
            paths = kernel_nvmf.connect(tag, count, endpoint)
            # The kernel gives each core its own connection, so list a device once for each core.
            devices = [Device(str(path), path) for path in paths for _ in range(step.connections)]
            host.call(targets.start_counting)
            return engines.measure("libaio", workload, devices, workspace)
        finally:
            with processes.uninterrupted():
                kernel_nvmf.disconnect(tag)
    address = " ".join(f"{key}:{value}" for key, value in endpoint.parameters.items())
    ids = [f"{address} subnqn:{tag.subsystem(n)} hostnqn:{tag.host}" for n in range(count)]
    host.call(targets.start_counting)
    if step.initiator == "penstock":
        subsystems = perf.on_subsystems(ids, step.connections)
        return engines.run_perf(subsystems, workload, workspace, hugepages=False)
    # SPDK pairs cores with namespaces until it has used each of both.
    queues = step.connections * count // max(len(cores), count)
    program = spdk.find_program(plan.fabric.spdk_dir, spdk.NVME_PERF)
    memory_mib = targets.SPDK_MEMORY_MIB * len(cores)
    command = spdk.nvme_perf_command(program, ids, workload, queues, memory_mib)
    environment = spdk.environment(workspace.folder)
    output, _ = engines.run([*command, "-LL"], workspace, workload, env=environment)
    return spdk.read_nvme_perf(output, workload.block_size)
