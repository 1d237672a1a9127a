"""What a fleet must show on any stack."""

import os
from contextlib import suppress
from pathlib import Path

from penstock.fleets import lifecycle
from penstock.host import cgroups
from penstock.specs import FleetSpec

DISK_BYTES = 32 << 20


def check_stack(stack, target_spec, verify, leftovers, *, counts=True, **keys):
    """One guest writes its disk and reads it back, and nothing is left. Returns the versions."""
    spec = FleetSpec(stack=stack, disk_size=DISK_BYTES, **{"setup": "agent"} | keys)
    with lifecycle.running_fleet("stack", spec, target_spec) as fleet:
        state, (guest,), (member,) = fleet.state, fleet.guests, fleet.state.members
        disk = guest.find_disk(member.serial)
        assert disk.path.startswith("/dev/sd" if "scsi" in stack else "/dev/vd")
        shown = guest.run("blockdev", "--getsize64", "--getss", disk.path).split()
        assert shown == [str(DISK_BYTES), str(target_spec.block_size)]
        before, before_s = fleet.served_ios(), fleet.target_cpu_s()

        if target_spec.backend == "null":
            guest.run("dd", f"if={disk.path}", "of=/dev/null", "bs=4k", "iflag=direct")
        else:
            verify(guest, disk.path, "--name=check", "--bs=4k", "--size=16m")

        if counts:
            assert fleet.served_ios()[member.disk] - before[member.disk] >= 8192
        else:
            assert before is None
        assert fleet.target_cpu_s() > before_s
        threads = [worker.pid for worker in state.workers]
        if server := lifecycle.server_of(state):
            threads = [int(task.name) for task in Path(f"/proc/{server.pid}/task").iterdir()]
        placements = []
        for thread in threads:
            # The thread of an RPC client ends soon after its call.
            with suppress(ProcessLookupError):
                placements.append(os.sched_getaffinity(thread))
        assert set(state.target_cores) in placements
        limit = cgroups.show(state.cgroup)
        assert (limit and limit.cpu_percent) == target_spec.cpu_limit
        fleet.check_alive()
        versions = fleet.versions()
    assert leftovers() == []
    assert list(Path("/sys/fs/cgroup").glob(f"**/penstock-{state.cgroup}")) == []
    return versions
