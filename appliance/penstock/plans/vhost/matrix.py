"""Expands a plan's [matrix] into the fleets to boot."""

import itertools
from dataclasses import dataclass

from penstock.fleets import layout
from penstock.fleets.layout import Setup
from penstock.plans.vhost.workloads import Load
from penstock.specs import VhostPlan
from penstock.specs.host import HostSpec


@dataclass(frozen=True)
class Step:
    setup: Setup
    load: Load

    def __str__(self) -> str:
        return f"{self.setup}, {self.load}"


def setups(plan: VhostPlan, host: HostSpec | None = None) -> list[Setup]:
    """Combine each stack with each number of cores and of VMs. A search gets its most VMs."""
    found = []
    for stack, cores in itertools.product(
        dict.fromkeys(plan.matrix.stack or [plan.fleet.stack]),
        dict.fromkeys(plan.matrix.cores or [plan.target.cores]),
    ):
        target = plan.target.model_copy(update={"cores": cores})
        for vms in dict.fromkeys(plan.vm_counts(cores)):
            fleet = plan.fleet.model_copy(update={"stack": stack, "vms": vms})
            setup = Setup(fleet, target)
            found.append(setup if plan.hosts else divide_path(plan, setup, host))
    return found


def divide_path(plan: VhostPlan, setup: Setup, host: HostSpec | None = None) -> Setup:
    """With `matrix.divide`, give the fleet the largest disks that fit on the host's drives."""
    return layout.divide(setup, host) if plan.matrix.divide else setup
