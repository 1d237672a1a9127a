"""A host without Ceph's libraries. An empty file of their name hides any that are installed."""

import json
import socket

import pytest

from penstock.errors import PenstockError
from penstock.storage import disks
from penstock.target import RpcError
from penstock.util import processes

from ..framework.rig import round_trips, run, write_config

KEY = "AQD-not-to-be-shown=="
IMAGE = {"pool_name": "vms", "rbd_name": "vm1"}


@pytest.fixture
def options(folder, monkeypatch):
    """Hides the libraries. Should that fail, the monitor is a silent socket of ours."""
    (folder / "librbd.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    with socket.create_server(("127.0.0.1", 0)) as monitor:
        yield {"mon_host": f"127.0.0.1:{monitor.getsockname()[1]}", "key": KEY}


def test_daemon_is_not_linked_to_ceph():
    libraries = run("ldd", processes.find_own_program("penstockd")).stdout
    assert "libc.so" in libraries
    assert "librbd" not in libraries
    assert "librados" not in libraries


def test_calls_say_what_to_install_and_saved_ones_wait_with_their_key_hidden(
    options, start, folder
):
    calls = [
        ("bdev_rbd_register_cluster", {"name": "ceph", "config_param": options}),
        ("bdev_rbd_create", {"name": "vm1", "config": options, **IMAGE}),
    ]
    (folder / "state").mkdir()
    saved = write_config(folder / "state/config.json", *calls)
    rig = start(extra_args=["--state-dir", folder / "state"])

    for method, params in calls:
        with pytest.raises(RpcError, match=r"cannot load Ceph's libraries.*install librbd1"):
            rig.call(method, **params | {"name": "new"})
    assert round_trips(rig.guest())
    pending = rig.call("penstock_state_get_pending")
    assert ["install librbd1" in call["error"] for call in pending] == [True, True]
    assert KEY not in json.dumps(pending) + rig.log()
    assert saved.read_text().count(KEY) == 2


def test_daemon_without_a_network_says_so(options, start):
    with pytest.raises(RpcError, match="without --no-network"):
        start(extra_args=["--no-network"]).call("bdev_rbd_create", config=options, **IMAGE)


def test_malformed_parameters_are_refused_without_quoting_a_key(options, rig):
    for params, message in [
        ({"config": f"key={KEY}"}, "config must be an object"),
        ({"config": {"key": [KEY]}}, "config must be an object"),
        ({"config": options, "core_mask": "none"}, "not a set of cores"),
        ({"config": options, "penstock_timeout_ms": 0}, "penstock_timeout_ms"),
        ({"config": options, "cluster_name": "none"}, "bdev_rbd_register_cluster adds one"),
    ]:
        with pytest.raises(RpcError, match=message) as refusal:
            rig.call("bdev_rbd_create", **IMAGE, **params)
        assert KEY not in refusal.value.message
    for image in ("vm1", "vms/", "vms/vm1@snapshot", "vms/space/vm1"):
        with pytest.raises(PenstockError, match="is not POOL/IMAGE"):
            disks.create_on_rbd(rig.client, "vm1", image)
