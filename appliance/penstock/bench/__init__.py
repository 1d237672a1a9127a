"""`penstock bench`: the target's speed on one core, beside its peers'.

`case` defines what a benchmark case is, `cases/` has a module for each kind, and `catalog` lists
them by name. `suite` runs the chosen ones. They all start their targets with `targets`, load them
with `generator`, and summarise their samples with `figures`.
"""
