"""The benchmark behind `make bench`: penstockd against its peers, one core each.

`cases` says what to measure, `targets` starts the contenders and `generator` loads them. `rounds`
measures the split cases; `reads`, `first_writes` and `scale` measure the logical volumes that
`volumes` builds. `summary` turns samples into ratios, and `__main__` is the command line.
"""
