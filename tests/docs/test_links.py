"""Every link in a Markdown file, and every mention of a page in any file, leads somewhere."""

import itertools
import os
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from .pages import REPO, inline_tokens, tokens, tracked


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    found, seen = set(), Counter()
    for opening, heading in itertools.pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def relative_links(page):
    """Yields the file, relative to the repository, and the anchor of each link or image."""
    for token in inline_tokens(page):
        if address := token.attrs.get("href") or token.attrs.get("src"):
            url = urlsplit(address)
            if not url.scheme:
                path = Path(page).parent / unquote(url.path) if url.path else page
                yield os.path.normpath(path), unquote(url.fragment)


@pytest.mark.parametrize("page", tracked("*.md"))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in relative_links(page)
        if not (REPO / path).exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_readme_lists_every_page():
    listed = {path for path, _ in relative_links("README.md")}
    assert set(tracked("docs/*.md")) - listed == set()


def test_pages_that_other_files_mention_exist():
    mentions = {
        (name, page.decode())
        for name in tracked()
        for page in re.findall(rb"\bdocs/[\w/-]+\.md\b", (REPO / name).read_bytes())
    }
    assert mentions
    assert sorted((name, page) for name, page in mentions if not (REPO / page).exists()) == []
