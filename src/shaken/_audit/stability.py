"""An audit's votes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shaken._arrays import Array
from shaken.stats.estimate import Estimate, group_numbers
from shaken.stats.votes import INVALID, estimates

NO_ANSWER = "no valid answer"  # the name of an INVALID vote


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
