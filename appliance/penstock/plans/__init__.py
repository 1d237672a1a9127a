"""Test plans, from the TOML file to the results.

`loader` reads a plan, `scaler` shrinks it for `--scale`, and `runner` measures its cases. What
differs between the kinds of plan is behind `protocol.Kind`, which `vhost`, `bdev` and `nvmf` each
implement in their `kind` module. `results.judge` then checks each case, and `report` shows them.
"""
