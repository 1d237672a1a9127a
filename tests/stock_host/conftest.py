"""Fixtures for the tests on stock hosts. `make test-stock-host` builds the packages first."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from penstock.util import processes

from . import roots
from .host import StockHost


@pytest.fixture(scope="module", params=roots.CODENAMES, ids="debian{}".format)
def stock_host(request):
    """A new host of each release, on which Penstock is not installed.

    With $PENSTOCK_TEST_STOCK_HOST it is the one in that folder, as it is, and is left running.
    """
    kept = os.environ.get("PENSTOCK_TEST_STOCK_HOST")
    with tempfile.TemporaryDirectory(prefix="stock-", dir="/var/tmp") as folder:
        host = StockHost(Path(kept or folder), request.param)
        try:
            host.attach() if kept else host.power_on()
            yield host
        finally:
            host.disconnect() if kept else host.cut_power()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Show the console and the journal with each failure."""
    report = yield
    if report.failed and (host := getattr(item, "funcargs", {}).get("stock_host")):
        report.sections.append(("console", processes.tail(host.console(), 40)))
        # An agent that has stopped answering must not hide the failure that is being reported.
        with suppress(OSError, AssertionError):
            report.sections.append(("journal", host.call("sh", host.SHOW_LOGS)[1]))
    return report
