"""The connection to libvirt: the user's, or a private `libvirtd` that lives in one folder.

A private daemon and its QEMUs never run as root, and touch nothing outside that folder. Root's run
as `nobody` in a group that no account has, which keeps other processes of `nobody` out of it.
"""

import grp
import os
import pwd
import subprocess
import urllib.parse
import uuid
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import libvirt

from penstock.errors import PenstockError
from penstock.host import facts
from penstock.target import check_socket_path
from penstock.util import paths, processes
from penstock.vm.emulators import Qemu

# libvirt prints each error as well as raising it, unless a handler takes it.
libvirt.registerErrorHandler(lambda _context, _error: None, None)

_PRIVATE_QEMU_CONF = 'stdio_handler = "file"\nmax_core = 0\nsecurity_driver = "none"\n'
# Debian reserves these, and other distributions give them to no group by themselves either.
_PRIVATE_GIDS = range(65533, 65000, -1)


def users_uri(uri: str | None = None) -> str | None:
    """The connection that the user chose, by argument or by $LIBVIRT_DEFAULT_URI."""
    return uri or os.environ.get("LIBVIRT_DEFAULT_URI") or None


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn libvirt's errors into ours, saying what was being done."""
    try:
        yield
    except libvirt.libvirtError as error:
        raise PenstockError(f"{doing}: {error}") from error


def connect(uri: str | None) -> libvirt.virConnect:
    """Open a connection. None means libvirt's own default, as for virsh."""
    with explained(f"cannot connect to libvirt at {uri or 'its default URI'} (see --connect)"):
        return libvirt.open(uri)


def qemu_uid(connection: libvirt.virConnect) -> int:
    """The user that this libvirt runs QEMU as, unless a domain says otherwise."""
    capabilities = ET.fromstring(connection.getCapabilities())
    uri = urllib.parse.urlsplit(connection.getURI())
    if uri.path == "/session":
        sockets = urllib.parse.parse_qs(uri.query).get("socket")
        return Path(sockets[0]).stat().st_uid if sockets else os.geteuid()
    return uid_of_label(capabilities.findtext("host/secmodel[model='dac']/baselabel") or "+0")


def private_gid(connection: libvirt.virConnect) -> int | None:
    """The group that only this libvirt and its QEMUs are in, if it is root's private one."""
    uri = urllib.parse.urlsplit(connection.getURI())
    sockets = urllib.parse.parse_qs(uri.query).get("socket") if uri.path == "/session" else None
    gid = Path(sockets[0]).stat().st_gid if sockets else 0
    return gid if gid in _PRIVATE_GIDS and not _is_named(gid) else None


def _is_named(gid: int) -> bool:
    try:
        return bool(grp.getgrgid(gid))
    except KeyError:
        return False


def qemu_of(connection: libvirt.virConnect, emulator: str | Path | None) -> Qemu:
    """The release of an emulator, or of libvirt's default one.

    We ask libvirt and never run it: whoever may define a domain chooses its path.
    """
    with explained(f"libvirt cannot use {emulator or 'its QEMU'}"):
        found = connection.getDomainCapabilities(emulator and str(emulator), "x86_64", "q35", None)
        # "q35" stands for the newest machine type, which some distributions name their own way.
        if qemu := Qemu.named_in(ET.fromstring(found).findtext("machine", "")):
            return qemu
        return Qemu(*divmod(connection.getVersion() // 1000, 1000))


def uid_of_label(label: str) -> int:
    """The user in a DAC security label, such as "+64055:+64055" or "qemu:qemu"."""
    user = label.partition(":")[0]
    return int(user) if user.lstrip("+").isdigit() else pwd.getpwnam(user).pw_uid


def private_home(folder: Path) -> Path:
    """The one folder that the private daemon of `folder` may write to."""
    return folder / "libvirt"


def private_uri(folder: Path) -> str:
    """The URI of the private daemon of `folder`."""
    socket = urllib.parse.quote(str(private_home(folder) / "libvirt-sock"))
    return f"qemu+unix:///session?socket={socket}"


def check_private_folder(folder: Path) -> None:
    """Refuse a folder that the daemon's user cannot reach, or too long for libvirt's sockets."""
    if os.geteuid() == 0 and (closed := paths.closed_to_others(folder.parent)):
        raise PenstockError(
            f"QEMU does not run as root and may not enter {closed}; "
            "set $PENSTOCK_STATE_DIR to a folder outside it"
        )
    check_socket_path(private_home(folder) / "qemu/lib" / f"domain-999-{'x' * 20}/monitor.sock")


def start_private(folder: Path) -> subprocess.Popen[bytes]:
    """Start a `libvirtd` for `private_uri(folder)`. The caller must stop it.

    Started again on the same folder, it takes over the domains that still run.
    """
    check_private_folder(folder)
    home = private_home(folder)
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    if not home.exists():
        home.mkdir(mode=0o700)
        (home / "qemu.conf").write_text(_PRIVATE_QEMU_CONF)
        # libvirt refuses to migrate a guest between two daemons with the same id.
        (home / "libvirtd.conf").write_text(f'host_uuid = "{uuid.uuid4()}"\n')
        if user:
            gid = next((each for each in _PRIVATE_GIDS if not _is_named(each)), user.pw_gid)
            os.chown(folder, -1, gid)
            folder.chmod(0o710)
            for path in (*home.iterdir(), home):
                os.chown(path, user.pw_uid, gid)
    if user:
        # As its primary group, this also stops other processes of `nobody` from tracing it.
        user = pwd.struct_passwd((*user[:3], home.stat().st_gid, *user[4:]))
    env = dict.fromkeys(("XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), str(folder))
    env |= {"HOME": str(home), "PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"}
    return processes.start_server(
        [processes.require_program("libvirtd")],
        folder / "libvirtd.log",
        home / "libvirt-sock",
        env=env,
        user=user,
        groups=[] if facts.kvm_obstacle() else [facts.KVM_DEVICE.stat().st_gid],
    )


def format_version(number: int) -> str:
    """A version as libvirt packs it, such as 9000000, in the usual form."""
    return f"{number // 1000_000}.{number // 1000 % 1000}.{number % 1000}"
