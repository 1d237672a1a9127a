"""Runs inside the appliance, where the tests' own user data starts it, and serves their calls.

One process does all the work, since starting Python on an emulated CPU takes seconds.
"""

import hashlib
import importlib
import json
import mmap
import os
import random
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, "/usr/lib/penstock/python")

from mock_guest import protocol

protocol.DEADLINE_S = 300

from mock_guest.blk import Blk  # noqa: E402
from mock_guest.memory import MIB, Memory, Region  # noqa: E402
from mock_guest.ring import Framing  # noqa: E402
from mock_guest.scsi import Scsi  # noqa: E402

PORT = "/dev/virtio-ports/test"
jobs = []


def sh(command):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return done.returncode, done.stdout.decode(errors="replace")


def rpc(method, params, socket="/run/penstock/rpc.sock"):
    from penstock.target import Target  # A stock host does not have it at first.

    return Target(Path(socket), timeout_s=300).request(method, params)


def penstock(*arguments):
    """The `penstock` command, forked from a process that has imported it."""
    from penstock.cli import main, nvme  # noqa: F401

    with tempfile.TemporaryFile() as output:
        if (pid := os.fork()) == 0:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            sys.argv = ["penstock", *arguments]
            main()
            sys.exit()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return status, output.read().decode()


def through_vhost(disk, steps, hugepages=True):
    """Take steps as a guest does. Returns the hash of each read."""
    memory = Memory([Region(0, 32 * MIB, flags=os.MFD_HUGETLB if hugepages else 0)])
    # The target would copy the data of a peer that it does not know.
    rpc("penstock_vhost_set_pinning", {"ctrlr": disk, "mode": "always"})
    kind = Scsi if disk.endswith("scsi") else Blk
    device = kind(f"/run/penstock/{disk}", memory=memory, ring_size=1024)
    hashes = []
    try:
        for step in steps:
            offset, size = step.get("offset"), step.get("size")
            how = {"framing": Framing(**step.get("framing", {}))} | step.get("how", {})
            match step["do"]:
                case "read":
                    hashes.append(hashlib.sha256(device.read(offset, size, **how)).hexdigest())
                case "write":
                    device.write(offset, random.Random(step["seed"]).randbytes(size), **how)
                case "flush":
                    device.flush()
                case other:
                    getattr(device, other)(offset, size)
    finally:
        device.close()
    return hashes


def through_kernel(path, steps):
    """Read and write past the page cache. Returns the hash of each read."""
    descriptor = os.open(path, os.O_RDWR | os.O_DIRECT)
    hashes = []
    try:
        for step in steps:
            with mmap.mmap(-1, step["size"]) as buffer:
                if step["do"] == "write":
                    buffer.write(random.Random(step["seed"]).randbytes(step["size"]))
                    assert os.pwrite(descriptor, buffer, step["offset"]) == step["size"]
                else:
                    assert os.preadv(descriptor, [buffer], step["offset"]) == step["size"]
                    hashes.append(hashlib.sha256(buffer).hexdigest())
    finally:
        os.close(descriptor)
    return hashes


def in_guest(domain, script):
    """Run a script in one of the appliance's own guests."""
    from penstock.vm import guests, hypervisor

    found = hypervisor.connect("qemu:///system").lookupByName(domain)
    return guests.Guest(found, Path(os.devnull)).shell(script, timeout_s=3000)


def start(name, *arguments):
    """Make a call in the background. Returns a number for `finish`."""
    jobs.append(ThreadPoolExecutor(1).submit(globals()[name], *arguments))
    return len(jobs) - 1


def finish(job):
    return jobs[job].result()


def is_done(job):
    return jobs[job].done()


def nvme(verb, address):
    """What `penstock nvme bind` or `release` calls, without the command's start-up."""
    from penstock.host import nvme

    getattr(nvme, verb)(address)


def threads(pid):
    """The name of each thread of a process, and the CPUs that it may run on."""
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # Threads come and go.
            cpus = sorted(os.sched_getaffinity(int(task.name)))
            found.append([(task / "comm").read_text().strip(), cpus])
    return found


def exists(path):
    return Path(path).exists()


def read(path):
    return Path(path).read_text(errors="replace") if Path(path).exists() else None


def serve():
    with (
        Path(PORT).open("r+b", buffering=0) as port,
        open(port.fileno(), "rb", closefd=False) as lines,
    ):
        answer = {"result": "hello"}
        while True:
            unsent = json.dumps(answer).encode() + b"\n"
            while unsent:
                unsent = unsent[port.write(unsent) :]
            if not (line := lines.readline()):
                os._exit(0)  # Without waiting for calls in the background.
            name, *arguments = json.loads(line)
            importlib.invalidate_caches()  # A stock host gets the package after its boot.
            try:
                answer = {"result": globals()[name](*arguments)}
            except Exception:
                answer = {"error": traceback.format_exc()}


serve()
