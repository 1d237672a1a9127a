"""A restart serves each bdev from the file or device that it was on, whatever that is named now."""

import json
import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from ..framework.lvols import refused
from ..framework.mock_guest.memory import MIB
from ..framework.rig import AS_ROOT, DISK_BYTES, make_file, noise, run, write_config
from ..framework.waiting import wait_until

LOSETUP = [*AS_ROOT, "/sbin/losetup"]
ACCEPT = "penstock_state_accept_file"


@pytest.fixture
def boot(start, folder):
    return lambda: start(extra_args=["--state-dir", folder / "state"])


def labelled(path):
    """A new file that starts with its first name."""
    with make_file(path).open("r+b") as file:
        file.write(path.name.encode())
    return path


def label_of(rig, bdev):
    guest = rig.guest("blk", bdev)
    label = guest.read(0, 512).rstrip(b"\0").decode()
    rig.detach(guest)
    return label


def swap(one, other):
    spare = one.rename(one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def reasons(rig):
    pending = rig.call("penstock_state_get_pending")
    return {call["params"]["name"]: call["error"] for call in pending}


def saved_calls(folder):
    subsystems = json.loads((folder / "state/config.json").read_text())["subsystems"]
    calls = (call for subsystem in subsystems for call in subsystem["config"])
    return {call["params"]["name"]: call["params"] for call in calls if "filename" in str(call)}


@pytest.mark.parametrize("leaf", ["aio", "uring"])
def test_files_that_swap_names_keep_their_bdevs(boot, folder, leaf):
    rig, files = boot(), [labelled(folder / name) for name in "ab"]
    for file in files:
        rig.call(f"bdev_{leaf}_create", name=file.name, filename=file)
    rig.stop(signal.SIGKILL)
    swap(*files)
    rig = boot()
    assert [label_of(rig, name) for name in "ab"] == ["a", "b"]


def test_files_that_swap_names_in_use_keep_their_bdevs_in_an_upgrade(rig, folder):
    files = [labelled(folder / name) for name in "ab"]
    for file in files:
        rig.call("bdev_aio_create", name=file.name, filename=file)
    swap(*files)
    rig.upgrade()
    assert [label_of(rig, name) for name in "ab"] == ["a", "b"]


@pytest.fixture
def attach(folder):
    """Puts a file, from an offset, under a new loop device or under one that it made before."""
    with ExitStack() as stack:

        def attach(file, device=None, offset=0):
            if device:
                run(*LOSETUP, "--detach", device)
                run(*LOSETUP, f"--offset={offset}", device, file)
                return device
            # Other tests take the lowest free number, and must not get ours while it is detached.
            numbers = (f"/dev/loop{number}" for number in range(200, 256))
            device = next(
                name for name in numbers if run(*LOSETUP, name, file, check=False).returncode == 0
            )
            stack.callback(run, *LOSETUP, "--detach", device)
            stack.callback(run, *AS_ROOT, "chown", Path(device).stat().st_uid, device)
            run(*AS_ROOT, "chown", os.geteuid(), device)
            return device

        yield attach


@pytest.mark.root
def test_block_devices_that_swap_names_keep_their_bdevs(attach, boot, folder):
    rig, files = boot(), [labelled(folder / name) for name in "abc"]
    devices = [attach(file) for file in files]
    for file, device in zip(files, devices, strict=True):
        rig.call("bdev_aio_create", name=file.name, filename=device)
    rig.stop()
    attach(files[1], devices[0])
    attach(files[0], devices[1])
    attach(files[2], devices[2], offset=MIB)
    rig = boot()
    assert [label_of(rig, name) for name in "ab"] == ["a", "b"]
    assert "is not the file or device that c was on" in reasons(rig)["c"]


def test_file_that_was_moved_aside_stays_down_and_is_named(boot, folder):
    rig, file = boot(), labelled(folder / "a")
    rig.call("bdev_aio_create", name="a", filename=file)
    rig.stop()
    aside = file.rename(folder / "aside")
    rig = boot()
    assert f'renamed to "{aside}"' in reasons(rig)["a"]
    assert rig.call(ACCEPT, name="a", filename=aside)
    assert label_of(rig, "a") == "a"


def test_new_file_with_the_old_ones_name_and_inode_number_stays_down(boot, folder):
    rig, file = boot(), labelled(folder / "a")
    rig.call("bdev_aio_create", name="a", filename=file)
    rig.stop()
    old_inode = file.stat().st_ino
    file.unlink()
    # File systems differ in when they reuse a number, so the saved one is changed instead.
    config = folder / "state/config.json"
    new_inode = make_file(file).stat().st_ino
    config.write_text(config.read_text().replace(f'"{old_inode}"', f'"{new_inode}"'))
    rig = boot()
    assert rig.call("bdev_get_bdevs") == []
    assert saved_calls(folder)["a"]["identity"]["inode"] == str(new_inode)


def test_file_restored_from_a_backup_is_served_once_it_is_accepted(boot, folder):
    rig, file = boot(), labelled(folder / "a")
    rig.call("bdev_uring_create", name="a", filename=file)
    controller = rig.serve("blk", "a")
    backup = shutil.copy(file, folder / "backup")
    rig.stop()
    file.unlink()
    rig = boot()
    with refused("No such file"):
        rig.call(ACCEPT, name="a")
    shutil.copy(backup, file)
    pending = rig.call("penstock_state_retry")
    assert f"{ACCEPT} name=a" in pending[0]["error"]

    assert rig.call(ACCEPT, name="a")
    with refused("not an aio or uring bdev that is down"):
        rig.call(ACCEPT, name="a")
    rig.stop(signal.SIGKILL)
    assert boot().connect(controller).read(0, 512).startswith(b"a")


def test_file_that_was_truncated_in_use_stays_down_after_a_restart(boot, folder):
    rig, file = boot(), labelled(folder / "a")
    rig.call("bdev_aio_create", name="a", filename=file)
    os.truncate(file, 0)
    os.truncate(file, DISK_BYTES)
    wait_until(lambda: saved_calls(folder)["a"].get("identity", {}).get("truncated"))
    rig.stop(signal.SIGKILL)
    rig = boot()
    assert "was truncated" in reasons(rig)["a"]
    assert rig.call(ACCEPT, name="a")
    assert label_of(rig, "a") == ""


def test_relative_path_is_saved_in_full(boot, folder, monkeypatch):
    for name in ("here", "there"):
        (folder / name).mkdir()
        (folder / name / "disk").write_bytes(name.encode().ljust(512, b"\0") + noise(512))
    monkeypatch.chdir(folder / "here")
    rig = boot()
    rig.call("bdev_aio_create", name="a", filename="disk")
    rig.stop()
    monkeypatch.chdir(folder / "there")
    assert label_of(boot(), "a") == "here"
    assert saved_calls(folder)["a"]["filename"] == str(folder / "here/disk")


def test_state_without_identities_gains_them(boot, folder):
    files = [labelled(folder / name) for name in "ab"]
    (folder / "state").mkdir()
    calls = (("bdev_aio_create", {"name": file.name, "filename": str(file)}) for file in files)
    write_config(folder / "state/config.json", *calls)
    boot().stop(signal.SIGKILL)
    swap(*files)
    rig = boot()
    assert [label_of(rig, name) for name in "ab"] == ["a", "b"]
