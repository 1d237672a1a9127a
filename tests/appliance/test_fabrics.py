"""NVMe over Fabrics against Linux's host and target, over TCP and soft RoCE, all in one guest.

Both targets serve RAM disks, so what one end wrote is also checked on the disk itself.
"""

import itertools
import json
import struct
from dataclasses import dataclass

import pytest

from penstock.util import processes

from ..framework.waiting import wait_until
from .linux import ADDRESS, ENGINE
from .machine import DEADLINE_S, HERE, MIB, AgentError

pytestmark = pytest.mark.slow

DISK, DISK_MIB = "/dev/ram0", 16
HOST = "nqn.2026-01.example:host"
NVMET = "/sys/kernel/config/nvmet"
LOG = "/run/penstockd.log"
# Sizes on both sides of the limits on a capsule's data and on one command's.
JOB = (
    "fio --name=check --thread --rw=randwrite --bssplit=512/20:4k/30:8k/15:20k/20:128k/10:512k/5 "
    "--size=8M --verify=crc32c --verify_state_save=0 --output-format=json"
)
ON_DEVICE = "--ioengine=libaio --direct=1 --iodepth=48"
numbers = itertools.count(1)


@dataclass(frozen=True)
class Way:
    """A transport, and a subsystem and a port that no other test has."""

    transport: str
    has_digests: bool
    number: int

    @property
    def nqn(self):
        return f"nqn.2026-01.example:disk{self.number}"

    @property
    def port(self):
        return str(10000 + self.number)

    @property
    def address(self):
        return {"trtype": self.transport, "traddr": ADDRESS, "trsvcid": self.port}

    def flags(self, host=HOST):
        digests = " --hdr-digest --data-digest" if self.has_digests else ""
        return f"-t {self.transport} -a {ADDRESS} -s {self.port} -q {host}{digests}"


@pytest.fixture(params=["tcp", "tcp-digests", "rdma"])
def way(request):
    transport, _, digests = request.param.partition("-")
    return Way(transport, bool(digests), next(numbers))


over_both = pytest.mark.parametrize("way", ["tcp", "rdma"], indirect=True)
over_rdma = pytest.mark.parametrize("way", ["rdma"], indirect=True)


@pytest.fixture(scope="module")
def machine(linux):
    linux.sh(f"modprobe brd rd_nr=1 rd_size={DISK_MIB << 10}")
    linux.sh("cat /proc/sys/kernel/random/uuid >/etc/nvme/hostid")
    return linux


@pytest.fixture
def daemon(machine):
    """penstockd under its seccomp filter. It must last through the test, and end cleanly."""
    machine.sh(f"dd if=/dev/zero of={DISK} bs=1M count={DISK_MIB} oflag=direct")
    flags = "--no-huge --seccomp on --state-dir $(mktemp -d)"
    start = f"echo $$ >/run/pid; exec penstockd {flags} >{LOG} 2>&1"
    job = machine.call("start", "sh", start)
    wait_until(lambda: machine.call("is_done", job) or answers(machine), "penstockd", DEADLINE_S)
    yield machine
    machine.sh("nvme disconnect-all; kill $(cat /run/pid)")
    assert machine.call("finish", job)[0] == 0, machine.call("read", LOG)
    wait_until(lambda: machine.call("sh", "kill -0 $(cat /run/pid)")[0], "its end", DEADLINE_S)


def answers(machine):
    try:
        return machine.rpc("spdk_get_version")
    except AgentError:
        return False


def fio(machine, options):
    """Run the job, which fails on a wrong byte. Returns its results."""
    output = machine.sh(f"{JOB} {options}")
    (job,) = json.JSONDecoder().raw_decode(output[output.index("{") :])[0]["jobs"]
    assert job["error"] == 0 and job["read"]["io_bytes"] > 4 * MIB
    return job


def write_and_verify(machine, options):
    assert fio(machine, f"{options} --end_fsync=1")["write"]["io_bytes"] > 4 * MIB
    fio(machine, f"{ON_DEVICE} --filename={DISK} --verify_only")


def test_host_without_rdmas_drivers_is_told_so_and_still_has_tcp(daemon):
    way = Way("rdma", False, next(numbers))
    daemon.sh("mount -t tmpfs empty /etc/libibverbs.d")
    try:
        with pytest.raises(AgentError, match="install ibverbs-providers"):
            daemon.rpc("nvmf_create_transport", trtype="rdma")
        with pytest.raises(AgentError, match="install ibverbs-providers"):
            daemon.rpc("bdev_nvme_attach_controller", name="far", subnqn=way.nqn, **way.address)
        assert daemon.rpc("nvmf_create_transport", trtype="tcp")
    finally:
        daemon.sh("umount /etc/libibverbs.d")


class TestOurTarget:
    @pytest.fixture
    def host(self, daemon, way):
        daemon.rpc("bdev_uring_create", name="disk", filename=DISK)
        daemon.rpc("nvmf_create_transport", trtype=way.transport, penstock_stall_timeout_ms=10_000)
        daemon.rpc("nvmf_create_subsystem", nqn=way.nqn)
        daemon.rpc("nvmf_subsystem_add_ns", nqn=way.nqn, namespace={"bdev_name": "disk"})
        daemon.rpc("nvmf_subsystem_add_host", nqn=way.nqn, host=HOST)
        daemon.rpc("nvmf_subsystem_add_listener", nqn=way.nqn, listen_address=way.address)
        return LinuxHost(daemon, way)

    def test_linux_discovers_connects_and_passes_verifying_fio(self, host, way):
        (found,) = host.discover()
        assert found | way.address | {"subnqn": way.nqn} == found
        host.connect()
        write_and_verify(host.machine, f"{ON_DEVICE} --filename={host.disk()}")

    @over_both
    def test_linux_discards_and_zeroes(self, host):
        host.connect()
        disk, sh = host.disk(), host.machine.sh
        sh(f"dd if=/dev/urandom of={disk} bs=1M count=2 oflag=direct")
        sh(f"blkdiscard -f -o 1M -l 1M {disk} && blkdiscard -f -z -l 1M {disk}")
        assert host.machine.call("sh", f"cmp -n 1M {disk} /dev/zero") == [0, ""]

    @over_both
    def test_linux_reserves_the_namespace_and_our_initiator_preempts_it(self, host, way):
        machine = host.machine
        host.connect()
        disk = host.disk()
        machine.sh(f"nvme resv-register {disk} --nrkey=7 --cptpl=3")
        machine.sh(f"nvme resv-acquire {disk} --crkey=7 --rtype=1")
        report = json.loads(machine.sh(f"nvme resv-report {disk} --eds -o json"))
        assert (report["rtype"], report["regctl"], report["ptpls"]) == (1, 1, 1)
        names = {"name": "far", "subnqn": way.nqn, "hostnqn": HOST}
        machine.rpc("bdev_nvme_attach_controller", **names, **way.address)

        machine.rpc("penstock_bdev_break_writer_lock", name="farn1")

        assert json.loads(machine.sh(f"nvme resv-report {disk} --eds -o json"))["regctl"] == 0

    @over_both
    def test_linux_sees_a_namespace_come_and_go(self, host, way):
        host.connect()
        host.disk()
        rpc = host.machine.rpc
        rpc("bdev_malloc_create", name="more", num_blocks=256, block_size=4096)
        nsid = rpc("nvmf_subsystem_add_ns", nqn=way.nqn, namespace={"bdev_name": "more"})
        assert host.machine.sh(f"blockdev --getss --getsz {host.disk(nsid)}") == "4096\n2048\n"
        rpc("nvmf_subsystem_remove_ns", nqn=way.nqn, nsid=nsid)
        wait_until(lambda: list(host.disks()) == [1], "the namespace to go", DEADLINE_S)

    @over_both
    def test_host_that_is_not_allowed_is_refused_and_discovers_nothing(self, host, way):
        stranger = "nqn.2026-01.example:stranger"
        assert host.discover(stranger) == []
        status, _ = host.machine.call("sh", f"nvme connect {way.flags(stranger)} -n {way.nqn}")
        assert status != 0 and host.disks() == {}
        refusal = f"Connect for subsystem {way.nqn} is not allowed, hostnqn: {stranger}"
        assert refusal in host.machine.sh("dmesg | tail")
        host.connect()

    @over_both
    def test_fio_goes_on_through_a_lost_listener_and_an_upgrade(self, host, way):
        machine, listener = host.machine, {"nqn": way.nqn, "listen_address": way.address}
        host.connect("--reconnect-delay=1")
        stop = machine.sh("mktemp -u").strip()
        once = f"{JOB} {ON_DEVICE} --filename={host.disk()}"
        job = machine.call("start", "sh", f"until [ -e {stop} ]; do {once} || exit; done")
        host.wait_for_writes()
        machine.rpc("nvmf_subsystem_remove_listener", **listener)
        wait_until(lambda: host.state() != "live", "Linux to notice", DEADLINE_S)
        machine.rpc("nvmf_subsystem_add_listener", **listener)
        host.wait_for_writes()
        machine.sh(f"echo {machine.rpc('penstock_upgrade')['pid']} >/run/pid")
        host.wait_for_writes()
        machine.sh(f"touch {stop}")
        status, output = machine.call("finish", job)
        assert status == 0, output

    @over_both
    def test_daemon_that_is_its_own_host_keeps_its_disk_through_an_upgrade(self, host, way):
        machine, read = host.machine, [{"do": "read", "offset": 0, "size": MIB}]
        names = {"name": "far", "subnqn": way.nqn, "hostnqn": HOST}
        machine.rpc("bdev_nvme_attach_controller", **names, **way.address)
        machine.rpc("vhost_create_blk_controller", ctrlr="far", dev_name="farn1")
        machine.sh(f"echo {machine.rpc('penstock_upgrade')['pid']} >/run/pid")
        assert machine.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["state"] == "enabled"
        steps = [read[0] | {"do": "write", "seed": 1}, *read]
        hashes = machine.call("through_vhost", "far", steps, False)
        assert hashes == machine.call("through_kernel", DISK, read)

    @over_rdma
    def test_connections_that_end_leave_no_queue_pair_or_memory_region(self, host):
        def held():
            counts = json.loads(host.machine.sh("rdma -j resource show"))[0]
            return [counts[kind] for kind in ("qp", "mr", "cq", "pd")]

        idle = held()
        for _ in range(3):
            host.connect()
            assert held()[0] > idle[0]
            host.machine.sh("nvme disconnect-all")
        wait_until(lambda: held() == idle, "all to be freed", 120)

    @over_rdma
    def test_listener_needs_an_address_of_an_rdma_device(self, host, way):
        address = way.address | {"traddr": "10.99.0.77"}
        with pytest.raises(AgentError, match="no RDMA device has the address"):
            host.machine.rpc("nvmf_subsystem_add_listener", nqn=way.nqn, listen_address=address)

    @over_rdma
    def test_bad_rdma_input_costs_only_its_sender(self, host, way):
        program = host.machine.share / "rdma_host"
        processes.run("cc", "-o", program, HERE / "rdma_host.c", "-lrdmacm", "-libverbs")
        host.connect()

        def ask(*capsules, layout=0, queue=0, receives=32, sq_size=31, env=""):
            private = struct.pack("<4H24x", layout, queue, receives, sq_size)
            words = " ".join(part.hex() for part in (private, *capsules))
            return host.machine.sh(f"{env} {program} {ADDRESS} {way.port} {words}").splitlines()

        def connect(kind, address=0, length=1024, key=0):
            pointer = struct.pack("<QQ", address, length | key << 24 | kind << 56)
            return struct.pack("<BBHB19x16sHHH18x", 0x7F, 0x40, 7, 1, pointer, 0, 0, 31)

        def status(capsule):
            _, answer = ask(capsule)
            identifier, field = struct.unpack("<12xHH", bytes.fromhex(answer.split()[1]))
            assert identifier == 7
            return field >> 1 & 0x7FF

        assert ask(layout=1) == ["refused 00000200"]
        assert ask(sq_size=0) == ask(queue=1, sq_size=0xFFFF) == ["refused 00000400"]
        assert ask(receives=1) == ["refused 00000500"]
        assert status(connect(0x5A)) == 0x11
        assert status(connect(0x40, length=0xFFFFFF)) == 0x0F
        assert status(connect(0x01) + bytes(1023)) == 0x0F
        assert status(connect(0x01, address=2**64 - 8) + bytes(1024)) == 0x16
        closed = ["granted 00002000", "closed"]
        assert ask(bytes(63)) == closed
        assert ask(bytes(16000)) == closed
        assert ask(connect(0x40, key=0xBAD)) == closed
        assert ask(*[connect(0x5A)] * 100, env="DEAF=1") == closed
        assert ask(connect(0x5A), env="DEAF=1") == closed
        write_and_verify(host.machine, f"{ON_DEVICE} --filename={host.disk()}")


class LinuxHost:
    """nvme-cli and the kernel's view of one subsystem."""

    def __init__(self, machine, way):
        self.machine, self.way = machine, way

    def discover(self, host=HOST):
        output = self.machine.sh(f"nvme discover {self.way.flags(host)} -o json")
        records = json.loads(output)["records"] if "records" in output else []
        return [record for record in records if record["subtype"] == "nvme subsystem"]

    def connect(self, more=""):
        self.machine.sh(f"nvme connect {self.way.flags()} -n {self.way.nqn} {more}")

    def state(self):
        return self.machine.sh("cat /sys/class/nvme/*/state").strip()

    def disks(self):
        listing = self.machine.sh(
            "cd /sys/block; for d in nvme*; do [ -e /dev/$d ] && echo $d $(cat $d/nsid); done; :"
        )
        rows = [line.split() for line in listing.splitlines()]
        return {int(row[1]): f"/dev/{row[0]}" for row in rows if row[1:] and row[1].isdigit()}

    def disk(self, nsid=1):
        return wait_until(lambda: self.disks().get(nsid), f"namespace {nsid}", 120)

    def wait_for_writes(self):
        def written():
            return self.machine.rpc("bdev_get_iostat", name="disk")["bdevs"][0]["num_write_ops"]

        before = written()
        wait_until(lambda: written() > before, "writes", 120)


class TestOurInitiator:
    @pytest.fixture
    def nvmet(self, machine, way):
        target = Nvmet(machine, way)
        yield target
        target.remove()

    def test_verifying_fio_passes_on_linuxs_target(self, machine, nvmet, way):
        call = {"method": "bdev_nvme_attach_controller", "params": nvmet.attachment}
        config = machine.share / "bdevs.json"
        config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": [call]}]}))
        engine = f"--ioengine={ENGINE} --penstock_config={config} --penstock_no_huge=1"
        write_and_verify(machine, f"{engine} --filename=farn1 --iodepth=48")

    @over_both
    def test_daemon_reconnects_to_linuxs_target_and_holds_io_meanwhile(self, daemon, nvmet):
        def state():
            return daemon.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"][0]["state"]

        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=30_000)
        assert daemon.rpc("bdev_nvme_attach_controller", **nvmet.attachment) == ["farn1"]
        daemon.rpc("vhost_create_blk_controller", ctrlr="far", dev_name="farn1")
        read = [{"do": "read", "offset": 4096, "size": MIB}]
        daemon.call("through_vhost", "far", [read[0] | {"do": "write", "seed": 1}], False)
        nvmet.unplug()
        wait_until(lambda: state() != "enabled", "the loss to be seen", DEADLINE_S)
        job = daemon.call("start", "through_vhost", "far", read, False)
        nvmet.plug()
        assert daemon.call("finish", job) == daemon.call("through_kernel", DISK, read)
        assert daemon.call("sh", f"cmp -n 1M {DISK} /dev/zero")[0] == 1

    @over_both
    def test_refusals_are_explained(self, daemon, nvmet):
        for wrong, reason in [
            ({"hostnqn": "nqn.2026-01.example:stranger"}, "allow"),
            ({"trsvcid": "9"}, "refused"),
        ]:
            with pytest.raises(AgentError, match=f"RpcError.*{reason}"):
                daemon.rpc("bdev_nvme_attach_controller", **nvmet.attachment | wrong)
        assert daemon.rpc("bdev_nvme_get_controllers") == []


class Nvmet:
    """Linux's target, which serves the disk to HOST."""

    def __init__(self, machine, way):
        self.machine, self.way = machine, way
        self.subsystem, self.port = f"{NVMET}/subsystems/{way.nqn}", f"{NVMET}/ports/{way.number}"
        self.attachment = way.address | {"name": "far", "subnqn": way.nqn, "hostnqn": HOST}
        if way.has_digests:
            self.attachment |= {"hdgst": True, "ddgst": True}
        machine.sh(f"""set -e
            dd if=/dev/zero of={DISK} bs=1M count={DISK_MIB} oflag=direct
            mkdir -p {NVMET}/hosts/{HOST} {self.subsystem}/namespaces/1 {self.port}
            ln -s {NVMET}/hosts/{HOST} {self.subsystem}/allowed_hosts
            cd {self.subsystem}/namespaces/1
            printf {DISK} >device_path; echo 1 >enable
            cd {self.port}
            echo ipv4 >addr_adrfam; echo {way.transport} >addr_trtype
            echo {ADDRESS} >addr_traddr; echo {way.port} >addr_trsvcid""")
        self.plug()

    def plug(self):
        self.machine.sh(f"ln -s {self.subsystem} {self.port}/subsystems")

    def unplug(self):
        self.machine.sh(f"rm -f {self.port}/subsystems/{self.way.nqn}")

    def remove(self):
        self.unplug()
        self.machine.sh(f"rm {self.subsystem}/allowed_hosts/*")
        self.machine.sh(f"rmdir {self.port} {self.subsystem}/namespaces/1 {self.subsystem}")
