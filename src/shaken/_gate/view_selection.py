"""Dropping the views and noises that tell least, on a few images, before all get their passes."""

from collections.abc import Mapping

import numpy as np

from shaken._gate.evidence import Evidence
from shaken._gate.policy import Stage
from shaken._gate.scores import Pooled
from shaken._stats import Array
from shaken._stats.ranking import aurc

_TRIAL_IMAGES = 1000  # at least, if there are so many
_DISAGREEMENT, _DISAGREEMENT_AN_ERROR = 0.12, 0.5  # the most, which grows with the error rate
_OVERTURNED, _FEW = 0.1, 0.05  # a probability, and a share of the sure images
_LEAST_CHANGE = 1e-3  # in the mean log-probability
_BEARABLE_LOSS = 1.01  # a view within chance of helping is kept, since few images tell so little
_SHARPNESSES = np.array([0.6, 0.8, 1, 1.25, 1.6])


def trial_share(fitting: int) -> slice:
    """The fitting images on which everything is tried."""
    return slice(None, None, max(fitting // _TRIAL_IMAGES, 1))


def _probabilities(evidence: Evidence, draw: int) -> Array:
    assert evidence.rivals is not None
    return np.asarray(np.exp(evidence.rivals.glances["log_p"][:, draw], dtype=np.float64))


def _changes_anything(view: Evidence) -> bool:
    changes = np.log(_probabilities(view, 1) / _probabilities(view, 0))
    return bool(np.abs(changes).mean() > _LEAST_CHANGE) and view.invalid.mean() < 0.01


def suitable_views(tried: Mapping[str, Evidence], labels: Array, most: int) -> list[str]:
    """For a handful of images: in the order given, those that the model takes for the same thing.

    Such a view must agree with the clean pass nearly as well as that does with itself. The labels
    are too few to rank views by, but they veto one that overturns sure, right answers, as a
    mirror does where two classes are each other's image.
    """
    found = []
    for name, view in tried.items():
        clean, other = _probabilities(view, 0), _probabilities(view, 1)
        agreement = (clean * other).sum() / (clean * clean).sum()
        right = view.answers == labels
        bearable = _DISAGREEMENT + _DISAGREEMENT_AN_ERROR * np.mean(~right)
        sure = right & (clean[:, 0] >= np.median(clean[:, 0]))
        overturned = np.sum(sure & (other[:, 0] < _OVERTURNED)) > _FEW * sure.sum()
        if _changes_anything(view) and 1 - agreement <= bearable and not overturned:
            found.append(name)
    return found[:most]


def order_views(tried: Mapping[str, Evidence], labels: Array, most: int) -> list[str]:
    """Greedily: next comes the view whose pooling makes the labels likeliest, unless it harms."""
    left = {name: _probabilities(v, 1) for name, v in tried.items() if _changes_anything(v)}
    if not left:
        return []
    clean = next(iter(tried.values()))
    assert clean.rivals is not None
    places = clean.rivals.place_of(labels)
    rows = np.flatnonzero(places >= 0)

    def loss(summed: Array) -> float:
        # At its best temperature, or a view would win by merely softening a bold model.
        powers = summed[rows] ** _SHARPNESSES[:, None, None]
        shares = powers[:, np.arange(len(rows)), places[rows]] / powers.sum(2)
        return float(-np.log(shares + 1e-4).sum(1).max())

    order, summed = list[str](), _probabilities(clean, 0)
    while left and len(order) < most:
        best = min(left, key=lambda name: loss(summed + left[name]))
        if loss(summed + left[best]) > _BEARABLE_LOSS * loss(summed):
            break
        order.append(best)
        summed = summed + left.pop(best)
    return order


def best_noises(tried: Mapping[str, Evidence], labels: Array, most: int) -> list[str]:
    def area(name: str) -> float:
        verdict = Stage.unfitted(Pooled(), tried[name].draws, best=False)(tried[name], 0)
        return aurc(verdict.log_odds, verdict.answers == labels)

    best = sorted(tried, key=area)[:most]
    return [name for name in tried if name in best]
