"""Every `penstock ...` command line in the manual names subcommands and options that exist."""

import re
import shlex

import pytest
import typer.main

from penstock.cli import app

from .pages import code_blocks, inline_tokens, tracked

# The command reference is generated from the same definitions, and shows usage patterns.
PAGES = [page for page in tracked("*.md") if page != "docs/reference/cli.md"]
COMMAND_LINE = re.compile(r"(?:^|\$ |sudo |ssh \S+ |&& |\| )penstock ([^|&>#\n]*)", re.MULTILINE)
ROOT = typer.main.get_command(app)


def command_lines(page):
    blocks = [block.replace("\\\n", " ") for block in code_blocks(page, "sh", "console")]
    spans = [token.content for token in inline_tokens(page) if token.type == "code_inline"]
    return [line for text in blocks + spans for line in COMMAND_LINE.findall(text)]


def mistake(line):
    """Says which word of the line the command would not know. Arguments may be missing."""
    command, words = ROOT, iter(shlex.split(line))
    for word in words:
        context = command.context_class(command)
        if word.startswith("-"):
            name, has_value, _ = word.partition("=")
            options = command.get_params(context)
            option = next((o for o in options if name in o.opts + o.secondary_opts), None)
            if option is None:
                return f"no option {name}"
            if not (option.is_flag or has_value):
                next(words, None)
        elif hasattr(command, "resolve_command"):
            if word.isupper():  # A placeholder, such as COMMAND.
                return None
            if word not in command.list_commands(context):
                return f"no subcommand {word}"
            _, command, _ = command.resolve_command(context, [word])
    return None


@pytest.mark.parametrize("page", [page for page in PAGES if command_lines(page)])
def test_command_lines_parse(page):
    assert {line: found for line in command_lines(page) if (found := mistake(line))} == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("disk crate data", "no subcommand crate"),
        ("disk create data --pol tank", "no option --pol"),
        ("disk create data --pool tank --iops 5", "no option --iops"),
    ],
)
def test_a_wrong_word_is_noticed(line, expected):
    assert mistake(line) == expected
