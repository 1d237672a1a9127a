"""Hugepages for the guests of a test."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from penstock.host import facts


@contextmanager
def hugepages_reserved(needed_bytes):
    """Grow the pool if it is too small, and put its size back afterwards."""

    def resize(pages):
        sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
        subprocess.run([*sudo, "/sbin/sysctl", "-q", f"vm.nr_hugepages={pages}"], check=True)

    missing = (needed_bytes - facts.free_hugepage_bytes()) // facts.HUGEPAGE_BYTES
    if missing <= 0:
        yield
        return
    before = int(Path("/proc/sys/vm/nr_hugepages").read_text())
    resize(before + missing)
    try:
        yield
    finally:
        resize(before)
