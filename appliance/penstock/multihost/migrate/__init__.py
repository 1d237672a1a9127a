"""Live migration of a guest and its disks to another host, in libvirt's phases.

`migration` begins and performs it, `destination` prepares and finishes it, and `source` confirms
it.
"""
