"""Checks that the host has what data/host ships for libvirt: its hook, and rules that let a
confined QEMU reach the target. Each function returns what is wrong, or None.
"""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from penstock.host.facts import Obstacle
from penstock.util import paths

FILES = paths.DATA / "host"
HOOK = "etc/libvirt/hooks/qemu.d/penstock"
_ABSTRACTION = "etc/apparmor.d/abstractions/libvirt-qemu"
_ADDITIONS = "etc/apparmor.d/local/abstractions/libvirt-qemu"
_RULES = f"{_ABSTRACTION}.d/penstock"
_ENABLE = f"sudo sh {shlex.quote(str(FILES / 'enable'))}"


def has_system_libvirt(root: Path) -> bool:
    return (root / "etc/libvirt/qemu.conf").exists()


def uses_apparmor(root: Path) -> bool:
    is_on = _read(root / "sys/module/apparmor/parameters/enabled").startswith("Y")
    return is_on and (root / _ABSTRACTION).exists()


def uses_selinux(root: Path) -> bool:
    return _read(root / "sys/fs/selinux/enforce").startswith("1")


def hook_obstacle(root: Path) -> Obstacle | None:
    if os.access(root / HOOK, os.X_OK):
        return None
    return Obstacle(
        "not installed, so a domain whose disk is unreachable hangs at its start",
        f"{_install('libvirt-hook', HOOK, '755')} && {_ENABLE}; after an install by pip, also set "
        f"python={sys.executable} and packages={paths.DATA.parents[1]} in it",
    )


def apparmor_obstacle(root: Path) -> Obstacle | None:
    effect = "so QEMU may be kept from its disks, and cannot migrate"
    if not (root / _RULES).exists():
        fix = f"{_install('apparmor', _RULES, '644')} && {_ENABLE}"
        return Obstacle(f"Penstock's rules are not installed, {effect}", fix)
    lines = (_read(root / _ABSTRACTION) + _read(root / _ADDITIONS)).splitlines()
    includes = [line for line in lines if line.lstrip().startswith(("include", "#include"))]
    if not any("<abstractions/libvirt-qemu.d" in line for line in includes):
        return Obstacle(f"libvirt's profiles do not include Penstock's rules, {effect}", _ENABLE)
    return None


def selinux_obstacle(root: Path) -> Obstacle | None:
    with suppress(OSError):
        if b":penstock_runtime_t:" in os.getxattr(root / "run/penstock", "security.selinux"):
            return None
    return Obstacle(
        "/run/penstock does not have the label of Penstock's module, so QEMU cannot reach it",
        f"cp {shlex.quote(str(FILES))}/penstock.?? . && "
        "make -f /usr/share/selinux/devel/Makefile penstock.pp && sudo semodule -i penstock.pp && "
        "sudo restorecon -Ri /usr/bin/penstockd /run/penstock && sudo systemctl restart penstockd",
    )


def _install(name: str, destination: str, mode: str) -> str:
    return f"sudo install -D -m {mode} {shlex.quote(str(FILES / name))} /{destination}"


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
