#!/bin/sh
# Runs inside the new root, after its packages are installed.
set -eu

python3 -m compileall -q /usr/lib/python3 /usr/lib/python3.*
# Each machine makes its own.
rm -rf /recipe /etc/ssh/ssh_host_* /var/lib/dbus/machine-id /etc/nvme/hostid /etc/nvme/hostnqn
