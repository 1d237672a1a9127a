"""Shrinks a plan over a fabric to its hosts, and says what was changed."""

from collections.abc import Collection

from penstock.errors import PenstockError
from penstock.plans.bdev.scale import Draft, up_to
from penstock.plans.nvmf import initiators, targets
from penstock.plans.nvmf.specs import NvmfPlan
from penstock.ssh import connection

_MOST_SUBSYSTEMS = 2
_MOST_CONNECTIONS = 16


def shrink(plan: NvmfPlan, pinned: Collection[str] = ()) -> tuple[NvmfPlan, list[str]]:
    """The plan that fits, and each change in words. The dotted keys in `pinned` stay."""
    draft, fabric = Draft(plan, pinned), plan.fabric
    if not fabric.address:
        if not fabric.is_on_one_host:
            raise PenstockError(f"set fabric.address to an address of {fabric.target_host}")
        draft.change("fabric.address", "127.0.0.1", "no address is given")
        draft.change("fabric.transport", "tcp", "loopback has no RDMA")
    with connection.connected([fabric.target_host]) as (far,):
        if not (initiators.offer(plan).rdma and far.call(targets.offer, plan).rdma):
            draft.change("fabric.transport", "tcp", "a host has no RDMA device")
        now = NvmfPlan.model_validate(draft.tables)
        offers = {"initiator": initiators.offer(now), "target": far.call(targets.offer, now)}
    matrix = draft.tables["matrix"]
    for role, offer in offers.items():
        why = "; ".join(offer.missing[end] for end in matrix[role] if end in offer.missing)
        if not (ends := tuple(end for end in matrix[role] if end not in offer.missing)):
            raise PenstockError(f"none of matrix.{role} can run: {why}")
        draft.change(f"matrix.{role}", ends, why)
        cores = offer.environment.cores
        most = max(1, cores // 2) if fabric.is_on_one_host else cores
        why = f"cores of its host: {cores}" + (", for both ends" if fabric.is_on_one_host else "")
        draft.change(f"matrix.{role}_cores", up_to(matrix[f"{role}_cores"], most), why)
    listed = [len(each) for each in (plan.storage.nvme, plan.storage.paths) if each]
    cores = max(matrix["initiator_cores"])
    count = min(matrix["subsystems"], *listed or [max(_MOST_SUBSYSTEMS, cores)])
    draft.change("matrix.subsystems", count, "drives at hand" if listed else "for a quick run")
    if "kernel" in matrix["initiator"]:
        most, why = min(matrix["initiator_cores"]), "the kernel has one for each core"
    else:
        most, why = _MOST_CONNECTIONS, "for a quick run"
    draft.change("matrix.connections", up_to(matrix["connections"], most), why)
    most = min(matrix["connections"]) * matrix["subsystems"]
    why = "each needs a connection"
    draft.change("matrix.initiator_cores", up_to(matrix["initiator_cores"], most), why)
    draft.shorten(plan.load)
    return NvmfPlan.model_validate(draft.tables), draft.changes
