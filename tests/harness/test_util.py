"""The package's one wait, atomic write and undo record, and how it reads users' text files."""

import json
import os
import subprocess
from dataclasses import asdict

import pytest

from penstock.errors import PenstockError
from penstock.host import workspace
from penstock.util import atomic, locks, text_files
from penstock.util.daemons import Daemon
from penstock.util.waiting import wait_until


def test_wait_returns_the_first_true_value():
    assert wait_until(iter([None, 0, "there", "later"]).__next__, 600, interval_s=0) == "there"


def test_wait_checks_once_even_with_no_time_left():
    checks = []

    assert wait_until(lambda: checks.append("checked"), 0) is None
    assert checks == ["checked"]


def test_write_flushes_the_new_contents_before_it_renames_and_the_folder_after(
    tmp_path, monkeypatch
):
    (file := tmp_path / "file").write_text("old")
    flushes = []

    def note(descriptor):
        flushes.append((os.fstat(descriptor).st_ino, file.read_text()))

    monkeypatch.setattr(os, "fsync", note)

    atomic.write(file, "new", mode=0o600)

    assert flushes == [(file.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]
    assert file.stat().st_mode & 0o777 == 0o600


def test_failed_write_leaves_only_the_old_file(tmp_path):
    (file := tmp_path / "file").write_text("old")

    with pytest.raises(UnicodeEncodeError):
        atomic.write(file, "\ud800")

    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_lock_is_refused_while_held_and_leaves_no_file(state_dir):
    with locks.held("a", ""), pytest.raises(PenstockError, match="busy"), locks.held("a", "busy"):
        pass

    assert list(state_dir.iterdir()) == []


@pytest.fixture
def setting(tmp_path):
    (tmp_path / "setting").write_text("before\n")
    return tmp_path / "setting"


def test_record_is_undone_by_its_owner_and_by_no_sweep_meanwhile(state_dir, setting):
    with workspace.opened() as space:
        space.change(setting, "during")
        workspace.sweep()
        assert setting.read_text() == "during"

    assert (setting.read_text(), list(state_dir.iterdir())) == ("before", [])


@pytest.mark.parametrize(("has_rebooted", "restored"), [(False, "before"), (True, "during")])
def test_any_command_undoes_the_record_that_a_killed_release_left(
    penstock, state_dir, setting, has_rebooted, restored
):
    with subprocess.Popen(["sleep", "600"]) as process:
        owner = asdict(Daemon.of(process.pid))
        process.kill()
    if has_rebooted:
        owner["started"] = "another-boot+1"
    setting.write_text("during")
    (folder := state_dir / ".bdev-x").mkdir()
    record = {"folder": str(folder), "owner": owner, "child": None, "fabric": None}
    (folder / "run.json").write_text(json.dumps(record | {"settings": {str(setting): "before"}}))

    assert "left by a command that was killed" in penstock("nvme", "list").stderr

    assert (setting.read_text(), folder.exists()) == (restored, False)


def test_damaged_record_is_named_and_kept(state_dir):
    (state_dir / ".bdev-x").mkdir()
    (file := state_dir / ".bdev-x/run.json").write_text("{")
    steps = []

    workspace.sweep(steps.append)

    assert f"{file} is damaged" in steps[0] and file.exists()


def test_text_may_have_a_bom_and_crlf(tmp_path):
    (tmp_path / "plan").write_bytes("\ufeffa\r\nµ\r\n".encode())

    assert text_files.read(tmp_path / "plan", "the plan") == "a\nµ\n"


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("latin-1", 2)])
def test_text_in_another_encoding_is_refused_with_its_line(tmp_path, encoding, line):
    (tmp_path / "plan").write_bytes("a\nµ\n".encode(encoding))

    with pytest.raises(PenstockError, match=f"plan:{line}: this is not UTF-8"):
        text_files.read(tmp_path / "plan", "the plan")
