"""The NoCloud seed: a small FAT disk from which cloud-init sets a guest up.

It is written with mtools, so it needs no mount and no privilege.
"""

import tempfile
from pathlib import Path

from penstock.util import processes, templates

READY_FILE = "/run/penstock-ready"
NO_CLOUD_INIT = "systemd.unit=qemu-guest-agent.service"
"""The kernel argument that skips cloud-init. The guest's agent then runs `setup_script`."""


def setup_script() -> str:
    """The shell script that sets a guest up at each boot."""
    return templates.render("vm-images/cloud-init/setup.sh.j2", ready_file=READY_FILE)


def write_seed(seed: Path, hostname: str) -> None:
    processes.run("mkfs.vfat", "-n", "CIDATA", "-C", seed, "256")
    values = {"hostname": hostname, "script": setup_script()}
    with tempfile.TemporaryDirectory() as scratch:
        for file in (Path(scratch, "meta-data"), Path(scratch, "user-data")):
            file.write_text(templates.render(f"vm-images/cloud-init/{file.name}.j2", **values))
            processes.run("mcopy", "-i", seed, file, "::")
