"""Recognises file systems, pools and other known data in a file or block device of this host.

It uses the target's own table, so a path is refused whenever a bdev with the same bytes would be.
It also asks the host's libblkid, which knows some rarer kinds.
"""

import re
from pathlib import Path

from penstock.util import processes

POOL = "Penstock pool"


def of_path(path: Path) -> list[str]:
    """The short name of each kind of data that is found, such as "ext4"."""
    found = processes.run("wipefs", "--no-act", "--noheadings", "--output=TYPE", "--", path).split()
    program = str(processes.find_own_program("penstock-perf"))
    known = re.sub("^an? ", "", processes.run(program, "signature", "--", path).strip())
    if known == "Penstock lvol store":
        found.append(POOL)
    elif known and not found:
        found.append(known)
    return list(dict.fromkeys(found))
