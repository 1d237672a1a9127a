#!/bin/sh
# usage: assemble.sh BASE.tar PACKAGE.deb GUEST_IMAGE_FOLDER OUTPUT.raw
# Writes a GPT disk that BIOS and UEFI both boot. It needs no loop device, and runs as root of a
# mount namespace of its own.
set -eu
umask 022

base=$1 deb=$2 guest=$3 output=$4
recipe=$(dirname "$0")
work=$output.work
tree=$work/tree disk=$work/disk
uuid=70656e73-746f-436b-8000-6170706c6961
# In sectors of 512 bytes.
core_start=2048 esp_start=4096 esp_size=65536 root_start=69632 root_size=6221824

# In memory, since the tools below flush all that they write. The mount ends with the namespace.
mkdir "$work"
mount -t tmpfs -o size=4G none "$work"
mkdir "$tree"
tar -xpf "$base" -C "$tree" --numeric-owner --xattrs --exclude='./dev/*'

mkdir "$tree/recipe"
cp -r "$recipe/rootfs" "$recipe/configure.sh" "$tree/recipe"
cp "$deb" "$tree/recipe/penstock.deb"
mount -t tmpfs none "$tree/dev"
for node in null urandom; do
    touch "$tree/dev/$node"
    mount --bind "/dev/$node" "$tree/dev/$node"
done
env -i PATH=/usr/sbin:/usr/bin chroot "$tree" sh /recipe/configure.sh "$uuid"
umount -R "$tree/dev"

# With the guests' image in the cache, a fleet starts without a network.
mkdir -p "$tree/var/cache/penstock/${guest##*/}"
mount --bind "$guest" "$tree/var/cache/penstock/${guest##*/}"

# The root comes last, so that it can grow.
truncate -s $(((root_start + root_size + 2048) * 512)) "$disk"
sfdisk --quiet --no-reread --no-tell-kernel "$disk" <<EOF
label: gpt
start=$core_start, size=2048, type=21686148-6449-6E6F-744E-656564454649, name=grub
start=$esp_start, size=$esp_size, type=uefi, name=esp
start=$root_start, size=$root_size, type=4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709, name=root
EOF

put() {
    dd of="$disk" bs=64k oflag=seek_bytes seek="$1" conv=notrunc,sparse status=none
}
put_sector_number() {
    python3 -c 'import sys; sys.stdout.buffer.write(int(sys.argv[1]).to_bytes(8, "little"))' "$2" |
        put "$1"
}
# What grub-bios-setup does on a real disk: tell boot.img where core.img starts, and the first
# sector of core.img where the rest is.
head -c 440 "$tree/usr/lib/grub/i386-pc/boot.img" | put 0
put $((core_start * 512)) <"$tree/recipe/core.img"
put_sector_number $((0x5c)) "$core_start"
put_sector_number $((core_start * 512 + 0x1f4)) $((core_start + 1))

mkfs.vfat -n ESP -C "$tree/recipe/esp" $((esp_size / 2))
mmd -i "$tree/recipe/esp" ::EFI ::EFI/BOOT
mcopy -i "$tree/recipe/esp" "$tree/recipe/BOOTX64.EFI" ::EFI/BOOT
put $((esp_start * 512)) <"$tree/recipe/esp"

rm -r "$tree/recipe"
mke2fs -q -F -t ext4 -L penstock -U "$uuid" -d "$tree" \
    -E "offset=$((root_start * 512)),nodiscard,lazy_itable_init=0" "$disk" $((root_size / 2))k
cp --sparse=always "$disk" "$output"
