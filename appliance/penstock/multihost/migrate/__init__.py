"""Live migration of a guest and its disks to another host."""
