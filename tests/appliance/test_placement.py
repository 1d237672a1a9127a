"""A plan runs over four drives on two NUMA nodes with SMT. The kernel shows where it runs."""

import json
import re
import shlex
import tomllib

import pytest

from penstock.host.topology import parse_list

from ..framework.waiting import wait_until
from .machine import MIB, Drive, TwoSockets

pytestmark = pytest.mark.slow

# Neither taking the nodes in turn nor filling them in order would match these.
NODES = {Drive(f"DRIVE{n}", ((32, 512),)): node for n, node in enumerate([1, 0, 0, 1])}
CORES = {0: [{0, 1}, {2, 3}], 1: [{4, 5}, {6, 7}]}
GUEST_PAGES = 96
TIMEOUT_S = 3600
URI = "qemu:///system"
FOLDER = "/var/tmp/penstock-0/numa"

PLAN = f"""
name = "numa"
[target]
cores = 2
[fleet]
vms = 4
mix = ["blk/split", "scsi/split", "blk/lvol", "scsi/lvol"]
memory = "{2 * GUEST_PAGES}MiB"
memory_backing = "hugepages"
setup = "agent"
boot_timeout = "1h"
[matrix]
divide = true
[load]
pattern = "randwrite"
queue_depth = 2
ramp = 0
runtime = "20s"
"""


@pytest.fixture(scope="module")
def machine(new_machine):
    machine = new_machine(NODES, kind=TwoSockets, memory_mib=3072, timeout_s=TIMEOUT_S)
    machine.write_seed("penstock: {hugepages: 896MiB}\n")
    assert machine.boot(network=False) == []
    machine.sh(f"printf %s {shlex.quote(PLAN)} >/root/plan.toml")
    # libvirt 9.0 can crash while it first probes QEMU, and is then started again.
    machine.sh(" || ".join([f"virsh -c {URI} domcapabilities"] * 3))
    return machine


def test_block_devices_are_found_on_their_nodes(machine):
    described = tomllib.loads(machine.penstock("doctor", "--describe"))["node"]
    drives = {it["nvme"]: (it["path"], node["id"]) for node in described for it in node["drive"]}
    paths, nodes = zip(*(drives[machine.address(drive)] for drive in NODES), strict=True)
    assert {it["id"]: [set(parse_list(c)) for c in it["siblings"]] for it in described} == CORES
    assert list(nodes) == list(NODES.values())

    flags = ("--dry-run", "--json", "--set", f"target.path={','.join(paths)}")
    (placed,) = json.loads(machine.penstock("run", "/root/plan.toml", *flags))[
        "placements"
    ].values()

    assert [guest["memory_node"] for guest in placed["guests"]] == list(NODES.values())


def test_drive_and_its_own_partition_are_refused(machine):
    machine.sh("addpart /dev/nvme0n1 1 2048 8192")
    flags = ("--path", "/dev/nvme0n1p1", "--path", "/dev/nvme0n1", "--disk-size", "1M", "--force")
    assert "are the same storage" in machine.penstock("fleet", "up", *flags, status=1)
    machine.sh("delpart /dev/nvme0n1 1")


def await_boot(machine, run):
    def has_booted():
        assert not machine.call("is_done", run), machine.call("read", "/root/log")
        return "Starting the fio servers" in machine.sh("sleep 3; cat /root/log")

    wait_until(has_booted, "the guests", TIMEOUT_S)


def test_plan_runs_with_each_guest_and_reactor_beside_its_drive(machine):
    addresses = [machine.address(drive) for drive in NODES]
    for address in addresses:
        machine.call("nvme", "bind", address)
    command = f"penstock run /root/plan.toml -o /root/out --set target.nvme={','.join(addresses)}"
    run = machine.call("start", "sh", f"{command} --connect {URI} >/root/log 2>&1")

    await_boot(machine, run)
    state = json.loads(machine.call("read", f"{FOLDER}/fleet.json"))
    target = machine.call("rpc", "framework_get_reactors", {}, state["rpc_socket"])
    guests = []
    for member in state["members"]:
        pid = machine.sh(f"grep -la 'guest=[n]{member['name'][1:]},' /proc/[0-9]*/cmdline || true")
        pid = pid.split("/")[2]
        guests.append(
            (machine.call("threads", pid), machine.call("read", f"/proc/{pid}/numa_maps"))
        )
    pins = [cpus for name, cpus in machine.call("threads", target["pid"]) if "reactor" in name]
    target_maps = machine.call("read", f"/proc/{target['pid']}/numa_maps")
    pools = machine.call("rpc", "penstock_pool_list", {}, state["rpc_socket"])
    status, _ = machine.call("finish", run)
    print(machine.call("read", "/root/log"))

    assert status == 0
    reactors = {
        node: cpu for (cpu,) in pins for node in CORES if any(cpu in it for it in CORES[node])
    }
    assert len(pins) == len(reactors) == 2
    # The guests leave the target no hugepages, so each drive's queues are mappings with a policy.
    assert set(re.findall(r" prefer:(\d) .* N\1=", target_maps)) == {"0", "1"}
    vcpus = []
    for member, node, (threads, maps) in zip(state["members"], NODES.values(), guests, strict=True):
        (free_core,) = (core for core in CORES[node] if reactors[node] not in core)
        assert all(set(cpus) <= free_core for _, cpus in threads)
        ((vcpu,),) = (cpus for name, cpus in threads if name.startswith("CPU "))
        vcpus.append(vcpu)
        (memory,) = (line for line in maps.splitlines() if " huge " in line)
        assert memory.split()[1] == f"bind:{node}"
        assert re.findall(r" N(\d+)=(\d+)", memory) == [(str(node), str(GUEST_PAGES))]
        serving = {
            reactor["lcore"]
            for reactor in target["reactors"]
            if any(it["name"].startswith(member["disk"]) for it in reactor["lw_threads"])
        }
        assert serving == {reactors[node]}
    assert len(set(vcpus)) == 4

    results = json.loads(machine.call("read", "/root/out/results.json"))
    (placed,) = results["placements"].values()
    assert [guest["vcpus"] for guest in placed["guests"]] == [[vcpu] for vcpu in vcpus]
    assert "4 guests on 4 drives, 1 guest a drive" in machine.call("read", "/root/out/report.html")
    assert sorted(pool["bdev"] for pool in pools) == ["Nvme2n1", "Nvme3n1"]
    (case,) = results["cases"]
    for drive, sample in zip(NODES, case["samples"], strict=True):
        assert sample["target_ios"] >= sample["write"]["ios"] > 0
        if sample["stack"].endswith("/split"):  # Deleting a volume may erase it.
            assert machine.file(drive).read_bytes()[MIB:].strip(b"\0")
    assert not machine.call("exists", FOLDER)
