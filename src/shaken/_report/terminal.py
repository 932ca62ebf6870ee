"""A page's findings and headline tables as text."""

import io
import re
import shutil

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shaken._report.page import Page

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def _plain(text: str) -> Text:
    return Text(_CONTROL.sub("?", text))  # a class name must not steer the terminal


def to_text(page: Page) -> str:
    out = io.StringIO()
    width = max(shutil.get_terminal_size().columns, 60)
    console = Console(file=out, width=width, color_system=None, force_jupyter=False)
    console.print(_plain(f"{page.title}: {page.subtitle}"))
    for source in page.headline:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for at, name in enumerate(source.header):
            table.add_column(_plain(name), justify="right" if at else "left")
        for row in source.rows:
            table.add_row(*map(_plain, row))
        # Wider than the terminal if need be: a number that is cut short misleads.
        console.width = 400
        console.print(table)
        console.width = width
    for finding in page.findings:
        console.print(_plain(f"- {finding}"))
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
