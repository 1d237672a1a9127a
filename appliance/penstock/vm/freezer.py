"""The helper process of `vm.freezing`, which thaws the guest even if the command is killed.

Its arguments are libvirt's URI, the domain's UUID and a limit in seconds. It thaws the guest when
its standard input ends or the limit has passed. It prints one line of JSON after the freeze and one
after the thaw: null, or the text of what went wrong.
"""

import json
import os
import select
import signal
import sys
from contextlib import closing, suppress

import libvirt

from penstock.errors import PenstockError
from penstock.util import locks
from penstock.util.processes import STOP_SIGNALS
from penstock.util.waiting import wait_until

OR_SKIP = "or pass --no-freeze to get the disk as a power cut would leave it"
# A guest that is paused, or whose libvirt is restarting, cannot be thawed until that is over.
_THAW_RETRY_S = 3600
# How long an agent that did not answer a freeze is given to answer the thaw.
_LATE_FREEZE_S = 120


def _report(problem: str | None) -> None:
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(problem).encode() + b"\n")


def _is_released(timeout_s: float) -> bool:
    """Whether the command has finished with the guest, or has died."""
    return bool(select.select([sys.stdin], [], [], timeout_s)[0])


def _thaw(uri: str, uuid: str) -> int:
    """Thaw on a new connection, as the old one may be lost. Returns the number thawed."""
    try:
        with closing(libvirt.open(uri)) as connection:
            domain = connection.lookupByUUIDString(uuid)
            return int(domain.fsThaw()) if domain.isActive() else 0
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return 0
        raise


def _keep_trying_to_thaw(uri: str, uuid: str, timeout_s: float) -> None:
    def try_thaw() -> bool:
        with suppress(libvirt.libvirtError):
            _thaw(uri, uuid)
            return True
        return False

    wait_until(try_thaw, timeout_s, interval_s=1)


def _hold_frozen(domain: libvirt.virDomain, uri: str, limit_s: float) -> None:
    name, uuid = domain.name(), domain.UUIDString()
    try:
        frozen_count = domain.fsFreeze()
    except libvirt.libvirtError as error:
        _report(f"{name} did not freeze its file systems ({error}); try again, {OR_SKIP}")
        # A freeze that timed out may still take effect, so thaw. The exceptions are a guest that
        # another tool has frozen, and one that never got the request (paused, or with no agent).
        is_paused = error.get_error_code() == libvirt.VIR_ERR_OPERATION_INVALID
        if not (is_paused or "frozen state" in str(error) or "not connected" in str(error)):
            _keep_trying_to_thaw(uri, uuid, _LATE_FREEZE_S)
        return
    _report(None)
    is_in_time = _is_released(limit_s)
    try:
        thawed_count = _thaw(uri, uuid)
    except libvirt.libvirtError as error:
        _report(f"{name} may still be frozen ({error}); run `virsh domfsthaw {name}`")
        _keep_trying_to_thaw(uri, uuid, _THAW_RETRY_S)
        return
    if is_in_time and (thawed_count or not frozen_count):
        _report(None)
        return
    how = "by something else" if is_in_time else f"at the limit of {limit_s:g} s"
    _report(
        f"{name} was thawed {how} before the target had finished, so the snapshot may be the "
        "disk as a power cut would leave it; take another"
    )


def main(uri: str, uuid: str, limit_s: str) -> None:
    """Wait until no other command has the guest frozen, then freeze it and thaw it again."""
    # A service manager or a logout signals every process. We thaw when the command dies of it.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    try:
        with closing(libvirt.open(uri)) as connection:
            domain = connection.lookupByUUIDString(uuid)
            with locks.held_among_users(f"freeze/{uuid}", f"a snapshot of {domain.name()}"):
                if not _is_released(0):
                    _hold_frozen(domain, uri, float(limit_s))
    except (libvirt.libvirtError, PenstockError) as error:
        _report(f"the guest cannot be frozen: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
