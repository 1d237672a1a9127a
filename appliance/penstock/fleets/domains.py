"""A fleet's libvirt domains. Only those that carry the fleet's id are ever touched."""

import xml.etree.ElementTree as ET
from contextlib import closing, suppress

import libvirt

from penstock import baselines
from penstock.errors import PenstockError
from penstock.host.facts import Accel
from penstock.specs import FleetSpec
from penstock.storage import disks
from penstock.target import Target
from penstock.util.progress import Progress, silent
from penstock.vm import (
    cloud_images,
    disk_owners,
    domains,
    guest_definition,
    guest_image,
    guests,
    hypervisor,
)
from penstock.vm.cloud_guests import CloudGuest
from penstock.vm.fleet_state import FleetState

_MAX_TCG_GUESTS_WITH_CLOUD_INIT = 4


def uses_cloud_init(spec: FleetSpec, accel: Accel) -> bool:
    """Whether cloud-init sets the guests up. Under TCG it takes two thirds of the boot time."""
    if spec.image:
        return True
    if spec.setup == "auto":
        return accel == "kvm" or spec.vms <= _MAX_TCG_GUESTS_WITH_CLOUD_INIT
    return spec.setup == "cloud-init"


def define(
    state: FleetState,
    spec: FleetSpec,
    connection: libvirt.virConnect,
    image: guest_image.Image,
    progress: Progress = silent,
) -> list[guests.Guest]:
    """Define the guests, each with its disk, and start none."""
    target, baseline = Target(state.rpc_socket), baselines.of(state)
    qemu_uid = hypervisor.qemu_uid(connection)
    home = hypervisor.private_home(state.folder)
    emulator = spec.emulator.absolute() if spec.emulator else None
    qemu = hypervisor.qemu_of(connection, emulator)
    served = {} if baseline else {disk.name: disk for disk in disks.list_disks(target)}
    cloud_image = (
        cloud_images.copy(spec.image, state.folder, qemu_uid, progress) if spec.image else None
    )
    kind, defined = CloudGuest if cloud_image else guests.Guest, []
    assert state.placement
    for member, placed in zip(state.members, state.placement.guests, strict=True):
        boot_disk = served[member.boot_disk] if member.boot_disk else None
        if boot_disk:
            disks.grant(target, boot_disk, qemu_uid)
        domain_spec = guest_definition.DomainSpec(
            name=member.name,
            fleet_id=state.id,
            folder=state.folder / member.name,
            image=image,
            cloud_image=cloud_image,
            accel=state.accel,
            hugepages=state.hugepages,
            memory_bytes=spec.memory,
            cpus=placed.vcpus,
            emulator_cpus=placed.emulator,
            memory_node=placed.memory_node,
            page_bytes=spec.page_size,
            # The path that a private libvirtd would choose is too long for a socket.
            agent_socket=home / f"{member.name}.agent" if state.libvirtd else None,
            boot_socket=boot_disk.socket if boot_disk else None,
            emulator=emulator,
            cgroup=spec.cgroup,
            is_crowded=state.is_crowded,
            cloud_init=uses_cloud_init(spec, state.accel),
        )
        guest_definition.write_files(domain_spec, qemu_uid)
        definition = guest_definition.render(domain_spec)
        guest_definition.add_fio_channel(definition, domain_spec.folder)
        if baseline:
            baseline.add_disk(definition, state, member, qemu_uid, qemu)
        else:
            disk = served[member.disk]
            disks.grant(target, disk, qemu_uid)
            domains.add_disk(definition, disk.bus, disk.socket, qemu=qemu, packed=disk.packed)
        with hypervisor.explained(f"cannot define {member.name}"):
            domain = connection.defineXML(domains.to_text(definition))
        for name in (member.disk, member.boot_disk):
            if name in served:
                disks.set_domain(target, name, disk_owners.record_of(domain))
        defined.append(kind(domain, domain_spec.console_log))
    return defined


def list_defined(state: FleetState, connection: libvirt.virConnect) -> list[libvirt.virDomain]:
    names = {member.name for member in state.members}
    return [
        domain
        for domain in connection.listAllDomains()
        if domain.name() in names
        and guest_definition.fleet_id(ET.fromstring(domain.XMLDesc())) == state.id
    ]


def remove(state: FleetState) -> None:
    """Stop and undefine the domains in parallel, since QEMU is slow to exit."""
    with (
        closing(hypervisor.connect(state.uri)) as connection,
        hypervisor.explained(f"cannot take fleet {state.name} down"),
    ):
        guests.in_parallel(_remove, list_defined(state, connection))
        # The target may be down, or not be penstockd. `disk delete` clears a stale record.
        with suppress(PenstockError):
            target, uri = Target(state.rpc_socket), disk_owners.recorded_uri(connection)
            gone = {member.name for member in state.members}
            gone -= {domain.name() for domain in connection.listAllDomains()}
            for disk in disks.list_disks(target):
                if disk.domain and disk.domain.uri == uri and disk.domain.name in gone:
                    disks.set_domain(target, disk.name, None)


def _remove(domain: libvirt.virDomain) -> None:
    if domain.isActive():
        domain.destroy()
    domain.undefineFlags(libvirt.VIR_DOMAIN_UNDEFINE_NVRAM)  # UEFI keeps its variables there.
