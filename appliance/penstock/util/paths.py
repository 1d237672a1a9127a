"""Where things live: the shipped templates, the image cache and the fleets' folders.

The cache and the fleets are outside the checkout, because QEMU's user may be unable to read it.
"""

import os
from pathlib import Path

from penstock.errors import PenstockError

DATA = Path(__file__).parents[1] / "data"


def cache_dir() -> Path:
    """The folder of built images. Anything in it can be built again."""
    if chosen := os.environ.get("PENSTOCK_CACHE_DIR"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        return Path("/var/cache/penstock")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "penstock"


def state_dir_name() -> Path:
    """Where `state_dir` is, or would be made."""
    default = f"/var/tmp/penstock-{os.geteuid()}"
    return Path(os.environ.get("PENSTOCK_STATE_DIR") or default).absolute()


def state_dir() -> Path:
    """The folder with one subfolder for each fleet, made on first use.

    QEMU may run as another user, so this is outside any home folder, and anyone may traverse it.
    """
    folder = state_dir_name()
    try:
        folder.mkdir(parents=True)
        folder.chmod(0o711)
    except FileExistsError:
        pass
    if folder.lstat().st_uid != os.geteuid():
        raise PenstockError(f"{folder} belongs to another user; set $PENSTOCK_STATE_DIR")
    return folder


def closed_to_others(folder: Path) -> Path | None:
    """The first folder on the path to this one that other users may not traverse."""
    way = (*reversed(folder.parents), folder)
    return next((each for each in way if each.exists() and not each.stat().st_mode & 0o001), None)
