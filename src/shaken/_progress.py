"""Progress and notes, always on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from shaken._errors import printable

_SECONDS_BETWEEN_LOG_LINES = 15


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def say(message: str, shown: bool) -> None:
    if shown:
        Console(stderr=True).print(Text(printable(message)), soft_wrap=True)


@contextmanager
def progress_bar(title: str, total: int, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yield a function that moves the bar on. A log file gets a line now and then instead."""
    if not shown:
        yield lambda steps: None
        return
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    plain_title = TextColumn("{task.description}", markup=False)
    columns = (plain_title, *Progress.get_default_columns()[1:], TimeElapsedColumn())
    bar = Progress(*columns, console=console, disable=not live, redirect_stdout=False)
    task = bar.add_task(printable(title), total=total)
    started = logged = time.monotonic()

    def advance(steps: float) -> None:
        nonlocal logged
        bar.advance(task, steps)
        now = time.monotonic()
        if not live and now - logged > _SECONDS_BETWEEN_LOG_LINES:
            logged = now
            say(f"{title}: {bar.tasks[0].percentage:.0f}% after {duration(now - started)}", shown)

    with bar if live else nullcontext():
        yield advance
