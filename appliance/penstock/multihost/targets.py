"""Which target of another host answers to one of ours: that of the same fleet, or the default."""

import os
from pathlib import Path

from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.vm import fleet_state


def fleet_of(target: Target) -> str | None:
    """The name of the fleet that started this target."""
    for state in fleet_state.load_all().values():
        if state.penstockd and state.rpc_socket.resolve() == target.rpc_socket.resolve():
            return state.name
    return None


def here(fleet: str | None) -> Target:
    """This host's target of that fleet, or else the one that `penstock disk` would use."""
    if fleet:
        return Target(fleet_state.load(fleet).rpc_socket)
    return Target(Path(os.environ.get("PENSTOCK_RPC_SOCKET") or DEFAULT_RPC_SOCKET))
