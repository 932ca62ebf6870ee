"""Numbers, settings and the user's own paths, as a report gives them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

Fill = Callable[[str], str]  # puts paths in the place of a command's capitals

# Only the caller of a job knows how its arguments were typed, and the job writes the report.
_FILL: ContextVar[Fill] = ContextVar("fill", default=str)
MISSING = "–"


@contextmanager
def filling_in(fill: Fill) -> Iterator[None]:
    """For the reports that are written meanwhile, after any filling of an outer block."""
    outer = _FILL.get()
    token = _FILL.set(lambda command: fill(outer(command)))
    try:
        yield
    finally:
        _FILL.reset(token)


def filled(command: str) -> str:
    return _FILL.get()(command)


def with_words(command: str, words: dict[str, str]) -> str:
    return re.sub(r"\S+", lambda word: words.get(word[0], word[0]), command)


def number(value: float | None, digits: int = 3) -> str:
    return MISSING if value is None else f"{round(value, digits) + 0.0:.{digits}f}"


def percent(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{100 * value:.2g}%" if 0 < abs(value) < 0.01 else f"{value:.1%}"


def percent_between(value: float, interval: Sequence[float] | None) -> str:
    if interval is None:
        return percent(value)
    return f"{percent(value)} ({percent(interval[0])} to {percent(interval[1])})"


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    if value is None or interval is None:
        return number(value)
    reach = max(value - interval[0], interval[1] - value)  # one end may stop at what is possible
    return f"{number(value)} ±{number(reach)}"


def series(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def skipped(unreadable: dict[str, str]) -> list[str]:
    if not unreadable:
        return []
    first = "; ".join(f"{name} ({reason})" for name, reason in list(unreadable.items())[:5])
    return [f"{len(unreadable)} images could not be used: {first}."]


def quoted(name: object) -> str:
    """A class's name in a sentence, where a digit would read as a number."""
    return f"“{name}”"
