"""Programs that check a guest's disks in its background, while a test upsets the host."""

import json
import re
from contextlib import contextmanager
from pathlib import Path

from penstock.storage import disks
from penstock.util.units import MIB

from ..framework.waiting import wait_until
from . import page_reader
from .lab import BUSES, DISK_BYTES

# Each job checks what it has written after this many writes.
BACKLOG = 16
BLOCK_BYTES = 8192
_KERNEL_COMPLAINTS = re.compile(r".*(I/O error|is not a head|out of range|blocked for|Oops).*")


class Background:
    """A program that runs until it is interrupted or finds a fault."""

    def __init__(self, machine, *command):
        self.machine = machine
        self.files = f"/run/{command[0]}"
        script = """files=$1; shift; rm -f "$files".*; dmesg --clear
            (set +e; sh -c 'echo $$ >"$0.pid"; exec "$@"' "$files" "$@"; echo $? >"$files.status"
            ) >"$files.out" 2>&1 &"""
        machine.guest.shell(script, self.files, *command)

    def ending(self):
        """Its exit status and output, once it has ended."""
        script = 'test ! -s "$1.status" || cat "$1.status" "$1.out"'
        return self.machine.guest.shell(script, self.files)

    def stop(self):
        """Returns its output. A request that never completes keeps it from ending."""
        assert not (early := self.ending()), early
        self.machine.guest.shell('kill -TERM "$(cat "$1.pid")"', self.files)
        output = wait_until(self.ending, "its last requests")
        assert not _KERNEL_COMPLAINTS.search(log := self.machine.guest.run("dmesg")), log
        return output


class Fio(Background):
    """Random reads and writes on each queue of each disk. Every write is read back and checked.

    fio tells a block from an older version of itself only if it runs by loops, not by time.
    """

    def __init__(self, machine, names):
        self.names = names
        options = ["--output-format=json", "--ioengine=libaio", "--direct=1", "--thread"]
        options += ["--rw=randrw", "--rwmixread=25", f"--bs={BLOCK_BYTES}", "--iodepth=4"]
        options += ["--size=512k", "--loops=10000000", "--disk_util=0"]
        options += ["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0"]
        options += [f"--verify_backlog={BACKLOG}", "--exitall_on_error"]
        for name in names:
            device = machine.guest.find_disk(name, timeout_s=120).path
            for cpu in (0, 1):
                options += [f"--name={name}-{cpu}", f"--filename={device}"]
                options += [f"--cpus_allowed={cpu}", f"--offset={cpu}m"]
        super().__init__(machine, "fio", *options)

    def _writes(self):
        target = self.machine.site.target
        bdevs = target.call("bdev_get_iostat")["bdevs"]
        counts = {bdev["name"]: bdev["num_write_ops"] for bdev in bdevs}
        return {disk.name: counts[disk.bdev] for disk in disks.list_disks(target)}

    def goes_on(self, writes=4 * BACKLOG):
        """Wait for more writes to each disk: by default, until all earlier ones are checked."""
        before, polls = self._writes(), iter(range(1, 1 << 30))

        def advanced():
            if next(polls) % 50 == 0:
                assert not (ending := self.ending()), ending
            now = self._writes()
            return all(now[name] >= before[name] + writes for name in self.names)

        wait_until(advanced, f"writes to {self.names}")

    def finish(self):
        self.goes_on()
        output = self.stop()
        jobs = json.loads(output[output.index("{") :])["jobs"]
        assert len(jobs) == 2 * len(self.names)
        for job in jobs:
            assert job["error"] == 0, output
            assert job["read"]["io_bytes"] > 0 < job["write"]["io_bytes"], output


@contextmanager
def verifying(machine, names=BUSES):
    """Keep fio going from before the block until after it."""
    fio = Fio(machine, names)
    fio.goes_on(writes=8)
    yield fio
    fio.finish()


@contextmanager
def reading_pages(machine):
    """Keep page_reader.py going on the far end of both splits."""
    offset = DISK_BYTES - 8 * MIB
    with machine.drive.open("r+b") as drive:
        for index in range(len(BUSES)):
            drive.seek(index * DISK_BYTES + offset)
            drive.writelines(map(page_reader.chunk, range(page_reader.CHUNKS)))
    devices = [machine.guest.find_disk(bus).path for bus in BUSES]
    source = Path(page_reader.__file__).read_text()
    reader = Background(machine, "python3", "-ISc", source, str(offset), *devices)

    def laps():
        assert not (ending := reader.ending()), ending
        return machine.guest.run("cat", f"{reader.files}.out").count("lap")

    def finishes_a_lap():
        before = laps()
        wait_until(lambda: laps() > before + 1, "the page reader")

    wait_until(laps, "the page reader")
    yield finishes_a_lap
    reader.stop()
