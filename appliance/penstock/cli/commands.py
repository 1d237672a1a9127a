"""The table of commands, and a group that imports only the command that is run and adds --json.

libvirt, jinja2 and the plan models take most of a second to load, and many seconds under emulation.
"""

import functools
import pkgutil
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from penstock.cli import options

# For each command: "module:attribute" of its function or its `Typer`, and its line in the help.
COMMANDS = {
    "demo": ("run:demo", "Boot four guests and show that their IOPS limits hold."),
    "run": ("run:run", "Run a test plan on a fleet of its own, and report."),
    "report": ("report:report", "Report on a saved run again, or compare two."),
    "top": ("top:top", "Watch the target's pools, disks, VMs, reactors, latency and throttling."),
    "metrics": ("tools:metrics", "Print the target's Prometheus metrics, or serve them."),
    "bench": ("bench:bench", "Compare the target's speed on one core with SPDK's, on this host."),
    "doctor": ("tools:doctor", "Check this host and its target, and print each problem's fix."),
    "image": ("tools:image", "Build the guest image unless it is cached, and print its folder."),
    "rpc": ("tools:rpc", "Call one of the target's methods and print the result."),
    "appliance": ("appliance:app", "Check and apply the appliance's user data, or see its state."),
    "upgrade": ("tools:upgrade", "Replace the running target, and keep its guests connected."),
    "service": ("service:app", "Choose the user that the packaged service runs as."),
    "agent": ("tools:agent", "Do the work of another host's penstock, which starts this by SSH."),
    "fleet": ("fleet:app", "Start, migrate and stop test guests that each have one disk."),
    "nvme": ("nvme:app", "List the host's NVMe drives, and hand them to the target."),
    "pool": ("pool:app", "Manage pools, which hold thin disks, snapshots and clones."),
    "job": ("job:app", "List and cancel the target's imports, exports and cleanups."),
    "limit": ("limit:app", "Limit I/O in the target or in a guest, and CPU on the host."),
    "disk": ("disk:app", "Manage the target's disks, and attach them to libvirt domains."),
}
# `agent` and `metrics` speak protocols of their own, and the --json of `bench` names a file.
_WITHOUT_JSON = ("agent", "bench", "metrics")


@functools.cache
def _import_command(name: str) -> Any:
    location, summary = COMMANDS[name]
    found = pkgutil.resolve_name(f"penstock.cli.{location}")
    parent = typer.Typer(rich_markup_mode=None)
    if isinstance(found, typer.Typer):
        parent.add_typer(found, name=name, help=summary, no_args_is_help=True)
    else:
        parent.command(name, help=found.__doc__ or summary)(found)
    command = typer.main.get_group(parent).commands[name]
    for each in command.commands.values() if isinstance(command, TyperGroup) else [command]:
        if name not in _WITHOUT_JSON:
            each.params.append(options.json_option())
    return command


class LazyGroup(TyperGroup):
    """Until a command is chosen, it is only its line in the help."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def load(self, *names: str) -> None:
        """Import these commands, or all of them."""
        self.commands.update({name: _import_command(name) for name in names or COMMANDS})

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in COMMANDS:
            self.load(args[0])
        return super().resolve_command(ctx, args)
