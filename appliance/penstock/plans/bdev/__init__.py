"""Plans without guests (`kind = "bdev"`): the block layer, the bare driver and the kernel's paths.

`specs` defines the plan, `devices` checks and prepares its drives, and `engines` loads them.
"""
