"""Whole runs of the command: the demo, and runs that fail or are cut short."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
import xml.etree.ElementTree as ET
from contextlib import closing
from pathlib import Path

import libvirt
import pytest

from penstock.fleets import lifecycle
from penstock.specs import FleetSpec, TargetSpec
from penstock.util import processes
from penstock.vm import fleet_state, guest_image, hypervisor
from penstock.vm.guests import GuestError


@pytest.mark.quiet
def test_demo_holds_four_guests_to_their_limits_and_leaves_nothing(penstock, tmp_path, leftovers):
    done = penstock("demo", "--output", tmp_path)

    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    assert [sample["stack"] for sample in case["samples"]] == [
        "blk/split",
        "scsi/split",
        "blk/lvol",
        "scsi/lvol",
    ]
    for sample, control in zip(case["samples"], case["control"], strict=True):
        assert sample["read"]["iops"] == pytest.approx(case["limit_iops"], rel=0.05)
        assert control["read"]["iops"] > 1.25 * case["limit_iops"]
        assert sample["target_ios"] >= sample["read"]["ios"] > 0
        assert sample["vm"] in done.stdout
    assert str(tmp_path / "report.html") in done.stdout
    assert "Passed" in (tmp_path / "report.html").read_text()
    assert ET.parse(tmp_path / "junit.xml").getroot().attrib == {
        "tests": "4",
        "failures": "0",
        "errors": "0",
    }
    assert leftovers() == []


def test_fio_of_another_version_is_named_before_any_guest_boots(penstock, tmp_path, leftovers):
    image = guest_image.ensure()
    fio = tmp_path / "fio"
    fio.write_text("#!/bin/sh\necho fio-9.99\n")
    fio.chmod(0o755)
    # This is the image that a host with that fio would build from the same Debian.
    digest = guest_image.recipe_hash(guest_image.RECIPE, "fio-9.99\n")
    (tmp_path / f"guest-{digest}").symlink_to(image.folder)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PENSTOCK_CACHE_DIR": str(tmp_path)}

    failed = penstock("demo", "--output", tmp_path / "out", status=1, env=env)

    theirs = processes.run("fio", "--version").strip()
    assert failed.stderr.startswith(
        f"penstock: the host has fio-9.99 and the guest image has {theirs}"
    )
    assert leftovers() == []


@pytest.mark.slow
def test_guest_whose_kernel_panics_is_named_with_its_console(monkeypatch, leftovers):
    for name in ("KERNEL_COMMAND_LINE", "EMULATED_COMMAND_LINE"):
        monkeypatch.setattr(
            guest_image, name, f"{getattr(guest_image, name)} rdinit=/missing root=/dev/none"
        )

    with pytest.raises(GuestError) as failure:
        lifecycle.up("broken", FleetSpec(), TargetSpec())

    assert str(failure.value).startswith("broken-0 did not come up")
    assert "Unable to mount root" in str(failure.value).splitlines()[-1]
    assert leftovers() == []


@pytest.mark.slow
def test_guest_that_is_too_slow_is_named(penstock, leftovers):
    failed = penstock("fleet", "up", "slow", "--accel", "tcg", "--boot-timeout", "1s", status=1)

    assert "slow-0 did not come up in 1 s" in failed.stderr
    assert leftovers() == []


@pytest.fixture
def booting(penstock_command, tmp_path):
    """A run whose guest has just been started."""
    plan = tmp_path / "plan.toml"
    plan.write_text('name = "cut"\n[target]\nbackend = "malloc"\n[load]\nruntime = "1m"\n')
    command = [penstock_command, "run", plan, "--output", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("Booting" in line for line in run.stderr)
        while lifecycle.statuses(fleet_state.load("cut")) != {"cut-0": "running"}:
            assert run.poll() is None
            time.sleep(0.1)
        yield run
        run.terminate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.slow
def test_interrupted_run_leaves_nothing_even_if_interrupted_again(booting, leftovers, number):
    for _ in range(3):
        booting.send_signal(number)
        time.sleep(0.1)

    assert booting.wait() == 128 + number
    assert "Traceback" not in booting.stderr.read()
    assert leftovers() == []


@pytest.mark.slow
def test_what_a_killed_run_left_goes_with_the_next_command(booting, penstock, leftovers):
    booting.kill()
    booting.wait()
    assert any("qemu-system" in leftover for leftover in leftovers())

    assert "Removing fleet cut" in penstock("run", "--list").stderr

    assert leftovers() == []


@pytest.mark.slow
def test_run_whose_target_dies_ends_with_its_log(booting, leftovers):
    assert any("Running randread" in line for line in booting.stderr)

    os.kill(fleet_state.load("cut").penstockd.pid, signal.SIGKILL)

    assert booting.wait() == 1
    assert "penstockd has ended. Its log ends:" in booting.stderr.read()
    assert leftovers() == []


def _await(run, step):
    assert any(step in line for line in run.stderr), f"the run ended before {step!r}"


def _cgroups_of(state):
    return list(Path("/sys/fs/cgroup").glob(f"**/penstock-{state.cgroup}"))


@pytest.fixture
def users_libvirt():
    """A libvirt that is not a run's own, with a domain whose name looks like one of ours."""
    folder = Path(tempfile.mkdtemp(prefix="users-", dir="/var/tmp"))
    folder.chmod(0o711)
    daemon = hypervisor.start_private(folder)
    try:
        with closing(hypervisor.connect(hypervisor.private_uri(folder))) as connection:
            domain = connection.defineXML(
                "<domain type='qemu'><name>cut-1</name><memory>65536</memory>"
                "<os><type arch='x86_64'>hvm</type></os></domain>"
            )
            domain.createWithFlags(libvirt.VIR_DOMAIN_START_PAUSED)
            try:
                yield connection
            finally:
                for each in connection.listAllDomains(libvirt.VIR_CONNECT_LIST_DOMAINS_ACTIVE):
                    each.destroy()
    finally:
        processes.stop(daemon)
        shutil.rmtree(folder)


@pytest.mark.slow
def test_run_cut_short_twice_leaves_only_its_cases_and_then_resumes(
    penstock_command, penstock, users_libvirt, tmp_path, leftovers
):
    drive, out = tmp_path / "drive.raw", tmp_path / "out"
    drive.write_bytes(bytes(8 << 20) + b"beyond the disks" * 4096)
    before = drive.read_bytes()
    plan = tmp_path / "plan.toml"
    plan.write_text(
        'name = "cut"\n[target]\npath = "drive.raw"\ncpu_limit = "80%"\n'
        '[fleet]\ndisk_size = "8M"\nsetup = "agent"\n'
        "[load]\nramp = 0\nruntime = 4\nqueue_depth = [1, 2, 3]\nprecondition = false\n"
    )
    arguments = ["run", plan, "--output", out, "--connect", users_libvirt.getURI()]
    users_domain = users_libvirt.lookupByName("cut-1").XMLDesc()

    for depth, number, flags in ((2, signal.SIGINT, []), (3, signal.SIGKILL, ["--resume"])):
        command = [penstock_command, *arguments, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
            _await(run, f"Running randread at depth {depth}")
            state = fleet_state.load("cut")
            assert _cgroups_of(state)
            run.stderr.close()  # As when Ctrl-C ends the `tee` that it is piped to.
            run.send_signal(number)
        if number == signal.SIGKILL:
            penstock("fleet", "list")
        assert (leftovers(), _cgroups_of(state)) == ([], [])
        assert [each.XMLDesc() for each in users_libvirt.listAllDomains()] == [users_domain]
        assert ET.parse(out / "junit.xml").find(".//error").text == "interrupted"

    assert "add --resume" in penstock(*arguments, status=1).stderr
    changed = penstock(*arguments, "--resume", "--set", "load.runtime=5", status=1)
    assert "load.runtime was 4 and is now 5" in changed.stderr
    done = penstock(*arguments, "--resume", "--json")

    assert done.stderr.count("Running randread") == 1
    assert [case["queue_depth"] for case in json.loads(done.stdout)["cases"]] == [1, 2, 3]
    assert not (out / "unfinished.jsonl").exists()
    assert drive.read_bytes() == before
