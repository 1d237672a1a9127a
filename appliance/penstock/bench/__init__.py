"""`penstock bench`: the target's speed on one core, beside its peers'.

`case` defines what a benchmark case is, `cases/` has a module for each kind, and `catalog` lists
them by name. `suite` runs the chosen ones. Most are a `comparison`: each of its sides takes the
load of a row in turn, and `verdicts` holds the ratios to their goals.
"""
