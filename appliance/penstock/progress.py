"""How long work says what it is doing, without knowing about terminals.

A function takes a `Progress` and calls it with one line at the start of each step.
"""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(_step: str) -> None:
    """The `Progress` that shows nothing."""
