"""`penstock doctor`, `image` and `rpc`."""

import json as jsonlib
from typing import Annotated

import typer

from penstock.cli import options, output
from penstock.errors import PenstockError
from penstock.target import DEFAULT_RPC_SOCKET, Target
from penstock.vm import guest_image


def doctor(
    connect: options.Connect = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
    json: options.Json = False,
    fix: Annotated[
        bool, typer.Option("--fix", help="First reserve hugepages on each NUMA node.")
    ] = False,
    hugepages: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="For --fix, on each node [default: 2GiB, at most a quarter of it]."
        ),
    ] = None,
) -> None:
    """Check this host and its target, and print the fix for each problem."""
    from penstock.doctor import host_checks, target_checks

    if hugepages is not None and not fix:
        raise PenstockError("--hugepages says how much --fix reserves; add --fix")
    node_bytes = None if hugepages is None else options.size("--hugepages", hugepages)
    findings = host_checks.reserve_hugepages(node_bytes) if fix else []
    findings += host_checks.examine(connect)
    findings += target_checks.examine(Target(rpc_socket, timeout_s=10))
    if json:
        output.print_json(findings)
    else:
        for check in findings:
            print(output.printable(f"{check.status:<5} {check.name:<12} {check.detail}"))
            if check.fix:
                print(f"{'':<18} fix: {check.fix}")
    if any(check.status == "fail" for check in findings):
        raise typer.Exit(1)


def image(
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Build it even if cached.")] = False,
) -> None:
    """Build the guest image if need be, and print its folder."""
    with output.steps() as progress:
        built = guest_image.ensure(rebuild=rebuild, progress=progress)
    print(built.folder)


def rpc(
    method: str,
    parameters: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    rpc_socket: options.RpcSocket = DEFAULT_RPC_SOCKET,
) -> None:
    """Call one of the target's methods and print the result.

    A VALUE that is valid JSON is sent as that, and any other as text. One JSON object may stand
    in for the pairs.
    """
    params: dict[str, object] = {}
    for parameter in parameters or []:
        key, equals, value = parameter.partition("=")
        if isinstance(whole := _json_or_text(parameter), dict):
            params |= whole
        elif equals and key.isidentifier():
            params[key] = _json_or_text(value)
        else:
            raise PenstockError(f"{parameter!r} is neither KEY=VALUE nor a JSON object")
    output.print_json(Target(rpc_socket).request(method, params))


def _json_or_text(text: str) -> object:
    try:
        return jsonlib.loads(text, parse_constant=str)
    except ValueError:
        return text
