"""A fleet's specification together with its target's, and how one is divided among hosts."""

from dataclasses import dataclass

from penstock.specs import FleetSpec, TargetSpec
from penstock.util import units


@dataclass(frozen=True)
class Setup:
    """One fleet, and the target behind it."""

    fleet: FleetSpec
    target: TargetSpec

    @property
    def stacks(self) -> str:
        return " + ".join(dict.fromkeys(self.fleet.mix or [self.fleet.stack_of(0)]))

    @property
    def series(self) -> str:
        """A description of everything but the number of guests, such as "blk/lvol, 2 cores"."""
        if self.target.bdev:
            return self.stacks
        return f"{self.stacks}, {units.plural(self.target.cores, 'core')}"

    def __str__(self) -> str:
        return f"{self.series}, {units.plural(self.fleet.vms, 'VM')}"

    def with_vms(self, vms: int) -> "Setup":
        return Setup(self.fleet.model_copy(update={"vms": vms}), self.target)


def per_host(setup: Setup, hosts: int) -> list[tuple[Setup, list[int]]]:
    """Assign guests round-robin. Returns a setup and guests' numbers for each host with any."""
    fleet, found = setup.fleet, []
    for first in range(min(hosts, fleet.vms)):
        numbers = list(range(first, fleet.vms, hosts))
        stacks = tuple(map(fleet.stack_of, numbers))
        thin = fleet.thin and any(stack.endswith("/lvol") for stack in stacks)
        own = {"vms": len(numbers), "stack": None, "mix": stacks, "thin": thin}
        found.append((Setup(fleet.model_copy(update=own), setup.target), numbers))
    return found
