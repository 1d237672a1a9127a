"""Limits on the host, with the real cgroup-tools and a process of the test's own. It needs root."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.host import cgroups
from penstock.util import processes

from ..framework.waiting import wait_until

pytestmark = pytest.mark.root

CORES = sorted(os.sched_getaffinity(0))
TWO_THREADS = """
import sys, threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(flush=True)
sys.stdin.readline()
while True: pass
"""


def groups(name):
    root = Path("/sys/fs/cgroup")
    return [*root.glob(f"penstock-{name}"), *root.glob(f"*/penstock-{name}")]


def place(pid):
    """Each thread's cgroups and cores."""
    return {
        task.name: ((task / "cgroup").read_text(), os.sched_getaffinity(int(task.name)))
        for task in Path(f"/proc/{pid}/task").iterdir()
    }


@pytest.fixture
def name(state_dir):
    name = f"test-{uuid.uuid4().hex[:8]}"
    yield name
    cgroups.release(name)
    assert groups(name) == []


@pytest.fixture
def child():
    """Sleeps until it is sent a line, and then spins."""
    command = [sys.executable, "-Sc", TWO_THREADS]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_every_thread_is_confined_and_then_put_back_as_it_was(name, child):
    os.sched_setaffinity(child.pid, CORES[:1])
    before = place(child.pid)

    shown = cgroups.confine(name, child.pid, CORES[-1:], 12.5)

    assert (shown.pids, shown.cpus, shown.cpu_percent) == ([child.pid], CORES[-1:], 12.5)
    assert len(before) == 2 and cgroups.name_of(child.pid) == name
    for listing, cores in place(child.pid).values():
        assert f"/penstock-{name}\n" in listing and cores == {CORES[-1]}

    cgroups.release(name)

    assert place(child.pid) == before
    assert (cgroups.show(name), cgroups.names(), groups(name)) == (None, [], [])


def test_cpu_limit_throttles_keeps_the_pinning_and_can_be_changed(name, child):
    os.sched_setaffinity(child.pid, CORES[:1])
    assert cgroups.confine(name, child.pid, cpu_percent=1).cpus is None
    assert os.sched_getaffinity(child.pid) == {CORES[0]}
    child.stdin.write(b"\n")
    child.stdin.flush()
    wait_until(lambda: cgroups.show(name).throttled_s)

    assert cgroups.confine(name, child.pid, CORES).cpu_percent == 1
    assert cgroups.confine(name, child.pid, cpu_percent=20).cpus == CORES


def test_sweep_removes_a_group_only_once_its_process_has_ended(name, child, state_dir):
    cgroups.confine(name, child.pid, cpu_percent=50)
    lifecycle.sweep()
    assert cgroups.show(name).pids == [child.pid]

    child.kill()
    child.wait()
    lifecycle.sweep()

    assert groups(name) == [] and list(state_dir.iterdir()) == []


def test_group_that_we_did_not_make_is_neither_used_nor_removed(name, child):
    processes.run("cgcreate", "-g", f"cpu:penstock-{name}")
    try:
        with pytest.raises(PenstockError, match="exists and is not ours"):
            cgroups.confine(name, child.pid, cpu_percent=50)
        cgroups.release(name)
        assert groups(name)
    finally:
        processes.run("cgdelete", "-g", f"cpu:penstock-{name}")


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"cpus": [100_000]}, "choose among 0 to"),
        ({"cpus": []}, "choose among 0 to"),
        ({"cpu_percent": 0.5}, "choose from 1%"),
        ({"name": "../up"}, "cannot name a cgroup"),
        ({"pid": 2**22 + 1}, "there is no process"),
    ],
    ids=str,
)
def test_bad_limit_is_refused_and_leaves_nothing(name, child, state_dir, limit, message):
    with pytest.raises(PenstockError, match=message):
        cgroups.confine(**{"name": name, "pid": child.pid} | limit)

    assert groups(name) == [] and list(state_dir.iterdir()) == []
