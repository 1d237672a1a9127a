"""How often a test repeats its random rounds."""

import os


def rounds(usual, variable=""):
    """`make check` runs a quarter of the usual number. A soak names a larger one in `variable`."""
    quick = -(-usual // 4)
    return int(os.environ.get(variable, quick if os.environ.get("PENSTOCK_QUICK") else usual))
