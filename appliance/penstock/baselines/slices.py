"""Makes a block device for each slice: a partition of a whole disk, or else a loop device.

The partitions exist only in the kernel; no table is written. A device is removed only while it
still maps exactly the slice that was recorded.
"""

import os
from collections.abc import Callable
from pathlib import Path

from penstock.errors import PenstockError
from penstock.util import processes, waiting
from penstock.vm.fleet_state import Slice

_SECTOR_BYTES = 512
_MAX_PARTITIONS = 255
_BUSY_S = 30


def make_all(parts: list[Slice], save: Callable[[], None]) -> list[Path]:
    """Make a device for each slice of one source. `save` is called before each is made."""
    if _takes_partitions(parts):
        return [_partition(part, number, save) for number, part in enumerate(parts, 1)]
    assert parts[0].source
    if used := processes.run("losetup", "-n", "-O", "NAME", "-j", parts[0].source).split():
        raise PenstockError(f"{parts[0].source} is in use by {used[0]}; detach that first")
    return [_loop(part, save) for part in parts]


def remove(part: Slice) -> None:
    """Undo `make_all` for one slice, if it got that far."""
    errors: list[PenstockError] = []

    def is_gone() -> bool:
        if command := _removal_command(part):
            try:
                processes.run(*command)
            except PenstockError as error:
                errors.append(error)
        return not _removal_command(part)

    # This can take several tries, because udev opens a device for a moment whenever it changes.
    if not waiting.wait_until(is_gone, _BUSY_S, interval_s=0.2):
        still_open = PenstockError(
            f"{part.loop or part.source} is still open; end what is using it"
        )
        raise errors[-1] if errors else still_open


def _removal_command(part: Slice) -> list[str] | None:
    """The command that removes the slice's device, or None if there is no such device."""
    if part.partition and part.source and part.source.exists() and _partition_folder(part):
        return ["delpart", str(part.source), str(part.partition)]
    if part.loop:
        folder = Path("/sys/block", part.loop.name, "loop")
        shown = [_read(folder / name) for name in ("backing_file", "offset", "sizelimit")]
        shown[0] = shown[0].removesuffix(" (deleted)")
        if shown == [str(part.source), str(part.offset_bytes), str(part.size_bytes)]:
            return ["losetup", "--detach", str(part.loop)]
    return None


def _read(file: Path) -> str:
    try:
        return file.read_text().removesuffix("\n")
    except OSError:
        return ""


def _folder_of(device: Path) -> Path:
    number = device.stat().st_rdev
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")


def _takes_partitions(parts: list[Slice]) -> bool:
    source = parts[0].source
    if not source or not source.is_block_device() or len(parts) > _MAX_PARTITIONS:
        return False
    folder = _folder_of(source)
    return (
        int(_read(folder / "ext_range") or 0) > len(parts)
        and _read(folder / "queue/logical_block_size") == str(parts[0].block_size)
        and not any(folder.glob("*/partition"))
    )


def _start_and_size(part: Slice) -> list[str]:
    return [str(part.offset_bytes // _SECTOR_BYTES), str(part.size_bytes // _SECTOR_BYTES)]


def _partition_folder(part: Slice) -> Path | None:
    assert part.source
    for file in _folder_of(part.source).glob("*/partition"):
        shown = [_read(file.with_name(name)) for name in ("partition", "start", "size")]
        if shown == [str(part.partition), *_start_and_size(part)]:
            return file.parent
    return None


def _partition(part: Slice, number: int, save: Callable[[], None]) -> Path:
    assert part.source
    part.partition = number
    save()
    processes.run("addpart", part.source, str(number), *_start_and_size(part))
    if not (folder := _partition_folder(part)):
        raise PenstockError(f"partition {number} of {part.source} went as soon as it was made")
    return Path("/dev", folder.name)


def _loop(part: Slice, save: Callable[[], None]) -> Path:
    assert part.source
    options = [f"--offset={part.offset_bytes}", f"--sizelimit={part.size_bytes}"]
    options += [f"--sector-size={part.block_size}", "--direct-io=on"]
    while True:
        part.loop = free = Path(processes.run("losetup", "--find").strip())
        save()
        try:
            processes.run("losetup", *options, free, part.source)
        except PenstockError:
            # If the device now maps something else, another process took it first.
            if not Path("/sys/block", free.name, "loop").exists() or _removal_command(part):
                raise
        else:
            return free
