"""What every command shares: --json, exit statuses, --verbose, help, and the CLI reference."""

import json
import re
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import typer

from penstock import cli
from penstock.storage import disks
from penstock.util.units import MIB

from ..framework.commands import finish, paused
from ..framework.mock_libvirt import definition

CHECKOUT = Path(__file__).parents[2]
# `agent` and `metrics` speak protocols of their own, and the --json of `bench` names a file.
WITHOUT_JSON_SWITCH = {"agent", "bench", "metrics"}
ESCAPE = "\x1b[2J"


@pytest.fixture(scope="module")
def commands():
    """Every command that can be run, by its name, such as "disk create"."""

    def walk(words, command):
        if not hasattr(command, "commands"):
            yield " ".join(words), command
        for name, each in getattr(command, "commands", {}).items():
            yield from walk([*words, name], each)

    root = typer.main.get_command(cli.app)
    root.load()
    return dict(walk([], root))


def test_every_command_takes_json(commands):
    def has_switch(command):
        return any("--json" in each.opts and each.is_flag for each in command.params)

    assert {name for name, it in commands.items() if not has_switch(it)} == WITHOUT_JSON_SWITCH


def test_every_released_command_and_option_is_still_there(commands):
    released = (Path(__file__).parent / "fixtures/released-commands.txt").read_text()
    for name, flags in (line.split(":") for line in released.splitlines()):
        known = {flag for it in commands[name].params for flag in it.opts + it.secondary_opts}
        assert set(flags.split()) <= known, name


def test_every_command_and_parameter_is_explained_in_sentences(commands):
    texts = {name: command.help for name, command in commands.items()}
    texts |= {f"{name}: {p.name}": p.help for name, it in commands.items() for p in it.params}

    def is_sentence(text):
        return re.fullmatch(r".{10,}(\.|\[default: .*\]\.?)", (text or "").strip(), re.DOTALL)

    assert [name for name, text in texts.items() if not is_sentence(text)] == []


def test_reference_is_up_to_date():
    command = [sys.executable, CHECKOUT / "appliance/debian/describe-cli", "--markdown"]
    generated = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert (CHECKOUT / "docs/reference/cli.md").read_text() == generated, (
        "docs/reference/cli.md is stale; regenerate it with "
        "`build/venv/bin/python appliance/debian/describe-cli --markdown > docs/reference/cli.md`"
    )


def test_version_is_the_packages(penstock):
    shown = penstock("--version", installed=True).stdout

    assert shown == f"penstock {metadata.version('penstock')}\n"


def test_each_change_prints_one_json_value(penstock, target, hypervisors, tmp_path):
    hypervisors.qemu.defineXML(definition("json"))
    connect = f"-c {hypervisors.qemu_uri}"
    steps = [
        ("pool create tank --path tank.raw --size 32M", {"name": "tank", "state": "up"}),
        ("pool set tank --warn 50", {"warn_percent": 50}),
        ("disk create db --pool tank --size 2M --thick", {"name": "db", "size_bytes": 2 * MIB}),
        (f"disk attach db json {connect}", {"domain": "json", "in_effect": False}),
        (f"disk detach db json {connect}", {"domain": "json", "in_effect": True}),
        ("disk snapshot db one", {"name": "db@one"}),
        ("disk resize db +1M", {"size_bytes": 3 * MIB}),
        ("disk rollback db one", {"name": "db"}),
        ("disk clone db@one copy", {"name": "copy", "pool": "tank"}),
        ("disk export db out.raw", {"path": str(tmp_path / "out.raw")}),
        ("disk import back out.raw --pool tank", {"name": "back"}),
        ("disk unshare db", {"was_shared": False}),
        ("limit set group gold --iops 5", {"disks": []}),
        ("limit clear group gold", {"names": ["gold"]}),
        ("disk delete db@one", {"name": "db@one"}),
        *((f"disk delete {name}", {"erased": True}) for name in ("db", "copy", "back")),
        ("pool delete tank", {"name": "tank"}),
    ]
    for command, expected in steps:
        value = json.loads(penstock(*command.split(), "--json").stdout)
        assert expected.items() <= value.items(), command


@pytest.mark.parametrize(
    ("command", "kind", "status"),
    [
        ("disk resize data 1k", "failed", 1),
        ("disk create --no-such-option", "usage", 2),
        ("disk create", "usage", 2),
        ("pool create new", "usage", 2),
        ("no-such-command", "usage", 2),
        ("pool delete absent", "not_found", 4),
        ("disk delete absent", "not_found", 4),
        ("disk delete data@absent", "not_found", 4),
        ("job cancel absent", "not_found", 4),
        ("fleet down absent", "not_found", 4),
        ("limit clear group absent", "not_found", 4),
        ("limit set vm absent --iops 5", "not_found", 4),
        ("limit set disk data --group absent", "not_found", 4),
        ("disk attach data absent -c test:///default", "not_found", 4),
        ("disk detach data absent -c test:///default", "not_found", 4),
        ("fleet migrate absent local -c test:///default", "not_found", 4),
        ("pool create new --nvme ffff:ff:1f.7", "not_found", 4),
        ("pool create tank --path new.raw --size 16M", "exists", 5),
        ("disk create data --pool tank --size 1M", "exists", 5),
        ("pool delete tank -r absent.sock", "no_target", 6),
    ],
)
def test_failure_is_one_json_error_of_its_kind(penstock, unchanged_target, command, kind, status):
    done = penstock(*command.split(), "--json", status=status)

    [(key, error)] = json.loads(done.stdout).items()
    assert (key, error.keys(), error["kind"]) == ("error", {"kind", "message"}, kind)
    assert error["message"] in done.stderr


def test_failure_without_json_prints_nothing_on_stdout(penstock):
    assert penstock("disk", "delete", "--", "--json", status=6).stdout == ""


def test_interruption_is_a_json_error(target, tmp_path):
    with paused(target, "pool", "delete", "tank", "--json", cwd=tmp_path) as (process, _resume):
        process.send_signal(signal.SIGTERM)
        status, output = finish(process)

    assert (status, json.loads(output)["error"]["kind"]) == (143, "interrupted")


def test_verbose_logs_calls_and_outside_commands_to_stderr(penstock, target, tank):
    disks.create_in_pool(target, "db", "tank", MIB)

    done = penstock("--verbose", "disk", "export", "db", f"{ESCAPE}.qcow2", "--json")

    assert json.loads(done.stdout)["name"] == "db"
    assert re.search(r'rpc: penstock_disk_export \{"name": "db"', done.stderr)
    assert re.search(r"run: .*qemu-img convert", done.stderr)
    assert "rpc:" not in penstock("disk", "list").stderr


def test_verbose_logs_libvirts_changes_and_no_query(penstock, target, hypervisors):
    disks.create(target, "db", backend="null", size_bytes=MIB)
    hypervisors.qemu.defineXML(definition("verbose"))

    log = penstock("-v", "disk", "attach", "db", "verbose", "-c", hypervisors.qemu_uri).stderr

    assert re.findall(r"libvirt: (.*)", log) == ["attachDeviceFlags verbose <disk>"]


@pytest.mark.parametrize(
    "params",
    [
        {"config": {"key": "hunter2"}},
        {"config_param": {"mon_host": "m", "keyring": "hunter2"}},
        {"calls": [{"method": "bdev_rbd_create", "params": {"config": {"key": "hunter2"}}}]},
        {"psk": "hunter2"},
    ],
)
def test_verbose_shows_no_secret(penstock, unchanged_target, params):
    log = penstock("-v", "rpc", "no_such_method", json.dumps(params), status=1).stderr

    assert "rpc: no_such_method" in log and "***" in log
    assert "hunter2" not in log


def test_verbose_lets_no_users_text_drive_the_terminal(penstock, unchanged_target):
    log = penstock("-v", "rpc", f"{ESCAPE}\nforged", status=1).stderr

    assert "rpc: \\x1b[2J\\nforged" in log and "\x1b" not in log
