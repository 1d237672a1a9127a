"""Plans over a fabric (`kind = "nvmf"`): an initiator on this host loads an NVMe-oF target.

`specs` defines the plan. `targets` serves each case from an agent on the target's host, and
`kind` loads it. Both use the drives and the engines of `plans.bdev`.
"""
