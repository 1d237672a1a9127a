"""The `fleet` fixture fills scratch disks after the boot, and never the user's own drives."""

from contextlib import closing

import pytest

from penstock import testing
from penstock.util.units import MIB

pytestmark = pytest.mark.slow


def holds_only_zeros(fleet):
    (guest,), (member,) = fleet.guests, fleet.state.members
    count_others = 'tr -d "\\0" <"$1" | wc -c'
    return int(guest.run("sh", "-c", count_others, "sh", guest.find_disk(member.serial).path)) == 0


@pytest.mark.parametrize("is_users", [False, True], ids=["scratch", "user's"])
def test_only_scratch_disks_are_filled(state_dir, tmp_path, is_users):
    (drive := tmp_path / "drive").write_bytes(bytes(16 * MIB))
    with closing(testing.SharedFleet()) as shared:
        fleet = shared.get({"path": drive} if is_users else {}, setup="agent", disk_size="8MiB")

        assert holds_only_zeros(fleet) == is_users
