"""The kernel's two ends of NVMe-oF: nvmet and null_blk through configfs, and nvme-cli.

Every name derives from a run's tag, so its objects can be found again, and no others.
"""

import os
import re
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError, kernel_refusal
from penstock.host.endpoints import UUID_NQN, Endpoint
from penstock.host.pci import read_attribute
from penstock.util import host_tools, processes, units

_CONFIGFS = Path("/sys/kernel/config")
_NVMET, _NULLB = _CONFIGFS / "nvmet", _CONFIGFS / "nullb"
_APPEAR_S = 60


@dataclass(frozen=True)
class Tag:
    """The start of a UUID, which all of one run's NQNs share."""

    text: str

    @classmethod
    def new(cls) -> "Tag":
        return cls(str(uuid.uuid4())[:24])

    def subsystem(self, index: int) -> str:
        return f"{UUID_NQN}{self.text}{index:012x}"

    @property
    def host_id(self) -> str:
        return self.text + "f" * 12

    @property
    def host(self) -> str:
        return UUID_NQN + self.host_id

    @property
    def port(self) -> int:
        """nvmet's number for the listener. People count theirs from 1."""
        return 0x8000 | int(self.text[:4], 16) & 0x7FFE


def obstacle(*modules: str) -> str | None:
    """Why these modules cannot be used, if they cannot. Nothing is loaded."""
    if os.geteuid():
        return "the kernel's end needs root"
    for module in modules:
        if not host_tools.has_module(module):
            return f"this kernel has no {module} module"
    return None


def null_devices(tag: Tag, count: int, size_bytes: int) -> list[Path]:
    """Block devices that keep no data and complete at once."""
    _load("null_blk", "nr_devices=0")
    settings = {
        "size": size_bytes // units.MIB,
        "blocksize": 512,
        "irqmode": 0,
        "submit_queues": os.cpu_count() or 1,
        "hw_queue_depth": 1024,
        "power": 1,
    }
    devices = []
    with kernel_refusal("cannot make a null device"):
        for index in range(count):
            _make(folder := _NULLB / f"penstock{tag.text[:8]}n{index}", **settings)
            # Older kernels name it by its number.
            named = Path("/dev", folder.name)
            devices.append(
                named if named.exists() else Path(f"/dev/nullb{read_attribute(folder / 'index')}")
            )
    return devices


def serve(tag: Tag, devices: Sequence[Path], where: Endpoint) -> None:
    """Give each device a subsystem, open to the run's host NQN alone."""
    _load(f"nvmet_{where.transport}")
    host, port = _NVMET / "hosts" / tag.host, _NVMET / "ports" / str(tag.port)
    with kernel_refusal(f"nvmet cannot serve on {where}"):
        host.mkdir()
        _make(
            port,
            addr_trtype=where.transport,
            addr_adrfam=where.family.lower(),
            addr_traddr=where.address,
            addr_trsvcid=where.port,
        )
        for index, device in enumerate(devices):
            _make(subsystem := _NVMET / "subsystems" / tag.subsystem(index))
            (subsystem / "allowed_hosts" / host.name).symlink_to(host)
            _make(subsystem / "namespaces/1", device_path=device, enable=1)
            (port / "subsystems" / subsystem.name).symlink_to(subsystem)


def connect(tag: Tag, count: int, where: Endpoint) -> list[Path]:
    """The block device of each of the run's subsystems."""
    _load(f"nvme_{where.transport}")
    flags = [
        f"--transport={where.transport}",
        f"--traddr={where.address}",
        f"--trsvcid={where.port}",
    ]
    flags += [f"--hostnqn={tag.host}", f"--hostid={tag.host_id}"]
    # If we are killed the target goes too, and then the kernel drops these by itself.
    flags += ["--reconnect-delay=1", "--ctrl-loss-tmo=2"]
    for index in range(count):
        processes.run("nvme", "connect", f"--nqn={tag.subsystem(index)}", *flags)
    return [_device_of(tag.subsystem(index)) for index in range(count)]


def disconnect(tag: Tag) -> None:
    """Undo as much of `connect` as was done."""
    for controller in Path("/sys/class/nvme").glob("nvme*"):
        with suppress(FileNotFoundError):
            if tag.text in read_attribute(controller / "subsysnqn"):
                (controller / "delete_controller").write_text("1")


def remove(tag: Tag) -> None:
    """Undo as much of everything here as was done."""
    host, port = _NVMET / "hosts" / tag.host, _NVMET / "ports" / str(tag.port)
    with kernel_refusal("cannot remove the kernel's end"):
        disconnect(tag)
        for subsystem in list(_NVMET.glob(f"subsystems/*{tag.text}*")):
            (port / "subsystems" / subsystem.name).unlink(missing_ok=True)
            (subsystem / "allowed_hosts" / host.name).unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                (subsystem / "namespaces/1").rmdir()
            subsystem.rmdir()
        if host.exists():
            with suppress(OSError):  # One of this number that serves others is not ours.
                port.rmdir()
            host.rmdir()
        for device in list(_NULLB.glob(f"penstock{tag.text[:8]}n*")):
            device.rmdir()


def _device_of(nqn: str) -> Path:
    deadline = time.monotonic() + _APPEAR_S
    while time.monotonic() < deadline:
        for block in Path("/sys/block").glob("nvme*"):
            is_ours = read_attribute(block / "device/subsysnqn") == nqn
            device = Path("/dev", block.name)
            if is_ours and re.fullmatch(r"nvme\d+n\d+", block.name) and device.exists():
                return device
        time.sleep(0.1)
    raise PenstockError(
        f"the kernel connected to {nqn} and shows no namespace; `dmesg` may say why"
    )


def _make(folder: Path, **attributes: object) -> None:
    folder.mkdir()
    for name, value in attributes.items():
        (folder / name).write_text(str(value))


def _load(module: str, *options: str) -> None:
    host_tools.load_module(module, *options)
    if not os.path.ismount(_CONFIGFS) and _CONFIGFS.exists():
        processes.run("mount", "-t", "configfs", "configfs", _CONFIGFS)
