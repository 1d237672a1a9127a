"""One daemon at a time has a store, and none opens unasked what a guest may have written."""

import lzma
import os
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from penstock.target import RpcError

from ..framework.exports import HOST, OTHER_HOST, Export
from ..framework.lvols import Store, assert_same, attached, read_all, refused
from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.memory import KIB, MIB
from ..framework.remotes import NQN, Far, attach
from ..framework.rig import AS_ROOT, Rig, make_file, noise, round_trips, run
from ..framework.waiting import wait_until
from .test_lvol_format import FIXTURES

STORE_BYTES = 16 * MIB


@pytest.fixture
def start_host(folder, monkeypatch):
    """Starts a daemon with a folder of its own, on the host that has this machine id."""

    def start(name, machine_id=None):
        (folder / name).mkdir(exist_ok=True)
        with monkeypatch.context() as patch:
            patch.setenv("PENSTOCK_MACHINE_ID", machine_id or name)
            return stack.enter_context(Rig(folder / name))

    with ExitStack() as stack:
        yield start


@contextmanager
def loop_device(file, *options):
    losetup = [*AS_ROOT, "/sbin/losetup"]
    path = run(*losetup, "--find", "--show", *options, file).stdout.strip()
    owner = Path(path).stat().st_uid
    try:
        run(*AS_ROOT, "chown", os.geteuid(), path)
        yield path
    finally:
        run(*AS_ROOT, "chown", owner, path)
        run(*losetup, "--detach", path)


@pytest.fixture
def loops(folder):
    """Two loop devices over one file. Only the first goes through the file's page cache."""
    file = make_file(folder / "shared.img", STORE_BYTES)
    with loop_device(file) as first, loop_device(file, "--direct-io=on") as second:
        yield first, second


@pytest.fixture(params=[pytest.param("loop devices", marks=pytest.mark.root), "NVMe/TCP"])
def reach(request):
    """Gives a daemon a bdev for the shared device, by one of its two paths."""
    if request.param == "loop devices":
        paths = request.getfixturevalue("loops")
        return lambda rig, path: rig.call("bdev_aio_create", name="Rn1", filename=paths[path])
    far = request.getfixturevalue("rig")
    port = Export(far, far.bdev("aio", size=STORE_BYTES)).port
    return lambda rig, _: attach(rig.client, port, hostnqn=HOST)[0]


def store_with_data(rig, base):
    store = Store(rig, base, name="pool")
    store.create("disk", 2 * MIB)
    store.write("disk", (0, 64 * KIB))
    return store


def store_names(rig):
    return [store["name"] for store in rig.call("bdev_lvol_get_lvstores")]


@pytest.mark.parametrize("second_host", ["one", "two"])
def test_second_daemon_is_refused_and_told_who_has_the_store(reach, start_host, second_host):
    owner, second = start_host("one"), start_host("second", second_host)
    store = store_with_data(owner, reach(owner, 0))
    base = reach(second, 1)
    assert store_names(second) == []
    in_use = f'in use by process {owner.process.pid} on host "{os.uname().nodename}"'
    with refused(in_use):
        second.call("bdev_examine", name=base)
    with refused(in_use):
        Store(second, base, force=True)
    store.write("disk", (MIB, 4 * KIB))
    assert owner.stop() == 0
    second.call("bdev_examine", name=base)
    store.rig = second
    store.verify()


@pytest.mark.root
def test_only_one_of_two_daemons_that_open_a_store_at_once_gets_it(loops, start_host):
    maker, *rigs = map(start_host, ["maker", "one", "two"])
    store_with_data(maker, maker.call("bdev_aio_create", name="base", filename=loops[0]))
    assert maker.stop() == 0
    for rig, path in zip(rigs, loops, strict=True):
        rig.call("bdev_aio_create", name="base", filename=path)
    with ThreadPoolExecutor() as threads:
        opened = [threads.submit(rig.call, "bdev_examine", name="base") for rig in rigs]
    (error,) = filter(None, (future.exception() for future in opened))
    assert isinstance(error, RpcError)
    assert "in use by process" in str(error)
    assert sorted(map(store_names, rigs)) == [[], ["pool"]]


@pytest.mark.root
def test_owner_reopens_after_its_crash_and_upgrade_while_another_host_cannot(loops, start_host):
    owner, other = start_host("one"), start_host("two")
    store = store_with_data(owner, owner.call("bdev_aio_create", name="base", filename=loops[0]))
    other.call("bdev_aio_create", name="base", filename=loops[1])
    owner.stop(signal.SIGKILL)
    with refused("penstock_lvol_take_over"):
        other.call("bdev_examine", name="base")
    store.rig = owner = start_host("one")
    owner.call("bdev_aio_create", name="base", filename=loops[0])
    store.verify()
    pid = owner.upgrade()["pid"]
    store.verify()
    with refused(f"process {pid} "):
        other.call("bdev_examine", name="base")


@pytest.mark.root
def test_takeover_ends_all_io_of_an_owner_that_still_runs(loops, start_host):
    old, new = start_host("one"), start_host("two")
    store = store_with_data(old, old.call("bdev_aio_create", name="base", filename=loops[0]))
    guest = old.guest("blk", store["disk"])
    store.write_through(guest, "disk", 0, 4 * KIB)
    new.call("bdev_aio_create", name="base", filename=loops[1])
    assert new.call("penstock_lvol_take_over", bdev_name="base") == {"fenced": False}
    wait_until(lambda: store.status()["fault"])
    assert f"taken over by process {new.process.pid}" in store.status()["fault"]
    for request in (lambda: guest.write(0, noise(512)), lambda: guest.read(0, 512), guest.flush):
        with pytest.raises(DiskError):
            request()
    with refused("taken over"):
        store.create("late")
    assert old.stop() == 0
    store.rig = new
    store.write("disk", (MIB, 4 * KIB))
    store.verify()


@pytest.fixture
def far(folder):
    with Far(folder / "far", STORE_BYTES) as far:
        far.rig.call("nvmf_subsystem_allow_any_host", nqn=NQN, allow_any_host=True)
        yield far


def is_reserved(far):
    return (
        "penstock_reservation" in far.rig.call("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"][0]
    )


def leave_store(rig, far):
    """Makes a store with a volume on the namespace, and stops its daemon."""
    attach(rig, far.ports[0], hostnqn=HOST)
    rig.call("bdev_lvol_create_lvstore", bdev_name="Rn1", lvs_name="pool", cluster_sz=64 * KIB)
    rig.call("bdev_lvol_create", lvs_name="pool", lvol_name="disk", size_in_mib=1)
    assert rig.stop() == 0


def test_reservation_of_a_takeover_lasts_through_an_upgrade_and_ends_with_the_store(
    far, start_host
):
    leave_store(start_host("one"), far)
    second = start_host("two")
    attach(second, far.ports[0], hostnqn=OTHER_HOST)
    assert second.call("penstock_lvol_take_over", bdev_name="Rn1") == {"fenced": True}
    second.upgrade()
    assert is_reserved(far)
    assert second.stop() == 0

    first = start_host("one")
    attach(first, far.ports[0], hostnqn=HOST)
    first.call("bdev_examine", name="Rn1")
    assert round_trips(first.guest("blk", "pool/disk"))


def test_reservation_of_a_takeover_ends_when_the_store_is_deleted(far, start_host):
    leave_store(start_host("one"), far)
    second = start_host("two")
    attach(second, far.ports[0], hostnqn=OTHER_HOST)
    second.call("penstock_lvol_take_over", bdev_name="Rn1")
    assert is_reserved(far)
    second.call("bdev_lvol_delete_lvstore", lvs_name="pool")
    assert not is_reserved(far)


def test_store_shows_a_fault_until_its_owner_can_be_recorded(far, start_host):
    def fault():
        return first.call("bdev_lvol_get_lvstores")[0].get("fault")

    leave_store(start_host("one"), far)
    other = start_host("two")
    guest = other.guest("blk", *attach(other, far.ports[0], hostnqn=OTHER_HOST))
    guest.read(0, 512)
    first = start_host("one")
    attach(first, far.ports[0], hostnqn=HOST)
    first.call("bdev_examine", name="Rn1")
    assert fault()

    other.detach(guest)

    wait_until(lambda: not fault())
    assert round_trips(first.guest("blk", "pool/disk"))


def test_pool_that_a_guest_keeps_on_its_plain_disk_stays_a_plain_disk(start_host):
    guests_own = start_host("guest")
    inner = store_with_data(guests_own, guests_own.bdev("uring", size=STORE_BYTES))
    inner.close()
    image = inner.file.read_bytes()
    rig = start_host("host")
    with attached(rig, plain := rig.bdev("uring", size=STORE_BYTES)) as guest:
        guest.write(0, image)
    assert rig.stop() == 0

    rig, file = start_host("host"), rig.folder / f"{plain}.img"
    rig.call("bdev_uring_create", name=plain, filename=file, block_size=512)
    assert store_names(rig) == []
    assert "open it with bdev_examine" in rig.log()
    assert_same(read_all(rig, plain), image)

    rig.call("bdev_examine", name=plain)
    rig.call("bdev_uring_delete", name=plain)
    rig.call("bdev_uring_create", name=plain, filename=file, block_size=512)
    assert store_names(rig) == ["pool"]


def test_examine_with_a_uuid_refuses_any_other_store(start_host):
    maker, rig = start_host("one"), start_host("two")
    store, other = Store(maker), Store(maker)
    store.close()
    rig.call("bdev_aio_create", name="base", filename=store.file)
    for expected_names in ([], [store.name]):
        with refused(f"holds the lvol store {store.uuid}, not {other.uuid}"):
            rig.call("bdev_examine", name="base", uuid=other.uuid)
        assert store_names(rig) == expected_names
        rig.call("bdev_examine", name="base", uuid=store.uuid)


def test_version_1_store_opens_only_when_asked_and_is_rewritten_only_by_a_change(rig):
    file = rig.folder / "pool.img"
    file.write_bytes(before := lzma.decompress(FIXTURES[1].read_bytes()))
    rig.call("bdev_aio_create", name="base", filename=file, block_size=512)
    assert store_names(rig) == []
    rig.call("bdev_examine", name="base")
    with attached(rig, "pool/thin") as guest:
        guest.read(0, MIB)
        guest.flush()
    rig.upgrade()
    after = file.read_bytes()
    # Version 1 does not use the pages that record the owner.
    assert_same(after[: 32 * KIB] + after[44 * KIB :], before[: 32 * KIB] + before[44 * KIB :])
    rig.call("bdev_lvol_rename", old_name="pool/thin", new_name="renamed")
    assert struct.unpack_from("<8sI", file.read_bytes()) == (b"PENSLVOL", 2)
