"""Checks that a spare NVMe drive keeps its data when the target drives it. This overwrites it.

`qualification` guards and binds the drive, `steps` has the checks, and `report` the file that they
fill in. The steps use a `checked_disk`, which sends `requests` through a `front_end`.
"""
