"""A group that imports only the command that is run.

libvirt, jinja2 and the plan models take most of a second to load, and many seconds under emulation.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup


class LazyGroup(TyperGroup):
    """Until it is chosen, each command of `table` is only its line in the help."""

    package: ClassVar[str]
    table: ClassVar[Mapping[str, tuple[str, str]]]
    """By name: "module:attribute" of a function or a `Typer` in `package`, and that line."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        for name, (_, summary) in self.table.items():
            self.add_command(TyperCommand(name, help=summary))

    def load(self, name: str) -> None:
        """Put the real command in its place."""
        found = pkgutil.resolve_name(f"{self.package}.{self.table[name][0]}")
        parent = typer.Typer(rich_markup_mode=self.rich_markup_mode)
        if isinstance(found, typer.Typer):
            parent.add_typer(found, name=name)
        else:
            parent.command(name)(found)
        self.commands.update(typer.main.get_group(parent).commands)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in self.table:
            self.load(args[0])
        return super().resolve_command(ctx, args)
