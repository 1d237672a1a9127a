"""Freezes the guest of a disk, if it has one, while the target snapshots or exports the disk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from penstock.storage import disks
from penstock.target import Target
from penstock.util.progress import Progress, silent
from penstock.vm import freezing

_log = logging.getLogger(__name__)


@contextmanager
def guest_of(
    target: Target,
    name: str,
    *,
    freeze: bool = True,
    uri: str | None = None,
    progress: Progress = silent,
) -> Iterator[None]:
    """The `quiesce` of `snapshots.take` and `transfers.export_image`."""
    disk = None if "@" in name else disks.find(target, name)
    # A snapshot has no guest, and the target refuses to snapshot a disk outside a pool.
    if not (disk and disk.connected and disk.pool):
        yield
    elif freeze:
        with freezing.frozen(target, disk, uri) as guest:
            # A helper process makes these two calls, so `hypervisor` cannot log them.
            _log.debug("libvirt: fsFreeze %s", guest)
            yield
        _log.debug("libvirt: fsThaw %s", guest)
        progress(f"Froze and thawed the file systems of {guest}")
    else:
        yield
        progress(f"The guest was not frozen: this is {name} as a power cut would leave it")
