"""Completes each test's markers from its folder and its fixtures, and gives it a time-out.

The markers are listed in pyproject.toml. They are the only way to leave a test out of a run.
"""

import gc
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.framework")

BY_FOLDER = {
    "appliance": "guest",
    "guests": "guest",
    "packages": "optimised",
    "stock_host": "slow",
}
BY_FIXTURE = {
    "hugepages": "hugepage_pool",
    "lan": "root",
    "loop": "root",
    "new_machine": "appliance",
    "scene": "guest",
    "small_file_system": "root",
    "stock_host": "guest",
}
# A test with the first marker has the second too.
IMPLIED = [
    ("hugepage_pool", "root"),
    ("quiet", "optimised"),
    ("ceph", "slow"),
    ("full_size", "slow"),
    ("install", "slow"),
    ("release", "slow"),
    ("spdk", "slow"),
]
# An emulated guest, or a guest within one, can take many minutes on a busy host.
LONG_TIMEOUT_S = 3600


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        names = {marker.name for marker in item.iter_markers()}
        folder = item.path.relative_to(Path(__file__).parent).parts[0]
        added = {BY_FOLDER.get(folder), *map(BY_FIXTURE.get, item.fixturenames)} - {None}
        added |= {implied for name, implied in IMPLIED if name in names | added}
        for name in added - names:
            item.add_marker(name)
        if (names | added) & {"guest", "slow"} and config.getoption("timeout") is None:
            item.add_marker(pytest.mark.timeout(LONG_TIMEOUT_S))


def pytest_collection_finish():
    """Thousands of collected tests would otherwise be walked at each garbage collection."""
    gc.freeze()
