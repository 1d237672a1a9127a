"""`make test-packages`: each way to install runs the demo, outside the checkout.

pip fetches the dependencies, and the git URL is compiled afresh.
"""

import json
import os
import sys

import pytest

pytestmark = pytest.mark.install

# In a mount namespace of its own, where what dpkg writes goes to memory.
INSTALL_RUN_AND_PURGE = """
    layers=$1 deb=$2 results=$3
    mount -t tmpfs none "$layers"
    for folder in /etc /usr /var/lib /var/log /var/cache/man; do
        mkdir -p "$layers$folder/upper" "$layers$folder/work"
        chown --reference="$folder" "$layers$folder/upper"
        mount -t overlay none "$folder" \\
            -o "lowerdir=$folder,upperdir=$layers$folder/upper,workdir=$layers$folder/work"
    done
    if [ -d /run/systemd ]; then mount -t tmpfs none /run/systemd; fi
    dpkg --install "$deb"
    test -L /etc/systemd/system/multi-user.target.wants/penstockd.service
    test ! -L /etc/systemd/system/multi-user.target.wants/penstock-metrics.service
    ls /usr/lib/penstock/python/penstock/__pycache__/target.*.pyc
    penstock demo --output "$results" || status=$?
    dpkg --purge penstock
    test ! -e /usr/lib/penstock
    test ! -L /etc/systemd/system/multi-user.target.wants/penstockd.service
    exit "${status:-0}"
"""


def check_demo(folder):
    [case] = json.loads((folder / "results.json").read_text())["cases"]
    assert len(case["samples"]) == 4
    assert "data:image/svg+xml" in (folder / "report.html").read_text()


def test_lintian_finds_no_error(run, deb):
    run("lintian", "--fail-on", "error", deb)


def test_deb_runs_the_demo_and_purges_cleanly(run, deb, tmp_path):
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    (tmp_path / "layers").mkdir()
    arguments = [tmp_path / "layers", deb, tmp_path / "results"]
    run(*sudo, "unshare", "--mount", "sh", "-exc", INSTALL_RUN_AND_PURGE, "sh", *arguments)
    check_demo(tmp_path / "results")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_install_runs_the_demo(run, run_engine_plan, request, checkout, tmp_path, source):
    commit = run("git", "-C", checkout, "rev-parse", "HEAD").stdout.strip()
    url = f"git+{checkout.as_uri()}@{commit}"
    programs = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", programs.parent)
    wanted = request.getfixturevalue("wheel") if source == "wheel" else url
    run(programs / "pip", "install", "-c", checkout / "requirements.lock", wanted)
    run(programs / "penstock-perf", "--version")
    assert str(programs / "penstockd") in run(programs / "penstock", "doctor").stdout
    run_engine_plan(programs / "penstock")
    run(programs / "penstock", "demo", "--output", tmp_path / "results")
    check_demo(tmp_path / "results")
