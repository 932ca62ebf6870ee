"""Batches and their true classes -> the counts that the tests take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._data.classes import NO_LABEL
from shaken._gate.provenance import draw_of
from shaken._review.batches import Batch
from shaken._review.betting import Lots
from shaken._review.matching import Place
from shaken._review.standing import Checks
from shaken._stats import Array


@dataclass(frozen=True)
class Reviewing:
    """A row for each image of all batches."""

    batches: int
    batch: Array
    accepted: Array
    asked: Array
    chance: Array
    answer: Array
    truth: Array  # `NO_LABEL` without a verdict
    images: Array  # that the row stands for

    @classmethod
    def of(cls, batches: Sequence[Batch], truth: Mapping[Place, int]) -> "Reviewing":
        """An image that was triaged again has the same lot, so it counts once.

        That is where it was accepted, with the highest chance of a check.
        """
        best: dict[tuple[str, str, str], tuple[bool, float, Place]] = {}
        known: dict[tuple[str, str, str], int] = {}
        firsts: dict[str, int] = {}
        for at, batch in enumerate(batches):
            if batch.id and firsts.setdefault(batch.id, at) != at:
                continue  # a copy, perhaps with other names
            for number, row in enumerate(batch.rows):
                lot, rank = (draw_of(batch.id), row.image, row.picture), (row.accepted, row.chance)
                if lot not in best or rank > best[lot][:2]:
                    best[lot] = *rank, (at, number)
                if (at, number) in truth:
                    known[lot] = truth[at, number]
        rows = [batches[at].rows[number] for *_, (at, number) in best.values()]
        return cls(
            len(batches),
            np.array([at for *_, (at, _) in best.values()], int),
            np.array([row.accepted for row in rows], bool),
            np.array([bool(row.asked) for row in rows], bool),
            np.array([row.chance for row in rows], float),
            np.array([row.answer for row in rows], int),
            np.array([known.get(lot, NO_LABEL) for lot in best], int),
            np.array([row.images for row in rows], int),
        )

    def errors(self) -> Checks:
        return self._checks(self.accepted, self.answer != self.truth)

    def missed(self, label: int) -> Checks:
        return self._checks(self.accepted & (self.answer != label), self.truth == label)

    def caught(self, label: int) -> Checks:
        """Accepted as that class, or refused. The refused are one more batch, asked about whole."""
        own = self._checks(self.accepted & (self.answer == label), self.truth == label)
        truth, refused = self.truth[~self.accepted], self.images[~self.accepted]
        return Checks(
            Lots(np.append(own.accepted.images, refused.sum()), np.append(own.accepted.chances, 1)),
            np.append(own.answered, refused[truth != NO_LABEL].sum()),
            np.append(own.errors, refused[truth == label].sum()),
            np.append(own.unanswered, refused[truth == NO_LABEL].sum()),
        )

    def _checks(self, among: Array, of_the_kind: Array) -> Checks:
        def count(mask: Array) -> Array:
            rows = among & mask
            return np.bincount(self.batch[rows], self.images[rows], self.batches).astype(int)

        chances, known = np.zeros(self.batches), self.truth != NO_LABEL
        chances[self.batch[among]] = self.chance[among]
        answered = self.asked & known
        return Checks(
            Lots(count(among), chances),
            count(answered),
            count(answered & of_the_kind),
            count(self.asked & ~known),
        )
