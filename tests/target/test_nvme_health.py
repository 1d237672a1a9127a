"""What the target learns of a drive's health, from its log and its asynchronous events."""

import pytest

from ..framework.mock_guest.device import DiskError
from ..framework.rig import round_trips
from ..framework.waiting import wait_until
from .test_nvme import inject, on_drive, stats


def health(rig):
    (entry,) = rig.call("penstock_nvme_get_health")
    return entry


def test_sound_drive_has_its_log_from_the_start(rig):
    rig.drive(name="D")
    entry = health(rig)
    assert (entry["name"], entry["state"], entry["serial_number"]) == ("D", "enabled", "D")
    assert (entry["log"]["temperature_celsius"], entry["log"]["percentage_used"]) == (20, 0)
    assert entry["warnings"] == entry["namespace_changes"] == entry["workarounds"] == []


def test_each_warning_arrives_by_an_event_also_after_a_reset(rig):
    guest = on_drive(rig, "latency_us=80")
    rig.call("bdev_nvme_reset_controller", name="D")
    inject(rig, "overheat")
    inject(rig, "wear_out")
    # The drive holds the second event back until the first one's log page has been read.
    wait_until(lambda: health(rig)["events"]["health"] == 2)
    entry = health(rig)
    assert entry["warnings"] == ["spare", "temperature"]
    assert (entry["log"]["temperature_celsius"], entry["log"]["percentage_used"]) == (85, 100)
    assert rig.log().count("critical warning") == 2
    assert round_trips(guest)
    assert stats(rig)["resets"] == 1


def test_media_error_is_counted_though_no_event_announces_it(rig):
    guest = on_drive(rig)
    inject(rig, "media_error")
    with pytest.raises(DiskError):
        guest.read(0, 512)
    # The log is read every minute in any case.
    wait_until(lambda: health(rig)["log"]["media_errors"] == 1, timeout_s=45)
    assert not any(health(rig)["events"].values())


def test_namespace_that_grows_is_reported_each_time_and_stays_in_use(rig):
    guest = on_drive(rig)
    for count in (1, 2):
        inject(rig, "grow")
        wait_until(lambda count=count: health(rig)["events"]["namespace"] == count)
    assert health(rig)["namespace_changes"] == [{"nsid": 1, "change": "grown"}]
    assert round_trips(guest)


def test_namespace_that_is_replaced_gets_no_more_requests(rig):
    guest = on_drive(rig)
    inject(rig, "recreate")
    wait_until(lambda: health(rig)["state"] == "failed")
    assert health(rig)["namespace_changes"] == [{"nsid": 1, "change": "replaced"}]
    with pytest.raises(DiskError):
        guest.write(0, bytes(512))
    rig.detach(guest)
    rig.call("bdev_nvme_detach_controller", name="D")
