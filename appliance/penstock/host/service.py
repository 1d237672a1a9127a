"""The packaged service's user, which is root unless two drop-in files of the package are linked."""

import os
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.util import processes

User = Literal["penstock", "root"]

_DROP_INS = Path("/usr/share/penstock/own-user")
_LINKS = {
    Path(f"/etc/systemd/system/{unit}.service.d/own-user.conf"): _DROP_INS / f"{unit}.conf"
    for unit in ("penstockd", "penstock-metrics")
}


def check_changeable() -> None:
    if not _DROP_INS.is_dir():
        raise PenstockError("penstockd.service is not installed; install the Debian package")
    if os.geteuid() != 0:
        raise PenstockError("only root can change the service's user; use sudo")


def user() -> User:
    return "penstock" if all(link.exists() for link in _LINKS) else "root"


def restart_as(new_user: User) -> None:
    """Restart the target as this user, who is kept. systemd hands the target's folders over."""
    for link, drop_in in _LINKS.items():
        link.unlink(missing_ok=True)
        if new_user != "root":
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(drop_in)
    processes.run("systemctl", "daemon-reload")
    processes.run("systemctl", "restart", "penstockd.service")
    processes.run("systemctl", "try-restart", "penstock-metrics.service")
