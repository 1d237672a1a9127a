#!/bin/sh
# Turns FOLDER/root.tar into root.raw, kernel and initrd beside it. Run it under fakeroot.
set -eu

cd "$1"
mkdir tree
tar -xpf root.tar -C tree --numeric-owner
install -m 644 tree/boot/kernel tree/boot/initrd .
mke2fs -q -t ext4 -L root -E lazy_itable_init=0 -d tree root.raw 8G
rm -rf tree root.tar
