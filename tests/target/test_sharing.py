"""Two reactors share no cache line that either writes on the I/O path.

The real daemon runs under `cache_lines.c`. It sees user space only, so what the kernel shares, such
as a file's inode, is not covered. Nor is an aio write that would block, which goes through the
shared thread pool. On a disk that is one which allocates or changes the file's time, and under
valgrind nearly each one changes it. So aio is written in memory, and only read on a disk.
"""

import os
import shlex
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from penstock.host import facts
from penstock.util import processes

from ..framework.loads import load
from ..framework.rig import make_file, run
from ..framework.waiting import wait_until
from .test_balance import places

pytestmark = pytest.mark.slow

REQUESTS = 4000
DEPTH = 4
# A line that each batch writes has four times this. What is written now and then stays below: the
# count of a volume's map when the store replaces it, and the watchdog's handle after a rest.
WRITES = REQUESTS // DEPTH // 4
STACKS = ["null", "split-null", "thick-uring", "split-uring", "nvme"]


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    """A folder from which valgrind takes the tool."""
    folder = tmp_path_factory.mktemp("valgrind")

    def ask(*words):
        return run("pkg-config", *words, "valgrind").stdout.split()

    arch, system, address, prefix = (
        ask(f"--variable={name}")[0] for name in ("arch", "os", "valt_load_address", "prefix")
    )
    flags = [f"-DVGA_{arch}", f"-DVGO_{system}", f"-DVGP_{arch}_{system}", "-O2", "-static"]
    flags += ["-fno-stack-protector", "-fno-builtin", "-nodefaultlibs", "-nostartfiles"]
    flags += ["-u", "_start", f"-Wl,-Ttext-segment={address}", *ask("--cflags")]
    source, program = Path(__file__).with_name("cache_lines.c"), folder / f"lines-{arch}-{system}"
    run("cc", *flags, "-o", program, source, *ask("--libs"), f"-lgcc-sup-{arch}-{system}")
    for part in (Path(prefix) / "libexec" / "valgrind").glob("vgpreload_core-*"):
        (folder / part.name).symlink_to(part)
    return folder


@pytest.fixture
def in_memory():
    """A folder on tmpfs. Name it before `rig`, so that its files outlast the daemon."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        yield Path(name)


@pytest.fixture
def rig(start, folder, tool, monkeypatch):
    command = [processes.require_program("valgrind"), "-q", "--tool=lines", "--fair-sched=yes"]
    command += ["--vgdb=no", processes.find_own_program("penstockd"), "--seccomp", "off"]
    wrapper = folder / "penstockd"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(map(os.fspath, command))} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("PENSTOCKD", str(wrapper))
    monkeypatch.setenv("VALGRIND_LIB", str(tool))
    monkeypatch.setenv("CACHE_LINES", str(folder / "lines"))
    return start(cores=facts.usable_cores()[:2])


def shared_lines(rig, disks, pattern="randrw"):
    """Load each disk through a queue on each reactor. Gives the users of each shared line."""
    result, flag = rig.folder / "lines", rig.folder / "lines.on"
    reactors = rig.call("framework_get_reactors")["reactors"]

    def served():
        stats = map(rig.iostat, disks.values())
        return min(it["num_read_ops"] + it["num_write_ops"] for it in stats)

    with load(rig, disks, "-w", pattern, "--queues", 2, "-q", DEPTH, "-t", 600, "--inflight"):
        wait_until(lambda: served() > 100)
        assert len({(name, core) for (name, _), core in places(rig).items()}) == 2 * len(disks)
        flag.touch()
        start = served()
        # In steps, since each has a deadline.
        for goal in range(start, start + 2 * REQUESTS + 1, 200):
            wait_until(lambda goal=goal: served() >= goal)
        flag.unlink()
        wait_until(result.exists)

    uses = defaultdict(dict)
    for row in result.read_text().splitlines():
        line, thread, _reads, writes, function = row.split(" ", 4)
        uses[int(thread)][hex(int(line))] = int(writes), function
    first, second = (uses[reactor["tid"]] for reactor in reactors)
    assert all(max(lines.values())[0] > REQUESTS for lines in (first, second))
    both = {line: (first[line], second[line]) for line in first.keys() & second.keys()}
    print(f"lines used: {len(first)} and {len(second)}; by both: {len(both)}")
    return {line: users for line, users in both.items() if max(users)[0] >= WRITES}


def test_reactors_share_no_line_that_is_written(in_memory, rig):
    disks = {}
    for kind in ("blk", "scsi"):
        file = make_file(in_memory / kind)
        bdev = rig.call("bdev_aio_create", name=f"aio-{kind}", filename=file, block_size=512)
        disks[rig.serve(kind, bdev)] = bdev
        for stack in STACKS:
            # A drive that keeps no data, since two queues may well write the same block.
            bdev = rig.drive("size_mib=8,data=off")[0] if stack == "nvme" else rig.bdev(stack)
            disks[rig.serve(kind, bdev)] = bdev
    assert shared_lines(rig, disks) == {}


def test_reactors_that_read_a_file_on_a_disk_share_no_line_that_is_written(rig):
    bdev = rig.bdev("split-aio")
    assert shared_lines(rig, {rig.serve("blk", bdev): bdev}, "randread") == {}


def test_check_finds_the_record_that_queues_under_one_limit_share(rig):
    bdev = rig.bdev("null")
    rig.call("bdev_set_qos_limit", name=bdev, rw_ios_per_sec=4000)
    assert shared_lines(rig, {rig.serve("blk", bdev): bdev})
