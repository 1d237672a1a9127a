"""The initiator against SPDK's nvmf_tgt."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from penstock.target import Target
from penstock.util import processes

from ..framework.mock_guest.memory import MIB
from ..framework.remotes import (
    NQN,
    address,
    attach,
    check_every_size,
    controller,
    current_port,
    reserve_port,
)
from ..framework.rig import make_file, noise, run
from ..framework.waiting import wait_until

pytestmark = pytest.mark.spdk


@contextmanager
def nvmf_tgt(folder, file, ports):
    assert os.environ.get("SPDK_DIR"), "name a built SPDK tree with SPDK_DIR="
    rpc_socket, core = folder / "spdk.sock", max(os.sched_getaffinity(0))
    command = [Path(os.environ["SPDK_DIR"]) / "build/bin/nvmf_tgt", "-r", rpc_socket]
    command += ["-m", f"[{core}]", "--no-huge", "-s", "512", "--no-pci", "--disable-cpumask-locks"]
    process = processes.start_server(command, folder / "spdk.log", rpc_socket)
    try:
        call = Target(rpc_socket).call
        call("framework_wait_init")
        call("bdev_aio_create", name="disk", filename=str(file), block_size=512)
        call("nvmf_create_transport", trtype="tcp")
        call("nvmf_create_subsystem", nqn=NQN, allow_any_host=True)
        namespace = {"bdev_name": "disk", "uuid": "6d1f5a0e-3b0c-4f5e-9a57-1c2d3e4f5a6b"}
        call("nvmf_subsystem_add_ns", nqn=NQN, namespace=namespace)
        for port in ports:
            call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=address(port))
        yield call
    finally:
        process.kill()
        process.wait()


def test_verified_io_fails_over_grows_and_survives_a_restart(rig, folder):
    file = make_file(folder / "disk.img")
    with reserve_port() as first, reserve_port() as second:
        ports = [holder.getsockname()[1] for holder in (first, second)]
        with nvmf_tgt(folder, file, ports) as spdk:
            for digests in (0, 1):
                drive = f"trtype:tcp traddr:127.0.0.1 trsvcid:{ports[0]} subnqn:{NQN}"
                drive += f" hdgst:{digests} ddgst:{digests}"
                for size in (4096, 256 << 10):
                    load = ["-w", "verify", "-o", size, "-q", 16, "-t", 0.5, "--force"]
                    perf = processes.find_own_program("penstock-perf")
                    run(perf, "nvme", "--no-huge", "-r", drive, *load)
            guest = rig.guest("blk", *attach(rig, ports[0], hdgst=True, ddgst=True))
            check_every_size(guest)
            attach(rig, ports[1])
            guest.write(0, data := noise(8192))

            spdk("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=address(ports[0]))
            wait_until(lambda: current_port(rig) == ports[1])
            check_every_size(guest)
            guest.write(0, data)

            os.truncate(file, 12 * MIB)
            spdk("bdev_aio_rescan", name="disk")
            wait_until(lambda: guest.geometry()[0] == 12 * MIB)
        wait_until(lambda: controller(rig)["state"] == "resetting")
        read = guest.begin_read(0, len(data))
        with nvmf_tgt(folder, file, ports):
            assert read.result() == data == file.read_bytes()[: len(data)]
            check_every_size(guest)
