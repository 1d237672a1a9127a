"""Defines a fleet's guest: its domain XML, rendered from libvirt-xml/, and its files.

The only way to a guest's fio server is a virtio-serial port whose host end is a Unix socket, in a
folder that no other user may enter.
"""

import os
import tempfile
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from penstock.host import facts
from penstock.host.facts import Accel
from penstock.storage import image_files
from penstock.util import processes, templates, units
from penstock.vm import cloud_images, domains, guest_image
from penstock.vm.cloud_images import CloudImage

# The size of TCG's translation cache for a lean guest. By default it grows to 1 GiB.
LEAN_CODE_MIB = 64

READY_FILE = "/run/penstock-ready"
NO_CLOUD_INIT = "systemd.unit=qemu-guest-agent.service"
"""The kernel argument that skips cloud-init. The guest's agent then runs `setup_script`."""

FIO_PORT_NAME = "org.penstock.fio.0"


@dataclass(frozen=True)
class DomainSpec:
    """One guest of a fleet. Its own files are in `folder`."""

    name: str
    fleet_id: str
    folder: Path
    image: guest_image.Image
    accel: Accel
    hugepages: bool
    memory_bytes: int
    cpus: Sequence[int]
    emulator_cpus: Sequence[int] = ()
    """The CPUs of QEMU's own threads, which may run anywhere if there are none."""
    memory_node: int | None = None
    page_bytes: int = facts.HUGEPAGE_BYTES
    cloud_image: CloudImage | None = None
    """The user's image, which boots by itself. `image` is then only a disk of tools."""
    agent_socket: Path | None = None
    boot_socket: Path | None = None
    """The socket of the blk disk that is the guest's root. With None, the root is an overlay."""
    emulator: Path | None = None
    cgroup: str = "v2"
    cloud_init: bool = True
    """If false, there is no seed, and `guests.boot` sets the guest up through its agent."""
    is_crowded: bool = False

    @property
    def kernel_command_line(self) -> str:
        emulated = self.accel == "tcg"
        words = [guest_image.EMULATED_COMMAND_LINE if emulated else guest_image.KERNEL_COMMAND_LINE]
        if emulated and self.boot_socket:
            # TCG does not notice when the target writes over code that it has translated. It does
            # notice the guest zeroing a page, and then drops that page's translations.
            words.append("init_on_alloc=1")
        elif self.is_lean:
            words.append("init_on_alloc=0")
        if self.cgroup == "v1":
            # systemd 256 and 257 ignore the first of these without the second.
            words += ["systemd.unified_cgroup_hierarchy=0", "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1"]
        if not self.cloud_init:
            words += [NO_CLOUD_INIT, f"systemd.hostname={self.name}"]
        if self.is_lean:
            words += [guest_image.FEW_WAKE_UPS, guest_image.SHORT_SYSTEM_CALLS]
        if self.is_lean and (khz := facts.tsc_khz()):
            # A guest that waits for a core calibrates its TSC wrongly, or falls back to a slow
            # emulated clock. Under TCG the TSC is the host's, so we pass the host's rate.
            words += [f"tsc_early_khz={khz}", "tsc=reliable", "nowatchdog"]
        return " ".join(words)

    @property
    def vcpu_pins(self) -> list[Sequence[int]]:
        """The CPUs that each vCPU may run on.

        In a crowd, a vCPU that is tied to one CPU often waits there while another is idle. It then
        moves freely over the CPUs that it shares with QEMU's own threads.
        """
        shared = self.emulator_cpus if self.is_crowded else ()
        return [shared if cpu in shared else [cpu] for cpu in self.cpus]

    @property
    def is_lean(self) -> bool:
        """Whether it is tuned to be one of dozens under TCG, which boot without cloud-init."""
        return self.accel == "tcg" and not self.cloud_init

    @property
    def overlay(self) -> Path:
        return self.folder / "root.qcow2"

    @property
    def seed(self) -> Path:
        return self.folder / "seed.raw"

    @property
    def console_log(self) -> Path:
        return self.folder / "console.log"


def overhead_bytes(accel: Accel, *, cloud_init: bool) -> int:
    """About how much memory a guest's QEMU takes, besides the guest's own."""
    code_mib = 0 if accel == "kvm" else 160 if cloud_init else LEAN_CODE_MIB
    return (40 + code_mib) * units.MIB


def write_files(spec: DomainSpec, qemu_uid: int) -> None:
    """Create a guest's overlay, seed and console log, which only QEMU's user may open."""
    spec.folder.mkdir()
    spec.folder.chmod(0o711)
    _make_fio_folder(spec.folder, qemu_uid)
    files = [spec.console_log]
    if not spec.boot_socket:
        image_files.create_overlay(spec.overlay, (spec.cloud_image or spec.image).root)
        files.append(spec.overlay)
    if spec.cloud_init:
        script = cloud_images.setup_script(READY_FILE) if spec.cloud_image else setup_script()
        _write_seed(spec.seed, spec.name, script)
        files.append(spec.seed)
    spec.console_log.touch()
    for file in files:
        file.chmod(0o600)
        # For other users, the system's libvirt changes the owner itself.
        if os.geteuid() == 0:
            os.chown(file, qemu_uid, -1)


def setup_script() -> str:
    """The shell script that sets a guest up at each boot."""
    return templates.render("vm-images/cloud-init/setup.sh.j2", ready_file=READY_FILE)


def _write_seed(seed: Path, hostname: str, script: str) -> None:
    """Write cloud-init's NoCloud seed, a small FAT disk. mtools needs no mount or privilege."""
    processes.run("mkfs.vfat", "-n", "CIDATA", "-C", seed, "256")
    values = {"hostname": hostname, "script": script}
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("meta-data", "user-data", "network-config"):
            file = Path(scratch, name)
            file.write_text(templates.render(f"vm-images/cloud-init/{name}.j2", **values))
            processes.run("mcopy", "-i", seed, file, "::")


def render(spec: DomainSpec) -> ET.Element:
    """The XML of a guest with its root and seed, but with no network and no data disk."""
    domain = domains.from_template(
        "domain", spec=spec, namespace=domains.NAMESPACE, code_mib=LEAN_CODE_MIB
    )
    if spec.boot_socket:
        (devices,) = domain.iterfind("devices")
        devices.insert(0, domains.blk_disk(spec.boot_socket, "vda"))
    return domain


def drop_host_placement(domain: ET.Element) -> None:
    """Free a guest's memory and QEMU's threads from nodes and CPUs that another host may lack."""
    for parent in (domain, *domain.iterfind("cputune")):
        for element in (*parent.iterfind("numatune"), *parent.iterfind("emulatorpin")):
            parent.remove(element)


def fio_socket_in(guest_folder: Path) -> Path:
    """Where libvirt listens for the guest whose files are in this folder."""
    return guest_folder / "fio" / "sock"


def _make_fio_folder(guest_folder: Path, qemu_uid: int) -> None:
    """Create the fio socket's folder. libvirt creates the socket, as root or as QEMU's user."""
    folder = fio_socket_in(guest_folder).parent
    folder.mkdir(mode=0o700)
    if os.geteuid() == 0:
        os.chown(folder, qemu_uid, -1)
    elif qemu_uid != os.geteuid():
        # The system's libvirt gives the socket to QEMU's user. It inherits this ACL, for us.
        processes.add_acl(folder, f"default:user:{os.geteuid()}:rw")


def add_fio_channel(domain: ET.Element, guest_folder: Path) -> None:
    """Add fio's port to a domain, after the guest agent's port, which must be the first."""
    values = {"socket": fio_socket_in(guest_folder), "name": FIO_PORT_NAME}
    (devices,) = domain.iterfind("devices")
    devices.append(domains.from_template("fio-channel", **values))


def fio_socket_of(domain: ET.Element) -> Path | None:
    source = domain.find(f"devices/channel/target[@name='{FIO_PORT_NAME}']/../source")
    return None if source is None else Path(source.attrib["path"])


def fleet_id(domain: ET.Element) -> str | None:
    """The id of the fleet that a domain is tagged with. A user's domain has none."""
    tag = domain.find(f"metadata/{{{domains.NAMESPACE}}}fleet")
    return None if tag is None else tag.get("id")
