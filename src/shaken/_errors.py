"""How shaken tells users that something is wrong."""

import importlib.metadata
import math
import operator
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import TypeVar

Numbers = float | str | Iterable[float]

# Control characters, those that break or reorder a line, and bytes of a file name that aren't text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# A flag's value is quoted, in capitals, a number, a path, or one of the words that options take.
_FLAG = re.compile(
    r"""
    (?P<kept> `[^`]*` | (?<!\w)'[^']*' )  # a whole command, or a name of the user's
    | (?<![^\s(]) -- (?P<negated>no-)? (?P<name>[a-z]+(?:-[a-z]+)*)
      (?:[ ](?P<value>
        '[^']*' | (?:[A-Z\d]|\w*[/.:]\S)(?:\S*[\w/*])?
        | (?:all|auto|best|bf16|camera|cpu|folders?|fp32|int8|label|local|logits|none|pixels
            |probabilities|scatter|sigmoids|tuned|views|warn)\b
      ))?
    """,
    re.VERBOSE,
)
_NEEDS_NO_QUOTES = re.compile(r"'.*'|[A-Z]+|[\d.]+")

Reading = TypeVar("Reading")


def printable(text: str) -> str:
    """One line that can't steer a terminal, whatever names it quotes."""
    return _UNPRINTABLE.sub("?", text)


class ShakenError(Exception):
    """Bad input. The message names the cause and the fix."""

    def __str__(self) -> str:
        return _with_keywords(as_written(self))


class ShakenWarning(UserWarning):
    """The job went on, but its result needs a second look."""

    def __str__(self) -> str:
        return _with_keywords(as_written(self))


def as_written(problem: BaseException) -> str:
    """Messages are written with flags, for the command and for reports. `str` gives keywords."""
    if isinstance(problem, ShakenError | ShakenWarning):
        return printable(BaseException.__str__(problem))
    return str(problem)


def _with_keywords(message: str) -> str:
    def keyword(found: re.Match[str]) -> str:
        if found["kept"]:
            return found["kept"]
        name, value = found["name"].replace("-", "_"), found["value"]
        if found["negated"]:
            return f"{name}=False"
        if value is None:
            return f"`{name}`"
        return f"{name}={value if _NEEDS_NO_QUOTES.fullmatch(value) else repr(value)}"

    return _FLAG.sub(keyword, message)


def warn(message: str) -> None:
    warnings.warn(message, ShakenWarning, stacklevel=3)


def listed(items: Iterable[object], most: int = 8) -> str:
    names = [repr(str(item)) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def cause(error: BaseException) -> str:
    """The first line of a library's exception, to quote in a message of ours."""
    lines = as_written(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def install_command(*requirements: str) -> str:
    """It names this interpreter, since the venv need not be active."""
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])


def needs_extra(extra: str) -> str:
    """How to get an extra's packages. They are named one by one, as shaken is not on PyPI."""
    stated = (each.partition(";") for each in importlib.metadata.requires("shaken") or ())
    packages = [package.strip() for package, _, marker in stated if repr(extra) in marker]
    return f"needs the extra {extra!r}. Run: {install_command(*packages)}"


@contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Turn whatever a library or the user's code raises into one ShakenError."""
    try:
        yield
    except ShakenError:
        raise
    except Exception as error:
        raise ShakenError(f"{problem} ({cause(error)}). {fix}") from error


def require_count(option: str, value: object, least: int = 1, most: int | None = None) -> None:
    if most is not None and isinstance(value, Integral) and int(value) > most:
        raise ShakenError(f"{option} must be at most {most:,}, not {int(value):,}.")
    if value is not None and (not isinstance(value, Integral) or int(value) < least):
        raise ShakenError(f"{option} must be a whole number of at least {least}, not {value!r}.")


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise ShakenError(f"{option} must be one of {listed(choices, 20)}, not {value!r}.")


def require_share(option: str, value: float | None) -> None:
    if value is not None and not (isinstance(value, Real) and 0 < value < 1):
        raise ShakenError(f"{option} must lie between 0 and 1 (0.05 means 5%), not {value!r}.")


def parse_numbers(option: str, given: Numbers) -> tuple[float, ...]:
    """From one number, several, or a text with commas."""
    with explained(f"{option} takes numbers", "Separate them with commas, as in 0.1,0.5."):
        values = given.split(",") if isinstance(given, str) else given
        if hasattr(values, "tolist"):
            values = values.tolist()
        numbers = tuple(map(float, values)) if isinstance(values, Iterable) else (float(values),)
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ShakenError(f"{option} takes finite numbers, not {given!r}.")
    return numbers


def settle(
    question: str,
    readings: Mapping[str, Reading],
    advice: str,
    *facts: Callable[[Reading], bool],
    same: Callable[[Reading, Reading], bool] = operator.eq,
) -> Reading:
    """The reading that the input's other facts allow. If several remain and differ, refuse.

    Each of `facts`, strongest first, says whether a reading agrees with it. A fact that no reading
    agrees with settles nothing. `same` says whether two readings give the same result, and `advice`
    names the option with which the user decides.
    """
    remaining = dict(readings)
    for agrees in facts:
        if _all_alike(list(remaining.values()), same):
            break
        agreeing = {name: reading for name, reading in remaining.items() if agrees(reading)}
        remaining = agreeing or remaining
    if not _all_alike(list(remaining.values()), same):
        raise ShakenError(f"{question} It could be any of {listed(remaining)}. {advice}")
    return next(iter(remaining.values()))


def _all_alike(readings: list[Reading], same: Callable[[Reading, Reading], bool]) -> bool:
    return all(same(readings[0], other) for other in readings[1:])
