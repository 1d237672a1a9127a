#!/bin/sh
# usage: cloud-image.sh BASE.tar TOOLS.raw FOLDER
# Writes FOLDER/cloud.img, a stand-in for a distribution's cloud image: a qcow2 file with a GPT, GRUB
# for BIOS and UEFI, and Debian's own cloud-init units. As on RHEL, it has neither fio nor
# cgroup-tools, and its guest agent runs no commands. Run this as root.
set -eu

base=$1 tools=$2
cd "$3"
mkdir tree
tar -xpf "$base" -C tree --numeric-owner --exclude='./usr/share/qemu' --exclude='*/libvirt*' \
    --exclude='*/virtlo*' --exclude='./usr/bin/qemu-*' --exclude='./usr/bin/fio' \
    --exclude='./usr/bin/cg*' --exclude='*/libgf*' --exclude='*/librbd*' --exclude='*/ceph' \
    --exclude='./etc/systemd/system/*/nvm*' --exclude='./etc/systemd/system/*/ssh.service'

debugfs -R 'dump -p /usr/sbin/qemu-ga tree/usr/sbin/qemu-ga' "$tools"
cat >tree/etc/systemd/system/qemu-guest-agent.service <<'UNIT'
[Service]
ExecStart=/usr/sbin/qemu-ga --block-rpcs=guest-exec,guest-exec-status
Restart=always

[Install]
WantedBy=multi-user.target
UNIT
# Emulated, cloud-init would spend most of the boot on SSH's keys.
printf 'datasource_list: [NoCloud]\nssh_genkeytypes: [ed25519]\n' >tree/etc/cloud/cloud.cfg.d/90.cfg
echo "Stand-in cloud image" >tree/etc/stand-in
echo 'LABEL=cloudimg / ext4 defaults 0 0' >tree/etc/fstab
: >tree/etc/machine-id
uuid=636c6f75-6420-4000-8000-696d61676500
cat >tree/boot/grub.cfg <<GRUB
search.fs_uuid $uuid root
linux /vmlinuz root=UUID=$uuid ro console=ttyS0 quiet no_timer_check cryptomgr.notests norandmaps
initrd /boot/initrd
boot
GRUB
chroot tree sh -ec '
    systemctl enable qemu-guest-agent systemd-networkd systemd-networkd-wait-online
    mktirfs -o /boot/initrd -m no -M no \
        --include-modules=virtio_pci,virtio_blk,ext4,crc32c_generic "$(ls /lib/modules)"
    grub="grub-mkimage --config=/boot/grub.cfg --prefix=/boot part_gpt ext2 search_fs_uuid linux"
    $grub --format=i386-pc --output=/boot/core.img biosdisk
    $grub --format=x86_64-efi --output=/boot/BOOTX64.EFI efi_gop
'

truncate -s 1G disk
sfdisk --quiet --no-reread --no-tell-kernel disk <<TABLE
label: gpt
start=1MiB, size=1MiB, type=21686148-6449-6E6F-744E-656564454649
start=2MiB, size=8MiB, type=uefi
start=10MiB, size=1000MiB, type=linux
TABLE
put() { dd of=disk bs=64k oflag=seek_bytes seek="$1" conv=notrunc status=none; }
# boot.img is told that core.img starts in sector 2048, and that sector that the rest follows it.
head -c 440 tree/usr/lib/grub/i386-pc/boot.img | put 0
put $((1 << 20)) <tree/boot/core.img
printf '\000\010' | put $((0x5c))
printf '\001\010' | put $(((1 << 20) + 0x1f4))
mkfs.vfat -C esp 8192
mmd -i esp ::EFI ::EFI/BOOT
mcopy -i esp tree/boot/BOOTX64.EFI ::EFI/BOOT
put $((2 << 20)) <esp
mke2fs -q -F -t ext4 -L cloudimg -U $uuid -d tree -E offset=$((10 << 20)),nodiscard disk 1000M
qemu-img convert -f raw -O qcow2 disk cloud.img
rm -rf tree disk esp
