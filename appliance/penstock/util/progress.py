"""How long work says what it is doing, without knowing about terminals.

A function takes a `Progress` and calls it with one line at the start of each step.
"""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(_step: str) -> None:
    """The `Progress` that shows nothing."""


class Meter:
    """Reports one long step: at its start, then at each further tenth."""

    def __init__(self, progress: Progress, step: str) -> None:
        self._progress, self._step, self._tenths = progress, step, 0
        progress(step)

    def show(self, fraction: float) -> None:
        """Say how much is done, from 0 to 1."""
        if (tenths := int(fraction * 10)) > self._tenths:
            self._tenths = tenths
            self._progress(f"{self._step}: {fraction:.0%}")
