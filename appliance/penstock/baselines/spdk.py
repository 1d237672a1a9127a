"""The `vhost` application of an SPDK tree that the user has built."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from penstock.baselines import common
from penstock.errors import PenstockError
from penstock.host.facts import Obstacle
from penstock.load import spdk
from penstock.specs import FleetSpec, TargetSpec
from penstock.target import Target, check_socket_path
from penstock.util import units
from penstock.vm import fleet_storage
from penstock.vm.fleet_state import FleetState, Member
from penstock.vm.guests import Guest

_MEMORY_MIB = 1024
_BUFFERS_MIB_PER_DISK = 8
_BASE, _POOL = "storage", "pool"


class Spdk(common.VhostUserBaseline):
    """The stacks spdk/BUS/split and spdk/BUS/lvol. Its reactors pin themselves."""

    def obstacle(self, target_spec: TargetSpec) -> Obstacle | None:
        try:
            spdk.find_program(target_spec.spdk_dir, "vhost")
        except PenstockError as error:
            return Obstacle(str(error), "set spdk_dir to a built SPDK tree")
        return None

    def serve(self, state: FleetState, spec: FleetSpec, target_spec: TargetSpec) -> None:
        client, sources = Target(state.rpc_socket), fleet_storage.sources(state, spec, target_spec)
        memory_mib = _MEMORY_MIB + _BUFFERS_MIB_PER_DISK * spec.vms
        if target_spec.backend == "malloc":
            memory_mib += fleet_storage.needed_bytes(spec) // units.MIB
        sockets = common.socket_dir(state)
        program = spdk.find_program(target_spec.spdk_dir, "vhost")
        words = spdk.app_command(program, state.target_cores, state.rpc_socket, memory_mib)
        words += ["-S", sockets, "--wait-for-rpc"]
        process = self.spawn(state, words, spdk.environment(state.folder))
        # What a guest wrote in an earlier run may look like a partition table or a pool.
        spdk.initialise(process, state.baseline_log, client, spec.vms, examine=False)
        block_size = target_spec.block_size
        for index, source in enumerate(sources):  # All must open before one is written.
            client.call(
                f"bdev_{target_spec.backend}_create",
                name=fleet_storage.numbered(_BASE, index),
                block_size=block_size,
                filename=source if isinstance(source, Path) else None,
                num_blocks=None if isinstance(source, Path) else source // block_size,
            )
        for index, share, members in fleet_storage.by_drive(state, spec, len(sources)):
            for member, bdev in zip(members, _cut(state, index, share, members), strict=True):
                check_socket_path(sockets / member.disk)
                scsi = "scsi" in member.stack
                export(client, member.disk, bdev, scsi=scsi, cpumask=state.cpumask_for(member))
                member.given_serial = _serial(bdev, scsi=scsi)

    def served_ios(self, state: FleetState, guests: Sequence[Guest]) -> dict[str, int]:
        client = Target(state.rpc_socket)
        counts, served = fleet_storage.ios_by_bdev(client), {}
        for name, controller in client.controllers().items():
            details = controller["backend_specific"]
            luns = [lun for unit in details.get("scsi", []) for lun in unit["luns"]]
            bdevs = [lun["bdev_name"] for lun in luns] or [details.get("block", {}).get("bdev")]
            served[name] = counts.get(bdevs[0], 0)
        return served

    def additions(self, state: FleetState) -> list[str]:
        if not (state.pools and state.baseline and state.baseline.is_running()):
            return []
        own = {f"{pool}/{member.disk}" for pool in state.pools for member in state.members}
        aliases = (each["alias"] for each in Target(state.rpc_socket).call("bdev_lvol_get_lvols"))
        return [f"volume {alias}" for alias in aliases if alias not in own]

    def versions(self, state: FleetState) -> dict[str, str]:
        return {"SPDK": Target(state.rpc_socket).version().removeprefix("SPDK ")}

    def remove(self, state: FleetState) -> None:
        if state.baseline and state.baseline.is_running():
            # If a pool stayed on its drive, the next run would refuse the drive.
            for pool in state.pools:
                with suppress(PenstockError):
                    Target(state.rpc_socket).call("bdev_lvol_delete_lvstore", lvs_name=pool)
        super().remove(state)


def export(client: Target, name: str, bdev: str, *, scsi: bool, cpumask: str | None = None) -> None:
    """Give a bdev a controller of its own, using only parameters that SPDK has."""
    if scsi:
        client.call("vhost_create_scsi_controller", ctrlr=name, cpumask=cpumask)
        client.call(
            "vhost_scsi_controller_add_target", ctrlr=name, scsi_target_num=0, bdev_name=bdev
        )
    else:
        client.call("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, cpumask=cpumask)


def _serial(bdev: str, *, scsi: bool) -> str:
    """SPDK's serial number is the bdev's name, truncated, and for blk padded with spaces."""
    return bdev[:31] if scsi else bdev[:20].ljust(20)


def _cut(state: FleetState, drive: int, spec: FleetSpec, members: list[Member]) -> list[str]:
    """Create a bdev for each guest of a drive, laid out as `fleet_storage` does for penstockd."""
    client, pool = Target(state.rpc_socket), fleet_storage.numbered(_POOL, drive)

    def split(base: str, count: int, size_bytes: int) -> list[str]:
        sizes = {"split_count": count, "split_size_mb": size_bytes // units.MIB}
        return list(client.call("bdev_split_create", base_bdev=base, **sizes))

    split_bytes, pool_bytes = fleet_storage.shares(spec)
    split_base = pool_base = fleet_storage.numbered(_BASE, drive)
    if split_bytes and pool_bytes:
        split_base, pool_base = split(split_base, 2, max(split_bytes, pool_bytes))
    parts = split(split_base, split_bytes // spec.disk_size, spec.disk_size) if split_bytes else []
    if pool_bytes:
        state.pools.append(pool)
        state.save()
        options = {"cluster_sz": units.MIB, "clear_method": "none"}
        client.call("bdev_lvol_create_lvstore", bdev_name=pool_base, lvs_name=pool, **options)
    volume = {"lvs_name": pool, "size_in_mib": spec.disk_size // units.MIB, "clear_method": "none"}
    return [
        client.call("bdev_lvol_create", lvol_name=member.disk, thin_provision=spec.thin, **volume)
        if member.stack.endswith("/lvol")
        else parts.pop(0)
        for member in members
    ]
