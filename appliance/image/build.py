"""`make appliance`: builds the appliance's disk image from a .deb.

Debian's part is slow, so it is cached by a hash of base/. assemble.sh adds the rest each time.
"""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import paths, processes
from penstock.vm import guest_image

RECIPE = Path(__file__).resolve().parent
BASE = RECIPE / "base"
NAME = "penstock-appliance"


def ensure_base() -> Path:
    """The tar file of Debian with the appliance's packages, built first if need be."""
    folder = paths.cache_dir() / f"appliance-{guest_image.recipe_hash(BASE)}"
    tar = folder / "root.tar"

    def build(scratch: Path, log: Path) -> None:
        print("Building the appliance's Debian base (once; a few minutes)", flush=True)
        guest_image.bootstrap(
            BASE, scratch, log, left_out=(BASE / "left-out.txt").read_text().split()
        )

    guest_image.build_once(folder, build, "appliance-build", done=tar.exists)
    return tar


def ensure_cached() -> tuple[Path, Path]:
    """The base and the guest image's folder, which need no program of ours."""
    with ThreadPoolExecutor() as pool:
        guest = pool.submit(guest_image.ensure, progress=print)
        return ensure_base(), guest.result().folder


def build_image(deb: Path, output: Path) -> list[Path]:
    """Make the raw and the qcow2 image in `output`. Each appears whole or not at all."""
    base, guest = ensure_cached()
    output.mkdir(parents=True, exist_ok=True)
    # The scripts own every file of the new root, as root or as root of a user namespace.
    user = ["--map-auto", "--map-root-user"] if os.geteuid() else []
    unshare: list[str | Path] = [processes.require_program("unshare"), "--mount", *user]
    log = output / "build.log"
    log.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=output) as scratch:
        raw, qcow2 = (Path(scratch, f"{NAME}.{kind}") for kind in ("raw", "qcow2"))
        inputs = (base, deb, guest)
        guest_image.run_step([*unshare, "sh", RECIPE / "assemble.sh", *inputs, raw], log)
        processes.run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, qcow2)
        for file in (raw, qcow2):
            # ext4 writes a file out at once if it is renamed over another.
            (output / file.name).unlink(missing_ok=True)
        return [file.replace(output / file.name) for file in (raw, qcow2)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the appliance's disk image.")
    parser.add_argument(
        "deb", type=Path, nargs="?", help="from `make deb`; else only fill the cache"
    )
    parser.add_argument(
        "output", type=Path, nargs="?", default=Path(), help="the folder for the images"
    )
    arguments = parser.parse_args()
    if arguments.deb and not arguments.deb.is_file():
        sys.exit(f"{arguments.deb} does not exist; run `make deb`")
    try:
        if arguments.deb:
            print(*build_image(arguments.deb.absolute(), arguments.output.absolute()), sep="\n")
        else:
            ensure_cached()
    except PenstockError as error:
        sys.exit(f"appliance: {error}")


if __name__ == "__main__":
    main()
