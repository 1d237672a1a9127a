"""Disks, guests and fleets that involve more than one host."""
