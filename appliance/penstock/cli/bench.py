"""`penstock bench`."""

import json
import math
import os
import sys
from functools import partial
from pathlib import Path

from penstock.bench import catalog, suite
from penstock.bench.case import Context, probe_machine
from penstock.cli.options import option
from penstock.errors import PenstockError


def bench(
    spdk_dir: Path | None = option("--spdk-dir DIR", "A built SPDK tree to compare with."),
    baseline: Path | None = option(
        "--baseline PROGRAM", "Another build of penstockd to compare with, in the same rounds."
    ),
    only: list[str] | None = option(
        "--only CASE",
        "Run the cases that match this name or shell pattern. It can be repeated. "
        f"[default: {catalog.TABLE}]",
    ),
    runs: int = option("--runs N", "The number of rounds of each case.", 7),
    seconds: float = option(
        "--seconds S",
        "The length of a run. Some cases take a fixed fraction or multiple of it.",
        1.0,
    ),
    file_dir: Path = option(
        "--file-dir DIR", "Where cases put their files, which can take 6 GiB.", Path("/var/tmp")
    ),
    json_file: Path | None = option("--json FILE", "Save the results and every sample."),
) -> None:
    """Compare the target's speed on one core with SPDK's, on this host.

    It starts targets of its own, needs two idle cores and takes about eight minutes. It touches
    no drive, and no target that is already running. A missed goal is a result, and not an error.
    """
    if runs < 1 or not 0 < seconds < math.inf:
        raise PenstockError("--runs and --seconds must be more than zero")
    if json_file and (json_file.is_dir() or not os.access(json_file.parent, os.W_OK)):
        raise PenstockError(f"--json: cannot write {json_file}")
    if not (file_dir.is_dir() and os.access(file_dir, os.W_OK)):
        raise PenstockError(f"--file-dir: cannot write in {file_dir}")
    if baseline and not (baseline.is_file() and os.access(baseline, os.X_OK)):
        raise PenstockError(f"--baseline: {baseline} is not an executable file")
    cases, progress = catalog.select(only or [catalog.TABLE]), partial(print, file=sys.stderr)
    machine, file_dir = probe_machine(), file_dir.absolute()
    context = Context(machine, file_dir, runs, seconds, spdk_dir, progress, baseline)
    text, document = suite.run(cases, context)
    print(text)
    if json_file:
        json_file.write_text(json.dumps(document, indent=2) + "\n")
