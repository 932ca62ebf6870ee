"""The thresholds on scores with the best F1."""

import numpy as np
from scipy.special import expit

from shaken._arrays import Array
from shaken._multilabel.metrics import micro_f1
from shaken.stats.logistic import log_odds
from shaken.stats.selective import tally

_FEWEST_POSITIVES, _ENOUGH_POSITIVES = 3, 40  # for any say in a class's cut, and for all of it
_FOLDS = 5


def _between(values: Array, at: int) -> float:
    """A cut that names the scores down to `values[at]`, halfway to the next one."""
    return float(values[at : at + 2].mean())


def shared_cuts(scores: Array, present: Array) -> Array:
    values, hits, misses = tally(scores.ravel(), present.ravel())
    best = int(np.argmax(2 * hits / (hits + misses + hits[-1])))
    return np.full(scores.shape[1], _between(values, best))


def class_cuts(scores: Array, present: Array) -> Array:
    """The best micro-F1, by Dinkelbach's method: at F1 = f, a name is worth (right − f / 2).

    A class with few pictures is then pulled back towards the shared cut, in log-odds.
    """
    shared, positives = shared_cuts(scores, present), present.sum(0)
    cuts, common = shared.copy(), np.flatnonzero(positives >= _FEWEST_POSITIVES)
    tallies = {at: tally(scores[:, at], present[:, at]) for at in common}
    reached = -1.0
    while (f1 := micro_f1(scores >= cuts, present)) > reached:
        reached = f1
        for at, (values, hits, misses) in tallies.items():
            cuts[at] = _between(values, int(np.argmax(hits - f1 / 2 * (hits + misses))))
    say = positives / _ENOUGH_POSITIVES
    pulled = expit(say * log_odds(cuts) + (1 - say) * log_odds(shared))
    return np.where((say < 1) & (cuts != shared), pulled, cuts)


def held_out_f1(scores: Array, present: Array) -> dict[str, float]:
    """Each kind of cut's F1 on pictures that played no part in choosing it."""
    folds = np.random.default_rng(0).permutation(len(scores)) % _FOLDS
    found = {}
    for kind, choose in (("shared", shared_cuts), ("per-class", class_cuts)):
        named = np.zeros_like(present)
        for fold in np.unique(folds):
            held = folds == fold
            named[held] = scores[held] >= choose(scores[~held], present[~held])
        found[kind] = micro_f1(named, present)
    return found
