"""The benchmark behind `make bench`: penstockd against its peers, one core each.

`cases` says what to measure, `targets` starts the contenders and `generator` loads them. `rounds`
measures the split cases; `reads`, `first_writes` and `scale` measure the logical volumes that
`volumes` builds. `summary` turns samples into ratios. The table against SPDK has its own three:
`sides` sets a row up, `comparison` samples it and `verdicts` judges it. `suite` runs them all.
`instructions` is the count that the tests hold against a baseline.
"""
