"""SPDK's stock client, its saved configurations and its old method names work unchanged."""

import json
import os
from pathlib import Path
from string import Template

import pytest

from ..framework.rig import make_file, round_trips, script, spdk_rpc

WAYS_TO_LOAD = ["--json", "load_config", "load_config-before-init", "--json-after-init"]


def load(start, config, way):
    rig = start(
        config=config if way.startswith("--json") else None,
        extra_args=["--wait-for-rpc"] if way.endswith("init") else [],
    )
    if way.startswith("load_config"):
        spdk_rpc(rig, "load_config", input=config.read_text())
    elif way.endswith("init"):
        rig.call("framework_start_init")
    return rig


def listing(rig):
    return [json.loads(spdk_rpc(rig, name)) for name in ("bdev_get_bdevs", "vhost_get_controllers")]


@pytest.mark.parametrize("way", WAYS_TO_LOAD[:2])
def test_stock_client_creates_lists_saves_reloads_and_deletes(start, folder, way):
    rig = start()
    script(
        rig,
        [
            "bdev_null_create Void 16 4096",
            "bdev_malloc_create -b Ram 4 512",
            f"bdev_aio_create {rig.file('sata')} Sata 512",
            f"bdev_uring_create {rig.file('flash')} Flash 4096",
            "bdev_split_create Sata 2",
            "bdev_delay_create -b Ram -d Slow -r 10 -t 20 -w 10 -n 20",
            "vhost_create_blk_controller blk.0 Satap0",
            "vhost_create_blk_controller -r blk.1 Void",
            "vhost_create_scsi_controller scsi.0",
            "vhost_scsi_controller_add_target scsi.0 0 Flash",
            "vhost_scsi_controller_add_target scsi.0 3 Slow",
        ],
    )
    bdevs, controllers = before = listing(rig)
    assert {bdev["name"]: (bdev["block_size"], bdev["num_blocks"]) for bdev in bdevs} == {
        "Void": (4096, 4096),
        "Ram": (512, 8192),
        "Sata": (512, 16384),
        "Flash": (4096, 2048),
        "Satap0": (512, 8192),
        "Satap1": (512, 8192),
        "Slow": (512, 8192),
    }
    assert [entry["ctrlr"] for entry in controllers] == ["blk.0", "blk.1", "scsi.0"]
    saved = folder / "saved.json"
    saved.write_text(spdk_rpc(rig, "save_config"))
    assert rig.stop() == 0

    rig = load(start, saved, way)
    assert listing(rig) == before
    for controller in ("blk.0", "scsi.0"):
        guest = rig.connect(controller)
        assert round_trips(guest)
        guest.close()
    assert json.loads(spdk_rpc(rig, "bdev_get_iostat"))["bdevs"][2]["num_write_ops"] == 1

    script(
        rig,
        [
            "vhost_scsi_controller_remove_target scsi.0 3",
            *(f"vhost_delete_controller {entry['ctrlr']}" for entry in controllers),
            "bdev_delay_delete Slow",
            "bdev_split_delete Sata",
            "bdev_null_delete Void",
            "bdev_malloc_delete Ram",
            "bdev_aio_delete Sata",
            "bdev_uring_delete Flash",
        ],
    )
    assert (rig.client.bdevs(), rig.client.controllers()) == ({}, {})
    assert list(rig.running.socket_dir.iterdir()) == []


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_configuration_in_spdks_shape_and_order_loads(start, folder, way):
    """SPDK writes its tuning calls first, and a split before the bdev that it splits."""
    template = Template(Path(__file__).with_name("spdk-config.json").read_text())
    config, cpumask = folder / "config.json", f"{1 << min(os.sched_getaffinity(0)):x}"
    config.write_text(template.substitute(folder=folder, cpumask=cpumask))
    for name in ("sata", "flash"):
        make_file(folder / f"{name}.img")

    rig = load(start, config, way)
    assert set(rig.client.bdevs()) == {"Void", "Ram", "Slow", "Sata", "Satap0", "Satap1", "Flash"}
    assert round_trips(rig.connect("blk.0"))
    assert rig.connect("blk.1").is_read_only()
    guest = rig.connect("scsi.0")
    assert round_trips(guest) and round_trips(guest, target=3)
    assert "iobuf_set_options" in rig.log()


def test_names_of_spdk_19_build_and_remove_a_set_up(rig):
    size = {"num_blocks": 2048, "block_size": 512}
    assert rig.call("construct_malloc_bdev", **size) == "Malloc0"
    rig.call("construct_null_bdev", name="Void", **size)
    rig.call("construct_aio_bdev", name="Sata", filename=rig.file("sata"))
    rig.call("construct_split_vbdev", base_bdev="Sata", split_count=2)
    rig.call("construct_vhost_blk_controller", ctrlr="blk.0", dev_name="Satap0")
    rig.call("construct_vhost_scsi_controller", ctrlr="scsi.0")
    rig.call("add_vhost_scsi_lun", ctrlr="scsi.0", scsi_target_num=0, bdev_name="Satap1")
    assert len(rig.call("get_bdevs")) == len(rig.call("get_bdevs_iostat")["bdevs"]) == 5
    assert len(rig.call("get_vhost_controllers")) == 2

    rig.call("remove_vhost_scsi_target", ctrlr="scsi.0", scsi_target_num=0)
    for controller in ("blk.0", "scsi.0"):
        rig.call("remove_vhost_controller", ctrlr=controller)
    rig.call("destruct_split_vbdev", base_bdev="Sata")
    for bdev_kind, name in [("aio", "Sata"), ("null", "Void"), ("malloc", "Malloc0")]:
        rig.call(f"delete_{bdev_kind}_bdev", name=name)
    assert rig.call("get_bdevs") == rig.call("get_vhost_controllers") == []
    assert "get_bdevs" in rig.call("get_rpc_methods", include_aliases=True)
    assert "get_bdevs" not in rig.call("rpc_get_methods")
