"""Every link in the manual leads to a file and a heading, and the README leads to every page."""

import re
from collections import Counter
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from support.paths import ROOT

PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("tests/*/README.md"),
        *ROOT.glob("rigs/*/README.md"),
    ]
)


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    yield from re.findall(r'<a id="([^"]+)">', page.read_text())
    seen = Counter()
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            text = "".join(child.content for child in token.children).lower()
            slug = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
            yield f"{slug}-{seen[slug]}" if seen[slug] else slug
            seen[slug] += 1


def links(page):
    """Each one's text, file and anchor."""
    for token in tokens(page):
        for child in token.children or ():
            url = urlsplit(text := child.attrs.get("href") or child.attrs.get("src") or "")
            if text and not url.scheme:
                file = (page.parent / unquote(url.path)).resolve() if url.path else page
                yield text, file, unquote(url.fragment)


def dead_links(page):
    return [
        text
        for text, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_no_link_is_dead(page):
    assert dead_links(page) == []


def test_a_dead_link_is_noticed(tmp_path):
    text = "# `A` b?\n# A b\n\n[1](#a-b) [2](page.md#a-b-1) [3](#b)\n\n|x|\n|-|\n|![4](no.png)|\n"
    (tmp_path / "page.md").write_text(text)
    assert dead_links(tmp_path / "page.md") == ["#b", "no.png"]


def test_every_page_is_within_two_links_of_the_readme():
    near = {file for _, file, _ in links(ROOT / "README.md") if file in PAGES}
    near |= {file for page in near for _, file, _ in links(page)}
    assert set(ROOT.glob("docs/**/*.md")) - near == set()
