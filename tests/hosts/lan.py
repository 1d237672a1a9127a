"""Hosts that are network namespaces on one bridge, each with an sshd, a name and a state folder.

The bridge is in a namespace too, in which the command under test runs. Nothing leaves them, and
the keys and both SSH configurations exist only for the test.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from penstock.target import Target
from penstock.util import processes
from penstock.vm import hypervisor

from ..framework.waiting import wait_until

PENSTOCK = str(Path(sys.executable).with_name("penstock"))
# Reserved for documentation, so no real host has one.
NETWORK = "192.0.2"
NAMESPACES = ["--net", "--uts", "--mount"]
# A host's NQN comes from /etc/nvme or its machine id, and sshd needs a folder that only its service
# makes. The namespaces last as long as `cat`, which ends with its input.
BECOME_A_HOST = """
hostname "$0"
ip link set lo up
[ ! -e /etc/machine-id ] || mount --bind "$1" /etc/machine-id
[ ! -d /etc/nvme ] || mount -t tmpfs nvme /etc/nvme
mount -t tmpfs -o mode=755 run /run
mount -t tmpfs shm /dev/shm
mkdir /run/sshd
echo
exec cat
"""
# A system libvirt that has only the QEMU driver, and none of the machine's files, cgroups or users.
# It sees no KVM: if only root may use that, libvirt probes QEMU anew for each call.
BECOME_A_HYPERVISOR = r"""
for folder in /etc/libvirt /var/lib /var/cache /var/log; do
    mount -t tmpfs -o mode=755 libvirt $folder
done
! mountpoint -q /sys/fs/cgroup || umount -R /sys/fs/cgroup
{ cat /etc/passwd; echo libvirt-qemu:x:64055:64055::/:/bin/false; } >/run/passwd
{ cat /etc/group; echo libvirt-qemu:x:64055:; } >/run/group
mount --bind /run/passwd /etc/passwd
mount --bind /run/group /etc/group
printf '%s\n' "host_uuid = '$0'" "auth_unix_rw = 'none'" >/etc/libvirt/libvirtd.conf
printf '%s\n' "stdio_handler = 'file'" "security_driver = 'none'" "max_core = 0" \
    "namespaces = []" "hugetlbfs_mount = []" "remember_owner = 0" >/etc/libvirt/qemu.conf
[ ! -e /dev/kvm ] || { install -m 0 /dev/null /run/no-kvm; mount --bind /run/no-kvm /dev/kvm; }
mkdir /run/drivers
ln -s /usr/lib/*/libvirt/connection-driver/libvirt_driver_qemu.so /run/drivers
LIBVIRT_DRIVER_DIR=/run/drivers "$1" &
wait
"""
# libvirt waits until a QEMU that has ended is reaped, and a container's init may take seconds.
AS_SUBREAPER = "import ctypes,os,sys; ctypes.CDLL(None).prctl(36, 1); os.execvp('sh', sys.argv[1:])"


def configuration(target):
    saved = [target.call("framework_get_config", name=name) for name in ("bdev", "vhost_blk")]
    return [*saved, [each for each in target.call("nvmf_get_subsystems") if each.get("namespaces")]]


class Host:
    def __init__(self, lan, name, number):
        self.lan, self.name, self.address = lan, name, f"{NETWORK}.{number}"
        self.folder = lan.folder / name
        self.folder.mkdir(mode=0o711)
        self.state = self.folder / "s"
        self.target = Target(self.folder / "rpc.sock")
        self.env = {
            "PATH": f"{Path(PENSTOCK).parent}:{os.environ['PATH']}",
            "PENSTOCK_STATE_DIR": str(self.state),
            "PENSTOCK_RPC_SOCKET": str(self.target.rpc_socket),
            "PENSTOCK_SSH": shlex.join(["ssh", "-F", str(lan.folder / "ssh_config")]),
            "PENSTOCKD": str(processes.find_own_program("penstockd")),
        }
        if cache := os.environ.get("PENSTOCK_CACHE_DIR"):
            self.env["PENSTOCK_CACHE_DIR"] = cache
        (self.folder / "machine-id").write_text(uuid.uuid4().hex)
        self.holder = subprocess.Popen(
            ["unshare", *NAMESPACES, "sh", "-ec", BECOME_A_HOST, name, self.folder / "machine-id"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"},
        )
        lan.callback(self.holder.communicate)
        assert self.holder.stdout.readline(), "network namespaces need root"
        self.namespace = Path(f"/proc/{self.holder.pid}/ns/net").readlink()
        lan.callback(self._end_processes)

    def inside(self, *command):
        where = [f"--target={self.holder.pid}", *NAMESPACES, f"--wd={self.folder}"]
        return ["nsenter", *where, *map(str, command)]

    def ip(self, *lines):
        batch = self.inside(processes.require_program("ip"), "-batch", "-")
        subprocess.run(batch, input="\n".join(lines), text=True, check=True)

    def await_link(self, name, state):
        show = self.inside(processes.require_program("ip"), "-details", "link", "show", name)
        wait_until(lambda: state in subprocess.check_output(show, text=True), f"link {name}")

    def start_sshd(self):
        config, keys = self.folder / "sshd_config", self.lan.folder
        settings = " ".join(f'"{key}={value}"' for key, value in self.env.items())
        config.write_text(
            f"ListenAddress {self.address}\nHostKey {keys}/host\nPidFile none\nUsePAM no\n"
            f"AuthorizedKeysFile {keys}/user.pub\nStrictModes no\nPermitUserRC no\n"
            f"AuthenticationMethods publickey\nKexAlgorithms curve25519-sha256\nSetEnv {settings}\n"
        )
        log = self.folder / "sshd.log"
        command = self.inside(processes.require_program("sshd"), "-D", "-e", "-f", config)
        self.sshd = self.lan.enter_context(processes.background(command, log))
        wait_until(lambda: "listening" in log.read_text() or self.sshd.poll(), "sshd")
        assert self.sshd.poll() is None, log.read_text()

    def start_libvirt(self):
        """Its qemu:///system."""
        self.libvirt_socket = Path(f"/proc/{self.holder.pid}/root/run/libvirt/libvirt-sock")
        daemon = processes.require_program("libvirtd")
        shell = ["sh", "-ec", BECOME_A_HYPERVISOR, uuid.uuid4(), daemon]
        command = self.inside(sys.executable, "-c", AS_SUBREAPER, *shell)
        process = processes.start_server(command, self.folder / "libvirtd.log", self.libvirt_socket)
        self.lan.callback(processes.stop, process)
        connection = hypervisor.connect(f"qemu+unix:///system?socket={self.libvirt_socket}")
        self.libvirt = self.lan.enter_context(closing(connection))
        self.lan.callback(self._destroy_domains)

    def _destroy_domains(self):
        for domain in self.libvirt.listAllDomains():
            if domain.isActive():
                domain.destroy()

    def start_target(self, *, apart=True):
        """The target that `penstock disk` uses there. If not `apart`, it is on our loopback."""
        flags = ["--no-huge", "-u", "-r", self.target.rpc_socket, "-S", self.folder]
        flags += ["-m", f"[{min(os.sched_getaffinity(0))}]", "--state-dir", self.folder / "state"]
        command = [self.env["PENSTOCKD"], *flags]
        command = self.inside(*command) if apart else command
        log = self.folder / "penstockd.log"
        self.penstockd = processes.start_server(command, log, self.target.rpc_socket)
        self.lan.callback(processes.stop, self.penstockd)
        return self.target

    def start(self, *arguments, env=None):
        return subprocess.Popen(
            self.inside(PENSTOCK, *arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | self.env | (env or {}),
        )

    def penstock(self, *arguments, status=0, env=None):
        """Run the command there, and return all that it printed."""
        process = self.start(*arguments, env=env)
        output, errors = process.communicate()
        assert process.returncode == status and "Traceback" not in errors, output + errors
        return output if "--json" in arguments else output + errors

    def processes(self):
        """The command line of each process in its namespace, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "ns/net").readlink() == self.namespace:
                    words = (folder / "cmdline").read_bytes().replace(b"\0", b" ")
                    found[int(folder.name)] = words.decode()
        return found

    def agents(self):
        return [pid for pid, words in self.processes().items() if "penstock agent" in words]

    def leftovers(self):
        """Its files and processes, but for those that it always has."""
        own = {self.holder.pid, getattr(self, "sshd", self.holder).pid}
        running = [words for pid, words in self.processes().items() if pid not in own]
        return running + [str(each) for each in (*self.state.glob("*"), *self.shm_files())]

    def shm_files(self):
        """A migration keeps its sockets there."""
        return list(Path(f"/proc/{self.holder.pid}/root/dev/shm").iterdir())

    def tcp_listeners(self):
        """The ports that anything on this host listens on."""
        tables = Path(f"/proc/{self.holder.pid}/net").glob("tcp*")
        rows = [line.split() for each in tables for line in each.read_text().splitlines()[1:]]
        return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}

    def unplug(self):
        """Lose every packet, so that neither end is told."""
        self.lan.desk.ip(f"link set to-{self.name} nomaster")

    def plug_in(self):
        self.lan.desk.ip(f"link set to-{self.name} master lan")

    def _end_processes(self):
        """Its folder cannot be deleted while any of them, or a late child, may write to it."""

        def none_left():
            for pid in (left := self.processes().keys() - {self.holder.pid}):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not left

        wait_until(none_left, f"the processes of {self.name} to end")


class Lan(ExitStack):
    """The hosts `a` and `b`, and `desk`, which has only the command."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="ps-", dir="/var/tmp"))
        self.folder.chmod(0o711)
        self.callback(shutil.rmtree, self.folder)
        try:
            self._build()
        except BaseException:
            self.close()
            raise

    def _build(self):
        for key in ("host", "user"):
            processes.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        (self.folder / "known_hosts").write_text(f"* {(self.folder / 'host.pub').read_text()}")
        self.desk, self.a, self.b = (
            Host(self, name, number) for number, name in enumerate(("desk", "a", "b"), 1)
        )
        self.hosts = [self.a, self.b]
        (self.folder / "ssh_config").write_text(
            "".join(f"Host {each.name}\nHostName {each.address}\n" for each in self.hosts)
            + f"Host *\nIdentityFile {self.folder}/user\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {self.folder}/known_hosts\nStrictHostKeyChecking yes\n"
            "UpdateHostKeys no\n"
        )
        self.desk.ip(
            "link add lan type bridge",
            f"addr add {self.desk.address}/24 dev lan",
            "link set lan up",
        )
        for each in self.hosts:
            self.desk.ip(
                f"link add to-{each.name} type veth peer name eth0 netns {each.holder.pid}",
                f"link set to-{each.name} master lan up",
            )
            each.ip(f"addr add {each.address}/24 dev eth0", "link set eth0 up")
            each.start_sshd()
        # The kernel turns a link on a moment after it is told to.
        for each, link in ((self.a, "eth0"), (self.b, "eth0"), (self.desk, "lan")):
            each.await_link(link, "state UP")
        for each in self.hosts:
            self.desk.await_link(f"to-{each.name}", "state forwarding")
