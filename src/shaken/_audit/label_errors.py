"""The evidence against each image's label, from its views and its neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array
from shaken._gate.fitting.split import FOLDS
from shaken._gate.policy.evidence import Evidence, Shortlists
from shaken._gate.policy.neighbours import Neighbours, held_out_nearness
from shaken._gate.policy.view_pooling import ViewPooling, fit_pooling

_FEWEST_TO_FIT = 500
_PLAINLY_WRONG = 4.0  # in log-odds; such labels would teach the fit to doubt the model


@dataclass(frozen=True)
class Doubts:
    log_odds: Array  # against the label
    suggested: Array


@dataclass(frozen=True)
class Judge:
    pooling: ViewPooling
    neighbours: Neighbours | None = None

    def __call__(self, evidence: Evidence, labels: Array) -> Doubts:
        shortlists = evidence.shortlists
        assert shortlists is not None
        if self.neighbours is not None and evidence.features is not None:
            nearness = self.neighbours.nearness(evidence.features, shortlists.classes)
            shortlists = replace(shortlists, nearness=nearness)
        return _doubts(self.pooling(shortlists, best=True).log_p, shortlists, labels)


def _doubts(log_p: Array, shortlists: Shortlists, labels: Array) -> Doubts:
    """Each label is on its image's shortlist."""
    is_label = shortlists.classes == labels[:, None]
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, log_p), 1)
    best = shortlists.classes[np.arange(len(labels)), log_p.argmax(1)]
    return Doubts(others - log_p[is_label], best)


def fit_judge(evidence: Evidence, labels: Array, classes: int) -> tuple[Judge, Doubts]:
    """A judge for other images, and the doubts on these from fits that did not see them.

    Copies share a fold, and so can't vouch for each other.
    """
    shortlists, features = evidence.shortlists, evidence.features
    assert shortlists is not None
    plain = Judge(ViewPooling())(evidence, labels)
    folds = np.unique(evidence.hashes, return_inverse=True)[1] % FOLDS
    trusted = plain.log_odds < _PLAINLY_WRONG
    if np.bincount(folds[trusted], minlength=FOLDS).min() < _FEWEST_TO_FIT / FOLDS / 2:
        return Judge(ViewPooling()), plain
    neighbours = None
    if features is not None:
        neighbours, nearness = held_out_nearness(features, labels, folds, shortlists.classes)
        shortlists = replace(shortlists, nearness=nearness)
    # It has so few weights that no single label can sway them.
    pooling = fit_pooling(shortlists[trusted], labels[trusted], classes)
    return Judge(pooling, neighbours), _doubts(pooling(shortlists, True).log_p, shortlists, labels)
