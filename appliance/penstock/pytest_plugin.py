"""The pytest fixtures `target` and `fleet`, for users' own tests of limits.

pytest loads this in every project where Penstock is installed, so it imports nothing else of the
package until a fixture is used.
"""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from penstock.testing import FleetUnderTest, SharedFleet, TargetUnderTest


def pytest_configure(config: pytest.Config) -> None:
    for line in (
        "penstock_target(cores=1): the `target` fixture's cores",
        "penstock_fleet(target={...}, **keys): the keys of a plan's [fleet] and [target] tables, "
        "for the `fleet` fixture",
    ):
        config.addinivalue_line("markers", line)


@pytest.fixture
def target(request: pytest.FixtureRequest) -> Iterator["TargetUnderTest"]:
    """A penstockd of this test's own, with no disks."""
    from penstock import testing

    marker = request.node.get_closest_marker("penstock_target")
    with testing.own_target(**(marker.kwargs if marker else {})) as started:
        yield started


@pytest.fixture
def fleet(
    request: pytest.FixtureRequest, _penstock_shared_fleet: "SharedFleet"
) -> "FleetUnderTest":
    """Booted guests without limits. A module's tests share them if their markers match."""
    marker = request.node.get_closest_marker("penstock_fleet")
    return _penstock_shared_fleet.get(**(marker.kwargs if marker else {}))


@pytest.fixture(scope="module")
def _penstock_shared_fleet() -> Iterator["SharedFleet"]:
    from penstock import testing

    with closing(testing.SharedFleet()) as shared:
        yield shared
