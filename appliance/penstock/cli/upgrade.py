"""`penstock upgrade`."""

from pathlib import Path
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.target import DEFAULT_RPC_SOCKET, Target


def upgrade(
    binary: Annotated[
        Path | None, typer.Option(help="The new penstockd [default: the path it was started from].")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(min=1, max=3600, metavar="SECONDS", help="Give up on it after this long."),
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
    json: options.Json = False,
) -> None:
    """Replace the running target, and keep its guests connected.

    If the new one fails, the old one goes on.
    """
    done = Target(rpc_socket).upgrade(binary, timeout_s=timeout)
    if json:
        output.print_json(done)
    else:
        print(
            f"{done.version} has taken over as process {done.pid}. "
            f"I/O paused for {done.paused_us / 1000:.1f} ms."
        )
