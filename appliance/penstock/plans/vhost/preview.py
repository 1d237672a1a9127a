"""What `--dry-run` says of a plan with guests: where its fleets would run, here or elsewhere."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from penstock import baselines
from penstock.errors import PenstockError
from penstock.fleets import drives, layout
from penstock.fleets.layout import Setup
from penstock.host import topology
from penstock.plans.protocol import Preview, why_not
from penstock.plans.vhost import estimates, matrix
from penstock.results.placement import Placement
from penstock.specs import VhostPlan
from penstock.specs.host import HostSpec
from penstock.util import units


def placements(plan: VhostPlan, described: HostSpec | None = None) -> dict[str, Placement]:
    """Place each fleet that can be placed. The plan's obstacles say why the others cannot."""
    host, found = described.topology if described else topology.here(), {}
    for setup in [] if plan.hosts or plan.fleet.domains else matrix.setups(plan, described):
        with suppress(PenstockError):
            found[str(setup)] = layout.place(setup, host, described)
    return found


def on_described_host(plan: VhostPlan, host: HostSpec) -> Preview:
    """Try a plan against a description. It knows no programs, privileges or drives' contents."""
    for key, value in (
        ("hosts", plan.hosts),
        ("target.bdev", plan.target.bdev),
        ("fleet.domains", plan.fleet.domains),
    ):
        if value:
            raise PenstockError(f"--on cannot describe what `{key}` names; remove one of the two")
    filled = _with_all_drives(plan, host)
    notes = []
    if len(filled.target.drives) > len(plan.target.drives):
        count = units.plural(len(filled.target.drives), "drive")
        notes.append(
            f"The plan names no drive, so this uses the {count} of the description. A real run "
            f"takes only those that you name in target.{'path' if filled.target.path else 'nvme'}."
        )
    setups = matrix.setups(filled, host)
    if plan.capacity:  # A search can start if its smallest fleet fits.
        setups = [setup.with_vms(plan.capacity.min_vms) for setup in setups]
    obstacles = dict.fromkeys(why_not(partial(_check, setup, host)) for setup in setups)
    return Preview(
        estimates.costs(filled, host),
        placements(filled, host),
        list(filter(None, obstacles)),
        notes,
    )


def _with_all_drives(plan: VhostPlan, host: HostSpec) -> VhostPlan:
    if plan.target.drives or plan.target.backend not in ("aio", "uring"):
        return plan
    # A drive that is bound to VFIO has no path.
    paths, addresses = list(host.drives("path")), list(host.drives("nvme"))
    named: dict[str, object] = {"nvme": tuple(addresses)}
    if len(paths) >= len(addresses):
        named = {"path": tuple(map(Path, paths))}
    return plan.model_copy(update={"target": plan.target.model_copy(update=named)})


def _check(setup: Setup, host: HostSpec) -> None:
    if setup.fleet.accel == "kvm" and not host.kvm:
        raise PenstockError('accel is "kvm", but the host has no KVM; set accel to "auto"')
    if found := baselines.storage_obstacle(stack := setup.fleet.stack_of(0), setup.target):
        raise PenstockError(f"cannot run {stack}: {found.cause}; {found.fix}")
    layout.check_memory(host.topology, layout.place(setup, host.topology, host), is_here=False)
    drives.check_sizes(drives.describe(setup.target, host), setup.fleet)
