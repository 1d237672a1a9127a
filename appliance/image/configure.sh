#!/bin/sh
# Runs inside the appliance's root, with the package and rootfs/ in /recipe.
# Leaves GRUB's two images there.
set -eu

uuid=$1

printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
dpkg --force-unsafe-io --install /recipe/penstock.deb
rm /usr/sbin/policy-rc.d

rm -rf /etc/cloud/cloud.cfg.d/*
cp -r --no-preserve=all /recipe/rootfs/. /
chmod 755 /usr/local/sbin/*
sed -i "s/@UUID@/$uuid/" /etc/fstab /boot/grub/grub.cfg
version=$(ls /lib/modules)
mktirfs -o "/boot/initrd.img-$version" "$version"
ln -sf "boot/initrd.img-$version" /initrd.img

cat >/recipe/early.cfg <<EOF
search.fs_uuid $uuid root
set prefix=(\$root)/boot/grub
EOF
grub_image() {
    grub-mkimage --config=/recipe/early.cfg --prefix=/boot/grub "$@" \
        part_gpt ext2 search_fs_uuid normal linux regexp smbios test
}
grub_image --format=i386-pc --output=/recipe/core.img biosdisk
grub_image --format=x86_64-efi --output=/recipe/BOOTX64.EFI efi_gop

# Only what is named here starts, and only these generators run.
rm -rf /etc/systemd/system/*.wants
mkdir -p /etc/systemd/system-generators
for generator in /lib/systemd/system-generators/*; do
    case $generator in
    *-fstab-generator | *-debug-generator) ;;
    *) ln -s /dev/null "/etc/systemd/system-generators/${generator##*/}" ;;
    esac
done
systemctl set-default multi-user.target
systemctl enable penstock-seed.service penstock-user-scripts.service penstock-appliance.service \
    penstock-autostart.service penstockd.service libvirtd.socket virtlogd.socket virtlockd.socket \
    ssh.service systemd-networkd.service systemd-resolved.service systemd-timesyncd.service \
    getty@tty1.service serial-getty@ttyS0.service
systemctl add-wants libvirtd.service libvirt-guests.service
systemctl mask dev-mqueue.mount getty-static.service ldconfig.service \
    proc-sys-fs-binfmt_misc.automount sys-fs-fuse-connections.mount sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount systemd-binfmt.service \
    systemd-firstboot.service systemd-journal-catalog-update.service systemd-pstore.service \
    systemd-network-generator.service \
    modprobe@configfs.service modprobe@dm_mod.service modprobe@drm.service \
    modprobe@efi_pstore.service modprobe@fuse.service modprobe@loop.service \
    systemd-sysusers.service systemd-update-utmp-runlevel.service
rm -f /etc/libvirt/qemu/networks/autostart/*

# Nothing of the machine that built it, and no identity that two appliances would share.
: >/etc/machine-id
echo penstock >/etc/hostname
printf '127.0.0.1 localhost\n127.0.1.1 penstock\n::1 localhost\n' >/etc/hosts
ln -sf ../run/systemd/resolve/resolv.conf /etc/resolv.conf
printf 'Penstock appliance \\n on \\l\n\n' >/etc/issue
mkdir -p /etc/issue.d
ln -s /run/issue.d/penstock.issue /etc/issue.d
: >/etc/motd
