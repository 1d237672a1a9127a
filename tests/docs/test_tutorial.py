"""The first-disk tutorial runs as printed, in one shell, and prints what the page shows."""

import contextlib
import os
import re
import signal
import subprocess

from ..framework.mock_libvirt import MockLibvirt, definition
from .pages import code_blocks

PAGE = "docs/start/install.md"
END_OF_STEP = "=== end of step, status "


def steps():
    """Each command after a `$ ` prompt, with the lines that are shown below it."""
    transcript = "".join(code_blocks(PAGE, "console"))
    found = [step.splitlines() for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]]
    return [(command, shown) for command, *shown in found]


def matches(shown, printed):
    """Whether the output is what the page shows, where `...` is any text and spacing is free."""
    pieces = " ".join(" ".join(shown).split()).split("...")
    return re.fullmatch(".*".join(re.escape(p) for p in pieces), " ".join(printed.split()))


def run_in_one_shell(commands, home, libvirt_uri):
    """Returns the output and the exit status of each command."""
    script = "".join(f'{command}\necho "{END_OF_STEP}$?"\n' for command in commands)
    environment = os.environ | {"HOME": str(home), "LIBVIRT_DEFAULT_URI": libvirt_uri}
    shell = subprocess.Popen(
        ["bash", "-c", script],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = shell.communicate(timeout=180)
    finally:
        # A step that fails can leave the tutorial's target running.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return re.findall(rf"(.*?){END_OF_STEP}(\d+)\n", output, re.DOTALL)


def test_tutorial_runs_as_printed(state_dir, programs_in_path):
    home, libvirt_dir = state_dir / "home", state_dir / "libvirt"
    home.mkdir()
    libvirt_dir.mkdir()
    [memory_backing] = code_blocks(PAGE, "xml")
    with MockLibvirt(libvirt_dir) as libvirt:
        domain = libvirt.qemu.defineXML(definition("my-vm", memory=memory_backing))
        outcomes = run_in_one_shell([command for command, _ in steps()], home, libvirt.qemu_uri)
        for (command, shown), (printed, status) in zip(steps(), outcomes, strict=True):
            assert status == "0", f"$ {command}\n{printed}"
            assert matches(shown, printed), f"$ {command}\n{printed}"
        assert "vhostuser" not in domain.XMLDesc()
    assert not (home / "tutorial").exists()


def test_output_that_differs_from_the_page_is_noticed():
    shown = ["Disk   State ...", "data   up ..."]
    assert matches(shown, "Disk State Bus\ndata up blk\n")
    assert not matches(shown, "Disk State Bus\ndata down blk\n")
    assert not matches([], "a warning\n")
