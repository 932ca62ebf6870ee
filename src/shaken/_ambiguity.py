"""The one rule for an input that can be read in several ways."""

import operator
from collections.abc import Callable, Mapping
from typing import TypeVar

from shaken._errors import ShakenError, listed

Reading = TypeVar("Reading")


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
