"""Plans over a fabric (`kind = "nvmf"`): an initiator on this host loads an NVMe-oF target.

`specs` is the plan and `scale` fits it to the hosts. `runner` has `targets` serve each case, in an
agent on the target's host, and `initiators` load it. Drives and engines are those of `bdev_plans`.
"""
