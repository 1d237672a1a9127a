"""The kernel's NVMe-oF target (nvmet with null_blk, through configfs) and host (nvme-cli).

Every name derives from a run's tag, so that clean-up finds that run's objects and no others.
"""

import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from penstock.errors import PenstockError, kernel_refusal
from penstock.host.endpoints import UUID_NQN, Endpoint
from penstock.host.pci import read_attribute
from penstock.util import processes, units
from penstock.util.waiting import wait_until

_CONFIGFS = Path("/sys/kernel/config")
_NVMET, _NULLB = _CONFIGFS / "nvmet", _CONFIGFS / "nullb"
_NAMESPACE_TIMEOUT_S = 60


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
        """The id of the nvmet port. It is high, because people number their own ports from 1."""
        return 0x8000 | int(self.text[:4], 16) & 0x7FFE


def obstacle(*modules: str) -> str | None:
    """Why these kernel modules cannot be used, or None if they can. This loads nothing."""
    if os.geteuid():
        return "the kernel's end needs root"
    for module in modules:
        if not processes.has_module(module):
            return f"this kernel has no {module} module"
    return None


def null_devices(tag: Tag, count: int, size_bytes: int) -> list[Path]:
    """Create block devices that store no data and complete each request at once."""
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
            _make_item(folder := _NULLB / f"penstock{tag.text[:8]}n{index}", **settings)
            # Older kernels name the device by its index.
            named = Path("/dev", folder.name)
            devices.append(
                named if named.exists() else Path(f"/dev/nullb{read_attribute(folder / 'index')}")
            )
    return devices


def serve(tag: Tag, devices: Sequence[Path], where: Endpoint) -> None:
    """Export each device as a subsystem that only the run's host NQN may connect to."""
    _load(f"nvmet_{where.transport}")
    host, port = _NVMET / "hosts" / tag.host, _NVMET / "ports" / str(tag.port)
    with kernel_refusal(f"nvmet cannot serve on {where}"):
        host.mkdir()
        _make_item(
            port,
            addr_trtype=where.transport,
            addr_adrfam=where.family.lower(),
            addr_traddr=where.address,
            addr_trsvcid=where.port,
        )
        for index, device in enumerate(devices):
            _make_item(subsystem := _NVMET / "subsystems" / tag.subsystem(index))
            (subsystem / "allowed_hosts" / host.name).symlink_to(host)
            _make_item(subsystem / "namespaces/1", device_path=device, enable=1)
            (port / "subsystems" / subsystem.name).symlink_to(subsystem)


def connect(tag: Tag, count: int, where: Endpoint) -> list[Path]:
    """Connect to each of the run's subsystems, and return their block devices."""
    _load(f"nvme_{where.transport}")
    flags = [f"--transport={where.transport}", f"--traddr={where.address}"]
    flags += [f"--trsvcid={where.port}", f"--hostnqn={tag.host}", f"--hostid={tag.host_id}"]
    # If this command is killed the target ends too, and the kernel then drops the controllers.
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
    """Undo as much of `connect`, `serve` and `null_devices` as was done."""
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
            with suppress(OSError):  # A port that still has subsystems is not ours.
                port.rmdir()
            host.rmdir()
        for device in list(_NULLB.glob(f"penstock{tag.text[:8]}n*")):
            device.rmdir()


def _device_of(nqn: str) -> Path:
    def find() -> Path | None:
        for block in Path("/sys/block").glob("nvme*"):
            is_ours = read_attribute(block / "device/subsysnqn") == nqn
            device = Path("/dev", block.name)
            if is_ours and re.fullmatch(r"nvme\d+n\d+", block.name) and device.exists():
                return device
        return None

    if device := wait_until(find, _NAMESPACE_TIMEOUT_S, interval_s=0.1):
        return device
    raise PenstockError(f"the kernel shows no namespace of {nqn}; `dmesg` may say why")


def _make_item(folder: Path, **attributes: object) -> None:
    folder.mkdir()
    for name, value in attributes.items():
        (folder / name).write_text(str(value))


def _load(module: str, *options: str) -> None:
    processes.load_module(module, *options)
    if not os.path.ismount(_CONFIGFS) and _CONFIGFS.exists():
        processes.run("mount", "-t", "configfs", "configfs", _CONFIGFS)
