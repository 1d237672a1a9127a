# shellcheck shell=sh
export LIBVIRT_DEFAULT_URI=qemu:///system
