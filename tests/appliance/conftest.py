"""Fixtures for the tests of the appliance image. `make test-appliance` builds it first."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from penstock.util import processes

from .linux import Linux
from .machine import Machine

_machines = []


@pytest.fixture(scope="module")
def new_machine():
    """Makes a `Machine`, which is switched off and deleted after the module's tests."""
    with tempfile.TemporaryDirectory(prefix="appliance-", dir="/var/tmp") as folder:

        def make(*arguments, kind=Machine, **options):
            _machines.append(kind(Path(tempfile.mkdtemp(dir=folder)), *arguments, **options))
            return _machines[-1]

        yield make
        while _machines:
            _machines.pop().cut_power()


@pytest.fixture(scope="module")
def linux():
    """A `Linux`. With $PENSTOCK_TEST_LINUX it is the one in that folder, and is left running."""
    kept = os.environ.get("PENSTOCK_TEST_LINUX")
    with tempfile.TemporaryDirectory(prefix="linux-", dir="/var/tmp") as folder:
        machine = Linux(Path(kept or folder))
        _machines.append(machine)
        try:
            machine.attach() if kept else machine.power_on()
            machine.install_programs()
            yield machine
        finally:
            _machines.remove(machine)
            machine.cut_power()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Show the console and the journal with each failure."""
    report = yield
    if report.failed and _machines and (_machines[-1].process or _machines[-1].links):
        machine = _machines[-1]
        report.sections.append(("QEMU", processes.tail_of_file(machine.folder / "qemu.log")))
        report.sections.append(("console", processes.tail(machine.console(), 40)))
        if machine.process is None or machine.process.poll() is None:
            # An agent that has stopped answering must not hide the failure that is being reported.
            with suppress(OSError):
                report.sections.append(("journal", machine.call("sh", machine.SHOW_LOGS)[1]))
    return report
