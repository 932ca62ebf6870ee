"""The cut on scores with the best F1, and cuts that guarantee a recall or a precision."""

import numpy as np
from scipy.special import expit, ndtri

from shaken._multilabel.metrics import micro_f1
from shaken._stats import Array
from shaken._stats.bounds import bounded_mean_p, passed_in_turn
from shaken._stats.logistic import log_odds
from shaken._stats.ranking import tally

_FEWEST_POSITIVES, _ENOUGH_POSITIVES = 3, 40  # for any say in a class's cut, and for all of it
_FOLDS = 5
# Fixed in advance, as the tests require. In log-odds, from strict to lenient.
_SHIFTS = np.arange(320, -321, -1) / 20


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


def guaranteed_cuts(
    scores: Array,
    present: Array,
    base: Array,
    measure: str,
    least: float,
    confidence: float,
    independent: Array | None = None,
) -> Array | None:
    """The shift of `base` with the best F1 among those certified to reach `least`.

    `measure` is "recall", averaged over pictures that hold a class, or "precision", averaged over
    pictures that are given one. `base` must not come from these pictures. Where only some are
    `independent`, both those and all must pass.
    """
    alone = np.ones(len(scores), bool) if independent is None else independent
    family = expit(log_odds(base) + _SHIFTS[:, None])
    if measure == "recall":
        family = np.vstack([np.zeros_like(base), family[::-1]])
    held = present.sum(1)
    p_values, f1, pooled = np.zeros((3, len(family)))
    for at, cuts in enumerate(family):
        named = scores >= cuts
        hits, given = (named & present).sum(1), named.sum(1)
        whole = held if measure == "recall" else given
        losses, counted = (whole - hits) / whole.clip(1), whole > 0
        sums = np.array([losses.sum(), losses[alone].sum()])
        pictures = np.array([counted.sum(), counted[alone].sum()])
        p_values[at] = bounded_mean_p(sums, pictures, 1 - least).max()
        f1[at] = 2 * hits.sum() / (given.sum() + held.sum())
        pooled[at] = _pooled_lower_bound(hits, whole, confidence)
    # Recall only falls along the family, so its first test can hold the whole level.
    shares = np.arange(len(family)) == 0 if measure == "recall" else np.ones(len(family))
    levels = (1 - confidence) * shares / shares.sum()
    passed = passed_in_turn(p_values, levels)
    # Users also see the micro-average, which counts crowded pictures more.
    passed &= pooled >= least
    return family[np.argmax(np.where(passed, f1, -1))] if passed.any() else None


def _pooled_lower_bound(hits: Array, whole: Array, confidence: float) -> float:
    total = max(whole.sum(), 1)
    ratio = hits.sum() / total
    return float(ratio - ndtri(confidence) * np.linalg.norm(hits - ratio * whole) / total)
