"""Whether the labels fit a model's outputs far better in another order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shaken._arrays import Array
from shaken.stats.bounds import binomial_p

_BY_LUCK = 0.01
_MOST_CLASSES_TO_MATCH = 2000


class Order(NamedTuple):
    how: str
    outputs: Array  # for each class as it is named now, the output that seems to be its
    accuracy: float


def far_better(right: Array, right_now: Array) -> bool:
    gained, lost = int(np.sum(right & ~right_now)), int(np.sum(right_now & ~right))
    halves_the_errors = 1 - right.mean() <= (1 - right_now.mean()) / 2
    enough = gained - lost >= (0.1 if halves_the_errors else 0.3) * len(right)
    return bool(enough and binomial_p(np.array(lost), np.array(gained + lost), 0.5) < _BY_LUCK)


def better_order(labels: Array, answers: Array, names: Sequence[str]) -> Order | None:
    count, right_now = len(names), labels == answers
    known = {
        "sorted as text, as ImageFolder sorts folders": np.argsort(np.argsort(names)),
        "each one later, as behind a background class": np.roll(np.arange(count), -1),
        "each one earlier, as where labels count from 1": np.roll(np.arange(count), 1),
    }
    for how, outputs in known.items() if count > 2 else ():
        right = outputs[labels] == answers
        if far_better(right, right_now):
            return Order(how, outputs, float(right.mean()))
    if count > _MOST_CLASSES_TO_MATCH or right_now.mean() > 0.9:
        return None
    # Each half is rated by the order that suits the other, since some order suits any sample.
    half, right = np.arange(len(labels)) % 2 == 0, right_now.copy()
    for rated in (half, ~half):
        right[rated] = (
            _matched(labels[~rated], answers[~rated], count)[labels[rated]] == answers[rated]
        )
    if not far_better(right, right_now):
        return None
    return Order("in another order", _matched(labels, answers, count), float(right.mean()))


def _matched(labels: Array, answers: Array, count: int) -> Array:
    from scipy.optimize import linear_sum_assignment

    confusions = np.eye(count) / 2  # a tie leaves a class where it is
    np.add.at(confusions, (labels, answers), 1)
    return np.asarray(linear_sum_assignment(confusions, maximize=True)[1])
