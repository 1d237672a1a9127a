"""The NoCloud seed: a small FAT disk from which cloud-init sets a guest up.

It is written with mtools, so it needs no mount and no privilege.
"""

import tempfile
from pathlib import Path

from penstock.util import processes, templates

READY_FILE = "/run/penstock-ready"
NO_CLOUD_INIT = "systemd.unit=qemu-guest-agent.service"
"""On a guest's kernel command line. Its agent is then given `setup_script`."""


def setup_script() -> str:
    """What makes a guest ready, at each boot."""
    return templates.render("vm-images/cloud-init/setup.sh.j2", ready_file=READY_FILE)


def seed_files(hostname: str) -> dict[str, str]:
    """The text of each file of a seed, by name."""
    values = {"hostname": hostname, "script": setup_script()}
    return {
        name: templates.render(f"vm-images/cloud-init/{name}.j2", **values)
        for name in ("meta-data", "user-data")
    }


def write_seed(seed: Path, hostname: str) -> None:
    """Make the seed disk of one guest."""
    processes.run("mkfs.vfat", "-n", "CIDATA", "-C", seed, "256")
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in seed_files(hostname).items():
            Path(scratch, name).write_text(text)
            processes.run("mcopy", "-i", seed, Path(scratch, name), "::")
