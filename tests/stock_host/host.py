"""A stock Debian host in QEMU, with systemd, AppArmor, libvirt and a working KVM, but no network.

`python -m tests.stock_host.host RELEASE FOLDER` starts one and leaves it running, for
$PENSTOCK_TEST_STOCK_HOST. `share` is a folder that it sees as /mnt/share.
"""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

from penstock.util import processes
from penstock.vm import guest_definition, guest_image

from ..appliance.machine import AGENT_PORT, EMULATED, HERE, Vm
from ..framework.waiting import wait_until
from . import roots

REPO = HERE.parents[1]
TIMEOUT_S = 2400
KERNEL_ARGUMENTS = (
    f"root=/dev/vda rw console=ttyS0 quiet panic=-1 no_timer_check cryptomgr.notests {EMULATED}"
)
IMAGES = "/var/lib/libvirt/images"


def package(release):
    """The .deb for a release: that of $PENSTOCK_TEST_DEB_RELEASE, or the one that make built."""
    if chosen := os.environ.get(f"PENSTOCK_TEST_DEB_{release}"):
        return Path(chosen)
    folder = REPO / "build/dist" / ("" if release == 12 else roots.CODENAMES[release])
    built = sorted(folder.glob("penstock_*.deb"), key=lambda file: file.stat().st_mtime)
    assert built, f"{folder} has no package; run `make test-stock-host`"
    return built[-1]


class StockHost(Vm):
    """Its root disk lasts across boots. `more_options` are for QEMU, such as a drive's."""

    SHOW_LOGS = "journalctl -n 60 -o short-monotonic"

    def __init__(self, folder, release, *, more_options=()):
        super().__init__(folder, TIMEOUT_S)
        self.release, self.more_options = release, list(more_options)
        self.share, self.root = folder / "share", folder / "root.qcow2"

    def power_on(self):
        image, guest = roots.ensure(self.release), guest_image.ensure()
        if not self.root.exists():
            self.share.mkdir(parents=True)
            for file in (HERE / "agent.py", guest.kernel, guest.initrd):
                shutil.copy(file, self.share)
            shutil.copytree(HERE.parent / "framework/mock_guest", self.share / "mock_guest")
            overlay = ["-f", "qcow2", "-F", "raw", "-b", image.root, self.root]
            processes.run("qemu-img", "create", *overlay)
        # With -icount, TCG delivers an interrupt that KVM injects twice, and its guest deadlocks.
        self.start(
            [
                ("-machine", "q35,accel=tcg,kernel-irqchip=split,sata=off,smbus=off"),
                ("-m", "2048"),
                ("-kernel", image.kernel),
                ("-initrd", image.initrd),
                ("-append", KERNEL_ARGUMENTS),
                *self.more_options,
                *AGENT_PORT,
                ("-drive", f"if=virtio,format=qcow2,cache=unsafe,file={self.root}"),
                ("-drive", f"if=virtio,format=raw,readonly=on,file={guest.root}"),
                ("-virtfs", f"local,mount_tag=share,security_model=none,path={self.share}"),
            ]
        )
        self.call("sh", "systemctl is-system-running --wait")

    def reboot(self):
        """A reboot ends QEMU, which is then started again."""
        self.agent.send(["sh", "systemctl reboot"])
        if self.process:
            assert self.process.wait(self.timeout_s) == 0
        else:
            wait_until(lambda: not (self.folder / "qmp").exists(), "the reboot", self.timeout_s)
        self.cut_power()
        self.power_on()

    def type(self, line, status=0):
        """Run a line as the administrator, who has sudo, in a home that has build/dist."""
        got, output = self.call("sh", f"cd ~admin && runuser admin -c {shlex.quote(line)}")
        assert got == status and "Traceback" not in output, output
        return output

    def copy_package(self):
        """Put the .deb where `make deb` would have left it."""
        deb = Path(shutil.copy(package(self.release), self.share))
        self.sh(f"install -D -m 644 -o admin -t ~admin/build/dist /mnt/share/{deb.name}")

    def install_package(self):
        self.copy_package()
        self.type("sudo apt install --reinstall ./build/dist/penstock_*.deb")

    def virt_install(self, name):
        """Create and start a domain of the guest image, with virt-install's default devices."""
        arguments = f"{guest_image.EMULATED_COMMAND_LINE} {guest_definition.NO_CLOUD_INIT}"
        arguments += " init_on_alloc=0 tsc=reliable nowatchdog"
        boot = f'kernel={IMAGES}/kernel,initrd={IMAGES}/initrd,kernel_args="{arguments}"'
        self.sh(
            f"cd {IMAGES} && cp -n /mnt/share/kernel /mnt/share/initrd . && "
            f"dd if=/dev/vdb of={name}.raw bs=1M iflag=direct oflag=direct conv=sparse"
        )
        self.type(
            f"sudo virt-install --name {name} --osinfo debian11 --memory 384 --vcpus 1 --import "
            f"--disk {IMAGES}/{name}.raw --boot {shlex.quote(boot)} --network none "
            "--graphics none --noautoconsole"
        )

    def virsh(self, arguments):
        return self.sh(f"virsh -q -c qemu:///system {arguments}")

    def await_guest(self, name):
        def answers():
            # libvirt's own record is read, since virsh would take the emulated CPU from the guest.
            time.sleep(2)
            return "state='connected'" in (self.call("read", f"/run/libvirt/qemu/{name}.xml") or "")

        wait_until(answers, f"the agent of {name}", self.timeout_s)

    def in_guest(self, name, script):
        return self.call("in_guest", name, script)


if __name__ == "__main__":
    host = StockHost(Path(sys.argv[2]).absolute(), int(sys.argv[1]))
    host.power_on()
    print(f"QEMU is process {host.process.pid}")
