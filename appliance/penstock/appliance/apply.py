"""Applies user data to a running target: first drives, then splits, pools, disks and the fleet."""

import pwd

from penstock.appliance import drives, layout
from penstock.appliance.config import Config, DriveSpec, namespace_of
from penstock.appliance.problems import Problems
from penstock.appliance.record import Record
from penstock.errors import PenstockError
from penstock.target import Target
from penstock.util.progress import Progress

QEMU_USER = "libvirt-qemu"


def apply(
    target: Target, config: Config, record: Record, problems: Problems, progress: Progress
) -> None:
    """Create whatever `config` names that is missing. The fleet may be left shut off."""
    namespaces: dict[str, str] = {}
    for drive in config.drives:
        progress(f"Setting up drive {drive.name}")
        with problems.collect(f"drive {drive.name}"):
            namespaces |= _attach(target, config, drive, record)
    usable = layout.build(target, config, namespaces, pwd.getpwnam(QEMU_USER).pw_uid, problems)
    if config.fleet and config.fleet.bdev in usable:
        from penstock.appliance import fleet

        with problems.collect("fleet"):
            layout.check_empty(config.fleet.bdev, usable)
            fleet.make(target, config.fleet, progress)
            record.fleet = config.fleet.name
            record.iops = config.limits.iops if config.limits else None
            record.save()


def _attach(target: Target, config: Config, spec: DriveSpec, record: Record) -> dict[str, str]:
    """Attach a drive if need be. Returns what each of its bdevs held when it was first checked."""
    used = [namespace_of(bdev) for _, bdev in config.users()]
    wanted = {number for name, number in used if name == spec.name}
    attached = drives.attach_parameters(target.call("framework_get_config", name="bdev"))
    if saved := [params for params in attached if params["name"] == spec.name]:
        serial = saved[0].get("serial", "")
        # A drive that is given by its address alone may have been moved since.
        if spec.serial not in (None, serial) or serial not in record.checked:
            raise PenstockError(f"the target has another drive of this name, {serial}; rename one")
    else:
        drive = drives.find(spec.serial, spec.address)
        with_pool = {pool.bdev for pool in config.pools}
        drives.take(drive, wanted, {n for n in wanted if f"{spec.name}n{n}" in with_pool}, record)
        serial = drive.serial or ""  # `take` has refused a drive without one.
        target.call_unexamined(
            drives.ATTACH, name=spec.name, trtype="PCIe", traddr=drive.address, serial=serial
        )
    checked = record.checked[serial]
    if unchecked := sorted(number for number in wanted if str(number) not in checked):
        raise PenstockError(f"it had no namespace n{unchecked[0]} when it was checked for data")
    return {f"{spec.name}n{number}": contents for number, contents in checked.items()}
