"""How shaken tells users that something is wrong."""

import importlib.metadata
import math
import re
import shlex
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real

Numbers = float | str | Iterable[float]

# Control characters, those that break or reorder a line, and bytes of a file name that aren't text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line that can't steer a terminal, whatever names it quotes."""
    return _UNPRINTABLE.sub("?", text)


class ShakenError(Exception):
    """Bad input. The message names the cause and the mend."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ShakenWarning(UserWarning):
    """The job went on, but its result needs a second look."""


def warn(message: str) -> None:
    warnings.warn(printable(message), ShakenWarning, stacklevel=3)


def listed(items: Iterable[object], most: int = 8) -> str:
    names = [repr(str(item)) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def cause(error: BaseException) -> str:
    """The first line of a library's exception, to quote in a message of ours."""
    lines = str(error).strip().splitlines()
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
def explained(problem: str, mend: str) -> Iterator[None]:
    """Turn whatever a library or the user's code raises into one ShakenError."""
    try:
        yield
    except ShakenError:
        raise
    except Exception as error:
        raise ShakenError(f"{problem} ({cause(error)}). {mend}") from error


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
