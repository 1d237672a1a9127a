"""Waits for what another process does, for as long as a busy host may take."""

import time


def wait_until(condition, what="", timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what or condition}"
        time.sleep(0.1)
    return result
