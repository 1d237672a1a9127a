"""Raw and qcow2 image files: their format, their checks, and every use of qemu-img.

A file's content never chooses its format, since a guest can write any header into a raw image.
"""

import re
import struct
import subprocess
from pathlib import Path
from typing import Literal

from penstock.errors import PenstockError
from penstock.util import processes
from penstock.util.progress import Meter

Format = Literal["raw", "qcow2"]

QCOW2_IMAGE = "a qcow2 image"

_QCOW2_MAGIC = b"QFI\xfb"
# The fields are: magic, version, backing_file_offset, size, crypt_method and, from version 3 on,
# incompatible_features. See "Header" in QEMU's qcow2 specification.
_QCOW2_HEADER = struct.Struct(">4sIQ8xQI36xQ")
_EXTERNAL_DATA_FILE = 1 << 2
_ONLY_LEAKS = 3  # `qemu-img check` found leaked clusters, which lose no data.
_NOT_RAW = {
    _QCOW2_MAGIC: QCOW2_IMAGE,
    b"KDMV": "a VMDK image",
    b"vhdxfile": "a VHDX image",
    b"conectix": "a VHD image",
    b"<<< ": "a VDI image",
    b"\x1f\x8b\x08": "a gzip archive",
    b"\xfd7zXZ\0": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
}


def format_by_name(path: Path) -> Format:
    """qcow2 for a name that ends in .qcow2, and raw for any other."""
    return "qcow2" if path.suffix.lower() == ".qcow2" else "raw"


def kind_by_content(path: Path) -> str | None:
    """What the file starts like, such as "an xz archive", or None if it may be a raw image."""
    with path.open("rb") as file:
        start = file.read(8)
    return next((kind for magic, kind in _NOT_RAW.items() if start.startswith(magic)), None)


def format_to_read(path: Path, given: Format | None) -> Format:
    """The given format, or that of the name. A doubtful file is refused, never guessed at."""
    chosen = given or format_by_name(path)
    if given is None and chosen == "raw" and (kind := kind_by_content(path)):
        fix = "pass --format qcow2" if kind == QCOW2_IMAGE else "make it raw or qcow2"
        raise PenstockError(
            f"{path} starts like {kind}; if it is one, {fix}. "
            "--format raw copies its bytes as they are"
        )
    return chosen


def check_qcow2(path: Path) -> int:
    """Refuse a qcow2 file that is incomplete or names another file. Returns its virtual size."""
    with path.open("rb") as file:
        header = file.read(_QCOW2_HEADER.size).ljust(_QCOW2_HEADER.size, b"\0")
    magic, version, backing_at, size_bytes, encryption, features = _QCOW2_HEADER.unpack(header)
    if magic != _QCOW2_MAGIC or version not in (2, 3):
        raise PenstockError(f"{path} is not a qcow2 image; pass --format raw if it is a raw one")
    external = version == 3 and features & _EXTERNAL_DATA_FILE
    if backing_at or external:
        raise PenstockError(
            f"{path} names {'a backing file' if backing_at else 'an external data file'}, which "
            "could be any file of this host; if you trust it, flatten it with `qemu-img convert`"
        )
    if encryption:
        raise PenstockError(f"{path} is encrypted; decrypt it with `qemu-img convert` first")
    # `qemu-img convert` reads whatever is missing from a qcow2 file as zeroes.
    qemu_img = processes.require_program("qemu-img")
    done = processes.capture([qemu_img, "check", "-f", "qcow2", path.absolute()])
    if done.returncode not in (0, _ONLY_LEAKS):
        raise PenstockError(
            f"{path} is cut short, damaged or in use; get a whole copy, or stop its guest. "
            f"qemu-img check says:\n{processes.tail(done.stderr or done.stdout, 3)}"
        )
    return int(size_bytes)


def create_overlay(overlay: Path, raw_image: Path) -> None:
    """Create a qcow2 file that starts with a raw image's contents, and holds all later writes."""
    processes.run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", raw_image, overlay)


def convert(source: Path, source_format: Format, to: Path, to_format: Format, meter: Meter) -> None:
    """Write an image in another format, sparse."""
    # If we are killed, qemu-img must not go on filling a scratch file.
    command: list[str | Path] = [processes.require_program("setpriv"), "--pdeathsig", "KILL"]
    command += [processes.require_program("qemu-img"), "convert", "-p"]
    # qemu-img takes a relative path with a colon for a protocol.
    command += ["-f", source_format, "-O", to_format, source.absolute(), to.absolute()]
    errors = []
    with processes.start(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            for line in process.stdout or ():
                if percent := re.fullmatch(r"\s*\(([0-9.]+)/100%\)\s*", line):
                    meter.show(float(percent[1]) / 100)
                else:
                    errors.append(line)
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        raise PenstockError(f"cannot convert {source}:\n{processes.tail(''.join(errors))}")
