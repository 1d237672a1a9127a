"""The command line loads only what the chosen command needs."""

import pytest
import typer

from penstock import cli
from penstock.cli.commands import COMMANDS


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), (["rpc", "x"], 6), (["nvme", "list", "--json"], 0)]
)
def test_quick_commands_leave_the_slow_libraries_alone(penstock, arguments, status):
    done = penstock(*arguments, status=status, installed=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"libvirt", "pygal", "jinja2", "rich.console"}


def test_help_sums_up_each_command_in_its_own_words():
    group = typer.main.get_command(cli.app)
    group.load()
    for name, (_, summary) in COMMANDS.items():
        assert group.commands[name].help.startswith(summary)


def test_mistyped_command_gets_a_suggestion(penstock):
    assert "Did you mean 'pool'" in penstock("pol", status=2).stderr
