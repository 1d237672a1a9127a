"""`python -m penstock.bench`: progress goes to stderr and the results to stdout.

A failed run exits with 1. A missed goal is a result, so it is printed and exits with 0.
"""

import argparse
import signal
import sys
from pathlib import Path

from penstock.bench import cases, suite
from penstock.errors import PenstockError
from penstock.util import processes

EXIT_INTERRUPTED = 130


def main() -> int:
    """Run the command line and return its exit status."""
    options = _parse_arguments()
    for number in processes.STOP_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        suite.run(options)
    except PenstockError as error:
        suite.say(f"bench: {error}")
        return 1
    except KeyboardInterrupt:
        suite.say("bench: interrupted")
        return EXIT_INTERRUPTED
    return 0


def _parse_arguments() -> suite.Options:
    parser = argparse.ArgumentParser(
        prog="python -m penstock.bench",
        description="Compare penstockd with qemu-storage-daemon and SPDK vhost, one core each.",
    )
    add = parser.add_argument
    add("--spdk-dir", type=Path, metavar="DIR", help="also measure DIR/build/bin/vhost")
    add("--runs", type=int, default=suite.RUNS, metavar="N", help="rounds (default: %(default)s)")
    add(
        "--seconds",
        type=float,
        default=suite.SECONDS,
        metavar="S",
        help="of each run (default: %(default)s)",
    )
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
        default=suite.FILE_DIR,
        metavar="DIR",
        help="where stores on files go; needs about 6 GiB (default: %(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="save the results and every sample")
    try:
        return suite.Options(**vars(parser.parse_args()))
    except PenstockError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
