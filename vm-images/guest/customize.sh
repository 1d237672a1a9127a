#!/bin/sh
# Runs inside the new root, after its packages are installed and this folder is copied to /recipe.
# Most of it removes work from the boot, which an emulated CPU pays for many times over.
set -eu

rm -rf /etc/cloud/cloud.cfg.d/*
cp -r --no-preserve=all /recipe/rootfs/. /
chmod 755 /usr/local/bin/*
ln -sf /usr/local/bin/shutdown-now /sbin/shutdown

# udev does not run, so the initrd loads every driver. A guest's devices are all virtio.
version=$(ls /lib/modules)
drivers=virtio_pci,virtio_blk,virtio_scsi,sd_mod,virtio_net,virtio_console,virtio_rng
mktirfs -o /recipe/initrd -m no -M no --include-modules="$drivers,vfat,nls_cp437,nls_ascii" "$version"
# Linux takes further ACPI tables from an uncompressed archive at the start of the initrd.
mkdir -p /recipe/kernel/firmware/acpi
iasl -p /recipe/kernel/firmware/acpi/idle-state /recipe/idle-state.asl
(cd /recipe && find kernel | cpio --create --format=newc --quiet && cat initrd) >/boot/initrd
mv "/boot/vmlinuz-$version" /boot/kernel
rm -f /boot/initrd.img-* /initrd.img* /vmlinuz*

# One cloud-init stage does the whole set-up, and no generator has anything to find.
mkdir -p /etc/systemd/system-generators
for generator in /lib/systemd/system-generators/*; do
    ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}"
done
rm -rf /etc/systemd/system/*.wants
systemctl enable penstock-setup.service console-shell.service
systemctl add-wants multi-user.target qemu-guest-agent.service
systemctl set-default multi-user.target
systemctl mask \
    dev-hugepages.mount dev-mqueue.mount getty-static.service kmod-static-nodes.service \
    ldconfig.service modprobe@.service proc-sys-fs-binfmt_misc.automount \
    sys-fs-fuse-connections.mount sys-kernel-config.mount sys-kernel-debug.mount \
    sys-kernel-tracing.mount systemd-binfmt.service systemd-firstboot.service \
    systemd-journal-catalog-update.service systemd-journal-flush.service \
    systemd-logind.service systemd-machine-id-commit.service systemd-pstore.service \
    systemd-random-seed.service systemd-remount-fs.service systemd-sysctl.service \
    systemd-sysusers.service systemd-tmpfiles-setup-dev.service systemd-update-done.service \
    systemd-update-utmp.service systemd-update-utmp-runlevel.service timers.target \
    systemd-journald.service systemd-journald.socket systemd-journald-audit.socket \
    systemd-journald-dev-log.socket systemd-modules-load.service \
    systemd-tmpfiles-setup.service systemd-user-sessions.service

# Starting udev would be a third of the boot. It stays installed for those who want it.
systemctl mask systemd-udevd.service systemd-udevd-control.socket systemd-udevd-kernel.socket \
    systemd-udev-trigger.service

# An empty machine-id gives each guest its own, without the slow first-boot presets.
: >/etc/machine-id
echo penstock >/etc/hostname
: >/etc/resolv.conf
python3 -m compileall -q /usr/lib/python3 /usr/lib/python3.*
# Some of the account backups have no permissions at all, so only root could pack them.
rm -rf /recipe /etc/passwd- /etc/group- /etc/shadow- /etc/gshadow-
