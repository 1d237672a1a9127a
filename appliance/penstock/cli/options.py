"""Flags that several commands share, and the reading of their values."""

from pathlib import Path
from typing import Annotated

import typer

from penstock import units
from penstock.errors import PenstockError

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Connect = Annotated[
    str | None,
    typer.Option("--connect", "-c", metavar="URI", help="libvirt's URI [$LIBVIRT_DEFAULT_URI]."),
]
RpcSocket = Annotated[
    Path,
    typer.Option("--rpc-socket", "-r", envvar="PENSTOCK_RPC_SOCKET", help="The target's socket."),
]
Nvme = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this NVMe drive, bound to VFIO, instead.")
]
Namespace = Annotated[int | None, typer.Option(min=1, help="Of a drive that has several.")]
Force = Annotated[
    bool, typer.Option("--force", help="Overwrite storage that holds a file system or the like.")
]


def size(flag: str, text: str) -> int:
    """The bytes that a flag's value stands for."""
    try:
        return units.parse_size(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error
