"""Work on other hosts, each of which has Penstock installed and is reached by SSH.

`names` reads what a user calls a host. `remote` starts `agent` there and talks to it over `wire`.
`spread` runs a plan's fleet on several hosts, and `kept` has the fleets that stay up.
"""
