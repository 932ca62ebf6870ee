"""Two models on the same images: what changed."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field

from shaken._arrays import Array
from shaken.stats.estimate import Interval

_EXAMPLES = 48


class PairedAccuracy(Struct, frozen=True):
    under: str
    first: float
    second: float
    difference: float
    interval: Interval | None
    verdict: str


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
