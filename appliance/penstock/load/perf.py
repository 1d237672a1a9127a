"""Builds the command lines of `penstock-perf`, and reads its report."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from penstock.errors import PenstockError
from penstock.results.models import Totals
from penstock.specs import BaseLoadSpec
from penstock.util import histograms, processes

MEMORY_DRIVE = "size_mib=1024,data=off"
"""The settings of a simulated NVMe controller that stores no data."""

Command = list[str | Path]
RpcCall = tuple[str, Mapping[str, object]]


@dataclass(frozen=True)
class Workload:
    """What a load generator does. `cores` is empty for fio in a guest."""

    pattern: str
    block_size: int
    queue_depth: int
    cores: Sequence[int]
    runtime_s: float
    ramp_s: float = 0
    read_percent: int | None = None

    @classmethod
    def of(
        cls,
        load: BaseLoadSpec,
        pattern: str,
        queue_depth: int,
        block_size: int,
        cores: Sequence[int],
    ) -> Self:
        """Pick one pattern, depth and block size from a plan's [load]."""
        mix = load.read_percent if pattern in ("rw", "randrw") else None
        return cls(pattern, block_size, queue_depth, cores, load.runtime, load.ramp, mix)

    def flags(self) -> Command:
        """The flags that `penstock-perf` has in common with SPDK's load generators."""
        flags = ["-w", self.pattern, "-o", str(self.block_size), "-q", str(self.queue_depth)]
        mix = [] if self.read_percent is None else ["-M", str(self.read_percent)]
        return [*flags, *mix, "-t", str(self.runtime_s)]


def core_list(cores: Iterable[int]) -> str:
    """Write cores as `penstock-perf` and SPDK take them, such as "[0,2]"."""
    return f"[{','.join(map(str, cores))}]"


def program() -> Path:
    return processes.find_own_program("penstock-perf")


def command(devices: Sequence[str | Path], workload: Workload, *flags: str) -> Command:
    """A command that prints a JSON report. `devices` is a subcommand and what it is to load."""
    ramp = ["--ramp", str(workload.ramp_s)] if workload.ramp_s else []
    placement = ["-m", core_list(workload.cores)]
    return [program(), *devices, *workload.flags(), *ramp, *placement, "--format", "json", *flags]


def on_bdevs(config: Path) -> Command:
    """The `devices` for every bdev of a configuration, through the block layer."""
    return ["bdev", "--json", config]


def on_drives(transports: Iterable[tuple[str, str]]) -> Command:
    """The `devices` for NVMe drives through the bare driver, by transport type and address."""
    return ["nvme", "-r", *(f"trtype:{kind} traddr:{address}" for kind, address in transports)]


def on_subsystems(transport_ids: Iterable[str], connections: int) -> Command:
    """The `devices` for NVMe-oF subsystems, with this many connections to each."""
    return ["nvme", "-r", *transport_ids, "--queues", str(connections)]


def on_sockets(sockets: Iterable[tuple[str, str | Path]]) -> Command:
    """The `devices` for vhost-user disks, by bus and socket."""
    return ["vhost", *(word for bus, socket in sockets for word in (f"--{bus}", socket))]


def write_config(folder: Path, calls: Sequence[RpcCall]) -> Path:
    """Write a configuration for `on_bdevs` or our fio engine. It opens no pool on its bdevs."""
    everything = [("bdev_set_options", {"bdev_auto_examine": False}), *calls]
    config = [{"method": method, "params": params} for method, params in everything]
    path = folder / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def attach_call(name: str, transport: tuple[str, str]) -> RpcCall:
    """The call that attaches a drive, given its transport type and address."""
    kind, address = transport
    return "bdev_nvme_attach_controller", {"name": name, "trtype": kind, "traddr": address}


def find_report(output: str) -> Any:
    """Find the JSON report of `penstock-perf` or fio among the warnings around it."""
    start = -1
    while (start := output.find("{\n", start + 1)) >= 0:
        try:
            return json.JSONDecoder().raw_decode(output, start)[0]
        except ValueError:
            continue
    raise PenstockError(f"there is no report in this output:\n{processes.tail(output)}")


def totals(iops: float, mean_us: float, block_size: int, buckets: Iterable[Any]) -> Totals:
    """Make totals whose histogram comes from pairs of an upper bound in µs and a count."""
    histogram: Counter[int] = Counter()
    for up_to_us, ios in buckets:
        last_ns = max(0, round(float(up_to_us) * 1000) - 1)
        histogram[histograms.bucket_ns(last_ns)] += int(ios)
    return Totals(iops=iops, bytes_per_s=iops * block_size, mean_us=mean_us, histogram=histogram)
