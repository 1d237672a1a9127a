"""`penstock disk share`, as a host that connects by itself finds the disk."""

import pytest

from ..framework import commands
from ..framework.exports import HOST, fails_with
from ..framework.mock_host import DATASET_MANAGEMENT, WRITE_ZEROES, Host, blocks
from ..framework.rig import noise

WRITE_PROTECTED = 0x20


def penstock(rig, *words):
    env = {"PENSTOCK_STATE_DIR": str(rig.folder / "cli")}
    done = commands.run(*words, "--rpc-socket", rig.client.rpc_socket, cwd=rig.folder, env=env)
    assert done.returncode == 0, done.stderr


def share(rig):
    penstock(rig, "disk", "share", "data", "--address", "127.0.0.1:0", "--allow", HOST)
    [subsystem] = [each for each in rig.call("nvmf_get_subsystems") if each.get("namespaces")]
    port = int(subsystem["listen_addresses"][0]["trsvcid"])
    return rig.enter_context(Host(port, subsystem["nqn"], HOST))


@pytest.mark.parametrize("storage", ["path", "bdev"])
def test_host_that_is_allowed_cannot_change_a_read_only_disk(rig, storage):
    file, data = rig.file("data.raw"), noise(4096)
    with file.open("r+b") as opened:
        opened.write(data)
    before = file.read_bytes()
    if storage == "bdev":  # It is writable, and only the disk is not.
        rig.call("bdev_aio_create", name="raw", filename=str(file), block_size=512)
    place = file if storage == "path" else "raw"
    penstock(rig, "disk", "create", "data", f"--{storage}", place, "--readonly")
    host = share(rig)
    queue = host.queue()
    one_range = bytes(4) + (8).to_bytes(4, "little") + bytes(8)

    with fails_with(WRITE_PROTECTED):
        queue.write(0, noise(4096))
    with fails_with(WRITE_PROTECTED):
        queue.execute(WRITE_ZEROES, 1, blocks(0, 4096))
    with fails_with(WRITE_PROTECTED):
        queue.execute(DATASET_MANAGEMENT, 1, (0, 4), data=one_range)

    assert queue.read(0, 4096) == data and file.read_bytes() == before


def test_host_that_is_allowed_writes_to_any_other_disk(rig):
    file, data = rig.file("data.raw"), noise(4096)
    penstock(rig, "disk", "create", "data", "--path", file)

    share(rig).queue().write(0, data)

    assert file.read_bytes()[:4096] == data
