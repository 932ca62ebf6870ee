"""The user's own paths, for the commands that a report suggests."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Fill = Callable[[str], str]  # puts paths in the place of a command's capitals

# Only the caller of a job knows how its arguments were typed, and the job writes the report.
_FILL: ContextVar[Fill] = ContextVar("fill", default=str)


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
