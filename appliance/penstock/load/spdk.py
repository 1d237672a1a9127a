"""Builds the command lines of SPDK's programs, starts its servers, and reads its reports.

The user supplies the SPDK build. Its programs use no hugepages or PCI devices unless asked to.
"""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from penstock.errors import PenstockError
from penstock.load import perf
from penstock.load.perf import Command, Workload
from penstock.results.models import Totals
from penstock.target import Target, check_socket_path
from penstock.util import processes

NVME_PERF = "spdk_nvme_perf"
_START_TIMEOUT_S = 60


def find_program(tree: Path | None, name: str) -> Path:
    """Find a program in a built tree, or under the prefix of `make install`."""
    if not tree:
        raise PenstockError("no SPDK is named in spdk_dir")
    for folder in ("build/bin", "bin"):
        if os.access(program := tree.absolute() / folder / name, os.X_OK):
            return program
    raise PenstockError(f"{tree.absolute() / 'build/bin' / name} does not exist")


def environment(folder: Path) -> dict[str, str]:
    """The environment that keeps DPDK's run-time files in `folder`, and out of /var/run."""
    return {**os.environ, "RUNTIME_DIRECTORY": str(folder)}


def app_command(
    program: Path,
    cores: Sequence[int],
    rpc_socket: Path,
    memory_mib: int | None,
    *flags: str | Path,
) -> Command:
    """The command of `vhost`, `nvmf_tgt` or `bdevperf`.

    With `memory_mib` it runs in ordinary memory. Without, it takes hugepages and PCI devices.
    """
    check_socket_path(rpc_socket)
    memory = ["--no-huge", "-s", str(memory_mib), "-u"] if memory_mib else []
    quiet = ["--num-trace-entries", "0", "--disable-cpumask-locks", "--limit-coredump"]
    return [program, "-m", perf.core_list(cores), "-r", rpc_socket, *memory, *quiet, *flags]


def initialise(
    process: subprocess.Popen[bytes], log: Path, client: Target, devices: int, examine: bool = True
) -> None:
    """Start a server that was given --wait-for-rpc, with buffers for this many devices."""
    listens = partial(processes.accepts_connections, client.rpc_socket)
    processes.await_ready(process, listens, log, _START_TIMEOUT_S)
    # SPDK gives each controller a thread, whose bdev and accel channels each fill a cache of 128
    # small and 16 large buffers from the buffer pools. A thread that cannot fill its caches serves
    # nothing, so add what they take to the default sizes.
    caches = 2 * devices
    client.call(
        "iobuf_set_options",
        small_pool_count=8192 + 128 * caches,
        large_pool_count=1024 + 16 * caches,
    )
    if not examine:
        client.call("bdev_set_options", bdev_auto_examine=False)
    client.call("framework_start_init")


def nvme_perf_command(
    program: Path, transport_ids: Sequence[str], workload: Workload, queues: int, memory_mib: int
) -> Command:
    """The command of `spdk_nvme_perf`, with `queues` for each pair of a core and a namespace."""
    # Its depth is that of all the queues of a pair together.
    flags = replace(workload, queue_depth=workload.queue_depth * queues).flags()
    flags += ["-c", perf.core_list(workload.cores), "-P", str(queues), "-a", str(workload.ramp_s)]
    flags += [word for each in transport_ids for word in ("-r", each)]
    return [program, *flags, "--no-huge", "-s", str(memory_mib)]


def read_nvme_perf(output: str, block_size: int) -> Totals:
    """Read the total of `spdk_nvme_perf`, and the histograms that it prints with -LL."""
    total = re.search(r"^Total\s*:\s*([\d.]+)\s+[\d.]+\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        raise PenstockError(f"{NVME_PERF} printed no total:\n{processes.tail(output)}")
    buckets = re.findall(r"[\d.]+ - +([\d.]+): +[\d.]+% +\( *(\d+)\)", output)
    return perf.totals(float(total[1]), float(total[2]), block_size, buckets)
