"""Fleets: groups of guests that each have a disk from the target."""

from penstock.fleets.lifecycle import Fleet, running_fleet

__all__ = ["Fleet", "running_fleet"]
