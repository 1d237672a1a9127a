"""The fixtures for users, run as a user would: in another project, with the manual's example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MANUAL = Path(__file__).parents[2] / "docs" / "limits.md"


def run_pytest(folder, source, *flags):
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "test_mine.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "--strict-markers", *flags]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def example():
    [source] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    return source


@pytest.mark.quiet
def test_example_with_a_target_passes_and_leaves_nothing(tmp_path, state_dir):
    # In the manual's 2 s, the host would only have to stall for 0.15 s to miss the tolerance.
    source = re.sub(r'runtime="\w+"', 'runtime="7s"', example())
    output = run_pytest(tmp_path, source, "-m", "not penstock_fleet")
    assert "1 passed, 2 deselected" in output, output
    assert list(state_dir.iterdir()) == []


@pytest.mark.slow
def test_example_with_guests_passes_and_leaves_nothing(tmp_path, state_dir):
    output = run_pytest(tmp_path, example(), "-m", "penstock_fleet")
    assert "2 passed, 1 deselected" in output, output
    assert list(state_dir.iterdir()) == []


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
