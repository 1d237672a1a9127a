"""The real daemon allocates nothing while it serves I/O."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from penstock.target import running_target

from ..framework import effort
from ..framework.remotes import Far, attach
from ..framework.waiting import wait_until

REQUESTS = effort.rounds(5000)


@pytest.fixture
def allocations(folder, monkeypatch):
    """Makes the next penstockd count its allocations. Gives a function that reads the count."""
    library, count = folder / "count.so", folder / "count"
    source = Path(__file__).with_name("count_allocations.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    count.write_bytes(bytes(8))
    monkeypatch.setenv("ALLOCATION_COUNT", str(count))
    monkeypatch.setenv("LD_PRELOAD", str(library))
    return lambda: int.from_bytes(count.read_bytes(), "little")


@pytest.mark.parametrize(
    "generator", [["--poll", "--no-indirect"], ["-q", 1]], ids=["busy", "light"]
)
@pytest.mark.parametrize("kind", ["null", "malloc", "aio", "uring", "remote", "promised"])
def test_io_allocates_nothing(kind, generator, allocations, folder, perf, monkeypatch):
    with ExitStack() as stack, running_target(folder) as target:
        monkeypatch.delenv("LD_PRELOAD")
        call = target.client.call
        base = "base"
        if kind == "remote":
            far = stack.enter_context(Far(folder / "far"))
            # Reconnecting allocates, and a busy host could bring it about.
            call("bdev_nvme_set_options", keep_alive_timeout_ms=30_000)
            (base,) = attach(target.client, far.ports[0], hdgst=True, ddgst=True)
        elif kind in ("aio", "uring"):
            with (folder / "disk").open("wb") as file:
                file.truncate(8 << 20)
            call(f"bdev_{kind}_create", name="base", filename=str(folder / "disk"))
        else:
            method = "bdev_malloc_create" if kind == "malloc" else "bdev_null_create"
            call(method, name="base", num_blocks=2048, block_size=4096)
        first, second = call("bdev_split_create", base_bdev=base, split_count=2)
        if kind == "promised":
            call("penstock_qos_set", name=first, p99_us=1000)
        call("vhost_create_blk_controller", ctrlr="b", dev_name=first)
        call("vhost_create_scsi_controller", ctrlr="s")
        call("vhost_scsi_controller_add_target", ctrlr="s", scsi_target_num=0, bdev_name=second)

        def writes():
            stats = call("bdev_get_iostat", names=[first, second])["bdevs"]
            return min(bdev["num_write_ops"] for bdev in stats)

        at_start = allocations()
        sockets = ["--blk", target.socket_dir / "b", "--scsi", target.socket_dir / "s"]
        perf.start("-w", "randrw", "-t", 120, *generator, *sockets)
        wait_until(lambda: writes() > 100)
        connected, goal = allocations(), writes() + REQUESTS // 2
        wait_until(lambda: writes() > goal)

        assert connected > at_start, "connecting allocates, so the counter must have moved"
        assert allocations() == connected


def test_io_over_nvme_tcp_allocates_nothing(allocations, folder, perf_nvme, monkeypatch):
    nqn = "nqn.2025-01.org.example:disk"
    with running_target(folder) as target:
        monkeypatch.delenv("LD_PRELOAD")
        call = target.client.call
        call("bdev_malloc_create", name="disk", num_blocks=2048, block_size=4096)
        call("nvmf_create_transport", trtype="tcp")
        call("nvmf_create_subsystem", nqn=nqn, allow_any_host=True)
        call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": "disk"})
        address = {"trtype": "tcp", "traddr": "127.0.0.1", "trsvcid": "0"}
        call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address)
        port = call("nvmf_subsystem_get_listeners", nqn=nqn)[0]["address"]["trsvcid"]

        def writes():
            return call("bdev_get_iostat")["bdevs"][0]["num_write_ops"]

        at_start, where = allocations(), f"trtype:tcp traddr:127.0.0.1 trsvcid:{port} subnqn:{nqn}"
        perf_nvme.start("-w", "randrw", "-t", 120, "-r", where)
        wait_until(lambda: writes() > 100)
        connected, goal = allocations(), writes() + REQUESTS // 2
        wait_until(lambda: writes() > goal)

        assert connected > at_start, "connecting allocates, so the counter must have moved"
        assert allocations() == connected
