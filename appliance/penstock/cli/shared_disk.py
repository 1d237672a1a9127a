"""`penstock disk share` and `unshare`."""

from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.cli.pool_disk import app as app
from penstock.errors import PenstockError
from penstock.host.endpoints import Endpoint, Transport
from penstock.multihost import shares
from penstock.storage import subsystems
from penstock.target import DEFAULT_RPC_SOCKET, Target


@app.command()
def share(
    name: str,
    address: Annotated[
        str, typer.Option(metavar="IP[:PORT]", help="This host's, to listen on [port: 4420].")
    ],
    hosts: Annotated[
        list[str] | None,
        typer.Option("--to", metavar="HOST", help="Make the disk there too; repeat it."),
    ] = None,
    nqns: Annotated[
        list[str] | None,
        typer.Option("--allow", metavar="NQN", help="Let in a host that connects by itself."),
    ] = None,
    transport: Annotated[Transport, typer.Option(help="The fabric.")] = "tcp",
    bdev: Annotated[
        str | None, typer.Option(help="First make the disk, of this volume or other bdev.")
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Export a disk over NVMe-oF, to the hosts that you name and no others."""
    if not (hosts or nqns):
        raise PenstockError("say who gets the disk, with --to HOST or --allow NQN")
    target, where = Target(rpc_socket), Endpoint.parse(address, transport)
    with output.steps() as progress:
        made = shares.share(
            target, name, where, hosts or (), nqns=nqns or (), bdev=bdev, progress=progress
        )
    print(f"Disk {name} is shared on {subsystems.endpoint_of_share(made)}, as {made.nqn}.")


@app.command()
def unshare(
    name: str,
    hosts: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="HOST", help="Remove the disk there; repeat it."),
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Stop exporting a disk, and serve it directly again."""
    with output.steps() as progress:
        was_shared = shares.unshare(Target(rpc_socket), name, hosts or (), progress=progress)
    print(f"Disk {name} is this host's alone." if was_shared else f"Disk {name} is not shared.")
