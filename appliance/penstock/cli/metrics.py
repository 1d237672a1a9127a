"""`penstock metrics`."""

import sys
from typing import Annotated

import prometheus_client
import typer

from penstock.cli import options
from penstock.errors import PenstockError
from penstock.monitor import metrics as exporter
from penstock.target import DEFAULT_RPC_SOCKET, Target


def metrics(
    listen: Annotated[
        str | None,
        typer.Option(metavar="[HOST:]PORT", help="Serve them over HTTP; on 127.0.0.1 by default."),
    ] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Print the target's Prometheus metrics, or serve them."""
    registry = exporter.registry(Target(rpc_socket, timeout_s=5))
    if listen is None:
        sys.stdout.buffer.write(text := prometheus_client.generate_latest(registry))
        raise typer.Exit(0 if b"\npenstock_up 1" in text else 1)
    host, port = exporter.parse_address(listen)
    try:
        server, thread = prometheus_client.start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PenstockError(
            f"cannot listen on port {port} of {host}: {cause}; choose another --listen"
        ) from error
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving http://{shown}:{server.server_port}/metrics", flush=True)
    thread.join()
