"""Finds out whether a domain's QEMU can reach a disk's socket, by trying it as QEMU would.

QEMU waits for ever for a socket that has `reconnect` set, and its monitor hangs meanwhile. So this
is asked before QEMU is. libvirt's hook uses it, and it imports nothing that is slow to load.
"""

import ctypes
import errno
import grp
import os
import pwd
import socket
import struct
import xml.etree.ElementTree as ET
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

ANSWER_TIMEOUT_S = 30
# The header of vhost-user's GET_FEATURES: the request, the protocol's version and no payload.
_GET_FEATURES = struct.pack("<III", 1, 1, 0)
_CHANGE_PROFILE = Path("/proc/self/attr/apparmor/current")
# An entry of system.posix_acl_access, and its tags, as in Linux's posix_acl_xattr.h.
_ACL_ENTRY = struct.Struct("<HHI")
_ACL_USER, _ACL_OWNING_GROUP, _ACL_GROUP = 2, 4, 8


@dataclass(frozen=True)
class Credentials:
    """What the kernel knows a QEMU by."""

    uid: int
    gid: int
    apparmor_profile: str | None = None
    selinux_context: str | None = None

    @classmethod
    def of(cls, domain: ET.Element, uid: int, gid: int) -> Self:
        """Those of a domain's QEMU. `uid` and `gid` apply if the domain names no user."""
        labels = {each.get("model"): each.findtext("label") for each in domain.iterfind("seclabel")}
        if label := labels.get("dac"):
            uid, gid = ids_of_label(label)
        # A domain that is shut off has no profile in the kernel.
        is_active = domain.get("id") not in (None, "-1")
        return cls(uid, gid, labels.get("apparmor") if is_active else None, labels.get("selinux"))

    @property
    def user(self) -> str:
        with suppress(KeyError):
            return pwd.getpwuid(self.uid).pw_name
        return str(self.uid)

    @property
    def groups(self) -> list[int]:
        return os.getgrouplist(self.user, self.gid)


def ids_of_label(label: str) -> tuple[int, int]:
    """The user and group in a DAC security label, such as "+64055:+64055" or "qemu:qemu"."""
    user, _, group = label.partition(":")
    uid = int(user) if user.lstrip("+").isdigit() else pwd.getpwnam(user).pw_uid
    return uid, int(group) if group.lstrip("+").isdigit() else grp.getgrnam(group).gr_gid


def obstacle(path: Path, qemu: Credentials, *, must_be_served: bool = True) -> str | None:
    """What keeps this QEMU from the socket, with the fix, or None if nothing does.

    Without `must_be_served` it is enough that QEMU may connect, although another VM has the disk.
    """
    code = _try_in_child(path, qemu, must_be_served)
    # Only root can become QEMU's user. Anyone else has to judge by the permissions.
    is_stand_in = os.geteuid() not in (0, qemu.uid)
    if is_stand_in and code == errno.EACCES and not os.access(path, os.W_OK):
        code = 0
    if code == errno.EACCES or (is_stand_in and code == 0):
        if closed := _closed_folder(path, qemu):
            return (
                f"QEMU's user {qemu.user} may not enter {closed}; "
                f"run `setfacl -m user:{qemu.user}:x {closed}`"
            )
        if not _permits(path, qemu, os.W_OK):
            return f"QEMU's user {qemu.user} may not open {path}; run `penstock disk attach` again"
    match code:
        case 0 if qemu.selinux_context and not _selinux_permits(path, qemu.selinux_context):
            return f"SELinux keeps QEMU from {path}; `penstock doctor` says how to allow it"
        case 0:
            return None
        case errno.EACCES if qemu.apparmor_profile:
            return (
                f"AppArmor keeps QEMU from {path}; `penstock doctor` checks the rules, and other "
                "folders need one in /etc/apparmor.d/local/abstractions/libvirt-qemu"
            )
        case errno.ENOENT | errno.ECONNREFUSED:
            return f"no target serves {path}; see that penstockd runs, and `penstock disk list`"
        case errno.ECONNRESET | errno.EPIPE:
            return (
                f"the target refuses this domain at {path}, since another VM is connected or the "
                "disk is attached to another domain; `penstock disk list` shows which"
            )
        case errno.ETIMEDOUT | errno.EAGAIN:
            return f"the target does not answer on {path}; see its log"
    return f"QEMU cannot open {path}: {os.strerror(code)}"


def _try_in_child(path: Path, qemu: Credentials, must_be_served: bool) -> int:
    """Connect with QEMU's credentials, which a process cannot give back. Returns 0 or an errno."""
    groups = qemu.groups
    if (pid := os.fork()) == 0:
        code = errno.EIO
        try:
            _become(qemu, groups)
            _connect(path, must_be_served)
            code = 0
        except TimeoutError:
            code = errno.ETIMEDOUT
        except OSError as error:
            code = error.errno or errno.EINVAL
        finally:
            os._exit(code)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if status >= 0 else errno.EINTR


def _become(qemu: Credentials, groups: list[int]) -> None:
    if qemu.apparmor_profile:
        # Some kernels let only root choose a profile, and the permissions can still be tried.
        with suppress(OSError), _CHANGE_PROFILE.open("wb", buffering=0) as attribute:
            attribute.write(f"changeprofile {qemu.apparmor_profile}".encode())
    if os.geteuid() == 0:
        os.setgroups(groups)
        os.setgid(qemu.gid)
        os.setuid(qemu.uid)


def _connect(path: Path, must_be_served: bool) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(ANSWER_TIMEOUT_S)
        connection.connect(os.fspath(path))
        if must_be_served:
            connection.sendall(_GET_FEATURES)
            if not connection.recv(64):
                raise ConnectionResetError(errno.ECONNRESET, "closed")


def _closed_folder(path: Path, qemu: Credentials) -> Path | None:
    way = (*reversed(path.parents), *reversed(Path(os.path.realpath(path)).parents))
    return next((each for each in way if not _permits(each, qemu, os.X_OK)), None)


def _permits(path: Path, qemu: Credentials, wanted: int) -> bool:
    """Whether a file's mode and access control list give QEMU this access, as in acl(5)."""
    try:
        status = path.stat()
    except OSError:
        return False
    if qemu.uid in (0, status.st_uid):
        return qemu.uid == 0 or bool(status.st_mode >> 6 & wanted)
    # The mode's bits for the group are the list's mask, if there is a list.
    mask = status.st_mode >> 3
    try:
        entries = list(_ACL_ENTRY.iter_unpack(os.getxattr(path, "system.posix_acl_access")[4:]))
    except OSError:
        entries = [(_ACL_OWNING_GROUP, mask, 0)]
    groups = qemu.groups
    matching = [bits for tag, bits, uid in entries if tag == _ACL_USER and uid == qemu.uid] or [
        bits
        for tag, bits, gid in entries
        if (tag == _ACL_GROUP and gid in groups)
        or (tag == _ACL_OWNING_GROUP and status.st_gid in groups)
    ]
    if matching:
        return any(bits & mask & wanted for bits in matching)
    return bool(status.st_mode & wanted)


def _selinux_permits(path: Path, context: str) -> bool:
    """Ask the policy, since no process but libvirt may take on a domain's context."""
    try:
        check_access = ctypes.CDLL("libselinux.so.1", use_errno=True).selinux_check_access
        label = os.getxattr(path, "security.selinux")
    except OSError:
        return True
    is_refused = check_access(context.encode(), label, b"sock_file", b"write", None) != 0
    return not (is_refused and ctypes.get_errno() == errno.EACCES)
