"""The journal in `config.json`, in which a change to a disk is saved without all the others."""

import json
import re
import shutil
import signal
import time

import pytest

from ..framework.lvols import refused
from ..framework.mock_guest.memory import MIB
from ..framework.rig import round_trips
from . import first_release
from .test_objects import DOMAIN, names, with_a_disk
from .test_state_dir import hide, pending, refusal_to_start

SECTOR = 512


@pytest.fixture
def config(folder):
    return folder / "state" / "config.json"


def everything(rig):
    lists = [rig.call(f"penstock_{kind}_list") for kind in ("disk", "snapshot", "job")]
    return sorted(str(call) for part in rig.config().values() for call in part), lists, pending(rig)


def limit_of(rig):
    [limit] = rig.call("penstock_qos_get")["bdevs"]
    return limit["rw_ios_per_sec"]


def test_each_change_to_a_disk_only_adds_to_the_journal_and_survives_kill_9(boot, folder, config):
    rig = boot()
    with_a_disk(rig, "a", bus="scsi")
    for method, params in [
        ("disk_create", {"name": "b", "pool": "tank", "size_bytes": MIB, "bus": "scsi"}),
        ("disk_create", {"name": "c", "path": folder / "c.img", "size_bytes": MIB}),
        ("disk_set_limit", {"name": "b", "rw_ios_per_sec": 5}),
        ("disk_set_limit", {"name": "c", "rw_ios_per_sec": 6}),
        ("disk_set_controller", {"name": "b", "controller": "a"}),
        ("disk_snapshot", {"name": "b", "snapshot": "one"}),
        ("disk_snapshot", {"name": "b", "snapshot": "two"}),
        ("disk_create", {"name": "d", "snapshot": "b@one"}),
        ("snapshot_delete", {"name": "b@two"}),
        ("disk_delete", {"name": "b", "snapshots": True}),
        ("disk_delete", {"name": "c"}),
    ]:
        # The first change after a start writes the whole file, with room for a journal.
        rig.call("penstock_state_retry")
        rig.call("penstock_disk_set_domain", name="a", domain=DOMAIN)
        before = json.loads(config.read_text())
        rig.call(f"penstock_{method}", **params)
        after, expected = json.loads(config.read_text()), everything(rig)
        assert after["subsystems"] == before["subsystems"], method
        assert len(after["journal"]) > len(before["journal"]), method
        rig = boot(rig)
        assert everything(rig) == expected, method


def test_full_journal_is_folded_into_the_file_and_so_is_any_at_a_stop(boot, config):
    rig = boot()
    with_a_disk(rig)
    for rate in range(1, 300):
        rig.call("penstock_disk_set_limit", name="blk.data", rw_ios_per_sec=rate)
    assert len(json.loads(config.read_text())["journal"]) < 200
    rig = boot(rig)
    assert limit_of(rig) == 299
    rig.call("penstock_disk_set_limit", name="blk.data", rw_ios_per_sec=7)
    assert rig.stop() == 0
    assert list(json.loads(config.read_text())) == ["subsystems"]
    assert limit_of(boot()) == 7


@pytest.mark.root
def test_entry_is_synced_before_the_reply(boot):
    rig = boot()
    with_a_disk(rig)
    with rig.traced("fdatasync,pwrite64,write,sendto") as trace:
        rig.call("penstock_disk_set_limit", name="blk.data", rw_ios_per_sec=5)
        rig.call("spdk_get_version")
        assert re.search(r"pwrite.*subjects.*fdatasync\(.*jsonrpc.*jsonrpc", trace(), re.S)


def blank_line(config, index):
    """Makes a line of the journal look as if it had never reached the drive."""
    text = config.read_bytes()
    start = [it.start() for it in re.finditer(rb"^,\[", text, re.M)][index]
    config.write_bytes(text[:start] + b" " * SECTOR + text[start + SECTOR :])


def test_torn_entry_is_left_out_if_it_is_the_last_and_is_otherwise_damage(boot, folder, config):
    rig = boot()
    with_a_disk(rig)
    long_domain = DOMAIN | {"name": "vm" * SECTOR}
    for number in (1, 2):
        rig.call(
            "penstock_disk_set_domain", name="blk.data", domain=long_domain | {"uri": f"{number}"}
        )
    rig.stop(signal.SIGKILL)
    whole = config.read_bytes()
    blank_line(config, -6)
    assert "its journal is incomplete" in refusal_to_start(folder)
    config.write_bytes(whole)
    blank_line(config, -2)
    assert boot().call("penstock_disk_list")[0]["domain"]["uri"] == "1"


@pytest.mark.root
def test_entry_that_cannot_be_synced_is_not_found_after_a_crash(boot, folder):
    rig = boot()
    with_a_disk(rig)
    (spare := folder / "state" / "config.json.new").unlink()
    spare.mkdir()
    with rig.traced("fdatasync", error="ENOSPC"), refused("nothing is changed"):
        rig.call("penstock_disk_delete", name="blk.data")
    assert names(boot(rig), "disk") == ["blk.data"]


def restore_an_earlier_copy(rig, config, put_back):
    with_a_disk(rig)
    backup = shutil.copy(config, rig.folder / "backup")
    rig.call("penstock_disk_create", name="later", pool="tank", size_bytes=MIB)
    # A file's time of change advances only with the kernel's ticks.
    time.sleep(0.02)
    put_back(backup, config)


def test_stop_leaves_a_file_that_has_been_restored(boot, config):
    rig = boot()
    restore_an_earlier_copy(rig, config, shutil.copy)
    assert rig.stop() == 0
    assert names(boot(), "disk") == ["blk.data"]


@pytest.mark.parametrize("put_back", [shutil.move, shutil.copy])
def test_no_entry_goes_into_a_file_that_has_been_restored(boot, config, put_back):
    rig = boot()
    restore_an_earlier_copy(rig, config, put_back)
    rig.call("penstock_disk_set_limit", name="later", rw_ios_per_sec=5)
    rig = boot(rig)
    assert (names(rig, "disk"), limit_of(rig), pending(rig)) == (["blk.data", "later"], 5, [])


def test_entry_for_a_controller_keeps_its_target_that_is_down(boot, folder):
    rig = boot()
    with_a_disk(rig, "a", bus="scsi")
    rig.call("penstock_disk_create", name="b", path=folder / "b.img", size_bytes=MIB, bus="scsi")
    rig.call("penstock_disk_create", name="c", pool="tank", size_bytes=MIB, bus="scsi")
    for name in "bc":
        rig.call("penstock_disk_set_controller", name=name, controller="a")
    bring_back = hide(folder / "b.img")
    rig = boot(rig)
    rig.call("penstock_disk_set_domain", name="a", domain=DOMAIN)
    rig.call("penstock_disk_delete", name="c")
    rig.stop(signal.SIGKILL)
    bring_back()
    disks = boot().call("penstock_disk_list")
    assert [(it["name"], it["controller"], it["state"]) for it in disks] == [
        ("a", "a", "up"),
        ("b", "a", "up"),
    ]


def test_copy_of_a_file_with_a_journal_is_a_configuration(boot, start, folder, config):
    rig = boot()
    with_a_disk(rig)
    rig.call("penstock_disk_create", name="blk.plain", path=folder / "plain.img", size_bytes=MIB)
    rig.stop(signal.SIGKILL)
    rig = start(config=shutil.copy(config, folder / "copy.json"))
    assert all(round_trips(rig.connect(name)) for name in ("blk.data", "blk.plain"))


def test_state_folder_with_a_journal_opens_whole(boot, folder):
    config = first_release.unpack(folder, "state-v3")
    assert len(json.loads(config.read_text())["journal"]) > 1
    rig = boot()
    first_release.check_is_whole(rig)
    first_release.check_can_be_taken_apart(rig)
