"""Names the known data in a file or block device of this host.

The table is the target's, so a path is refused whenever a bdev or a disk with its bytes would be.
The host's libblkid knows some rarer kinds, and is asked as well.
"""

import re
from pathlib import Path

from penstock.util import processes

POOL = "Penstock pool"


def of_path(path: Path) -> list[str]:
    """Each kind by a short name, such as "ext4"."""
    found = processes.run("wipefs", "--no-act", "--noheadings", "--output=TYPE", "--", path).split()
    program = str(processes.find_own_program("penstock-perf"))
    known = re.sub("^an? ", "", processes.run(program, "signature", "--", path).strip())
    if known == "Penstock lvol store":
        found.append(POOL)
    elif known and not found:
        found.append(known)
    return list(dict.fromkeys(found))
