"""`python -m penstock.bench`: progress goes to stderr and the results to stdout.

A failed run exits with 1. A missed goal is a result, so it is printed and exits with 0.
"""

import argparse
import json
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from penstock import processes
from penstock.bench import (
    cases,
    costs,
    first_writes,
    limits,
    machine,
    reads,
    rounds,
    scale,
    summary,
    upgrades,
)
from penstock.bench.targets import Contender, Penstockd, Spdk, StorageDaemon
from penstock.errors import PenstockError

EXIT_INTERRUPTED = 130


def main() -> int:
    """Run the command line and return its exit status."""
    arguments = _parse_arguments()
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        _run(arguments)
    except PenstockError as error:
        _say(f"bench: {error}")
        return 1
    except KeyboardInterrupt:
        _say("bench: interrupted")
        return EXIT_INTERRUPTED
    return 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m penstock.bench",
        description="Compare penstockd with qemu-storage-daemon and SPDK vhost, one core each.",
    )
    add = parser.add_argument
    add("--spdk-dir", type=Path, metavar="DIR", help="also measure DIR/build/bin/vhost")
    add("--runs", type=int, default=7, metavar="N", help="rounds (default: %(default)s)")
    add("--seconds", type=float, default=1, metavar="S", help="of each run (default: %(default)s)")
    add(
        "--only",
        action="append",
        default=[],
        metavar="CASE",
        help="a name or shell pattern, repeatable: " + ", ".join(c.name for c in cases.CASES),
    )
    add(
        "--file-dir",
        type=Path,
        default=Path("/var/tmp"),
        metavar="DIR",
        help="where stores on files go; needs about 6 GiB (default: %(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="save the results and every sample")
    arguments = parser.parse_args()
    if arguments.runs < 1 or not 0 < arguments.seconds < math.inf:
        parser.error("--runs and --seconds must be more than zero")
    if arguments.json and (
        arguments.json.is_dir() or not os.access(arguments.json.parent, os.W_OK)
    ):
        parser.error(f"--json: cannot write {arguments.json}")
    if not (arguments.file_dir.is_dir() and os.access(arguments.file_dir, os.W_OK)):
        parser.error(f"--file-dir: cannot write in {arguments.file_dir}")
    return arguments


def _run(arguments: argparse.Namespace) -> None:
    selected = cases.select(arguments.only)
    host = machine.probe()
    spdk = Spdk(arguments.spdk_dir) if arguments.spdk_dir else None
    contenders: list[Contender] = [Penstockd(), *([spdk] if spdk else [])]
    splits = [case for case in selected if isinstance(case, cases.Case)]
    if splits:
        contenders.append(StorageDaemon())
    versions = {contender.name: contender.version() for contender in contenders}

    runs, seconds, file_dir = arguments.runs, arguments.seconds, arguments.file_dir.absolute()
    samples = rounds.measure(splits, contenders, host, runs=runs, seconds=seconds, progress=_say)
    figures: list[scale.Figure] = []
    cpu_costs: list[costs.Result] = []
    pauses: list[upgrades.Pause] = []
    limit_figures: list[limits.Figure] = []
    for case in selected:
        with _naming(case):
            if isinstance(case, cases.ReadCase):
                samples += reads.measure(
                    case, spdk, host, runs=runs, seconds=seconds, progress=_say
                )
            elif isinstance(case, cases.FirstWriteCase):
                samples += first_writes.measure(
                    case, spdk, host, file_dir, runs=runs, seconds=seconds, progress=_say
                )
            elif isinstance(case, cases.ScaleCase):
                figures += scale.measure(case, host, file_dir, progress=_say)
            elif isinstance(case, cases.UpgradeCase):
                pauses.append(upgrades.measure(case, host, file_dir, runs=runs, progress=_say))
            elif isinstance(case, cases.LimitCase):
                limit_figures += limits.measure(
                    case, host, file_dir, runs=runs, seconds=seconds, progress=_say
                )
            elif isinstance(case, cases.CostCase):
                cpu_costs.append(
                    costs.measure(case, host, file_dir, runs=runs, seconds=seconds, progress=_say)
                )

    results, tables = [], []
    for kind in (cases.Case, cases.ReadCase, cases.FirstWriteCase):
        of_kind = [case for case in selected if isinstance(case, kind)]
        if rows := summary.summarise(of_kind, samples):
            results += rows
            tables.append(summary.table(rows))
    if results:
        tables.append(summary.LEGEND)
    if figures:
        tables.append(scale.table(figures))
    if pauses:
        tables.append(upgrades.table(pauses))
    if limit_figures:
        tables.append(limits.table(limit_figures))
    if cpu_costs:
        tables += [costs.table(cpu_costs), costs.LEGEND]

    print(f"{host.processor}, Linux {host.kernel}", *versions.values(), sep="\n")
    print(f"Target on core {host.target_core}, generator on core {host.generator_core}")
    print(f"{runs} rounds of {seconds:g} s", *tables, sep="\n\n")
    if not arguments.spdk_dir:
        print("\nSPDK was not measured: name a built tree with SPDK_DIR= or --spdk-dir.")
    if arguments.json:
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
            "samples": [asdict(sample) for sample in samples],
        }
        try:
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")
        except OSError as error:
            raise PenstockError(f"cannot write {arguments.json}: {error.strerror}") from error


@contextmanager
def _naming(case: cases.AnyCase) -> Iterator[None]:
    try:
        yield
    except PenstockError as error:
        raise PenstockError(f"{case.name}: {error}") from error


def _say(line: str) -> None:
    print(line, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
