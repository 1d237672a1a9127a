"""One benchmark from start to end, for `penstock bench` and `python -m penstock.bench`."""

import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path

from penstock.bench import (
    cases,
    comparison,
    costs,
    fabrics,
    first_writes,
    idle_memory,
    limits,
    machine,
    reads,
    rounds,
    scale,
    summary,
    upgrades,
    verdicts,
)
from penstock.bench.targets import Contender, Penstockd, Spdk, StorageDaemon
from penstock.errors import PenstockError

RUNS, SECONDS, FILE_DIR = 7, 1.0, Path("/var/tmp")


@dataclass(frozen=True)
class Options:
    """The flags of both command lines. Making one refuses bad values."""

    spdk_dir: Path | None
    runs: int
    seconds: float
    only: Sequence[str]
    file_dir: Path
    json: Path | None

    def __post_init__(self) -> None:
        if self.runs < 1 or not 0 < self.seconds < math.inf:
            raise PenstockError("--runs and --seconds must be more than zero")
        if self.json and (self.json.is_dir() or not os.access(self.json.parent, os.W_OK)):
            raise PenstockError(f"--json: cannot write {self.json}")
        if not (self.file_dir.is_dir() and os.access(self.file_dir, os.W_OK)):
            raise PenstockError(f"--file-dir: cannot write in {self.file_dir}")


def run(options: Options) -> None:
    """Measure the chosen cases. Progress goes to stderr and the results to stdout."""
    selected = cases.select(options.only)
    host = machine.probe()
    spdk = Spdk(options.spdk_dir) if options.spdk_dir else None
    contenders: list[Contender] = [Penstockd(), *([spdk] if spdk else [])]
    splits = [case for case in selected if isinstance(case, cases.Case)]
    if splits:
        contenders.append(StorageDaemon())
    versions = {contender.name: contender.version() for contender in contenders}

    runs, seconds, file_dir = options.runs, options.seconds, options.file_dir.absolute()
    samples = rounds.measure(splits, contenders, host, runs=runs, seconds=seconds, progress=say)
    figures: list[scale.Figure] = []
    cpu_costs: list[costs.Result] = []
    pauses: list[upgrades.Pause] = []
    limit_figures: list[limits.Figure] = []
    over_tcp: list[fabrics.Result] = []
    for case in selected:
        with _naming(case):
            if isinstance(case, cases.ReadCase):
                samples += reads.measure(case, spdk, host, runs=runs, seconds=seconds, progress=say)
            elif isinstance(case, cases.FirstWriteCase):
                samples += first_writes.measure(
                    case, spdk, host, file_dir, runs=runs, seconds=seconds, progress=say
                )
            elif isinstance(case, cases.ScaleCase):
                figures += scale.measure(case, host, file_dir, progress=say)
            elif isinstance(case, cases.IdleCase):
                figures += idle_memory.measure(case, host, file_dir, progress=say)
            elif isinstance(case, cases.FabricsCase) and spdk and fabrics.is_built(spdk):
                over_tcp = fabrics.measure(spdk, host, runs=runs, seconds=seconds, progress=say)
            elif isinstance(case, cases.UpgradeCase):
                pauses.append(upgrades.measure(case, host, file_dir, runs=runs, progress=say))
            elif isinstance(case, cases.LimitCase):
                limit_figures += limits.measure(
                    case, host, file_dir, runs=runs, seconds=seconds, progress=say
                )
            elif isinstance(case, cases.CostCase):
                cpu_costs.append(
                    costs.measure(case, host, file_dir, runs=runs, seconds=seconds, progress=say)
                )

    table_rows = [case for case in selected if isinstance(case, cases.Row)]
    readings = comparison.measure(
        table_rows, spdk, host, file_dir, runs=runs, seconds=seconds, progress=say
    )

    results, tables = [], []
    for kind in (cases.Case, cases.ReadCase, cases.FirstWriteCase):
        of_kind = [case for case in selected if isinstance(case, kind)]
        if rows := summary.summarise(of_kind, samples):
            results += rows
            tables.append(summary.table(rows))
    if results:
        tables.append(summary.LEGEND)
    tables += [scale.table(list(of_case)) for _, of_case in groupby(figures, lambda it: it.case)]
    if pauses:
        tables.append(upgrades.table(pauses))
    if limit_figures:
        tables.append(limits.table(limit_figures))
    if cpu_costs:
        tables += [costs.table(cpu_costs), costs.LEGEND]
    for case in selected:
        if isinstance(case, cases.FabricsCase):
            tables += fabrics.tables(case, over_tcp) if over_tcp else [fabrics.NOT_MEASURED]
    lines = verdicts.judge(table_rows, readings)
    if lines:
        tables += [verdicts.table(lines), verdicts.LEGEND]

    print(f"{host.processor}, Linux {host.kernel}", *versions.values(), sep="\n")
    print(f"Target on core {host.target_core}, generator on core {host.generator_core}")
    print(f"{runs} rounds of {seconds:g} s", *tables, sep="\n\n")
    if not options.spdk_dir:
        print("\nSPDK was not measured: name a built tree with SPDK_DIR= or --spdk-dir.")
    elif spdk and not spdk.bdevperf and any(row.disks.protocol is None for row in table_rows):
        print("\nbdevperf was not measured: the tree has no build/examples/bdevperf.")
    if options.json:
        document = {
            "machine": asdict(host),
            "versions": versions,
            "runs": runs,
            "seconds": seconds,
            "results": [asdict(result) for result in results],
            "scale": [asdict(figure) for figure in figures],
            "costs": [asdict(cost) for cost in cpu_costs],
            "upgrades": [asdict(pause) for pause in pauses],
            "limits": [asdict(figure) for figure in limit_figures],
            "fabrics": [asdict(result) for result in over_tcp],
            "samples": [asdict(sample) for sample in samples],
            "table": [asdict(line) for line in lines],
            "table_samples": [asdict(reading) for reading in readings],
        }
        try:
            options.json.write_text(json.dumps(document, indent=2) + "\n")
        except OSError as error:
            raise PenstockError(f"cannot write {options.json}: {error.strerror}") from error


@contextmanager
def _naming(case: cases.AnyCase) -> Iterator[None]:
    try:
        yield
    except PenstockError as error:
        raise PenstockError(f"{case.name}: {error}") from error


def say(line: str) -> None:
    """Print progress."""
    print(line, file=sys.stderr)
