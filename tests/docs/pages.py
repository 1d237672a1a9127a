"""Reads the repository's Markdown files, for the tests that keep the manual true."""

import functools
import subprocess
from pathlib import Path

from markdown_it import MarkdownIt

REPO = Path(__file__).resolve().parents[2]


def tracked(*patterns):
    """The paths, relative to the repository, of the files that git tracks."""
    listing = subprocess.check_output(["git", "ls-files", "-z", *patterns], cwd=REPO, text=True)
    return [name for name in listing.split("\0") if (REPO / name).is_file()]


@functools.cache
def tokens(page):
    """The page's block tokens. Those of type "inline" have its text as their children."""
    return MarkdownIt("commonmark").enable("table").parse((REPO / page).read_text())


def inline_tokens(page):
    return [child for token in tokens(page) for child in token.children or ()]


def code_blocks(page, *languages):
    return [t.content for t in tokens(page) if t.type == "fence" and t.info in languages]
