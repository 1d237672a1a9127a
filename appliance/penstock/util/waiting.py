"""The package's one way to wait for something that another process does."""

import time
from collections.abc import Callable
from typing import TypeVar

_Value = TypeVar("_Value")


def wait_until(
    condition: Callable[[], _Value],
    timeout_s: float,
    *,
    interval_s: float = 0.05,
    backs_off_to_s: float = 0,
) -> _Value | None:
    """Return the first true value of `condition()`, or None if the time runs out.

    The last check starts after the deadline, so a slow host cannot cause a false time-out.
    To give up early, raise from `condition`. Where checking is costly, the interval can grow until
    it is `backs_off_to_s`.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        is_last_check = time.monotonic() >= deadline
        if value := condition():
            return value
        if is_last_check:
            return None
        time.sleep(interval_s)
        interval_s = max(interval_s, min(1.3 * interval_s, backs_off_to_s))
