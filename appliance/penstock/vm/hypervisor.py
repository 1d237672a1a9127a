"""The connection to libvirt: the user's, or a private `libvirtd` that lives in one folder.

A private daemon and its QEMUs never run as root, and touch nothing outside that folder. When root
starts one, it runs as `nobody` in a group that no account has, which keeps other processes out.
"""

import functools
import grp
import logging
import os
import pwd
import re
import subprocess
import urllib.parse
import uuid
import xml.etree.ElementTree as ET
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import libvirt

from penstock.errors import NotFound, PenstockError
from penstock.host import facts
from penstock.target import check_socket_path
from penstock.util import paths, processes
from penstock.vm.emulators import Qemu
from penstock.vm.socket_probe import Credentials, ids_of_label

# libvirt prints each error as well as raising it, unless a handler takes it.
libvirt.registerErrorHandler(lambda _context, _error: None, None)

_PRIVATE_QEMU_CONF = 'stdio_handler = "file"\nmax_core = 0\nsecurity_driver = "none"\n'
# Debian reserves these ids, and other distributions do not allocate them either.
_PRIVATE_GIDS = range(65533, 65000, -1)
# The names of libvirt's methods that change a domain start with one of these verbs.
_CHANGING_METHOD = re.compile(
    "abort|attach|create|define|destroy|detach|fsFreeze|fsThaw|managedSave(Remove)?$|migrate(?!Get)"
    "|pin|reboot|reset|restore|resume|save|set|shutdown|suspend|undefine|update"
)

_log = logging.getLogger(__name__)


def users_uri(uri: str | None = None) -> str | None:
    """The connection that the user chose, by argument or by $LIBVIRT_DEFAULT_URI."""
    return uri or os.environ.get("LIBVIRT_DEFAULT_URI") or None


def error_for(error: libvirt.libvirtError, message: str) -> PenstockError:
    """Our error for one of libvirt's. A missing domain is `NotFound`."""
    is_missing = error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN
    return NotFound(message) if is_missing else PenstockError(message)


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn libvirt's errors into ours, saying what was being done."""
    try:
        yield
    except libvirt.libvirtError as error:
        raise error_for(error, f"{doing}: {error}") from error


def connect(uri: str | None) -> libvirt.virConnect:
    """Open a connection. None means libvirt's own default, as for virsh."""
    if _log.isEnabledFor(logging.DEBUG):
        _log_changes()
    with explained(f"cannot connect to libvirt at {uri or 'its default URI'} (see --connect)"):
        return libvirt.open(uri)


@functools.cache
def _log_changes() -> None:
    """Wrap each changing method of libvirt's classes, since the binding has no hook for this."""

    def logged(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(subject: Any, *arguments: Any, **named: Any) -> Any:
            domain = [subject.name()] if isinstance(subject, libvirt.virDomain) else []
            # Only a summary of any XML is logged, because it can hold a password.
            xml = [each for each in arguments if isinstance(each, str) and each.startswith("<")]
            roots = [root.findtext("name") or f"<{root.tag}>" for root in map(ET.fromstring, xml)]
            _log.debug("libvirt: %s", " ".join([method.__name__, *domain, *roots]))
            return method(subject, *arguments, **named)

        return call

    for kind in (libvirt.virConnect, libvirt.virDomain):
        for name in filter(_CHANGING_METHOD.match, dir(kind)):
            setattr(kind, name, logged(getattr(kind, name)))


def _session_socket(connection: libvirt.virConnect) -> Path | None:
    uri = urllib.parse.urlsplit(connection.getURI())
    sockets = urllib.parse.parse_qs(uri.query).get("socket") if uri.path == "/session" else None
    return Path(sockets[0]) if sockets else None


def qemu_uid(connection: libvirt.virConnect) -> int:
    """The user that this libvirt runs QEMU as, unless a domain says otherwise."""
    if urllib.parse.urlsplit(connection.getURI()).path == "/session":
        return socket.stat().st_uid if (socket := _session_socket(connection)) else os.geteuid()
    capabilities = ET.fromstring(connection.getCapabilities())
    return uid_of_label(capabilities.findtext("host/secmodel[model='dac']/baselabel") or "+0")


def credentials(connection: libvirt.virConnect, definition: ET.Element) -> Credentials:
    """Those that this libvirt gives the QEMU of a domain."""
    if urllib.parse.urlsplit(connection.getURI()).path != "/session":
        capabilities = ET.fromstring(connection.getCapabilities())
        label = capabilities.findtext("host/secmodel[model='dac']/baselabel") or "+0:+0"
        return Credentials.of(definition, *ids_of_label(label))
    if socket := _session_socket(connection):
        return Credentials.of(definition, socket.stat().st_uid, socket.stat().st_gid)
    return Credentials.of(definition, os.geteuid(), os.getegid())


def private_gid(connection: libvirt.virConnect) -> int | None:
    """The group that only this libvirt and its QEMUs are in, if it is a private one of root."""
    gid = socket.stat().st_gid if (socket := _session_socket(connection)) else 0
    return gid if gid in _PRIVATE_GIDS and not _group_exists(gid) else None


def _group_exists(gid: int) -> bool:
    try:
        return bool(grp.getgrgid(gid))
    except KeyError:
        return False


def qemu_of(connection: libvirt.virConnect, emulator: str | Path | None) -> Qemu:
    """The release of an emulator, or of libvirt's default one.

    We ask libvirt and never run the emulator, since anyone who can define a domain chooses it.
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
            gid = next((each for each in _PRIVATE_GIDS if not _group_exists(each)), user.pw_gid)
            os.chown(folder, -1, gid)
            folder.chmod(0o710)
            for path in (*home.iterdir(), home):
                os.chown(path, user.pw_uid, gid)
    if user:
        # Making this its primary group also stops other processes of `nobody` from tracing it.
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
