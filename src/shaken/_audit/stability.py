"""An audit's votes, and the answers that changed between two models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec import Struct, field

from shaken._arrays import Array
from shaken.stats.estimate import Estimate, Interval, group_numbers
from shaken.stats.votes import INVALID, estimates

NO_ANSWER = "no valid answer"  # the name of an INVALID vote
_EXAMPLES = 48


@dataclass(frozen=True)
class Votes:
    """All that an audit measures."""

    ids: list[str]
    labels: Array | None
    clean: Array  # INVALID where the model's output isn't finite
    confidence: Array  # the clean model's probability for its own answer
    votes: list[Array]  # for each setting, (images, draws)
    certainty: list[Array]  # for each setting
    hashes: Array | None = None  # (images, 2): of what the model saw, and of the image as given
    group: Array | None = None  # of related images

    def take(self, rows: Array) -> "Votes":
        return Votes(
            [self.ids[row] for row in rows.tolist()],
            None if self.labels is None else self.labels[rows],
            self.clean[rows],
            self.confidence[rows],
            [votes[rows] for votes in self.votes],
            [certainty[rows] for certainty in self.certainty],
            None if self.hashes is None else self.hashes[rows],
            None if self.group is None else self.group[rows],
        )

    @property
    def image_classes(self) -> Array:
        """Each image's class: its label, or else the clean answer."""
        return self.clean if self.labels is None else self.labels

    @cached_property
    def related(self) -> Array | None:
        """Each image's group as a number, or None if each stands alone."""
        return group_numbers(self.group, len(self.ids))

    @property
    def invalid_answers(self) -> int:
        return int(np.sum(self.clean == INVALID))

    def class_sums(self, values: Array | None = None) -> Array:
        """Without values, the classes' sizes. An image with no label and no answer has no class."""
        return np.bincount(self.image_classes - INVALID, values)[1:]

    def class_means(self, values: Array) -> Array:
        return np.asarray(self.class_sums(values) / self.class_sums().clip(1))

    def clean_accuracy(self) -> Estimate:
        return Estimate.fixed(self.clean == self.labels)

    def estimates(self, setting: int, random: bool) -> dict[str, Estimate]:
        return estimates(self.votes[setting], self.clean, self.labels, random)


@dataclass(frozen=True)
class PerImage:
    entropy: Array | None
    accuracy: Array | None
    certainty: Array
    flips: Array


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
