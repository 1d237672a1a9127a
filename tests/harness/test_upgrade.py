"""`penstock upgrade`, and keeping track of a target whose process it replaces."""

import json
import shutil
from pathlib import Path

from penstock.storage import disks
from penstock.target import running_target
from penstock.util import processes
from penstock.util.daemons import Daemon


def test_named_binary_takes_over_and_is_stopped_with_the_block(penstock, state_dir, tmp_path):
    shutil.copy(processes.find_own_program("penstockd"), tmp_path / "new one")
    with running_target(state_dir) as running:
        disk = disks.create(running.client, "data", backend="null", size_bytes=1 << 20)

        done = json.loads(penstock("upgrade", "--binary", "new one", "--json").stdout)

        assert running.process.wait(60) == 0
        assert running.pid == done["pid"]
        assert Path(f"/proc/{running.pid}/exe").resolve() == (tmp_path / "new one").resolve()
        assert disks.list_disks(running.client) == [disk]
        assert "has taken over as process" in penstock("upgrade", "--timeout", "120").stdout
        last = Daemon.of(running.pid)
        assert last.is_running()

    assert not last.is_running()


def test_missing_binary_is_named_and_the_target_goes_on(penstock, state_dir):
    with running_target(state_dir) as running:
        assert "absent" in penstock("upgrade", "--binary", "absent", status=1).stderr
        assert running.pid == running.process.pid
