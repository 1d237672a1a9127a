"""The small commands: `doctor`, `image`, `rpc`, `upgrade`, `metrics` and `agent`.

`commands.COMMANDS` has their help. Each one imports its own slow modules, so that the
others start quickly.
"""

import sys
import tomllib
from dataclasses import replace
from json import loads
from pathlib import Path

import typer

from penstock.cli import options, output
from penstock.cli.options import TARGET, Connect, argument, option
from penstock.cli.output import print_result
from penstock.errors import PenstockError
from penstock.target import Target


def doctor(
    fix: bool = option("--fix", "First reserve hugepages on each NUMA node.", False),
    hugepages: str | None = option(
        "--hugepages SIZE", "What --fix reserves per node. [default: 2GiB, up to 25% of its RAM]"
    ),
    describe: bool = option("--describe", "Only print this host, for `run --on`.", False),
    connect: Connect = None,
    target: Target = TARGET,
) -> None:
    from penstock.doctor import examine_host, examine_target, reserve_hugepages
    from penstock.plans import described_hosts

    if describe and (fix or hugepages):
        raise PenstockError("--describe changes nothing; run --fix by itself first")
    if describe:
        text = described_hosts.describe_this_host()
        print_result(tomllib.loads(text), *text.splitlines())
        return
    if hugepages is not None and not fix:
        raise PenstockError("--hugepages says how much --fix reserves; add --fix")
    node_bytes = options.parse_optional("--hugepages", options.size, hugepages)
    checks = reserve_hugepages(node_bytes) if fix else []
    checks += examine_host(connect) + examine_target(replace(target, timeout_s=10))
    lines = []
    for check in checks:
        lines.append(f"{check.status:<5} {check.name:<12} {check.detail}")
        lines.append(check.fix and f"{'':<18} fix: {check.fix}")
    print_result(checks, *filter(None, lines))
    if any(check.status == "fail" for check in checks):
        raise typer.Exit(1)


def image(rebuild: bool = option("--rebuild", "Build it even if it is cached.", False)) -> None:
    from penstock.vm import guest_image

    with output.steps() as progress:
        folder = guest_image.ensure(rebuild=rebuild, progress=progress).folder
    print_result({"folder": folder}, str(folder))


def rpc(
    method: str = argument("METHOD", "The method's name. `rpc_get_methods` lists them."),
    parameters: list[str] | None = argument("[KEY=VALUE]...", "The method's parameters.", None),
    target: Target = TARGET,
) -> None:
    """Call one of the target's methods and print the result.

    A VALUE that is valid JSON is sent as JSON, and any other as a string. You may give one JSON
    object in place of the pairs. The result is JSON even without --json.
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
    output.print_json(target.request(method, params))


def _json_or_text(text: str) -> object:
    try:
        return loads(text, parse_constant=str)
    except ValueError:
        return text


def upgrade(
    binary: Path | None = option(
        "--binary FILE", "The new penstockd. [default: the path that the target was started from]"
    ),
    timeout: int | None = option(
        "--timeout SECONDS", "Give up if the new process takes longer than this.", min=1, max=3600
    ),
    target: Target = TARGET,
) -> None:
    """Replace the running target, and keep its guests connected.

    If the new process fails, the old one keeps serving.
    """
    done = target.upgrade(binary, timeout_s=timeout)
    pause = f"I/O paused for {done.paused_us / 1000:.1f} ms."
    print_result(done, f"{done.version} has taken over as process {done.pid}. {pause}")


def metrics(
    listen: str | None = option(
        "--listen [HOST:]PORT", "Serve them over HTTP at /metrics. HOST defaults to 127.0.0.1."
    ),
    target: Target = TARGET,
) -> None:
    from prometheus_client import generate_latest, start_http_server

    from penstock.monitor.metrics import parse_address, registry

    target = replace(target, timeout_s=5)
    if listen is None:
        # A collector of text files must get `penstock_up 0`, so the failure comes after it.
        failures: list[PenstockError] = []
        sys.stdout.buffer.write(generate_latest(registry(target, failures.append)))
        if failures:
            raise failures[0]
        return
    host, port = parse_address(listen)
    try:
        server, thread = start_http_server(port, host, registry(target))
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PenstockError(
            f"cannot listen on port {port} of {host}: {cause}; choose another --listen"
        ) from error
    shown = f"[{host}]" if ":" in host else host
    print(f"Serving http://{shown}:{server.server_port}/metrics", flush=True)
    thread.join()


def agent() -> None:
    from penstock.ssh.agent import serve

    serve()
