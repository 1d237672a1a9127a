"""Flags that several commands share, and the reading of their values."""

import re
from pathlib import Path
from typing import Annotated

import typer

from penstock.errors import PenstockError
from penstock.util import units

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
AcceptedPath = Annotated[
    Path | None, typer.Option("--path", help="Where it is now [default: where it was].")
]
Force = Annotated[
    bool, typer.Option("--force", help="Overwrite storage that holds a file system or the like.")
]


def size(flag: str, text: str) -> int:
    """The bytes that a flag's value stands for."""
    try:
        size_bytes = units.parse_size(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error
    if size_bytes >= 1 << 63:
        raise PenstockError(f'{flag}: {text!r} is more than any storage holds; write it like "20G"')
    return size_bytes


def percent(flag: str, text: str) -> int:
    """The whole percentage that a flag's value stands for."""
    if not re.fullmatch(r"100|[1-9][0-9]?", digits := text.strip().removesuffix("%")):
        raise PenstockError(f"{flag}: {text!r} is not a whole percentage from 1 to 100")
    return int(digits)


def seconds(flag: str, text: str) -> int:
    """The seconds that a flag's value stands for."""
    try:
        duration_s = units.parse_duration(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error
    if duration_s >= 1 << 32:
        raise PenstockError(f'{flag}: {text!r} is over a century; write it like "5m"')
    return duration_s
