"""A page as text or Markdown: its decision alone, or with its tables."""

import io
import re
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table as Drawn
from rich.text import Text

from shaken._errors import printable
from shaken._report.page import Page, Table
from shaken._report.words import Fill

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#!]")
# The place in a mention, an address, an emoji's name or an issue's number where it is broken up.
_MADE_SPECIAL = re.compile(r"@|:(?=//|[\w+-]+:)|\bwww(?=\.)|\bGH(?=-\d)", re.IGNORECASE)
_STARTS_A_LIST = re.compile(r"^(\d+(?=[.)]( |$))|(?=[-+]))")
_MOST_LINES = 20

_TABLE_FRAME = 4  # blank lines, the header and its rule


def _plain(text: str) -> str:
    """A name must not become a link, a formula, a table's edge or a mention of somebody."""
    text = _MADE_SPECIAL.sub("\\g<0>\u200b", printable(" ".join(text.split())))
    return _MARKUP.sub(r"\\\g<0>", text)


def _paragraph(text: str) -> str:
    return _STARTS_A_LIST.sub(r"\g<0>\\", _plain(text))


def to_markdown(page: Page) -> str:
    sentences = "\n".join(f"- {_paragraph(each)}" for each in page.decision)
    blocks = [f"### {_plain(page.title)}", sentences]
    if table := page.key:
        rows = [map(_plain, table.header), ["---"] * len(table.header)]
        rows += [map(_plain, row) for row in table.rows]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    blocks += [f"> **Take care.** {_plain(caution)}" for caution in page.cautions]
    return "\n\n".join([*blocks, _paragraph(page.subtitle + ".")]) + "\n"


def _wrapped(text: str) -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, 60), 100)
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False)
    return wrapper.wrap(printable(text))


def _table(source: Table) -> list[str]:
    table = Drawn(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for at, name in enumerate(source.header):
        table.add_column(Text(printable(name)), justify="right" if at else "left")
    for row in source.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    # Wider than the terminal if need be: a number that is cut short misleads.
    Console(file=out, width=400, color_system=None, force_jupyter=False).print(table)
    return [line.rstrip() for line in out.getvalue().splitlines()]


def _first_rows(table: Table, count: int, rest_in: str = "the report") -> list[str]:
    lines = _table(replace(table, rows=table.rows[:count]))
    if len(table.rows) > count:
        lines[-1] = f" and {len(table.rows) - count} more, which {rest_in} shows"
    return lines


def _opening(page: Page) -> list[str]:
    return _wrapped(f"{page.title}: {page.subtitle}") + _wrapped(" ".join(page.decision))


def _ending(page: Page, written: Sequence[str], fill: Fill, steps: int | None) -> list[str]:
    lines = _wrapped(f"Wrote {', '.join(written)}") if written else []
    for step in page.steps[:steps]:
        lines += _wrapped(f"Next: {step.purpose}{':' if step.command else '.'}")
        if step.command:
            lines.append(f"  {printable(fill(step.command))}")  # whole, to be copied
    return lines


def to_text(page: Page, written: Sequence[str] = (), fill: Fill = str) -> str:
    lines = _opening(page) + (_table(page.key) if page.key else [])
    for section in page.sections:
        for table in (part for part in section.parts if isinstance(part, Table)):
            lines += [*_wrapped(f"{section.title}. {table.note}"), *_first_rows(table, _MOST_LINES)]
    return "\n".join(lines + _ending(page, written, fill, None))


def to_short_text(page: Page, written: Sequence[str] = (), fill: Fill = str) -> str:
    opening, ending = _opening(page), _ending(page, written, fill, 1)
    room = _MOST_LINES - len(ending)
    rows = room - len(opening) - _TABLE_FRAME
    if page.key is None or rows < 1:
        return "\n".join(opening[:room] + ending)
    return "\n".join(opening + _first_rows(page.key, rows, "--verbose") + ending)
