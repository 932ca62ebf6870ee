"""The evidence against each image's label, from its views and its neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from shaken._gate.evidence import Rivals
from shaken._gate.neighbours import Neighbours, held_out_nearness
from shaken._gate.split import FOLDS
from shaken._gate.view_pooling import Pooling, fit_pooling
from shaken._stats import Array

_FEWEST_TO_FIT = 500
_PLAINLY_WRONG = 4.0  # in log-odds; such labels would teach the fit to doubt the model


@dataclass(frozen=True)
class Doubts:
    log_odds: Array  # against the label
    suggested: Array


@dataclass(frozen=True)
class Judge:
    pooling: Pooling
    neighbours: Neighbours | None = None

    def __call__(self, rivals: Rivals, labels: Array, features: Array | None) -> Doubts:
        if self.neighbours is not None and features is not None:
            rivals = replace(rivals, nearness=self.neighbours.nearness(features, rivals.classes))
        return _doubts(self.pooling(rivals, best=True).log_p, rivals, labels)


def _doubts(log_p: Array, rivals: Rivals, labels: Array) -> Doubts:
    """Each label is on its image's shortlist."""
    is_label = rivals.classes == labels[:, None]
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, log_p), 1)
    best = rivals.classes[np.arange(len(labels)), log_p.argmax(1)]
    return Doubts(others - log_p[is_label], best)


def fit_judge(
    rivals: Rivals, labels: Array, features: Array | None, units: Array, classes: int
) -> tuple[Judge, Doubts]:
    """A judge for other images, and the doubts on these from fits that did not see them.

    Copies share a unit, and so can't vouch for each other.
    """
    plain = Judge(Pooling())(rivals, labels, None)
    folds = np.unique(units, return_inverse=True)[1] % FOLDS
    trusted = plain.log_odds < _PLAINLY_WRONG
    if np.bincount(folds[trusted], minlength=FOLDS).min() < _FEWEST_TO_FIT / FOLDS / 2:
        return Judge(Pooling()), plain
    neighbours = None
    if features is not None:
        neighbours, nearness = held_out_nearness(features, labels, folds, rivals.classes)
        rivals = replace(rivals, nearness=nearness)
    # It has so few weights that no single label can sway them.
    pooling = fit_pooling(rivals[trusted], labels[trusted], classes)
    return Judge(pooling, neighbours), _doubts(pooling(rivals, True).log_p, rivals, labels)
