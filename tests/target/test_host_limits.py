"""The daemon on a host that limits its cores, aio contexts, descriptors or hugepages."""

import os
import re
import resource
import subprocess
from contextlib import contextmanager

import pytest

from penstock.util import processes

from ..framework.lvols import refused
from ..framework.mock_guest.memory import KIB, MIB, Memory, Region
from ..framework.rig import AS_ROOT, make_file, noise, round_trips, run
from ..framework.waiting import wait_until

CORES = sorted(os.sched_getaffinity(0))[:2]
DEFAULT_AIO_MAX_NR = 65536


@pytest.fixture
def launch_with(monkeypatch):
    """Puts words before the command of each daemon that starts from then on."""
    start_server = processes.start_server

    def launch_with(*words):
        def start(command, *arguments):
            return start_server([*words, *command], *arguments)

        monkeypatch.setattr(processes, "start_server", start)

    return launch_with


def test_reactor_runs_on_a_core_outside_the_inherited_affinity(launch_with, start):
    """The kernel starts every process like this on a host with `isolcpus=`."""
    housekeeping, isolated = CORES
    launch_with("taskset", "-c", str(housekeeping))
    rig = start(cores=[isolated])
    guest = rig.guest()
    for _ in range(2):
        (reactor,) = rig.call("framework_get_reactors")["reactors"]
        assert os.sched_getaffinity(reactor["tid"]) == {isolated}
        assert os.sched_getaffinity(rig.process.pid) == {housekeeping}
        assert round_trips(guest)
        rig.upgrade()


def test_core_that_does_not_exist_ends_the_daemon_as_a_bad_flag_does(folder):
    """The service is not restarted after status 2."""
    program = processes.find_own_program("penstockd")
    done = run(program, "-m", "[1023]", "-r", folder / "rpc.sock", "--no-huge", check=False)
    assert done.returncode == 2
    assert "core 1023 is not available" in done.stderr


def aio_events_taken(rig):
    """At least the daemon's part of `fs.aio-nr`. The kernel makes each ring twice as long."""
    rings = re.findall(r"^(\w+)-(\w+) .*\[aio\]", (rig.proc / "maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in rings) // 32 // 2


@pytest.mark.parametrize("count", [8, pytest.param(1000, marks=pytest.mark.slow)])
def test_file_disks_on_several_reactors_fit_the_kernels_default_aio_quota(start, count):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    rig, guests = start(cores=CORES), []
    for number in range(count):
        # A second queue for all 1,000 would take the daemon past 20,000 descriptors.
        bdev, queues = rig.bdev("aio", size=64 * KIB), 2 if number < 300 else 1
        guests.append(rig.guest("blk", bdev, queues=queues, memory=Memory([Region(0, MIB)])))
    blocks = [noise(4 * KIB) for _ in guests]
    writes = [
        guest.begin_write(4 * KIB * half, data, queue=half % guest.queue_count)
        for guest, data in zip(guests, blocks, strict=True)
        for half in (0, 1)
    ]
    for write in writes:
        write.result()
    for guest, data in zip(guests, blocks, strict=True):
        assert guest.read(0, 8 * KIB) == data * 2
    assert "served slowly" not in rig.log()
    # Each of the two reactors takes 1,024 for every 256 files, and a ring has some slack.
    assert 0 < aio_events_taken(rig) <= 2 * 1100 * (count // 256 + 1) < DEFAULT_AIO_MAX_NR


@contextmanager
def refusing_aio_contexts(rig):
    """Other programs have used up `fs.aio-max-nr`. Here strace gives the kernel's answer."""
    strace = [*AS_ROOT, processes.require_program("strace"), "-f", f"-p{rig.process.pid}"]
    refusal = ["-o", rig.folder / "trace", "-eio_setup", "-einject=io_setup:error=EAGAIN"]
    with subprocess.Popen([*strace, *refusal], stderr=subprocess.PIPE) as tracer:
        try:
            assert b"attached" in tracer.stderr.readline()
            yield
        finally:
            tracer.terminate()


@pytest.mark.root
def test_disk_is_served_without_an_aio_context_and_takes_one_when_it_can(rig):
    with refusing_aio_contexts(rig):
        guest = rig.guest("blk", rig.bdev("aio"))
        assert round_trips(guest)
        guest.flush()
        assert aio_events_taken(rig) == 0
        assert "raise fs.aio-max-nr" in rig.log()
    wait_until(lambda: round_trips(guest) and aio_events_taken(rig))
    assert round_trips(guest)


def create_disk(rig, name):
    path = rig.folder / f"{name}.img"
    rig.call("penstock_disk_create", name=name, path=path, size_bytes=64 * KIB)


def test_disk_beyond_the_descriptor_limit_is_refused_and_the_daemon_goes_on(launch_with, boot):
    launch_with("prlimit", "--nofile=160:160")
    rig = boot()
    with refused(r"^[^\n]*may have only 160 files open[^\n]*ulimit -Hn[^\n]*$"):
        for number in range(160):
            create_disk(rig, f"blk.{number}")
    assert round_trips(rig.connect("blk.0"))

    # It is as if guests had taken all that is left.
    resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, (3, 160))
    assert len(rig.call("penstock_disk_list")) == number
    rig.call("penstock_disk_set_limit", name="blk.1", rw_ios_per_sec=1000)
    assert "rw_ios_per_sec" in (rig.folder / "state/config.json").read_text()
    with refused("may have only 160 files open"):
        rig.call("penstock_pool_create", name="tank", path=make_file(rig.folder / "tank", 64 * MIB))
    resource.prlimit(rig.process.pid, resource.RLIMIT_NOFILE, (128, 160))


@pytest.mark.parametrize(
    ("limit", "count"), [(140, 24), pytest.param(1024, 500, marks=pytest.mark.slow)]
)
def test_saved_disks_beyond_the_descriptor_limit_are_down_with_the_reason(
    launch_with, boot, limit, count
):
    rig = boot()
    for _ in range(count):
        rig.serve("blk", rig.bdev("aio", size=64 * KIB))
    launch_with("prlimit", f"--nofile={limit}:{limit}")
    rig = boot(rig)
    pending = rig.call("penstock_state_get_pending")
    assert f"may have only {limit} files open" in pending[0]["error"]
    assert len(rig.call("penstock_disk_list")) == count

    launch_with()
    assert boot(rig).call("penstock_state_get_pending") == []


@pytest.mark.root
def test_1_gib_page_is_not_taken_unasked(launch_with, start, folder):
    """The daemon sees the pools of such a host, in a mount namespace of its own."""
    for size_kib, free in ((2048, 0), (1 << 20, 4)):
        pool = folder / "pools" / f"hugepages-{size_kib}kB"
        pool.mkdir(parents=True)
        for name, pages in (("nr", free), ("free", free), ("resv", 0), ("surplus", 0)):
            (pool / f"{name}_hugepages").write_text(f"{pages}\n")
    bind = f'mount --bind "$0" /sys/kernel/mm/hugepages && exec setpriv --reuid={os.geteuid()} "$@"'
    launch_with(*AS_ROOT, "unshare", "--mount", "sh", "-c", bind, folder / "pools")
    rig = start(hugepages=True)
    assert "give --mem-size to use them" in rig.log()
    assert round_trips(rig.guest())
