"""A page's findings and headline tables as Markdown."""

import re

from shaken._page.page import Page

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#!]")


def _plain(text: str) -> str:
    """A name must not become a link, a formula, a table's edge or a mention of somebody."""
    text = _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return text.replace("@", "@\u200b").replace("://", ":\u200b//")


def to_markdown(page: Page) -> str:
    findings = [*page.decision, *page.findings]
    blocks = [f"### {_plain(page.title)}", "\n".join(f"- {_plain(each)}" for each in findings)]
    for table in page.headline:
        rows = [map(_plain, table.header), ["---"] * len(table.header)]
        rows += [map(_plain, row) for row in table.rows]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    blocks += [f"> **Take care.** {_plain(caution)}" for caution in page.cautions]
    return "\n\n".join([*blocks, _plain(page.subtitle) + "."]) + "\n"
