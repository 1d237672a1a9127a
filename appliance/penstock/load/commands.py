"""The names that `bench` still uses. They go once it builds its commands with `perf`."""

from collections.abc import Sequence
from pathlib import Path

from penstock.load import fio_jobs, perf

Command = perf.Command
Call = perf.RpcCall
MEMORY_DRIVE = perf.MEMORY_DRIVE
find_fio_engine, report_in = fio_jobs.find_engine, perf.find_report
write_config, attach_call = perf.write_config, perf.attach_call


def perf_on_bdevs(config: Path) -> perf.Command:
    return [perf.program(), *perf.on_bdevs(config)]


def perf_on_drives(transports: Sequence[tuple[str, str]]) -> perf.Command:
    return [perf.program(), *perf.on_drives(transports)]


def perf_load(pattern: str, io_bytes: int, queue_depth: int, cores: Sequence[int]) -> perf.Command:
    load = ["-w", pattern, "-o", str(io_bytes), "-q", str(queue_depth)]
    return [*load, "-m", perf.core_list(cores), "--format", "json"]
