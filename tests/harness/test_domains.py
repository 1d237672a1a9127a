"""Domain XML is valid for plain virsh, and keeps a user's text as text."""

import re
import xml.etree.ElementTree as ET
from pathlib import Path

import libvirt
import pytest

from penstock.vm import domains, guest_definition, guest_image
from penstock.vm.emulators import Qemu

from ..framework.mock_libvirt import definition

AWKWARD = Path("/srv/a <b> & 'c', \"d\"/socket")


def render(**changes):
    spec = {
        "name": "vm",
        "fleet_id": "1234",
        "folder": Path("/srv/a & b"),
        "image": guest_image.Image(Path("/srv/image")),
        "accel": "tcg",
        "hugepages": False,
        "memory_bytes": 1 << 28,
        "cpus": [3, 5],
    }
    return guest_definition.render(guest_definition.DomainSpec(**spec | changes))


def arguments(domain):
    return [argument.get("value") for argument in domain.iterfind("{*}commandline/{*}arg")]


@pytest.mark.parametrize("hugepages", [False, True])
def test_rendered_domain_passes_libvirts_schema(hugepages):
    domain = render(hugepages=hugepages, accel="kvm")
    guest_definition.add_fio_channel(domain, Path("/run/guest"))
    domains.add_disk(domain, "blk", Path("/run/blk"), queues=2)
    domains.add_disk(domain, "scsi", Path("/run/scsi"), queues=2)
    assert domain.get("type") == "kvm"
    domain.set("type", "test")

    connection = libvirt.open("test:///default")
    defined = connection.defineXMLFlags(domains.to_text(domain), libvirt.VIR_DOMAIN_DEFINE_VALIDATE)
    parsed = ET.fromstring(defined.XMLDesc())
    defined.undefine()

    assert guest_definition.fleet_id(parsed) == "1234"
    assert domains.has_shared_memory(parsed)
    assert (parsed.find("memoryBacking/hugepages") is not None) == hugepages
    assert [pin.get("cpuset") for pin in parsed.iterfind("cputune/vcpupin")] == ["3", "5"]


@pytest.mark.parametrize("bus", ["blk", "scsi"])
def test_awkward_socket_path_stays_text(bus):
    domain = render()
    domains.add_disk(domain, bus, AWKWARD)

    again = ET.fromstring(domains.to_text(domain))

    assert domains.uses_socket(again, AWKWARD)
    assert not domains.uses_socket(again, AWKWARD.parent)
    assert bus == "blk" or "'c',, " in arguments(again)[1]


def test_scsi_controllers_get_slots_of_their_own_and_leave_one_by_one():
    domain = render()
    guest_definition.add_fio_channel(domain, Path("/run/guest"))
    domains.add_disk(domain, "scsi", Path("/run/one"))
    with_one = arguments(domain)
    domains.add_disk(domain, "scsi", Path("/run/two"))
    slots = [value.partition("addr=")[2] for value in arguments(domain) if "addr=" in value]
    assert len(set(slots)) == 2

    domains.remove_scsi_disk(domain, Path("/run/two"))

    assert arguments(domain) == with_one


@pytest.mark.parametrize(("is_crowded", "pins"), [(False, ["3", "5"]), (True, ["2,3", "5"])])
def test_only_in_a_crowd_a_vcpu_moves_over_the_cpus_that_it_shares_with_qemu(is_crowded, pins):
    domain = render(is_crowded=is_crowded, emulator_cpus=[2, 3])

    assert [pin.get("cpuset") for pin in domain.iterfind("cputune/vcpupin")] == pins


def test_blk_disks_are_named_past_vdz():
    domain = render()
    for index in range(25):
        domains.add_disk(domain, "blk", Path(f"/run/{index}"))

    assert domains.free_dev(domain) == "vdab"


@pytest.mark.parametrize(("hugepages", "mode"), [(True, "strict"), (False, "preferred")])
def test_guest_is_placed_until_it_leaves_the_host(hugepages, mode):
    domain = render(hugepages=hugepages, emulator_cpus=[0, 4], memory_node=0)
    assert domain.find("cputune/emulatorpin").get("cpuset") == "0,4"
    assert domain.find("numatune/memory").attrib == {"mode": mode, "nodeset": "0"}

    guest_definition.drop_host_placement(domain)

    assert domains.to_text(domain).split() == domains.to_text(render(hugepages=hugepages)).split()


def test_guest_may_have_pages_of_1_gib():
    page = render(hugepages=True, page_bytes=1 << 30).find("memoryBacking/hugepages/page")
    assert page.attrib == {"size": "1048576", "unit": "KiB"}


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("pc-q35-7.2", ""),
        ("pc-q35-8.1", ""),
        ("pc-i440fx-8.2", ",reconnect=1"),
        ("QEMU emulator version 9.1.3 (Debian 1:9.1.3+ds-2)", ",reconnect=1"),
        ("pc-q35-9.2", ",reconnect-ms=250"),
        ("pc-q35-10.0", ",reconnect-ms=250"),
    ],
)
def test_scsi_reconnects_as_each_qemu_spells_it(text, option):
    qemu, socket = Qemu.named_in(text), Path("/run/a,reconnect=1")
    fresh, renewed = render(), render()
    domains.add_disk(fresh, "scsi", socket, qemu=qemu)
    domains.add_disk(renewed, "scsi", socket, qemu=Qemu(9, 0))

    domains.renew_scsi_reconnect(renewed, socket, qemu)

    assert arguments(fresh)[1].endswith(f"path=/run/a,,reconnect=1{option}")
    assert arguments(renewed) == arguments(fresh)
    assert domains.uses_socket(fresh, socket)


@pytest.mark.parametrize(
    ("words", "is_shared"),
    [
        ("-object memory-backend-file,id=m,mem-path=/dev/shm,share=on -numa node,memdev=m", True),
        (
            '-object {"qom-type":"memory-backend-file","id":"m","share":true} -M memory-backend=m',
            True,
        ),
        ("--object memory-backend-memfd,id=m -machine memory-backend=m", True),
        ("-object memory-backend-memfd,id=m,share=off -numa node,memdev=m", False),
        ("-object memory-backend-file,id=m,mem-path=/a,,share=on -numa node,memdev=m", False),
        ("-object memory-backend-ram,id=m,share=on -numa node,memdev=m", False),
        ("-object memory-backend-memfd,id=m -numa node,memdev=m -numa node,memdev=n", False),
        ("-object memory-backend-memfd,id=m -device ivshmem-plain,memdev=m", False),
    ],
)
def test_arguments_share_memory_only_if_all_of_it_is_in_shared_files(words, is_shared):
    domain = ET.fromstring(definition("vm", memory="", arguments=words.split()))

    assert domains.has_shared_memory(domain) == is_shared


@pytest.mark.parametrize("bus", ["blk", "scsi"])
@pytest.mark.parametrize(("vcpus", "queues"), [(128, []), (129, ["128"])])
def test_queues_are_left_to_qemu_unless_it_would_ask_for_too_many(bus, vcpus, queues):
    domain = ET.fromstring(definition("vm").replace("<os>", f"<vcpu>{vcpus}</vcpu><os>"))
    domains.add_disk(domain, bus, Path("/run/disk"))
    assert re.findall(r'queues="?(\d+)', domains.to_text(domain)) == queues
