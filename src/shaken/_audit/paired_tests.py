"""Two models on the same images: which is better, what changed, and whether to fail a release."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field
from scipy.special import stdtr

from shaken._stats import Array
from shaken._stats.estimate import Estimate, Interval

BETTER, WORSE, MIXED, SAME, UNCLEAR = "better", "worse", "mixed", "same", "too few images to tell"
FALSE_FAILURES = 0.05

_EXAMPLES = 48


class PairedAccuracy(Struct, frozen=True):
    under: str
    first: float
    second: float
    difference: float
    interval: Interval | None
    verdict: str


def paired_accuracy(under: str, first: Estimate, second: Estimate) -> PairedAccuracy:
    gain = second.minus(first)
    interval, verdict = gain.interval(cautious=True), UNCLEAR
    if not gain.terms.any():
        verdict = SAME
    elif interval is not None and not interval[0] <= 0 <= interval[1]:
        verdict = BETTER if gain.value > 0 else WORSE
    return PairedAccuracy(under, first.value, second.value, gain.value, interval, verdict)


def overall_verdict(leading: Sequence[PairedAccuracy]) -> str:
    verdicts = {each.verdict for each in leading}
    if verdicts >= {BETTER, WORSE}:
        return MIXED
    return next(verdict for verdict in (BETTER, WORSE, UNCLEAR, SAME) if verdict in verdicts)


class ClassChanges(Struct, frozen=True):
    """A class is the label, or without labels the first model's answer."""

    name: str = field(name="class")
    images: int
    changed: int
    newly_wrong: int | None
    newly_right: int | None


class ChangedAnswer(Struct, frozen=True):
    image: str
    label: str | None
    first: str
    second: str


class Changes(Struct, frozen=True):
    """Of the clean answers."""

    share: float
    changed: int
    newly_wrong: int | None
    newly_right: int | None
    classes: list[ClassChanges]  # those with changes, the worst off first
    examples: list[ChangedAnswer]


def changes(ids: Sequence[str], first: Array, second: Array, labels: Array | None) -> Changes:
    """Of answers and labels by their names."""
    changed = first != second
    names, groups = np.unique(first if labels is None else labels, return_inverse=True)
    kinds = [changed]
    if labels is not None:
        kinds = [changed & (first == labels), changed & (second == labels)]

    def counted(rows: Array) -> tuple[int, int | None, int | None]:
        if labels is None:
            return int(changed[rows].sum()), None, None
        return int(changed[rows].sum()), int(kinds[0][rows].sum()), int(kinds[1][rows].sum())

    classes = [
        ClassChanges(str(names[at]), int(np.sum(groups == at)), *counted(groups == at))
        for at in np.unique(groups[changed])
    ]
    classes.sort(key=lambda row: ((row.newly_right or 0) - (row.newly_wrong or 0), -row.changed))
    examples = []
    for rows in map(np.flatnonzero, kinds):
        for row in rows[:: len(rows) // _EXAMPLES + 1]:  # spread over data that is sorted by class
            label = None if labels is None else str(labels[row])
            examples.append(ChangedAnswer(ids[row], label, str(first[row]), str(second[row])))
    return Changes(float(changed.mean()), *counted(np.arange(len(ids))), classes, examples)


class Drop(NamedTuple):
    lost: Estimate
    limit: float


def beyond_chance(drops: Sequence[Drop]) -> list[bool]:
    """Which drops are significant, such that equal models fail on any in at most 5% of runs.

    A drop fails if it is also over its limit. Where chance can hardly get there, its test needs
    none of the 5%, and leaves more for the others.
    """
    if not drops:
        return []
    # Without a true drop, the one that was seen is itself spread.
    spreads = [d.lost.spread(unseen=len(d.lost.terms) * d.lost.value**2 + 1e-9) for d in drops]
    freedom, deviation = np.array([(each.freedom, each.deviation) for each in spreads]).T
    seen, limits = np.array([(drop.lost.value, drop.limit) for drop in drops]).T
    p_values = stdtr(freedom, -seen / deviation.clip(1e-12))
    past_the_limit = stdtr(freedom, -limits / deviation.clip(1e-12))
    return [bool(np.minimum(p, past_the_limit).sum() <= FALSE_FAILURES) for p in p_values]
