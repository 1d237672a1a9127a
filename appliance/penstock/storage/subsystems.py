"""NVMe-oF subsystems of `penstockd` or SPDK. Each has one namespace and one listener.

A subsystem is closed to all but the hosts that are named, and listens only where it is told to.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from penstock.host.endpoints import Endpoint
from penstock.target import Target


def create(target: Target, nqn: str, bdev: str, where: Endpoint, hosts: Sequence[str]) -> Endpoint:
    """Export a bdev to the hosts with these NQNs. Returns where it listens."""
    running = {each["trtype"].lower() for each in target.call("nvmf_get_transports")}
    if where.transport not in running:
        target.call("nvmf_create_transport", trtype=where.transport)
    with ExitStack() as undo:
        target.call(
            "nvmf_create_subsystem", nqn=nqn, serial_number=nqn[-36:].replace("-", "")[-20:]
        )
        undo.callback(target.call, "nvmf_delete_subsystem", nqn=nqn)
        target.call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": bdev})
        for host in dict.fromkeys(hosts):
            target.call("nvmf_subsystem_add_host", nqn=nqn, host=host)
        target.call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=where.parameters)
        [subsystem] = target.call("nvmf_get_subsystems", nqn=nqn)
        undo.pop_all()
    return replace(where, port=endpoint_of(subsystem["listen_addresses"][0]).port)


def find(target: Target, nqn: str) -> Any:
    """The subsystem as the target describes it, or None."""
    return next((each for each in target.call("nvmf_get_subsystems") if each["nqn"] == nqn), None)


def endpoint_of(address: Mapping[str, Any]) -> Endpoint:
    """The endpoint in a `listen_address` of the RPC."""
    return Endpoint(address["trtype"].lower(), address["traddr"], int(address["trsvcid"]))


def is_closed_to(target: Target, nqn: str, host: str) -> bool:
    """Whether this target has the subsystem, and it does not allow that host."""
    subsystem = find(target, nqn)
    return bool(subsystem) and all(each["nqn"] != host for each in subsystem["hosts"])


def allow(target: Target, nqn: str, host: str) -> None:
    """Allow one more host, if this target has the subsystem."""
    if is_closed_to(target, nqn, host):
        target.call("nvmf_subsystem_add_host", nqn=nqn, host=host)


def disallow(target: Target, nqn: str, host: str) -> None:
    """Undo `allow`, if there is anything to undo."""
    if find(target, nqn) and not is_closed_to(target, nqn, host):
        target.call("nvmf_subsystem_remove_host", nqn=nqn, host=host)
