"""A page as text: its decision alone, or with all findings and the main tables."""

import io
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Table as Drawn
from rich.text import Text

from shaken._errors import printable
from shaken._page.commands import Fill
from shaken._page.page import Page, Table

_MOST_LINES = 20

_TABLE_FRAME = 4  # blank lines, the header and its rule


def _wrapped(text: str, first: str = "") -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, 60), 100)
    wrapper = textwrap.TextWrapper(
        width, first, " " * len(first), break_on_hyphens=False, break_long_words=False
    )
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
    lines = _opening(page)
    for table in page.headline or filter(None, [page.key]):
        lines += _table(table)
    for finding in page.findings:
        lines += _wrapped(finding, "- ")
    return "\n".join(lines + _ending(page, written, fill, None))


def to_short_text(page: Page, written: Sequence[str] = (), fill: Fill = str) -> str:
    opening, ending = _opening(page), _ending(page, written, fill, 1)
    room = _MOST_LINES - len(ending)
    rows = room - len(opening) - _TABLE_FRAME
    if page.key is None or rows < 1:
        return "\n".join(opening[:room] + ending)
    table = _table(replace(page.key, rows=page.key.rows[:rows]))
    if len(page.key.rows) > rows:
        table[-1] = f" and {len(page.key.rows) - rows} more, which --verbose shows"
    return "\n".join(opening + table + ending)
