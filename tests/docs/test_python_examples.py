"""The manual's Python examples run as printed."""

import subprocess
import sys

import pytest

from penstock import results

from ..harness import made_up_runs
from .pages import code_blocks, tracked

PAGE = "docs/reference/python.md"
FLEET_EXAMPLE, RESULTS_EXAMPLE, PYTEST_EXAMPLE = code_blocks(PAGE, "python")


def python(directory, *arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_pytest_example(directory, markers):
    (directory / "pytest.ini").write_text("[pytest]\n")
    (directory / "test_mine.py").write_text(PYTEST_EXAMPLE)
    return python(directory, "-m", "pytest", "-q", "--strict-markers", "-m", markers)


def test_no_other_page_has_an_example_that_is_not_run():
    assert [page for page in tracked("*.md") if code_blocks(page, "python", "py")] == [PAGE]


@pytest.mark.guest
def test_fleet_example_prints_the_size_of_each_disk(tmp_path, state_dir):
    lines = python(tmp_path, "-c", FLEET_EXAMPLE).split()
    assert lines == ["mine-0", str(256 << 20), "mine-1", str(256 << 20)]
    assert list(state_dir.iterdir()) == []


def test_results_example_prints_each_point(tmp_path):
    samples = [made_up_runs.sample("vm-0", 1000), made_up_runs.sample("vm-1", 500)]
    results.save(made_up_runs.run([made_up_runs.case(samples)]), tmp_path / "results.json")
    *description, iops, p99_9_us = python(tmp_path, "-c", RESULTS_EXAMPLE).split()
    assert "randread" in " ".join(description)
    assert (float(iops), float(p99_9_us)) == (1500, samples[0].read.p99_9_us)


@pytest.mark.quiet
def test_pytest_example_with_a_target_passes_and_leaves_nothing(tmp_path, state_dir):
    assert "1 passed, 2 deselected" in run_pytest_example(tmp_path, "not penstock_fleet")
    assert list(state_dir.iterdir()) == []


@pytest.mark.guest
@pytest.mark.slow
def test_pytest_example_with_guests_passes_and_leaves_nothing(tmp_path, state_dir):
    assert "2 passed, 1 deselected" in run_pytest_example(tmp_path, "penstock_fleet")
    assert list(state_dir.iterdir()) == []
