"""Reads the manual's pages as Markdown."""

import re

from markdown_it import MarkdownIt

from support import REPO

PAGES = [*REPO.glob("*.md"), *REPO.glob("docs/*.md"), REPO / "models/README.md"]


def tokens(page):
    return MarkdownIt().enable("table").parse((REPO / page).read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [link for child in inline if (link := child.attrGet("href") or child.attrGet("src"))]


def rows(page, *header):
    """Of each table whose header starts with these cells. A row maps the header to its cells."""
    tables = []
    for token in tokens(page):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type == "inline" and token.level == 4 and tables:  # table, body, row and cell
            tables[-1][-1].append(token.content)
    found = [
        dict(zip(titles, row, strict=True))
        for titles, *body in tables
        if tuple(titles[: len(header)]) == header
        for row in body
    ]
    assert found, f"{page} has no table that starts with {header}"
    return found


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def names(page, *header):
    """What the first column of those tables has in code type."""
    return {name for row in rows(page, *header) for name in quoted(row[header[0]])}
