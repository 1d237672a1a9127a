"""The error and delay bdevs, and what happens to a disk whose requests do not come back."""

import errno

import pytest

from penstock.target import RpcError

from ..framework.mock_guest.device import DiskError
from ..framework.mock_guest.ring import Framing
from ..framework.rig import noise, round_trips, script
from ..framework.waiting import wait_until

HOUR_S = 3600


def faulty(rig, base=None):
    base = base or rig.bdev()
    assert rig.call("bdev_error_create", base_name=base) is True
    return f"EE_{base}"


def inject(rig, name, io_type, error_type, **more):
    rig.call("bdev_error_inject_error", name=name, io_type=io_type, error_type=error_type, **more)


def fails(action):
    try:
        action()
    except DiskError:
        return True
    return False


def hold_write(rig, guest, name, data, **more):
    """Returns once the error bdev holds the write: a later read has passed it."""
    inject(rig, name, "write", "pending", **more)
    write = guest.begin_write(0, data)
    assert guest.read(0, len(data)) != data
    return write


@pytest.mark.parametrize("io_type", ["read", "write", "unmap", "flush"])
def test_failure_hits_as_many_requests_as_asked_and_only_of_its_type(shared_rig, kind, io_type):
    name = faulty(shared_rig)
    guest = shared_rig.guest(kind, name)
    actions = {
        "read": lambda: guest.read(0, 512),
        "write": lambda: guest.write(0, noise(512)),
        "unmap": lambda: guest.discard(0, 4096),
        "flush": guest.flush,
    }
    inject(shared_rig, name, io_type, "failure", num=2)
    failed = [[each for each, action in actions.items() if fails(action)] for _ in range(3)]
    assert failed == [[io_type], [io_type], []]


def test_stock_client_injects_and_clears_faults(rig):
    base = rig.bdev("split-aio")
    name = f"EE_{base}"
    inject_all = f"bdev_error_inject_error {name} all nvme_failure --nvme-sc 2 -n 1000"
    script(rig, [f"bdev_error_create {base}", inject_all])
    guest = rig.guest("blk", name)
    assert fails(lambda: guest.write(0, noise(512))) and fails(guest.flush)
    script(rig, [f"bdev_error_inject_error {name} clear failure"])
    assert guest.read(0, 512) == bytes(512) and round_trips(guest)
    (listed,) = rig.call("bdev_get_bdevs", name=name)
    assert listed["driver_specific"] == {"error_disk": {"base_bdev": base}}
    assert rig.iostat(base)["num_write_ops"] == rig.iostat(name)["num_write_ops"]
    rig.detach(guest)
    script(rig, [f"bdev_error_delete {name}"])
    assert round_trips(rig.guest("blk", base))


@pytest.mark.parametrize("leaf", ["malloc", "uring", "nvme"])
@pytest.mark.parametrize("io_type", ["read", "write"])
def test_corruption_changes_one_byte(shared_rig, io_type, leaf):
    name, data = faulty(shared_rig, shared_rig.bdev(leaf)), noise(4096)
    guest, pieces = shared_rig.guest("blk", name), Framing(piece_bytes=1024)
    inject(shared_rig, name, io_type, "corrupt_data", corrupt_offset=2050, corrupt_value=0x81)
    guest.write(0, data, framing=pieces)
    changed = data[:2050] + bytes([data[2050] ^ 0x81]) + data[2051:]
    assert guest.read(0, 4096, framing=pieces) == changed
    assert guest.read(0, 4096) == (changed if io_type == "write" else data)


def test_fault_with_a_queue_depth_waits_for_that_depth(rig):
    slow = rig.delayed(rig.bdev(), write_s=HOUR_S)
    name = faulty(rig, slow)
    guest = rig.guest("blk", name)
    inject(rig, name, "read", "failure", queue_depth=2)
    writes = [guest.begin_write(0, noise(512))]
    assert not fails(lambda: guest.read(0, 512))
    writes.append(guest.begin_write(512, noise(512)))
    assert fails(lambda: guest.read(0, 512))
    script(rig, [f"bdev_delay_update_latency {slow} p99_write 0"])
    assert [write.result() for write in writes] == [b"", b""]


def test_pending_request_goes_on_when_resumed(shared_rig, kind):
    name, data = faulty(shared_rig), noise(4096)
    guest = shared_rig.guest(kind, name)
    write = hold_write(shared_rig, guest, name, data, penstock_timeout_ms=HOUR_S * 1000)
    assert not write.is_done()
    shared_rig.call("bdev_error_resume_pending", name=name)
    write.result()
    assert guest.read(0, 4096) == data


def test_pending_request_fails_at_its_time_out_and_so_holds_no_deletion_up(shared_rig, kind):
    name = faulty(shared_rig)
    guest = shared_rig.guest(kind, name)
    assert fails(hold_write(shared_rig, guest, name, noise(512), penstock_timeout_ms=50).result)
    hold_write(shared_rig, guest, name, noise(512), penstock_timeout_ms=200)
    shared_rig.detach(guest)
    shared_rig.call("bdev_error_delete", name=name)


def test_shutdown_fails_pending_requests_at_once(rig):
    name = faulty(rig)
    guest = rig.guest("blk", name)
    write = hold_write(rig, guest, name, noise(512), penstock_timeout_ms=HOUR_S * 1000)
    assert rig.stop() == 0
    assert fails(write.result)


def test_saved_configuration_keeps_the_bdevs_and_latencies_but_no_fault(start):
    first = start()
    slow = first.delayed(first.bdev())
    name = faulty(first, slow)
    update = {"delay_bdev_name": slow, "latency_type": "avg_read", "latency_us": 70}
    first.call("bdev_delay_update_latency", **update)
    inject(first, name, "all", "failure")
    config, saved = first.config(), first.save_config()
    first.stop()
    second = start(config=saved)
    assert second.config() == config
    (listed,) = second.call("bdev_get_bdevs", name=slow)
    assert listed["driver_specific"]["delay"]["avg_read_latency"] == 70
    assert round_trips(second.guest("blk", name))


@pytest.mark.parametrize(
    ("params", "code", "reason"),
    [
        ({"error_type": "corrupt_data"}, -errno.EINVAL, "corrupt_value"),
        ({"error_type": "nvme_failure"}, -errno.EINVAL, "nvme_sct"),
        ({"nvme_sc": 2}, -errno.EINVAL, "nvme_sct"),
        ({"io_type": "reset"}, -32602, "io_type"),
        ({"name": "absent"}, -errno.ENODEV, "no bdev"),
    ],
)
def test_bad_injection_is_refused(shared_rig, params, code, reason):
    good = {"name": faulty(shared_rig), "io_type": "read", "error_type": "failure"}
    with pytest.raises(RpcError, match=reason) as refusal:
        shared_rig.call("bdev_error_inject_error", **good | params)
    assert refusal.value.code == code


@pytest.mark.parametrize("stack", ["uring", "thin-malloc"])
def test_nothing_in_use_can_be_deleted_and_a_dead_guests_requests_finish(rig, kind, stack):
    base, data, neighbour = rig.bdev(stack), noise(4096), rig.guest()
    slow = rig.delayed(base, write_s=HOUR_S)
    guest = rig.guest(kind, slow, queues=2)
    controller = guest.path.name
    for number in range(32):
        guest.begin_write(4096 * number, data, queue=number % 2)
    wait_until(lambda: rig.in_flight(guest) == 32)

    def assert_bdevs_are_kept():
        below = "bdev_uring_delete" if stack == "uring" else "bdev_lvol_delete"
        for method, name in (("bdev_delay_delete", slow), (below, base)):
            with pytest.raises(RpcError, match="claimed"):
                rig.call(method, name=name)
        assert round_trips(neighbour)

    with pytest.raises(RpcError, match="VM is connected"):
        rig.call("vhost_delete_controller", ctrlr=controller)
    assert_bdevs_are_kept()
    guest.close()
    assert_bdevs_are_kept()
    assert rig.in_flight(guest) == 32

    update = {"delay_bdev_name": slow, "latency_type": "p99_write", "latency_us": 0}
    rig.call("bdev_delay_update_latency", **update)
    rig.call("vhost_delete_controller", ctrlr=controller)
    rig.call("bdev_delay_delete", name=slow)
    assert rig.guest(kind, base).read(0, 32 * 4096) == 32 * data
