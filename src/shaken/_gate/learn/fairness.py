"""Which reviewed images may certify, and which may train. Pure functions of arrays."""

from collections.abc import Callable

import numpy as np
import scipy  # whose parts load on first use

from shaken._arrays import Array, first_of_each
from shaken._labels.groups import split_groups
from shaken._labels.table import LabelTable
from shaken.stats.bounds import binomial_p

_FEWEST_FOR_A_WHOLE_REVIEW = 50  # fewer may all have been refused by chance
_FEWEST_DRIFTED, _DRIFTED_SHARE, _LATEST = 30, 1 / 3, 500
_FALSE_RESTARTS = 0.01
_MOST_FOR_THE_SAMPLE = 0.4  # of the new labels


def equally_likely(
    drawn: Array,
    chances: Array,
    judged_alone: Array,
    random: np.random.Generator,
    is_stream: bool = False,
) -> Array:
    """A mask of one batch's random images, thinned so that a score had no bearing on any.

    `chances` are those of the drawn images, and of the accepted ones; the others' are 1.
    """
    # A stream may end anywhere. A folder may be sorted, so only all of it is fair.
    whole = np.logical_and.accumulate(judged_alone)
    if (is_stream or whole.all()) and whole.sum() >= max(_FEWEST_FOR_A_WHOLE_REVIEW, drawn.sum()):
        return whole
    return np.asarray(drawn & (random.random(len(drawn)) * chances < chances.min(initial=1)))


def lasting_drift(drifted: Array) -> int | None:
    """The row from which a stream has stayed changed. A stretch that has passed is no change."""
    if not drifted.any():
        return None
    excess_from_here_on = np.cumsum((drifted - _DRIFTED_SHARE)[::-1])[::-1]
    start = int(excess_from_here_on.argmax())
    latest = drifted[start:][-_LATEST:]
    lasts = latest.sum() >= max(_FEWEST_DRIFTED, _DRIFTED_SHARE * len(latest))
    return start if lasts and excess_from_here_on[start] > 0 else None


def errors_begin(wrong: Array, batches: Array, max_error: float) -> int | None:
    """The batch from which accepted answers err too often, by independent checks of them."""

    def by_chance(since: Array) -> float:
        return float(binomial_p(np.array(np.sum(since & ~wrong)), since.sum(), 1 - max_error))

    return _clearest_change(batches, by_chance)


def growth_begins(marked: Array, batches: Array) -> int | None:
    """The batch from which a kind of image is more common. Remembered images have the batch −1."""

    def by_chance(since: Array) -> float:
        counts = scipy.stats.hypergeom(len(marked), marked.sum(), since.sum())
        return float(counts.sf(np.sum(marked & since) - 1))

    return _clearest_change(batches, by_chance)


def _clearest_change(batches: Array, by_chance: Callable[[Array], float]) -> int | None:
    """Each batch is tried as the start, since earlier ones would hide a change in the latest."""
    starts = np.unique(batches[batches >= 0]).tolist()
    p_values = {start: by_chance(batches >= start) for start in starts}
    start: int | None = min(p_values, key=p_values.__getitem__, default=None)
    return start if start is not None and p_values[start] * len(starts) < _FALSE_RESTARTS else None


def sample_and_training(
    table: LabelTable, is_new: Array, is_useful: Array, random: np.random.Generator
) -> tuple[Array, Array]:
    """Masks of the rows that stay in the sample, and of those that may train.

    A group tests or trains as a whole, and one that has ever trained never tests. In bursts the lot
    falls on nearly every group. So that most new labels are left to train, the groups that have any
    are split, each with the same chance. A group's repeats stay in the sample at that rate wherever
    it goes, since otherwise one frame that fills the traffic could hide among the training images.
    """
    drawn, new_labels = table.in_sample, is_new & is_useful
    tests = table.in_groups_of(table.may_test)
    contested = tests & (new_labels | (is_new & drawn))
    share = min(_MOST_FOR_THE_SAMPLE * new_labels.sum() / max(np.sum(new_labels & tests), 1), 1)
    if share < 1:
        stays = np.zeros(len(table), bool)
        stays[contested] = split_groups(
            table.group[contested], table.label[contested], share, random
        )
        tests &= table.in_groups_of(stays) | ~table.in_groups_of(contested)
    shuffled = random.permutation(np.flatnonzero(drawn))
    is_first = first_of_each(table.group, shuffled[np.argsort(is_new[shuffled], kind="stable")])
    repeats = ~is_new | (random.random(len(table)) < share)
    return drawn & np.where(is_first, tests, repeats), ~tests
