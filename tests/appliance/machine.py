"""The appliance in QEMU, with emulated NVMe drives behind an emulated IOMMU.

The image has no way in of its own. The user data that is made here installs agent.py.
"""

import json
import socket
from dataclasses import dataclass
from pathlib import Path

from penstock.util import processes

from ..framework.waiting import wait_until

HERE = Path(__file__).resolve().parent
IMAGES = HERE.parents[1] / "build/appliance"
UEFI = "/usr/share/ovmf/OVMF.fd"
MIB = 1 << 20
DEADLINE_S = 600
DISK_GIB = 5
# TCG emulates AMD-V, so the guests within run under KVM. Without nested paging (`npt`) KVM keeps
# shadow page tables, and they take many times as long.
CPU = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+svm,+npt"
# These spare TCG from translating code again for each address, and from reading an emulated clock.
EMULATED = "norandmaps mitigations=off tsc=reliable init_on_alloc=0"
NETWORK = [
    "systemd-networkd.socket",
    *(f"systemd-{name}.service" for name in ("networkd", "resolved", "timesyncd")),
]
AGENT_PORT = [
    ("-device", "virtio-serial-pci"),
    ("-device", "virtserialport,chardev=agent,name=test"),
]

START_AGENT = """\
#cloud-config
bootcmd:
  - |
    [ ! -e /etc/systemd/system/multi-user.target.wants/test-agent.service ] || exit 0
    mkdir -p /opt/test
    mcopy -s -o -i /dev/disk/by-label/CIDATA ::agent.py ::mock_guest /opt/test
    cd /etc/systemd/system
    printf '%s\\n' [Service] 'ExecStart=/usr/bin/python3 /opt/test/agent.py' \\
      StandardError=journal+console >test-agent.service
    sync
    ln -s ../test-agent.service multi-user.target.wants
    systemctl start --no-block test-agent.service
"""


class AgentError(Exception):
    """A call failed inside the appliance. The text is its traceback."""


@dataclass(frozen=True)
class Drive:
    """`namespaces` has the size in MiB and the block size of each."""

    serial: str
    namespaces: tuple[tuple[int, int], ...]

    def backend(self, number):
        return f"{self.serial}-n{number}"


class Lines:
    """A Unix socket that carries a line of JSON at a time."""

    def __init__(self, path, timeout_s):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(timeout_s)
        wait_until(lambda: self.socket.connect_ex(str(path)) == 0, path, DEADLINE_S)
        self.file = self.socket.makefile("rb")

    def send(self, value):
        self.socket.sendall(json.dumps(value).encode() + b"\n")

    def receive(self):
        line = self.file.readline()
        assert line, "QEMU has ended"
        return json.loads(line)

    def close(self):
        self.file.close()
        self.socket.close()


class Vm:
    """A QEMU in which agent.py runs."""

    def __init__(self, folder, timeout_s):
        self.folder, self.timeout_s = folder, timeout_s
        self.console_log = folder / "console.log"
        self.process = None
        self.links = []

    def start(self, options):
        """Start QEMU with these options, which include AGENT_PORT, and wait for the agent."""
        options = [
            ("-cpu", CPU),
            ("-display", "none"),
            ("-serial", f"file:{self.console_log}"),
            ("-qmp", f"unix:{self.folder}/qmp,server=on,wait=off"),
            ("-chardev", f"socket,id=agent,path={self.folder}/agent,server=on,wait=off"),
            *options,
        ]
        command = [processes.require_program("qemu-system-x86_64"), "-nodefaults", "-no-reboot"]
        command += [word for option in options for word in option]
        self.console_log.write_text("")
        log = self.folder / "qemu.log"
        self.process = processes.start_server(command, log, self.folder / "qmp")
        self.attach()

    def attach(self):
        self.links = [Lines(self.folder / name, self.timeout_s) for name in ("qmp", "agent")]
        self.monitor, self.agent = self.links
        self.monitor.receive()
        self.qmp("qmp_capabilities")
        assert self.agent.receive() == {"result": "hello"}

    def cut_power(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.disconnect()

    def disconnect(self):
        for link in self.links:
            link.close()

    def console(self):
        return self.console_log.read_text(errors="replace")

    def qmp(self, command, **arguments):
        self.monitor.send({"execute": command, "arguments": arguments})
        while "event" in (reply := self.monitor.receive()):
            pass
        assert "return" in reply, reply
        return reply["return"]

    def call(self, name, *arguments):
        """Call a function of agent.py."""
        self.agent.send([name, *arguments])
        try:
            reply = self.agent.receive()
        except TimeoutError:
            self.cut_power()  # A late answer would be taken for that of the next call.
            raise
        if "error" in reply:
            raise AgentError(reply["error"])
        return reply["result"]

    def sh(self, command):
        status, output = self.call("sh", command)
        assert status == 0, output
        return output

    def rpc(self, method, **params):
        return self.call("rpc", method, params)

    def penstock(self, *arguments, status=0):
        got, output = self.call("penstock", *arguments)
        assert got == status and "Traceback" not in output, output
        return output


class Machine(Vm):
    """A root disk, drives and a seed, which last across boots."""

    SHOW_LOGS = "journalctl -n 40 -o short-monotonic"

    def __init__(self, folder, drives, *, memory_mib=1024, timeout_s=DEADLINE_S):
        super().__init__(folder, timeout_s)
        self.drives, self.memory_mib = list(drives), memory_mib
        self.root, self.seed = folder / "root.qcow2", folder / "seed.raw"
        self.cores = 1
        image = IMAGES / "penstock-appliance.qcow2"
        assert image.exists(), "run `make appliance` first"
        overlay = ["-f", "qcow2", "-F", "qcow2", "-b", image, self.root, f"{DISK_GIB}G"]
        processes.run("qemu-img", "create", *overlay)
        for drive in drives:
            for number, (size_mib, _) in enumerate(drive.namespaces, 1):
                with self.file(drive, number).open("wb") as file:
                    file.truncate(size_mib * MIB)

    def file(self, drive, number=1):
        """What holds a namespace's data."""
        return self.folder / f"{drive.backend(number)}.raw"

    def address(self, drive):
        return f"0000:{self.drives.index(drive) + 1:02x}:00.0"

    def write_seed(self, more_user_data):
        self.seed.unlink(missing_ok=True)
        (self.folder / "user-data").write_text(START_AGENT + more_user_data)
        (self.folder / "meta-data").write_text("instance-id: test\nlocal-hostname: under-test\n")
        processes.run("mkfs.vfat", "-n", "CIDATA", "-C", self.seed, "2048")
        files = [self.folder / "user-data", self.folder / "meta-data", HERE / "agent.py"]
        processes.run(
            "mcopy", "-s", "-i", self.seed, *files, HERE.parent / "framework/mock_guest", "::"
        )

    def _processors(self):
        return [("-smp", str(self.cores))]

    def _bridges(self):
        return []

    def _seat(self, slot):
        """Where the root port of a drive is plugged in."""
        return f"addr={slot + 15:x}"

    def _options(self, uefi, network):
        arguments = [EMULATED, *(f"systemd.mask={unit}" for unit in ([] if network else NETWORK))]
        options = [
            ("-machine", "q35,accel=tcg,kernel-irqchip=split,sata=off,smbus=off"),
            *self._processors(),
            ("-m", str(self.memory_mib)),
            ("-smbios", f"type=11,value=penstock.cmdline={' '.join(arguments)}"),
            ("-device", "intel-iommu,intremap=on,caching-mode=on"),
            ("-device", "VGA"),
            *AGENT_PORT,
            ("-drive", f"if=none,id=root,format=qcow2,cache=unsafe,file={self.root}"),
            ("-device", "virtio-blk-pci,drive=root,bootindex=0"),
        ]
        if network:
            options.append(("-netdev", "user,id=net,restrict=on"))
            options.append(("-device", "virtio-net-pci,netdev=net,romfile="))
        if uefi:
            options.append(("-bios", UEFI))
        if self.seed.exists():
            options.append(("-drive", f"if=none,id=seed,format=raw,readonly=on,file={self.seed}"))
            options.append(("-device", "virtio-blk-pci,drive=seed"))
        options += self._bridges()  # A later device without a bus would land on one of these.
        for slot, drive in enumerate(self.drives, 1):
            name = drive.serial
            options += [
                ("-device", f"pcie-root-port,id=port{slot},chassis={slot},{self._seat(slot)}"),
                ("-device", f"nvme,id={name},serial={name},bus=port{slot}"),
            ]
            for number, (_, block) in enumerate(drive.namespaces, 1):
                backend, file = drive.backend(number), self.file(drive, number)
                sizes = f"logical_block_size={block},physical_block_size={block}"
                options += [
                    ("-drive", f"if=none,id={backend},format=raw,discard=unmap,file={file}"),
                    ("-device", f"nvme-ns,bus={name},drive={backend},nsid={number},{sizes}"),
                ]
        return options

    def power_on(self, *, uefi=False, network=True):
        self.start(self._options(uefi, network))

    def boot(self, *, uefi=False, network=True):
        """Power on, and wait for the set-up to end. Returns its problems."""
        self.power_on(uefi=uefi, network=network)
        wait_until(lambda: self.setup().get("step") == "", "the set-up", self.timeout_s)
        return self.setup()["problems"]

    def setup(self):
        return json.loads(self.call("read", "/run/penstock-appliance.json") or "{}")

    def shut_down(self, verb):
        self.agent.send(["sh", f"systemctl {verb}"])
        assert self.process.wait(self.timeout_s) == 0
        self.cut_power()


class TwoSockets(Machine):
    """Two NUMA nodes, each with two cores of two threads and with a PCI host bridge of its own."""

    def __init__(self, folder, nodes_of_drives, **options):
        super().__init__(folder, nodes_of_drives, **options)
        self.nodes = list(nodes_of_drives.values())

    def _processors(self):
        options = [
            ("-smp", "8,sockets=2,cores=2,threads=2"),
            # Linux finds an AMD CPU's siblings only by topoext, which TCG serves but does not list.
            ("-cpu", f"{CPU},+topoext,x-force-features=on"),
        ]
        for node in (0, 1):
            options += [
                ("-object", f"memory-backend-ram,id=ram{node},size={self.memory_mib // 2}M"),
                ("-numa", f"node,nodeid={node},memdev=ram{node},cpus={4 * node}-{4 * node + 3}"),
            ]
        return options

    def _bridges(self):
        bridge = "pxb-pcie,id=socket{0},bus=pcie.0,bus_nr={1},numa_node={0}"
        return [("-device", bridge.format(node, 64 * (node + 1))) for node in (0, 1)]

    def _seat(self, slot):
        return f"bus=socket{self.nodes[slot - 1]},addr={slot}"

    def address(self, drive):
        index = self.drives.index(drive)
        node = self.nodes[index]
        return f"0000:{64 * (node + 1) + self.nodes[: index + 1].count(node):02x}:00.0"
