"""The .deb, unpacked, and the wheel: their commands start, and manuals and units are sound."""

import json
import re
import sys
import zipfile
from pathlib import Path

import pytest

PROGRAMS = ["penstock", "penstockd", "penstock-perf"]
COMPLETIONS = [
    ("penstock nvme pre", "precondition"),
    ("penstock disk create --thic", "--thick"),
    ("penstock disk create --bus s", "scsi"),
    ("penstockd --state", "--state-dir"),
    ("penstock-perf vhost --hel", "--help"),
]


@pytest.fixture(scope="module")
def root(run, deb, tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    run("dpkg-deb", "--extract", deb, folder)
    return folder


def check_commands(run, folder):
    for program in PROGRAMS:
        assert f"Usage: {program}" in run(folder / program, "--help").stdout
    checks = json.loads(run(folder / "penstock", "doctor", "--json").stdout)
    assert str(folder / "penstockd") in [check["detail"] for check in checks]


def test_debs_commands_run_on_debians_python(run, root):
    check_commands(run, root / "usr/bin")


def test_deb_draws_a_report_with_the_packages_that_it_carries(run, root, tmp_path):
    saved = Path(__file__).parents[1] / "harness/fixtures/results-v1.json"
    run(root / "usr/bin/penstock", "report", saved, "-o", tmp_path / "page.html")
    assert "data:image/svg+xml" in (tmp_path / "page.html").read_text()
    assert (
        "penstock_up"
        in run(root / "usr/bin/penstock", "metrics", "-r", tmp_path / "none", status=6).stdout
    )


def test_deb_has_the_alert_rules(root):
    rules = Path(__file__).parents[2] / "appliance/prometheus/penstock-alerts.yml"
    assert (root / "usr/share/penstock" / rules.name).read_text() == rules.read_text()


def test_deb_has_the_whole_manual(root, checkout):
    pages = [checkout / "README.md", checkout / "CHANGELOG.md", *checkout.glob("docs/**/*.*")]
    installed = root / "usr/share/doc/penstock"
    assert [it for it in pages if not (installed / it.relative_to(checkout)).is_file()] == []


def test_debs_python_package_knows_its_version(run, root, deb):
    script = "from importlib.metadata import version; print(version('penstock'))"
    found = run("/usr/bin/python3", "-c", script, PYTHONPATH=root / "usr/lib/penstock/python")
    assert found.stdout == run("dpkg-deb", "--field", deb, "Version").stdout


def test_debs_fio_engine_verifies_data(run, root, tmp_path):
    disk = {"name": "disk", "num_blocks": 1024, "block_size": 4096}
    calls = [{"method": "bdev_malloc_create", "params": disk}]
    config = tmp_path / "bdevs.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    engine = [f"--ioengine={root}/usr/lib/penstock/libpenstock_fio.so", "--thread"]
    engine += [f"--penstock_config={config}", "--penstock_no_huge=1"]
    job = ["--name=check", "--filename=disk", "--rw=randwrite", "--verify=crc32c"]
    assert "issued rwts: total=1024,1024," in run("fio", *engine, *job).stdout


@pytest.fixture(scope="module")
def venv(run, wheel, tmp_path_factory):
    """A virtual environment in which the wheel is installed."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    [packages] = folder.glob("lib/*/site-packages")
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    # Dependencies are borrowed. Those folders' own .pth files, and so the checkout, are not read.
    borrowed = [folder for folder in sys.path if folder.endswith("site-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


def test_wheels_commands_run_once_installed(run, wheel, venv):
    assert re.search(r"-py3-none-linux_\w+\.whl$", wheel.name)
    check_commands(run, venv / "bin")


def test_wheel_runs_a_plan_on_its_own_fio_engine(run_engine_plan, venv):
    run_engine_plan(venv / "bin/penstock")


def test_both_hold_every_file_of_the_python_package(root, wheel, checkout):
    source = checkout / "appliance/penstock"
    # A glob enters a link only where it names it.
    files = {*source.rglob("*"), *source.glob("data/*/**/*")}
    names = {
        str(file.relative_to(source.parent))
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
    }
    assert "penstock/data/plans/demo.toml" in names
    assert names <= set(zipfile.ZipFile(wheel).namelist())
    assert [n for n in names if not (root / "usr/lib/penstock/python" / n).is_file()] == []


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("penstock", "penstock-nvme(1)"),
        ("penstock-nvme-bind", "--force"),
        ("penstockd", "--state-dir"),
        ("penstock-perf", "penstock-perf-vhost(1)"),
    ],
)
def test_man_page_renders(run, root, page, words):
    shown = run("man", "--warnings", "-M", root / "usr/share/man", page, LC_ALL="C", MANWIDTH=200)
    assert words in shown.stdout
    assert not shown.stderr


@pytest.mark.parametrize(("typed", "offered"), COMPLETIONS)
def test_bash_completes(run, root, typed, offered):
    script = """
        . "$0/$1"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p "$1" | grep -o ' _[^ ]*') "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    folder = root / "usr/share/bash-completion/completions"
    assert run("bash", "-c", script, folder, *typed.split()).stdout.split() == [offered]


@pytest.mark.parametrize(("typed", "offered"), COMPLETIONS)
def test_fish_completes(run, root, tmp_path, typed, offered):
    file = root / f"usr/share/fish/vendor_completions.d/{typed.split()[0]}.fish"
    script = "source $argv[1]; complete --do-complete $argv[2]"
    assert run("fish", "-N", "-c", script, file, typed, HOME=tmp_path).stdout.split()[0] == offered


@pytest.mark.parametrize("program", PROGRAMS)
def test_zsh_finds_and_loads_the_completion(run, root, program):
    script = """
        fpath=($1 $fpath); autoload compinit; compinit -u -D
        autoload +X $_comps[$2] && functions $_comps[$2]
    """
    folder = root / "usr/share/zsh/vendor-completions"
    assert "--help[" in run("zsh", "-fc", script, "zsh", folder, program).stdout


def test_units_are_valid_and_the_targets_is_confined(run, root, tmp_path):
    for unit in (root / "usr/lib/systemd/system").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("=/usr/", f"={root}/usr/"))
    units = sorted(tmp_path.iterdir())
    found = run("systemd-analyze", "verify", *units, MANPATH=f"{root}/usr/share/man:").stderr
    assert "penstock" not in found
    # Exposure runs from 0 to 100, and a service with no sandbox has 96.
    run(
        "systemd-analyze",
        "security",
        "--offline=yes",
        "--threshold=40",
        tmp_path / "penstockd.service",
    )


def test_wheel_build_names_each_missing_tool(hatchling, tmp_path):
    failed = hatchling("wheel", tmp_path, status=1, PATH=tmp_path, PENSTOCK_PROGRAMS="").stderr
    assert "cargo is missing; install Rust" in failed
    assert "DPDK 22.11 or later is missing; sudo apt-get install libdpdk-dev" in failed
    assert "Traceback" not in failed


def test_editable_install_needs_no_rust(hatchling, tmp_path):
    hatchling("wheel:editable", tmp_path, PATH=tmp_path)
    [built] = tmp_path.iterdir()
    assert not any("penstockd" in name for name in zipfile.ZipFile(built).namelist())
