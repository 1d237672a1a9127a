"""How commands declare their options, the options that several share, and parsers of values.

The CLI reference is generated from the help texts, so each one must make sense by itself.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from penstock.cli import output
from penstock.errors import PenstockError
from penstock.target import DEFAULT_RPC_SOCKET, Target, find_rpc_socket
from penstock.util import units

_Value = TypeVar("_Value")

_CONNECT_HELP = "The URI of the libvirt to use. [default: $LIBVIRT_DEFAULT_URI]"
Connect = Annotated[str | None, typer.Option("--connect", "-c", metavar="URI", help=_CONNECT_HELP)]
_FORCE_HELP = "Overwrite storage that holds a file system, a partition table or other known data."
Force = Annotated[bool, typer.Option("--force", help=_FORCE_HELP)]


def argument(metavar: str, text: str, default: object = ...) -> Any:
    """A positional argument, which is required unless it has a default."""
    return typer.Argument(default, metavar=metavar, help=text)


def option(usage: str, text: str, default: object = None, **settings: Any) -> Any:
    """An option. `usage` has its flags and then any name for its value, as in "--vms -n N"."""
    flags = usage.split()
    metavar = None if flags[-1].startswith("-") else flags.pop()
    return typer.Option(default, *flags, metavar=metavar, help=text, **settings)


def json_option() -> Any:
    """The --json option. It sets `output.as_json`, so a command's function need not take it."""

    def choose(is_wanted: bool) -> None:
        output.as_json = is_wanted

    text = "Print the result, or the error, as JSON."
    switch = option("--json", text, False, callback=choose, expose_value=False)
    # typer builds an option only from the parameter of a function.
    holder = typer.Typer(add_completion=False)

    @holder.command()
    def _(json: bool = switch) -> None: ...

    return typer.main.get_command(holder).params[0]


TARGET = option(
    "--rpc-socket -r PATH",
    "The target's RPC socket.",
    DEFAULT_RPC_SOCKET,
    envvar="PENSTOCK_RPC_SOCKET",
    parser=lambda path: Target(find_rpc_socket() if path is DEFAULT_RPC_SOCKET else Path(path)),
)
NVME = option("--nvme ADDRESS", "Use the NVMe drive at this PCI address. It must be bound to VFIO.")
NAMESPACE = option("--namespace N", "The namespace to use, if the drive has several.", min=1)
NEW_PATH = option("--path PATH", "Where the file or device is now. [default: where it was]")


def parse(flag: str, parser: Callable[[str], _Value], text: str) -> _Value:
    """Parse an option's value. The error names the option."""
    try:
        return parser(text)
    except ValueError as error:
        raise PenstockError(f"{flag}: {error}") from error


def parse_optional(flag: str, parser: Callable[[str], _Value], text: str | None) -> _Value | None:
    """Like `parse`, for an option that may be left out."""
    return None if text is None else parse(flag, parser, text)


def size(text: str) -> int:
    """A number of bytes that fits the target's fields."""
    if (size_bytes := units.parse_size(text)) >= 1 << 63:
        raise ValueError(f'{text!r} is more than any storage holds; write it like "20G"')
    return size_bytes


def percent(text: str) -> int:
    if not re.fullmatch(r"100|[1-9][0-9]?", digits := text.strip().removesuffix("%")):
        raise ValueError(f"{text!r} is not a whole percentage from 1 to 100")
    return int(digits)


def seconds(text: str) -> int:
    """A number of seconds that fits the target's fields."""
    if (duration_s := units.parse_duration(text)) >= 1 << 32:
        raise ValueError(f'{text!r} is over a century; write it like "5m"')
    return duration_s
