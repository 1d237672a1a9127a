"""`penstock bench`."""

from pathlib import Path
from typing import Annotated

import typer

from penstock.bench import cases, suite


def bench(
    spdk_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A built SPDK tree, with DIR/build/bin/vhost."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CASE",
            help=f"A case's name or a shell pattern; repeatable [default: {cases.TABLE}].",
        ),
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Rounds of each case.")] = suite.RUNS,
    seconds: Annotated[
        float, typer.Option(metavar="S", help="Scales the length of each run.")
    ] = suite.SECONDS,
    file_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the cases on a file put it.")
    ] = suite.FILE_DIR,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the results and every sample.")
    ] = None,
) -> None:
    """Compare the target's speed on one core with SPDK's, on this host.

    It starts targets of its own, needs two idle cores and takes about six minutes. It touches no
    drive, and no target that is already running.
    """
    suite.run(suite.Options(spdk_dir, runs, seconds, only or [cases.TABLE], file_dir, json))
