"""Plans without guests (`kind = "bdev"`): the block layer, the bare driver and the kernel's paths.

`specs` is the plan and `scale` fits it to the host. `runner` takes each case in turn to `engines`,
on the drives that `devices` has checked and made ready. `workspace` undoes what a run changed.
"""
