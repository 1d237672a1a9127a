"""`disk share` and `fleet migrate` between two hosts."""

import json
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from penstock.errors import PenstockError
from penstock.fleets import lifecycle
from penstock.host.endpoints import Endpoint
from penstock.storage import disks, pools, qos
from penstock.target import Target
from penstock.util import processes
from penstock.util.units import MIB
from penstock.vm.fleet_state import FleetState

from ..framework.waiting import wait_until
from ..guests.lab import backported_qemu
from .lan import configuration

# fio tells a block from an older version of itself only if it runs by loops, not by time.
VERIFY = """
(fio --name=v --filename="$1" --ioengine=libaio --direct=1 --thread --rw=randwrite --bs=8k \
  --iodepth=4 --size=512k --loops=10000000 --verify=crc32c --verify_fatal=1 --verify_backlog=16 \
  --verify_state_save=0 --output-format=json --output=/run/fio.json & echo $! >/run/fio.pid
 wait $! || true; : >/run/fio.ended) >/dev/null 2>&1 &
"""


def iops_limit(target, name):
    return qos.of_disks(target, [disks.find(target, name)])[0]["iops"]


@pytest.mark.parametrize(
    ("text", "address", "port"),
    [("192.0.2.1", "192.0.2.1", 4420), ("[::1]:9", "::1", 9), ("2001:db8::1", "2001:db8::1", 4420)],
)
def test_address_takes_a_port(text, address, port):
    assert Endpoint.parse(text) == Endpoint("tcp", address, port)


@pytest.mark.parametrize("text", ["0.0.0.0", "::", "node1", "192.0.2.1:70000", ""])
def test_address_that_names_no_interface_is_refused(text):
    with pytest.raises(PenstockError, match="--address"):
        Endpoint.parse(text)


def test_volume_is_shared_with_the_named_host_alone_and_comes_back(lan):
    a, b = lan.a, lan.b
    here, there = a.start_target(), b.start_target()
    a.penstock("pool", "create", "tank", "--path", a.folder / "pool.raw", "--size", "64M")
    disk = disks.create_in_pool(here, "data", "tank", 8 * MIB, serial="mine")
    qos.set_disk(here, disk, {"iops": 5000})
    before = configuration(here), configuration(there)
    share = ["disk", "share", "data", "--address", a.address, "--to", "b"]

    disks.create(there, "data", backend="null", size_bytes=MIB)
    assert "b: its disk data is not namespace 1 of" in a.penstock(*share, status=1)
    disks.delete(there, "data")
    assert (configuration(here), configuration(there)) == before

    a.penstock(*share)

    copy = disks.find(there, "data")
    assert (copy.serial, copy.size_bytes) == ("mine", 8 * MIB)
    assert iops_limit(here, "data") == iops_limit(there, "data") == 5000
    perf = processes.find_own_program("penstock-perf")
    processes.run(str(perf), "vhost", "--blk", copy.socket, "-w", "verify", "-t", "1", "-q", "4")
    wait_until(lambda: not disks.find(there, "data").connected, "the disk's release")
    assert pools.list_volumes(here, "tank")[0].clusters > 0
    [subsystem] = configuration(here)[2]
    with pytest.raises(PenstockError):
        there.call(
            "bdev_nvme_attach_controller",
            name="stranger",
            subnqn=subsystem["nqn"],
            hostnqn="nqn.2014-08.org.example:stranger",
            **Endpoint.parse(a.address).parameters,
        )
    assert "name each such host with --from" in a.penstock("disk", "unshare", "data", status=1)
    away = {"nqn": subsystem["nqn"], "host": "nqn.2014-08.org.example:away"}
    here.call("nvmf_subsystem_add_host", **away)
    assert away["host"] in a.penstock("disk", "unshare", "data", "--from", "b", status=1)
    here.call("nvmf_subsystem_remove_host", **away)

    a.penstock("disk", "unshare", "data", "--from", "b")

    assert (configuration(here), configuration(there)) == before


@pytest.mark.slow
def test_unshare_does_not_cut_off_another_user_on_a_host_that_it_names(lan):
    a = lan.a
    here, there = a.start_target(), lan.b.start_target()
    disks.create(here, "data", backend="malloc", size_bytes=MIB)
    a.penstock("disk", "share", "data", "--address", a.address, "--to", "b")
    [subsystem] = configuration(here)[2]
    where = Endpoint.parse(a.address).parameters
    lan.b.penstock("limit", "set", "disk", "data", "--iops", "700")
    neighbour = lan.desk.start_target()

    # Another program on a host has that host's NQN too.
    for host in (there, here):
        nqn = host.call("penstock_nvme_get_host_nqn")
        place = {"subnqn": subsystem["nqn"], "hostnqn": nqn, **where}
        neighbour.call("bdev_nvme_attach_controller", name="own", **place)

        said = a.penstock("disk", "unshare", "data", "--from", "b", status=1)

        assert "is still connected" in said and configuration(here)[2] == [subsystem]
        assert "data" in there.controllers() and iops_limit(there, "data") == 700
        neighbour.call("bdev_nvme_detach_controller", name="own")

    a.penstock("disk", "unshare", "data", "--from", "b")
    assert not configuration(here)[2]


@contextmanager
def guest_on(host, name):
    state = FleetState.model_validate_json((host.state / "lab/fleet.json").read_bytes())
    fleet = lifecycle.attach(state)
    with closing(fleet.connection):
        [guest] = [each for each in fleet.guests if each.name == name]
        wait_until(guest.is_up, "the guest agent")
        yield guest


@pytest.fixture
def emulator():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        yield backported_qemu(Path(name))


@pytest.mark.slow
def test_guest_under_verifying_fio_migrates_on_a_shared_volume(emulator, lan):
    desk, a, b = lan.desk, lan.a, lan.b
    small = ["--memory=192M", "--disk-size=16M", "--setup=agent", "--memory-backing=memfd"]
    small.append(f"--emulator={emulator}")
    desk.penstock("fleet", "up", "lab", "-n2", "--stack=blk/lvol", "--host=a", "--host=b", *small)

    def whereabouts():
        shares = json.loads(desk.penstock("fleet", "list", "--json"))
        return {each["host"]: each["status"] for each in shares}

    state = FleetState.model_validate_json((a.state / "lab/fleet.json").read_bytes())
    here, there, name = (
        Target(state.rpc_socket),
        Target(b.state / "lab/rpc.sock"),
        state.members[0].disk,
    )
    env = {"PENSTOCK_RPC_SOCKET": str(state.rpc_socket), "LIBVIRT_DEFAULT_URI": state.uri}
    migrate = ["fleet", "migrate", "lab-0", "--max-downtime=2s"]

    def goes_on(target):
        def writes():
            bdev = disks.find(target, name).bdev
            return target.call("bdev_get_iostat", name=bdev)["bdevs"][0]["num_write_ops"]

        before = writes()
        wait_until(lambda: writes() > before + 200, "more writes")

    assert f"run `penstock disk share {name}`" in a.penstock(*migrate, "b", status=1)
    a.penstock("disk", "detach", name, "lab-0", env=env)
    wait_until(lambda: not disks.find(here, name).connected, "the disk's release")
    a.penstock("disk", "share", name, "--address", a.address, "--to", "b", env=env)
    a.penstock("disk", "attach", name, "lab-0", env=env)
    qos.set_disk(here, disks.find(here, name), {"iops": 300})
    with guest_on(a, "lab-0") as guest:
        guest.shell(VERIFY, guest.find_disk(name).path)
    goes_on(here)

    before = configuration(there)
    assert "stays here" in a.penstock(*migrate, "b", "--timeout=0", status=1)
    assert configuration(there) == before and not (b.state / "lab/lab-0").exists()
    goes_on(here)

    a.penstock(*migrate, "b")

    goes_on(there)
    assert iops_limit(there, name) == 300 and not disks.find(here, name).connected
    assert whereabouts() == {"a": {}, "b": {"lab-0": "running", "lab-1": "running"}}

    b.penstock(*migrate, "a", "--address", a.address)

    goes_on(here)
    assert name not in there.controllers() and not there.call("bdev_nvme_get_controllers")
    with guest_on(a, "lab-0") as guest:
        guest.shell('test ! -e /run/fio.ended; kill "$(cat /run/fio.pid)"')
        output = guest.shell("until [ -e /run/fio.ended ]; do sleep 0.2; done; cat /run/fio.json")
        assert "I/O error" not in guest.run("dmesg")
    [job] = json.loads(output[output.index("{") :])["jobs"]
    assert job["error"] == 0 and job["read"]["total_ios"] > 600
    desk.penstock("fleet", "down", "lab")
    wait_until(lambda: not a.leftovers() + b.leftovers() + desk.leftovers(), "clean hosts")
