"""Packages of the programs that `make build` made, each built once."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run(tmp_path_factory, checkout):
    """Runs a command as a user would: elsewhere, and with no way to the checkout's programs."""
    folders = os.environ["PATH"].split(os.pathsep)
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "PENSTOCKD"))}
    clean["PATH"] = os.pathsep.join(f for f in folders if not Path(f).is_relative_to(checkout))
    elsewhere = tmp_path_factory.mktemp("elsewhere")

    def run(*command, status=0, cwd=elsewhere, **env):
        done = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            cwd=cwd,
            env=clean | {name: str(value) for name, value in env.items()},
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def run_engine_plan(run, tmp_path):
    """Has an installed `penstock` run a shipped plan that needs the fio engine."""

    def run_plan(penstock):
        settings = ["matrix.engine=fio-bdev", "load.pattern=randread", "load.runtime=1"]
        flags = [f"--set={setting}" for setting in [*settings, "load.ramp=0"]]
        run(penstock, "run", "bdev-latency", "--scale", *flags, "--output", tmp_path / "plan")
        cases = json.loads((tmp_path / "plan/results.json").read_text())["bdev_cases"]
        assert {case["engine"] for case in cases} == {"fio-bdev"}
        assert all(case["iops"] > 0 for case in cases)

    return run_plan


@pytest.fixture(scope="session")
def deb(run, checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    run(checkout / "appliance/debian/build-deb", folder)
    [package] = folder.iterdir()
    return package


@pytest.fixture(scope="session")
def hatchling(run, checkout):
    def build(target, folder, **settings):
        command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder]
        return run(*command, cwd=checkout, **settings)

    return build


@pytest.fixture(scope="session")
def wheel(hatchling, checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    hatchling("wheel", folder, PENSTOCK_PROGRAMS=checkout / "build/cargo/release")
    [package] = folder.iterdir()
    return package
