#!/bin/sh
# Turns FOLDER/root.tar into root.raw, kernel and initrd beside it.
# Run under fakeroot, which keeps the files' owners without a mount or any privilege.
set -eu

cd "$1"
uuid=$2
mkdir tree
tar -xpf root.tar -C tree --numeric-owner
install -m 644 tree/boot/kernel tree/boot/initrd .
mke2fs -q -t ext4 -L root -U "$uuid" -E lazy_itable_init=0 -d tree root.raw 1G
chmod 644 root.raw
rm -rf tree root.tar
