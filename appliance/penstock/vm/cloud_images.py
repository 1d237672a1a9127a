"""A user's cloud image: a whole disk with its own boot loader, kernel and cloud-init.

Guests boot from overlays on a copy, so neither they nor libvirt can change the user's file. They
have no network to install anything from, so our own image is attached as a read-only disk of tools.
"""

import os
import struct
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.storage import image_files
from penstock.util import processes, templates
from penstock.util.progress import Meter, Progress, silent

Firmware = Literal["bios", "efi"]

COPY_NAME = "cloud-image.raw"
TOOLS_SERIAL = "penstock-tools"
SET_UP_BEGUN = "penstock: setting this guest up"
SET_UP_FAILED = "penstock: this image cannot be set up, since"
"""The set-up script prints these on the console, the second with the cause after it."""

# The MBR, the GPT's header and its usual 128 entries. See "GUID Partition Table" in UEFI.
_HEAD_SECTORS = 34
_BOOT_CODE_BYTES = 440
_GPT_TYPES = struct.Struct("16s112x")
_EFI_SYSTEM_PARTITION = uuid.UUID("c12a7328-f81f-11d2-ba4b-00a0c93ec93b").bytes_le
_BIOS_BOOT_PARTITION = uuid.UUID("21686148-6449-6e6f-744e-656564454649").bytes_le
_MBR_EFI_TYPE = 0xEF


@dataclass(frozen=True)
class CloudImage:
    """A fleet's raw copy of the user's image."""

    root: Path
    firmware: Firmware


def check(path: Path) -> Firmware:
    """Refuse a file that no guest could boot. Returns the firmware that boots it."""
    if not path.is_file() or not os.access(path, os.R_OK):
        raise PenstockError(f"image {path} is not a file that you can read; check the path")
    if _format_of(path) == "qcow2":
        image_files.check_qcow2(path)
    elif kind := image_files.kind_by_content(path):
        raise PenstockError(f"image {path} is {kind}; unpack it, or convert it to qcow2 or raw")
    if firmware := _firmware_for(_read_head(path)):
        return firmware
    raise PenstockError(
        f"image {path} has no boot loader; use a whole-disk image for x86-64, such as a "
        "distribution's generic cloud image"
    )


def copy(path: Path, folder: Path, qemu_uid: int, progress: Progress = silent) -> CloudImage:
    """Copy an image into a fleet's folder, where only QEMU's user may read it."""
    image = CloudImage(folder / COPY_NAME, check(path))
    image.root.touch(mode=0o600)
    image_files.convert(
        path, _format_of(path), image.root, "raw", Meter(progress, f"Copying {path.name}")
    )
    if os.geteuid() == 0:  # For other users, the system's libvirt changes the owner itself.
        os.chown(image.root, qemu_uid, -1)
    return image


def setup_script(ready_file: str) -> str:
    """The shell script that cloud-init runs at each boot. It ends by starting our guest agent."""
    return templates.render(
        "vm-images/cloud-init/cloud-image.sh.j2",
        ready_file=ready_file,
        tools_serial=TOOLS_SERIAL,
        begun=SET_UP_BEGUN,
        failed=SET_UP_FAILED,
    )


def _format_of(path: Path) -> image_files.Format:
    """Distributions also name qcow2 files .img. `check` refuses one that names another file."""
    return "qcow2" if image_files.kind_by_content(path) == image_files.QCOW2_IMAGE else "raw"


def _read_head(path: Path) -> bytes:
    with tempfile.NamedTemporaryFile() as head:
        operands = (f"if={path.absolute()}", f"of={head.name}", "bs=512", f"count={_HEAD_SECTORS}")
        processes.run("qemu-img", "dd", "-f", _format_of(path), "-O", "raw", *operands)
        return head.read().ljust(_HEAD_SECTORS * 512, b"\0")


def _firmware_for(head: bytes) -> Firmware | None:
    """A BIOS is preferred where both would do, since it needs no package and starts sooner."""
    if head[510:512] != b"\x55\xaa":
        return None
    has_boot_code = any(head[:_BOOT_CODE_BYTES])
    if head[512:520] == b"EFI PART":
        types = {each for (each,) in _GPT_TYPES.iter_unpack(head[1024:])}
        # Partitioning tools write boot code that loads nothing, so that alone proves little.
        if _EFI_SYSTEM_PARTITION in types and not (has_boot_code and _BIOS_BOOT_PARTITION in types):
            return "efi"
    elif not has_boot_code and _MBR_EFI_TYPE in head[450:510:16]:
        return "efi"
    return "bios" if has_boot_code else None
