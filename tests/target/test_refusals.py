"""A bad flag, configuration or call gets one clear message and changes nothing."""

import os
from errno import EBUSY, EEXIST, EINVAL, ENODEV, ENOENT, ENOMEM

import pytest

from penstock.errors import PenstockError
from penstock.target import RpcError
from penstock.util import processes

from ..framework.rig import round_trips, run, sockets_in, write_config

SIZE = {"num_blocks": 2048, "block_size": 512}
RAM = ("bdev_malloc_create", {"name": "ram", **SIZE})
CONTROLLER = ("vhost_create_blk_controller", {"ctrlr": "blk.0", "dev_name": "ram"})


def refusal(folder, *flags):
    """What a daemon that must not start says, apart from its log and the hint to use --help."""
    flags = [*flags] if "-r" in flags else ["-r", "rpc.sock", *flags]
    flags += [] if "-s" in flags else ["--no-huge"]
    before = set(folder.rglob("*"))
    done = run(processes.find_own_program("penstockd"), *flags, check=False, cwd=folder)
    assert done.returncode in (1, 2)
    assert set(folder.rglob("*")) == before
    lines = done.stderr.splitlines()
    (message,) = [line for line in lines if line.startswith(("penstockd: ", "error: "))]
    return message


BAD_FLAGS = {
    "unknown flag": (["--turbo"], "--turbo"),
    "empty mask": (["-m", "0x0"], "0x3"),
    "mask in words": (["-m", "all"], '"all"'),
    "absent core": (["-m", "[1023]"], "core 1023"),
    "size in words": (["-s", "lots"], "512M"),
    "too few hugepages": (["-s", "99999G"], "hugepages"),
    "socket path too long": (["-r", "x" * 108], "too long"),
    "no folder for RPC": (["-r", "absent/rpc.sock"], "absent"),
    "no folder for sockets": (["-S", "absent"], "absent"),
    "missing configuration": (["-c", "absent.json"], "absent.json"),
}


@pytest.mark.parametrize("case", BAD_FLAGS)
def test_bad_flag_is_named(folder, case):
    flags, words = BAD_FLAGS[case]
    assert words in refusal(folder, *flags)


def test_file_in_the_sockets_place_is_kept(folder):
    (folder / "rpc.sock").write_text("notes")
    assert "not a socket" in refusal(folder)
    assert (folder / "rpc.sock").read_text() == "notes"


def test_second_daemon_leaves_the_first_ones_sockets_alone(rig):
    guest = rig.guest()
    assert "another process is listening" in refusal(rig.folder)
    flags = ["-r", "other.sock", "-S", guest.path.parent, "-c", rig.save_config()]
    assert "another process is listening" in refusal(rig.folder, *flags)
    assert round_trips(guest)
    assert rig.status(guest)["last_error"] is None


BAD_TEXTS = {
    "empty": ("", "line 1"),
    "malformed": ('{"subsystems": [\n{"subsystem": "bdev",}]}', "line 2"),
    "unknown key": ('{"subsystems": [], "subsytems": []}', "subsytems"),
    "INI of old SPDK": ("[Malloc]\nNumberOfLuns 1\n", "save_config"),
}


@pytest.mark.parametrize("case", BAD_TEXTS)
def test_unreadable_configuration_is_located(folder, case):
    text, words = BAD_TEXTS[case]
    (folder / "config.json").write_text(text)
    message = refusal(folder, "-c", "config.json")
    assert "config.json" in message and words in message


BAD_LAST_CALLS = {
    "unknown method": ("bdev_raid_create", {}, "bdev_raid_create"),
    "unknown key": ("bdev_null_create", {"name": "x", "blocks": 1, **SIZE}, "blocks"),
    "missing file": ("bdev_aio_create", {"name": "x", "filename": "absent.img"}, "absent.img"),
    "name in use": (*RAM, '"ram" already names'),
    "misspelt base": ("bdev_split_create", {"base_bdev": "rom", "split_count": 2}, '"rom"'),
    "socket path too long": ("vhost_create_scsi_controller", {"ctrlr": "x" * 108}, "too long"),
    "option that adds devices": ("bdev_nvme_set_hotplug", {"enable": True}, "enable"),
}


@pytest.mark.parametrize("case", BAD_LAST_CALLS)
def test_bad_call_in_a_configuration_is_located_and_undoes_the_rest(folder, case):
    method, params, words = BAD_LAST_CALLS[case]
    message = refusal(
        folder, "-c", write_config(folder / "c.json", RAM, CONTROLLER, (method, params))
    )
    assert "call 3" in message and words in message


def test_bad_configuration_behind_wait_for_rpc_leaves_nothing_half_made(start, folder):
    config = write_config(folder / "config.json", RAM, CONTROLLER, RAM)
    rig = start(config=config, extra_args=["--wait-for-rpc"])
    with pytest.raises(PenstockError):
        rig.call("framework_start_init")
    assert rig.await_exit() == 1
    assert '"ram" already names' in rig.log()
    assert sockets_in(folder) == []


@pytest.fixture(scope="module")
def furnished(shared_rig):
    """A daemon with something of each kind to collide with."""
    rig = shared_rig
    for method, params in (RAM, CONTROLLER):
        rig.client.request(method, params)
    for name in ("free", "whole", "takenp1", "taken"):
        rig.call("bdev_null_create", name=name, **SIZE)
    rig.call("bdev_aio_create", name="file", filename=rig.file("used"))
    rig.call("bdev_split_create", base_bdev="whole", split_count=2)
    rig.call("vhost_create_scsi_controller", ctrlr="scsi.0")
    rig.add_target("scsi.0", 0, "wholep1")
    rig.file("empty", 0)
    os.mkfifo(rig.folder / "fifo.img")
    return rig


def in_memory(**params):
    return "bdev_malloc_create", {"name": "new", **SIZE, **params}


def on_file(name):
    return "bdev_uring_create", {"name": "new", "filename": f"{name}.img"}


def split(base, count=2, **params):
    return "bdev_split_create", {"base_bdev": base, "split_count": count, **params}


def blk(**params):
    return "vhost_create_blk_controller", {"ctrlr": "new", "dev_name": "free", **params}


def target(**params):
    defaults = {"ctrlr": "scsi.0", "scsi_target_num": 1, "bdev_name": "free"}
    return "vhost_scsi_controller_add_target", defaults | params


INVALID = -32602
BAD_CALLS = {
    "unknown method": ("bdev_make", {}, -32601, "bdev_make"),
    "unknown key": (*in_memory(colour="red"), INVALID, "colour"),
    "missing key": ("bdev_null_create", {"block_size": 512}, INVALID, "num_blocks"),
    "wrong type": (*in_memory(num_blocks="many"), INVALID, "num_blocks"),
    "bad uuid": (*in_memory(uuid="1234"), INVALID, "uuid"),
    "name in use": (*in_memory(name="file"), -EEXIST, '"file" already names'),
    "empty name": (*in_memory(name=""), -EINVAL, "cannot name"),
    "odd block size": (*in_memory(block_size=520), -EINVAL, "520"),
    "no blocks": (*in_memory(num_blocks=0), -EINVAL, "0 blocks"),
    "size overflows": (*in_memory(num_blocks=2**63), -EINVAL, "not a usable size"),
    "more than the memory": (*in_memory(num_blocks=2**50), -ENOMEM, "memory"),
    "protection information": (*in_memory(md_size=8), INVALID, "md_size"),
    "missing file": (*on_file("absent"), -ENOENT, "absent.img"),
    "empty file": (*on_file("empty"), -EINVAL, "0 bytes"),
    "file in use": (*on_file("used"), -EBUSY, "in use"),
    "FIFO": (*on_file("fifo"), -EINVAL, "not a file or a block device"),
    "absent bdev": ("bdev_get_bdevs", {"name": "absent"}, -ENODEV, '"absent"'),
    "delete of another kind": ("bdev_aio_delete", {"name": "free"}, -ENODEV, "another kind"),
    "delete of a split's base": ("bdev_null_delete", {"name": "whole"}, -EBUSY, "claimed"),
    "delete of a served split": ("bdev_split_delete", {"base_bdev": "whole"}, INVALID, "scsi.0"),
    "split in none": (*split("free", 0), INVALID, "split_count"),
    "part beyond the base": (*split("free", split_size_mb=2), INVALID, "too few"),
    "part's name in use": (*split("taken"), INVALID, '"takenp1" already names'),
    "controller in use": (*blk(ctrlr="scsi.0"), INVALID, '"scsi.0" already names'),
    "controller is a path": (*blk(ctrlr="../new"), INVALID, "plain file name"),
    "socket path too long": (*blk(ctrlr="x" * 100), INVALID, "too long"),
    "controller without a bdev": (*blk(dev_name="absent"), INVALID, '"absent"'),
    "core without a reactor": (*blk(cpumask="[1023]"), INVALID, "no reactor"),
    "serial too long": (*blk(serial="x" * 21), INVALID, "1 to 20"),
    "packed ring in words": (*blk(packed_ring="yes"), INVALID, "boolean"),
    "target in use": (*target(scsi_target_num=0), INVALID, "already has target 0"),
    "target too high": (*target(scsi_target_num=8), INVALID, "below 8"),
    "target on blk": (*target(ctrlr="blk.0"), INVALID, "only a scsi one"),
    "absent controller": ("vhost_delete_controller", {"ctrlr": "absent"}, INVALID, '"absent"'),
    "mode in decimal": (
        "penstock_vhost_set_socket_access",
        {"ctrlr": "blk.0", "mode": 660},
        INVALID,
        "octal",
    ),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call_gets_one_line_and_changes_nothing(furnished, case):
    rig, (method, params, code, words) = furnished, BAD_CALLS[case]
    if "filename" in params:
        params = params | {"filename": rig.folder / params["filename"]}

    def everything():
        return rig.config(), rig.client.bdevs(), sorted(rig.folder.rglob("*"))

    before = everything()
    with pytest.raises(RpcError) as refused:
        rig.client.request(method, params)
    assert words in refused.value.message and "\n" not in refused.value.message
    assert refused.value.code == code
    assert everything() == before
