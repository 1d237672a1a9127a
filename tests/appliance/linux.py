"""Debian's kernel in QEMU, for what the host's may lack: NVMe over Fabrics and soft RoCE.

The guest has no network and no disk. It sees the host's files, read-only under a layer in memory,
and takes the kernel, its modules and nvme-cli from the appliance's Debian base.

`python -m tests.appliance.linux FOLDER` starts one and leaves it running, for $PENSTOCK_TEST_LINUX.
"""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from penstock.util import processes
from penstock.vm import guest_image

from .machine import AGENT_PORT, DEADLINE_S, EMULATED, HERE, Vm

REPO = HERE.parents[1]
# The guest's own address, which its soft RoCE device has.
ADDRESS = "10.99.0.1"
ENGINE = "/run/bin/libpenstock_fio.so"
PROGRAMS = ["bin/penstockd", "bin/penstock-perf", "lib/libpenstock_fio.so"]
FROM_BASE = ["./boot/vmlinuz-*", "./usr/lib/modules", "./usr/sbin/nvme"]
FROM_BASE += [f"./usr/lib/*/{library}*.so.*" for library in ("libnvme", "libjson-c")]
# On loopback, nvme-tcp can put two huge pages in one fragment, and Linux 6.1's hardened usercopy
# then stops the receiver with a BUG.
KERNEL_ARGUMENTS = "loglevel=5 oops=panic panic=-1 transparent_hugepage=never"
EARLY_MODULES = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay"]


def debians_files():
    """The cached folder of what is taken from the appliance's base."""
    spec = importlib.util.spec_from_file_location("image", REPO / "appliance/image/build.py")
    image = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(image)
    base = image.ensure_base()
    folder = base.parent.with_name(f"{base.parent.name}-linux")

    def unpack(scratch, _log):
        processes.run("tar", "-xf", base, "-C", scratch, "--wildcards", *FROM_BASE)

    guest_image.build_once(folder, unpack, "linux-build", done=folder.exists)
    return folder


class Linux(Vm):
    """`share` is a folder that host and guest can both write, under the same path."""

    SHOW_LOGS = "tail -n 20 /run/*.log"

    def __init__(self, folder, *, memory_mib=2048, timeout_s=DEADLINE_S):
        super().__init__(folder, timeout_s)
        self.memory_mib, self.share = memory_mib, folder / "share"
        self.share.mkdir(parents=True, exist_ok=True)

    def _initrd(self, debian):
        (modules,) = (debian / "usr/lib/modules").iterdir()
        listing = processes.run(
            processes.require_program("modprobe"),
            *("-d", debian / "usr", "-S", modules.name, "--show-depends", "-a", *EARLY_MODULES),
        )
        in_order = dict.fromkeys(word for word in listing.split() if word.endswith(".ko"))
        tree, initrd = self.folder / "initrd.d", self.folder / "initrd"
        (tree / "modules").mkdir(parents=True, exist_ok=True)
        for number, module in enumerate(in_order):
            shutil.copy(module, tree / f"modules/{number:02}.ko")
        shutil.copy(processes.require_program("busybox"), tree / "busybox")
        shutil.copy(HERE / "linux-init", tree / "init")
        pack = f"find . | cpio --quiet -o -H newc -O ../{initrd.name}"
        subprocess.run(pack, shell=True, cwd=tree, check=True)
        return initrd

    def power_on(self):
        debian = debians_files()
        (kernel,) = (debian / "boot").iterdir()
        told = f"repo={REPO} python={sys.executable} share={self.share}"
        shares = {"host": "/,readonly=on", "linux": f"{debian},readonly=on", "share": self.share}
        how = "security_model=none,multidevs=remap"
        self.start(
            [
                ("-machine", "q35,accel=tcg,sata=off,smbus=off"),
                ("-m", str(self.memory_mib)),
                ("-kernel", kernel),
                ("-initrd", self._initrd(debian)),
                ("-append", f"console=ttyS0 {KERNEL_ARGUMENTS} {EMULATED} {told}"),
                *AGENT_PORT,
                *(("-virtfs", f"local,mount_tag={t},{how},path={p}") for t, p in shares.items()),
            ]
        )

    def install_programs(self):
        """Copy this build's programs in. The guest's view of the host is cached, and may be old."""
        for program in PROGRAMS:
            shutil.copy(REPO / "build" / program, self.share)
        names = " ".join(Path(program).name for program in PROGRAMS)
        self.sh(f"cd {self.share} && cp --remove-destination {names} /run/bin && rm {names}")


if __name__ == "__main__":
    machine = Linux(Path(sys.argv[1]).absolute())
    machine.power_on()
    print(f"QEMU is process {machine.process.pid}")
