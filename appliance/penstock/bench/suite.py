"""Runs the chosen benchmark cases, kind by kind, and gathers their reports."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from penstock.bench.case import Case, Context
from penstock.bench.cases.table import TableCase
from penstock.bench.comparison import Comparison
from penstock.bench.targets import BASELINE, PENSTOCKD, SPDK, STORAGE_DAEMON
from penstock.errors import PenstockError
from penstock.load import spdk
from penstock.util import processes


def run(cases: Sequence[Case], context: Context) -> tuple[str, dict[str, Any]]:
    """Return the results as text, and as a JSON document that also has every sample."""
    machine = context.machine
    for case in cases if context.baseline else ():
        if not (isinstance(case, Comparison) and case.runs_penstockd):
            raise PenstockError(f"{case.name} cannot be run with --baseline; choose another case")
    versions = {
        name: processes.run(str(program), "--version").partition("\n")[0]
        for name, program in _programs(cases, context)
    }
    heading = [
        f"{machine.processor}, Linux {machine.kernel}",
        *versions.values(),
        f"Target on core {machine.target_core}, generator on core {machine.generator_core}",
        f"{context.runs} rounds of {context.seconds:g} s",
    ]
    paragraphs = ["\n".join(heading)]
    document: dict[str, Any] = {"machine": asdict(machine), "versions": versions}
    document |= {"runs": context.runs, "seconds": context.seconds}
    for _, group in groupby(cases, type):
        alike = list(group)
        report = alike[0].run(alike, context)
        # Kinds that share a legend print it once, after the last of their tables.
        paragraphs = [it for it in paragraphs if it not in report.paragraphs]
        paragraphs += report.paragraphs
        for key, records in report.records.items():
            document.setdefault(key, []).extend(map(asdict, records))
    if not context.spdk_dir:
        paragraphs.append("SPDK was not measured: name a built tree with SPDK_DIR= or --spdk-dir.")
    return "\n\n".join(paragraphs), document


def _programs(cases: Sequence[Case], context: Context) -> Iterator[tuple[str, Path]]:
    yield PENSTOCKD, processes.find_own_program(PENSTOCKD)
    if context.baseline:
        yield BASELINE, context.baseline.absolute()
    if context.spdk_dir:
        try:
            yield SPDK, spdk.find_program(context.spdk_dir, "vhost")
        except PenstockError as error:
            raise PenstockError(f"{error}; name a built SPDK tree") from error
    if any(isinstance(case, TableCase) and case.peer == "storage daemon" for case in cases):
        yield STORAGE_DAEMON, processes.require_program(STORAGE_DAEMON)
