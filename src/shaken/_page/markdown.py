"""A page's findings and headline tables as Markdown."""

import re

from shaken._errors import printable
from shaken._page.page import Page

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#!]")
# The place in a mention, an address, an emoji's name or an issue's number where it is broken up.
_MADE_SPECIAL = re.compile(r"@|:(?=//|[\w+-]+:)|\bwww(?=\.)|\bGH(?=-\d)", re.IGNORECASE)
_STARTS_A_LIST = re.compile(r"^(\d+(?=[.)]( |$))|(?=[-+]))")


def _plain(text: str) -> str:
    """A name must not become a link, a formula, a table's edge or a mention of somebody."""
    text = _MADE_SPECIAL.sub("\\g<0>\u200b", printable(" ".join(text.split())))
    return _MARKUP.sub(r"\\\g<0>", text)


def _paragraph(text: str) -> str:
    return _STARTS_A_LIST.sub(r"\g<0>\\", _plain(text))


def to_markdown(page: Page) -> str:
    findings = [*page.decision, *page.findings]
    blocks = [f"### {_plain(page.title)}", "\n".join(f"- {_paragraph(each)}" for each in findings)]
    for table in page.headline:
        rows = [map(_plain, table.header), ["---"] * len(table.header)]
        rows += [map(_plain, row) for row in table.rows]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    blocks += [f"> **Take care.** {_plain(caution)}" for caution in page.cautions]
    return "\n\n".join([*blocks, _paragraph(page.subtitle + ".")]) + "\n"
