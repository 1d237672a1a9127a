"""Waits for what another process does, for as long as a busy host may take."""

import time


def wait_until(condition, what="", timeout_s=180):
    """Returns the first true value of `condition()`.

    It looks often at first and more rarely later, so a quick change is seen at once and a slow
    one costs little CPU time.
    """
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, f"waited {timeout_s} s in vain for {what or condition}"
        time.sleep(min(0.002 + waited_s / 20, 0.5))
    return value
