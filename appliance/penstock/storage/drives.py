"""NVMe drives as bdevs of a target. `host.nvme` gets a drive ready for that.

A drive is named by its PCI address, or as "memory:SETTINGS" for a simulated drive in the target.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from penstock.errors import PenstockError
from penstock.host import nvme, pci
from penstock.specs import check_drive
from penstock.target import Target


class NamespaceNotChosen(PenstockError):
    """The user must name another namespace. Nothing is wrong with the drive."""


def check_bound(address: str) -> None:
    """Refuse a drive that the target could not attach."""
    kind, address = transport(address)
    if kind == "PCIe" and nvme.find(address).driver != pci.VFIO_DRIVER:
        raise PenstockError(
            f"{address} is not bound to VFIO; run `penstock nvme bind --keep {address}` first"
        )


@contextmanager
def attaching(
    target: Target, address: str, namespace: int | None = None, *, is_new: bool = False
) -> Iterator[str]:
    """The bdev of a drive's namespace, or of its only one.

    If the target lacks the drive it is attached, and it is detached again only if the block fails.
    `is_new` makes another simulated drive, although one with these settings exists.
    """
    kind, where = transport(address)
    controllers = {
        entry["name"]: entry["ctrlrs"][0]["trid"]["traddr"]
        for entry in target.call("bdev_nvme_get_controllers")
    }
    name = next((name for name, traddr in controllers.items() if traddr == where), None)
    with ExitStack() as undo:
        if name is None or is_new:
            check_bound(address)
            name = _free_name(target, set(controllers))
            target.call_unexamined(
                "bdev_nvme_attach_controller", name=name, trtype=kind, traddr=where
            )
            undo.callback(target.call, "bdev_nvme_detach_controller", name=name)
        yield _namespace(target, name, address, namespace)
        undo.pop_all()


def check_holds_no_data(target: Target, bdev: str, writer: str) -> None:
    """Refuse a bdev with a known signature. Only the target can read a bound drive."""
    if found := target.call("penstock_bdev_get_signature", bdev_name=bdev)["signature"]:
        raise PenstockError(
            f"{bdev} holds data ({found}) that {writer} would overwrite; "
            "choose another drive, or pass --force"
        )


def transport(address: str) -> tuple[str, str]:
    """The `trtype` and `traddr` of a drive."""
    try:
        address = check_drive(address)
    except ValueError as error:
        raise PenstockError(f"--nvme: {error}") from error
    kind, _, settings = address.partition(":")
    return ("memory", settings) if kind == "memory" else ("PCIe", address)


def _free_name(target: Target, taken: set[str]) -> str:
    # A saved drive that is missing for now keeps its name.
    taken |= {call["params"].get("name") for call in target.call("penstock_state_get_pending")}
    return next(name for n in itertools.count() if (name := f"Nvme{n}") not in taken)


def _namespace(target: Target, controller: str, address: str, wanted: int | None) -> str:
    matches = (re.fullmatch(rf"{re.escape(controller)}n(\d+)", bdev) for bdev in target.bdevs())
    bdevs = {int(match[1]): match[0] for match in matches if match}
    if not bdevs:
        raise PenstockError(f"{address} has no namespace that the target can use; see its log")
    if wanted is None and len(bdevs) == 1:
        [wanted] = bdevs
    if wanted not in bdevs:
        numbers = ", ".join(map(str, sorted(bdevs)))
        raise NamespaceNotChosen(f"{address} has namespaces {numbers}; choose one with --namespace")
    return bdevs[wanted]
