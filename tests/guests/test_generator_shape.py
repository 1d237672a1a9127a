"""`penstock-perf vhost` puts in its rings what Linux puts there under fio.

Both drive slow disks, so that a recorder can read their requests while they are in flight. Run
with `-s` to see what Linux did.
"""

import subprocess
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from penstock.fleets import lifecycle
from penstock.specs import FleetSpec, TargetSpec
from penstock.storage import disks
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import GIB, KIB, MIB
from penstock.vm import attachments, guests

from ..framework.waiting import wait_until
from .lab import BUSES, UNEVEN_US
from .ring_recorder import NEXT, WRITE, Request, Ring, RingRecorder

pytestmark = pytest.mark.slow

# With this much memory, a part of it lies above the PCI hole.
SPEC = FleetSpec(vcpus=2, memory=4 * GIB, memory_backing="memfd", setup="agent", disk_size=8 * MIB)
HOLE_END = 4 * GIB
PAGE_BYTES = 4 * KIB
DEPTH, ROUNDS, LATENCY_US = 8, 8, 50_000
RING_FEATURES = {"indirect": 28, "event_idx": 29, "version_1": 32, "packed": 34, "in_order": 35}
FIRST_REQUEST_RING = {"blk": 0, "scsi": 2}
# The bytes of a header that name the operation: blk's type, or scsi's LUN, attribute and opcode.
OPERATION = {"blk": [0, 1, 2, 3], "scsi": [*range(8), 16, 17, 18, 19]}


@dataclass
class Recording:
    """What one front end did with one disk."""

    bus: str
    recorder: RingRecorder
    ring: Ring
    requests: list[Request]

    @classmethod
    def of(cls, bus, recorder):
        """Record several full queues, each with a call requested for its first completion."""
        rings, requests = [], []

        def new_full_queue():
            for _, ring in sorted(recorder.rings.items())[FIRST_REQUEST_RING[bus] :]:
                found = recorder.pending(ring)
                is_new = not any(request in requests[-DEPTH:] for request in found)
                if len(found) == DEPTH and is_new and recorder.asks_for_a_call(ring):
                    rings.append(ring)
                    return found
            return None

        for _ in range(ROUNDS):
            requests += wait_until(new_full_queue, "a full queue", timeout_s=30)
        (ring,) = set(rings)
        return cls(bus, recorder, ring, requests)

    def device(self):
        recorder, ring = self.recorder, self.ring
        return {
            "features": {
                name for name, bit in RING_FEATURES.items() if recorder.features >> bit & 1
            },
            "sides of the hole": {region.guest_address >= HOLE_END for region in recorder.regions},
            "rings": [each.size for each in recorder.rings.values()],
            "ring is above the hole": ring.descriptors >= HOLE_END,
            "ring's layout": [
                address - ring.descriptors // PAGE_BYTES * PAGE_BYTES for address in ring[1:]
            ],
        }

    def shapes(self):
        """What requests have in common, however their data is cut into segments."""
        return {self._shape(request) for request in self.requests}

    def _shape(self, request):
        table, chain = request.in_ring, request.chain
        header, response = (part for part in chain if not is_data(part))
        parts = []
        for part in chain:
            if is_data(part) and parts[-1][0] == "data":
                parts[-1] = ("data", parts[-1][1] + part.length, part.flags & WRITE)
            else:
                parts.append(("data" if is_data(part) else "", part.length, part.flags & WRITE))
        slab_bytes = 1 << (table.length - 1).bit_length()
        return (
            ("flags in the ring", table.flags),
            ("table is full", table.length == 16 * len(chain)),
            ("table is aligned as kmalloc's are", table.address % slab_bytes == 0),
            ("links ascend", all(it.next == n for n, it in enumerate(chain, 1) if it.flags & NEXT)),
            ("parts", tuple(parts)),
            ("response after header", response.address - header.address),
            ("operation", bytes(request.header[n] for n in OPERATION[self.bus])),
        )

    def reuse(self):
        """How descriptors come round again."""
        heads = {request.head for request in self.requests}
        pairs = {(request.head, request.chain[0].address) for request in self.requests}
        return {"heads": len(heads), "a head serves several tags": len(pairs) > len(heads)}

    def segments(self):
        return Counter(sum(map(is_data, request.chain)) for request in self.requests)

    def describe(self):
        """The figures that differ from one kernel or boot to the next."""
        headers = sorted({request.chain[0].address for request in self.requests})
        tables = {request.in_ring.address for request in self.requests}
        data = [part for request in self.requests for part in request.chain if is_data(part)]
        return (
            f"heads {[request.head for request in self.requests]}\n"
            f"headers {list(map(hex, headers))}\ntables {list(map(hex, sorted(tables)))}\n"
            f"requests by their segments {dict(self.segments())}\n"
            f"segments above the hole {sum(it.address >= HOLE_END for it in data)} of {len(data)}"
        )


def is_data(part):
    return part.length % PAGE_BYTES == 0 and part.address % PAGE_BYTES == 0


@pytest.fixture(scope="module")
def target(state_dir):
    with running_target(state_dir) as running:
        yield running.client


def create_slow_disk(target, name, bus):
    target.call("bdev_null_create", name=f"{name}-null", num_blocks=1 << 21, block_size=512)
    latencies = dict.fromkeys(UNEVEN_US, LATENCY_US)
    target.call("bdev_delay_create", name=name, base_bdev_name=f"{name}-null", **latencies)
    return disks.create_on_bdev(target, name, name, bus=bus)


@pytest.fixture(scope="module")
def record_linux(target):
    target.call("bdev_malloc_create", name="fleet", num_blocks=1 << 15, block_size=512)
    users = TargetSpec(rpc_socket=target.rpc_socket, bdev="fleet")
    with ExitStack() as stack:
        sockets = {bus: create_slow_disk(target, bus, bus).socket for bus in BUSES}
        recorders = {bus: stack.enter_context(RingRecorder(sockets[bus])) for bus in BUSES}
        fleet = stack.enter_context(lifecycle.running_fleet("shape", SPEC, users))
        (guest,) = fleet.guests
        # A running guest cannot be given a scsi controller.
        guest.domain.destroy()
        for bus in BUSES:
            attachments.attach(target, fleet.connection, bus, guest.name)
        guests.boot([guest], timeout_s=SPEC.boot_timeout)

        def record(bus, workload, io_bytes):
            fio = ["fio", "--name=shape", f"--filename={guest.find_disk(bus).path}", "--thread"]
            fio += ["--ioengine=libaio", "--direct=1", "--cpus_allowed=0", f"--iodepth={DEPTH}"]
            fio += [f"--rw={workload}", f"--bs={io_bytes}", "--norandommap"]
            guest.shell('"$@" >/dev/null 2>&1 & echo $! >/run/fio.pid', *fio)
            try:
                return Recording.of(bus, recorders[bus])
            finally:
                stop = (
                    "read p </run/fio.pid; kill $p; while [ -e /proc/$p/fd/0 ]; do sleep 0.1; done"
                )
                guest.shell(stop)

        yield record


def record_generator(target, bus, workload, io_bytes):
    disk = create_slow_disk(target, f"{bus}-{workload}-{io_bytes}", bus)
    command = [processes.find_own_program("penstock-perf"), "vhost", f"--{bus}", disk.socket]
    command += ["-w", workload, "-o", str(io_bytes), "-q", str(DEPTH), "-t", "600", "--force"]
    with RingRecorder(disk.socket) as recorder, subprocess.Popen(command) as generator:
        try:
            return Recording.of(bus, recorder)
        finally:
            generator.kill()


@pytest.mark.parametrize(
    ("workload", "io_bytes"), [("randread", 4 * KIB), ("randwrite", 128 * KIB)]
)
@pytest.mark.parametrize("bus", BUSES)
def test_requests_have_the_shape_of_linux_s(target, record_linux, bus, workload, io_bytes):
    linux = record_linux(bus, workload, io_bytes)
    ours = record_generator(target, bus, workload, io_bytes)
    print(linux.device(), linux.shapes(), linux.describe(), sep="\n")

    assert ours.device() == linux.device()
    assert ours.shapes() == linux.shapes()
    assert ours.reuse() == linux.reuse()
    # Linux merges pages that happen to be adjacent, so ours are the most that it would send.
    assert max(linux.segments()) <= min(ours.segments()) == io_bytes // PAGE_BYTES
    # QEMU 7.2 asks for an in-flight region only for blk.
    assert ours.recorder.has_inflight_region
    assert linux.recorder.has_inflight_region or bus == "scsi"
