"""The pytest plugin, in another project. tests/docs runs the manual's example of its fixtures."""

import subprocess
import sys


def run_pytest(folder, source):
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_mine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_project_with_its_own_target_keeps_it_and_loads_nothing_of_ours(tmp_path):
    source = """
import sys, pytest

@pytest.fixture
def target():
    return "mine"

def test_mine(target):
    assert target == "mine"
    loaded = {name for name in sys.modules if name.startswith(("penstock", "libvirt", "pydantic"))}
    assert loaded == {"penstock", "penstock.pytest_plugin"}
"""
    output = run_pytest(tmp_path, source)
    assert "1 passed" in output, output
