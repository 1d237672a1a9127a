"""The options of a uring bdev: the kernel shows each in use, and none costs a request."""

import json
import re
from contextlib import suppress

import pytest

from penstock.errors import PenstockError
from penstock.util import processes

from ..framework.rig import AS_ROOT, make_file, round_trips, run, write_config
from ..framework.waiting import wait_until


def rings(rig):
    """What the kernel says of the daemon's rings. It says less of one that is in use just then."""
    text = ""
    for fd in (rig.proc / "fd").iterdir():
        # A leaving guest's descriptors may close meanwhile.
        with suppress(FileNotFoundError):
            if "io_uring" in fd.readlink().name:
                text += (rig.proc / "fdinfo" / fd.name).read_text()
    return text


def registered(rig):
    return set(re.findall(r"0x[1-9a-f]\w+/\d+", rings(rig)))


def pinned(rig, bdev):
    """A controller that registers its guest's memory, which by default a mock guest's is not."""
    controller = rig.serve("blk", bdev)
    rig.call("penstock_vhost_set_pinning", ctrlr=controller, mode="always")
    return controller


@pytest.mark.parametrize(
    ("option", "sign"),
    [
        ("registered_files", r"UserFiles:\s+1\n"),
        ("registered_buffers", r"\n +0: 0x[1-9a-f]\w+/\d+\n"),
        ("sqpoll", r"SqThread:\s+[1-9]"),
    ],
)
def test_option_reaches_the_kernel_and_is_saved_only_when_set(rig, option, sign):
    plain = rig.connect(pinned(rig, rig.bdev("uring")))
    assert round_trips(plain)
    assert not re.search(sign, rings(rig))
    tuned = rig.connect(pinned(rig, rig.bdev(f"uring+{option}")))
    assert round_trips(tuned)
    tuned.flush()
    wait_until(lambda: re.search(sign, rings(rig)))

    saved = [c["params"] for c in rig.config()["bdev"] if c["method"] == "bdev_uring_create"]
    assert {key: saved[1][key] for key in saved[1].keys() - saved[0].keys()} == {option: True}


def test_registration_ends_with_its_guest_though_the_ring_lives_on(rig):
    base = rig.bdev("uring+registered_buffers")
    first, second = rig.call("bdev_split_create", base_bdev=base, split_count=2)
    assert round_trips(rig.connect(pinned(rig, first)))
    controller, alone = pinned(rig, second), wait_until(lambda: registered(rig))
    for _ in range(8):
        guest = rig.connect(controller)
        # Through a stale registration, the read would land in the last guest's pages.
        assert round_trips(guest)
        wait_until(lambda: registered(rig) > alone)
        guest.close()
        wait_until(lambda: registered(rig) == alone)


def test_iopoll_is_refused_on_a_drive_without_poll_queues(rig, loop):
    with pytest.raises(PenstockError, match=r"iopoll: .* has no poll queues"):
        rig.call("bdev_uring_create", name="disk", filename=loop.path, iopoll=True)
    assert rig.call("bdev_uring_create", name="disk", filename=loop.path, iopoll=False) == "disk"


def test_option_of_the_wrong_type_or_backend_is_refused_by_name(rig):
    for method, value in (("bdev_uring_create", "yes"), ("bdev_aio_create", True)):
        with pytest.raises(PenstockError, match="sqpoll"):
            rig.call(method, name="disk", filename=rig.file("disk"), sqpoll=value)


def verify_with_locked_memory(folder, limit_mib):
    """16 MiB of buffers, in a process that is not exempt from the limit."""
    params = {"name": "disk", "filename": str(make_file(folder / "disk.img", 32 << 20))}
    config = write_config(
        folder / "c", ("bdev_uring_create", params | {"registered_buffers": True})
    )
    limited = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", f"--memlock={limit_mib << 20}"]
    command = [processes.find_own_program("penstock-perf"), "bdev", "--no-huge", "--json", config]
    load = ["-w", "verify", "-o", "1m", "-q", 16, "-t", 0.1, "--format", "json"]
    return run(*AS_ROOT, *limited, *command, *load, check=False)


@pytest.mark.root
def test_memory_beyond_the_locked_limit_is_served_unregistered(folder):
    done = verify_with_locked_memory(folder, 8)
    assert done.returncode == 0, done.stderr
    assert "some memory stays unregistered" in done.stderr
    assert json.loads(done.stdout)["total"]["errors"] == 0


@pytest.mark.root
def test_locked_limit_too_low_for_any_buffer_is_refused(folder):
    done = verify_with_locked_memory(folder, 3)
    assert done.returncode == 1
    assert "registered_buffers: the locked-memory limit is below 4 MiB" in done.stderr
