"""No load overwrites known data unless it is forced, whichever way it reaches the disk."""

import os

import pytest

from penstock.storage import files
from penstock.target import running_target
from penstock.util import processes
from penstock.util.units import MIB


def put(file, offset, data):
    with file.open("r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def qemu_image(kind):
    def write(file):
        processes.run("qemu-img", "create", "-f", kind, file, "1M")
        os.truncate(file, 16 * MIB)

    return write


CONTENTS = {
    "ext4": lambda file: processes.run("mkfs.ext4", "-q", file),
    "FAT": lambda file: processes.run("mkfs.vfat", file),
    "GPT": lambda file: put(file, 16 * MIB - 512, b"EFI PART"),
    "VMDK": qemu_image("vmdk"),
    "VHD image": qemu_image("vpc"),
    "VHDX": qemu_image("vhdx"),
    "VDI": qemu_image("vdi"),
}


def file_with(content, file):
    files.create_file(file, 16 * MIB)
    if content:
        CONTENTS[content](file)
    return file


@pytest.fixture
def serve(folder):
    """Serves a new file with this content. Returns the file and its socket."""
    with running_target(folder, extra_args=["--no-pci"]) as running:

        def serve(name, content, bus="blk", block_size=512):
            file, call = file_with(content, folder / f"{name}.raw"), running.client.call
            call("bdev_aio_create", name=name, filename=file, block_size=block_size)
            if bus == "blk":
                call("vhost_create_blk_controller", ctrlr=name, dev_name=name, packed_ring=True)
            else:
                call("vhost_create_scsi_controller", ctrlr=name)
                unit = {"scsi_target_num": 0, "bdev_name": name}
                call("vhost_scsi_controller_add_target", ctrlr=name, **unit)
            return file, folder / "vhost" / name

        yield serve


@pytest.mark.parametrize(
    ("content", "bus", "block_size", "flags"),
    [
        ("ext4", "blk", 512, "-w write -o 512 -q 1"),
        ("ext4", "scsi", 4096, "-w verify"),
        ("GPT", "blk", 512, "-w rw -o 3m -q 1 --packed --indirect"),
    ],
)
def test_vhost_load_overwrites_known_data_only_by_force(
    perf, serve, content, bus, block_size, flags
):
    empty, first = serve("empty", None)
    file, socket = serve("used", content, bus, block_size)
    before = file.read_bytes()

    refused = perf.run("--blk", first, f"--{bus}", socket, *flags.split())

    assert refused.returncode == 1
    assert all(part in refused.stderr for part in (str(socket), content, "--force"))
    assert file.read_bytes() == before and empty.stat().st_blocks == 0
    perf.report("--blk", first, *flags.split())
    perf.report(f"--{bus}", socket, "-w", "randread")
    perf.report(f"--{bus}", socket, "-w", "write", "--force")
    assert file.read_bytes() != before


@pytest.mark.parametrize("content", [*CONTENTS, None])
def test_signature_names_what_a_file_holds(folder, content):
    program = str(processes.find_own_program("penstock-perf"))

    said = processes.run(program, "signature", file_with(content, folder / "file"))

    assert content in said if content else said == ""
