"""Fixtures for the tests of the appliance image. `make test-appliance` builds it first."""

import tempfile
from pathlib import Path

import pytest

from penstock import processes

from .machine import Machine

_machines = []


@pytest.fixture(scope="module")
def new_machine():
    """Makes a `Machine`, which is switched off and deleted after the module's tests."""
    with tempfile.TemporaryDirectory(prefix="appliance-", dir="/var/tmp") as folder:

        def make(*arguments, **options):
            _machines.append(Machine(Path(tempfile.mkdtemp(dir=folder)), *arguments, **options))
            return _machines[-1]

        yield make
        while _machines:
            _machines.pop().cut_power()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Show the console and the journal with each failure."""
    report = yield
    if report.failed and _machines and _machines[-1].process:
        machine = _machines[-1]
        report.sections.append(("QEMU", processes.tail_of_file(machine.folder / "qemu.log")))
        report.sections.append(("console", processes.tail(machine.console(), 40)))
        if machine.process.poll() is None:
            _, journal = machine.call("sh", "journalctl -n 40 -o short-monotonic")
            report.sections.append(("journal", journal))
    return report
