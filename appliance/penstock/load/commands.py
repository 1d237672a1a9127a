"""What it takes to run `penstock-perf` and the fio engine on bdevs. The benchmark shares it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from penstock.errors import PenstockError
from penstock.util import processes

ENGINE_NAME = "libpenstock_fio.so"
MEMORY_DRIVE = "size_mib=1024,data=off"

Command = list[str | Path]
Call = tuple[str, Mapping[str, object]]


def find_fio_engine() -> Path:
    """It is beside `penstock-perf` in a checkout, and under lib/penstock in a package."""
    folder = processes.find_own_program("penstock-perf").resolve().parent
    for engine in (folder / ENGINE_NAME, folder.parent / "lib" / "penstock" / ENGINE_NAME):
        if engine.exists():
            return engine
    raise PenstockError(f"{folder / ENGINE_NAME} is missing; run `make build`, or install the .deb")


def write_config(folder: Path, calls: Sequence[Call]) -> Path:
    """A configuration with these calls. No pool that is found on their bdevs is opened."""
    everything = [("bdev_set_options", {"bdev_auto_examine": False}), *calls]
    config = [{"method": method, "params": params} for method, params in everything]
    path = folder / "config.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": config}]}))
    return path


def attach_call(name: str, transport: tuple[str, str]) -> Call:
    """The call that attaches a drive, given its transport's type and address."""
    kind, address = transport
    return "bdev_nvme_attach_controller", {"name": name, "trtype": kind, "traddr": address}


def perf_on_bdevs(config: Path) -> Command:
    """The start of a command that loads every bdev of a configuration."""
    return [processes.find_own_program("penstock-perf"), "bdev", "--json", config]


def perf_on_drives(transports: Sequence[tuple[str, str]]) -> Command:
    """The start of a command that loads drives with the bare driver."""
    named = [f"trtype:{kind} traddr:{address}" for kind, address in transports]
    return [processes.find_own_program("penstock-perf"), "nvme", "-r", *named]


def perf_load(pattern: str, io_bytes: int, queue_depth: int, cores: Sequence[int]) -> Command:
    """The flags that say what `penstock-perf` does and where, and ask for JSON."""
    load: Command = ["-w", pattern, "-o", str(io_bytes), "-q", str(queue_depth)]
    return [*load, "-m", f"[{','.join(map(str, cores))}]", "--format", "json"]


def report_in(output: str) -> Any:
    """The JSON report of fio or `penstock-perf`, which warnings may come before and after."""
    start = -1
    while (start := output.find("{\n", start + 1)) >= 0:
        try:
            return json.JSONDecoder().raw_decode(output, start)[0]
        except ValueError:
            continue
    raise PenstockError(f"there is no report in this output:\n{processes.tail(output)}")
