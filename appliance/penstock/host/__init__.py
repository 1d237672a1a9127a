"""This machine: its CPUs, memory, cgroups, PCI devices and block devices."""
