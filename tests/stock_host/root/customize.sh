#!/bin/sh
# Runs inside the new root. It adds what an installer would, and the tests' agent. It changes nothing
# that a package has configured.
set -eu

version=$(ls /lib/modules)
mktirfs -o /boot/initrd -m no -M no --include-modules=virtio_pci,virtio_blk,ext4,crc32c_generic \
    "$version"
cp "/boot/vmlinuz-$version" /boot/kernel

echo stock >/etc/hostname
printf '127.0.0.1 localhost\n127.0.1.1 stock\n' >/etc/hosts
: >/etc/resolv.conf
useradd --create-home --shell /bin/bash --groups sudo admin
echo 'admin ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin

mkdir /mnt/share
echo 'share /mnt/share 9p trans=virtio,version=9p2000.L,msize=512000 0 0' >/etc/fstab
cat >/etc/systemd/system/test-agent.service <<'UNIT'
[Unit]
RequiresMountsFor=/mnt/share
StartLimitIntervalSec=0

[Service]
ExecStart=/usr/bin/python3 /mnt/share/agent.py
Restart=always
RestartSec=1
KillMode=process

[Install]
WantedBy=multi-user.target
UNIT
systemctl enable test-agent.service
rm -rf /recipe /etc/passwd- /etc/group- /etc/shadow- /etc/gshadow-
