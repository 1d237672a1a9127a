"""The root file systems of stock Debian hosts, cached by a hash of root/.

`python -m tests.stock_host.roots RELEASE` builds one ahead of the tests.
"""

import re
import sys
from pathlib import Path

from penstock.util import paths, processes
from penstock.vm import guest_image

RECIPE = Path(__file__).resolve().parent / "root"
CODENAMES = {12: "bookworm", 13: "trixie"}
LEFT_OUT = RECIPE.parents[2] / "appliance/image/base/left-out.txt"


def sources(release: int) -> str:
    """This machine's own Debian archives, for another release."""
    return re.sub(
        r"(?m)^(deb \S+) [a-z]+", rf"\1 {CODENAMES[release]}", guest_image.debian_sources()
    )


def ensure(release: int) -> guest_image.Image:
    name = f"stock-{release}"
    image = guest_image.Image(paths.cache_dir() / f"{name}-{guest_image.recipe_hash(RECIPE)}")

    def build(scratch: Path, log: Path) -> None:
        left_out = LEFT_OUT.read_text().split()
        # Debian 13's packages have their modules under /usr.
        left_out += [f"/usr{pattern}" for pattern in left_out if pattern.startswith("/lib/")]
        guest_image.bootstrap(RECIPE, scratch, log, left_out=left_out, archives=sources(release))
        fakeroot = processes.require_program("fakeroot")
        guest_image.run_step([fakeroot, "sh", RECIPE / "pack.sh", scratch], log)

    guest_image.build_once(image.folder, build, f"{name}-build", done=image.exists)
    return image


if __name__ == "__main__":
    print(ensure(int(sys.argv[1])).folder)
