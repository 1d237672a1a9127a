"""The records that the release dd5b2cc leaves in the state folder are still understood."""

import json
import os
from dataclasses import asdict

from penstock.fleets import lifecycle
from penstock.host import cgroups
from penstock.multihost import distributed_fleets
from penstock.multihost.migrate import source
from penstock.util.daemons import Daemon
from penstock.vm import fleet_state, hypervisor

ENDED = {"pid": os.getpid(), "started": "an earlier boot+1"}
MIGRATION = {
    "ticket": {
        "name": "db",
        "uuid": "5d1c3f0e-7a52-4f0b-9d5e-0c6f6a1f2b3c",
        "fleet": None,
        "new_disks": {"data": "the RBD image rbd/data"},
        "new_groups": ["gold"],
        "old_connections": ["ceph"],
    },
    "host": "root@node2",
    "uri": "qemu:///system",
    "rpc_socket": "/run/penstock/rpc.sock",
    "leaving": {"data": "the RBD image rbd/data"},
    "staying": ["logs"],
    "host_nqn": "nqn.2014-08.org.example:node2",
    "admitted": {"logs": "nqn.2014-08.org.example:logs"},
    "far_uri": "qemu:///system",
    "was_running": True,
    "has_left": True,
    "outcome": "arrived",
}


def write_fleet(state_dir, name, owner):
    (folder := state_dir / name).mkdir()
    member = {"name": f"{name}-0", "stack": "blk/lvol", "disk": "vm0-01234567", "cpus": [1]}
    record = {
        "name": name,
        "id": "0123456789abcdef0123456789abcdef",
        "folder": str(folder),
        "uri": hypervisor.private_uri(folder),
        "rpc_socket": str(folder / "rpc.sock"),
        "accel": "tcg",
        "hugepages": False,
        "target_cores": [0],
        "members": [member | {"fio_port": 40000, "boot_disk": None, "given_serial": None}],
        "owner": owner,
        **dict.fromkeys(("libvirtd", "penstockd", "split_bdev", "pool", "image_bdev", "baseline")),
        "workers": [],
        "slices": {},
        "made_lio_fabric": False,
    }
    (folder / "fleet.json").write_text(json.dumps(record))


def test_only_the_fleet_of_a_killed_command_is_swept(state_dir):
    for name, owner in {"up": None, "busy": asdict(Daemon.current()), "left": ENDED}.items():
        write_fleet(state_dir, name, owner)

    lifecycle.sweep()

    assert list(fleet_state.load_all()) == ["busy", "up"]
    assert fleet_state.load("up").members[0].disk == "vm0-01234567"


def test_interrupted_migration_loads_and_keeps_its_values(state_dir):
    (file := state_dir / "departure@db.json").write_text(json.dumps(MIGRATION))

    record = source.load("db")
    file.unlink()
    record.save()

    ticket = MIGRATION["ticket"] | {"old_disks": {}, "socket_folder": None}
    del ticket["old_connections"]  # The target now closes the storage of a disk that is deleted.
    assert json.loads(file.read_text()) == MIGRATION | {"ticket": ticket}


def test_fleet_on_several_hosts_is_taken_down(state_dir):
    (state_dir / "hosts@lab.json").write_text('{"hosts":["local"]}')
    write_fleet(state_dir, "lab", None)
    assert distributed_fleets.names() == ["lab"]

    distributed_fleets.down("lab")

    assert (distributed_fleets.names(), fleet_state.load_all()) == ([], {})


def test_only_the_cpu_limit_whose_process_has_ended_is_swept(state_dir):
    for name, process in {"test-busy": asdict(Daemon.current()), "test-left": ENDED}.items():
        record = {"origins": [{"process": process, "groups": {}, "affinity": {}}], "has_cpus": True}
        (state_dir / f"cgroup@{name}.json").write_text(json.dumps(record))

    cgroups.sweep()

    assert cgroups.names() == ["test-busy"]
