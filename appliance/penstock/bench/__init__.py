"""The benchmark behind `make bench`: penstockd against its peers, one core each.

`cases` says what to measure, `targets` starts the contenders, `rounds` measures them in turn,
`summary` turns samples into ratios, and `__main__` is the command line.
"""
