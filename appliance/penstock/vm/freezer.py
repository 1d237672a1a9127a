"""The process that freezes a guest for `vm.freezing`, and thaws it whatever becomes of that.

Its arguments are libvirt's URI, the domain's UUID and a limit in seconds. It thaws the guest when
its standard input ends or the limit has passed. It prints one line of JSON after the freeze and one
after the thaw: null, or the text of what went wrong.
"""

import json
import os
import select
import signal
import sys
import time
from contextlib import closing, suppress

import libvirt

from penstock.errors import PenstockError
from penstock.vm import domain_locks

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
    """Returns how many file systems were frozen. The last connection may have been lost."""
    try:
        with closing(libvirt.open(uri)) as connection:
            domain = connection.lookupByUUIDString(uuid)
            return int(domain.fsThaw()) if domain.isActive() else 0
    except libvirt.libvirtError as error:
        if error.get_error_code() == libvirt.VIR_ERR_NO_DOMAIN:
            return 0
        raise


def _keep_trying_to_thaw(uri: str, uuid: str, timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(libvirt.libvirtError):
            _thaw(uri, uuid)
            return
        time.sleep(1)


def _hold_frozen(domain: libvirt.virDomain, uri: str, limit_s: float) -> None:
    name, uuid = domain.name(), domain.UUIDString()
    try:
        frozen_count = domain.fsFreeze()
    except libvirt.libvirtError as error:
        _report(f"{name} did not freeze its file systems ({error}); try again, {OR_SKIP}")
        # A freeze that timed out may still take effect. One that another tool holds is not ours,
        # and a guest that is paused or has no agent has not been asked.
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
    """Freeze the guest after any other of our commands has thawed it, and thaw it again."""
    # A service manager or a logout signals every process. The command's death then releases us.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        with closing(libvirt.open(uri)) as connection:
            domain = connection.lookupByUUIDString(uuid)
            with domain_locks.held(f"freeze/{uuid}", f"a snapshot of {domain.name()}"):
                if not _is_released(0):
                    _hold_frozen(domain, uri, float(limit_s))
    except (libvirt.libvirtError, PenstockError) as error:
        _report(f"the guest cannot be frozen: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
