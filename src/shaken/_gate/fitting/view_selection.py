"""Which views suit the data (test-time augmentation), from a trial on some labelled images."""

import numpy as np

from shaken._gate.fitting.search import Search
from shaken._gate.policy.evidence import Evidence, LabelledEvidence
from shaken._stats import Array

MOST_VIEWS = 7

_TRIAL_IMAGES = 1000  # at least, if there are so many
_DISAGREEMENT, _DISAGREEMENT_AN_ERROR = 0.12, 0.5  # the most, which grows with the error rate
_OVERTURNED, _FEW = 0.1, 0.05  # a probability, and a share of the sure images
_LEAST_CHANGE = 1e-3  # in the mean log-probability
_BEARABLE_LOSS = 1.01  # a view within chance of helping is kept, since few images tell so little
_SHARPNESSES = np.array([0.6, 0.8, 1, 1.25, 1.6])


def trial_share(fitting: int) -> slice:
    """The fitting images on which everything is tried."""
    return slice(None, None, max(fitting // _TRIAL_IMAGES, 1))


def choose_views(tried: LabelledEvidence, search: Search, many_labels: bool) -> list[str]:
    """Each source of `tried` is one view."""
    most = min(search.draws, MOST_VIEWS)
    if many_labels:
        return order_views(tried, most)
    return suitable_views(tried, min(most, search.draws_for_all))


def _probabilities(evidence: Evidence, draw: int) -> Array:
    assert evidence.shortlists is not None
    return np.asarray(np.exp(evidence.shortlists.passes["log_p"][:, draw], dtype=np.float64))


def _changes_anything(view: Evidence) -> bool:
    changes = np.log(_probabilities(view, 1) / _probabilities(view, 0))
    return bool(np.abs(changes).mean() > _LEAST_CHANGE) and view.invalid.mean() < 0.01


def suitable_views(tried: LabelledEvidence, most: int) -> list[str]:
    """For a handful of images: in the order given, those that the model takes for the same thing.

    Such a view must agree with the clean pass nearly as well as that does with itself. The labels
    are too few to rank views by, but they veto one that overturns sure, right answers, as a
    mirror does where two classes are each other's image.
    """
    found = []
    for name in tried.sources:
        view = tried.under(name)
        clean, other = _probabilities(view, 0), _probabilities(view, 1)
        agreement = (clean * other).sum() / (clean * clean).sum()
        right = view.answers == tried.labels
        bearable = _DISAGREEMENT + _DISAGREEMENT_AN_ERROR * np.mean(~right)
        sure = right & (clean[:, 0] >= np.median(clean[:, 0]))
        overturned = np.sum(sure & (other[:, 0] < _OVERTURNED)) > _FEW * sure.sum()
        if _changes_anything(view) and 1 - agreement <= bearable and not overturned:
            found.append(name)
    return found[:most]


def order_views(tried: LabelledEvidence, most: int) -> list[str]:
    """Greedily: next comes the view whose pooling makes the labels likeliest, unless it harms."""
    views = {name: tried.under(name) for name in tried.sources}
    left = {name: _probabilities(v, 1) for name, v in views.items() if _changes_anything(v)}
    if not left:
        return []
    clean = tried.evidence
    assert clean.shortlists is not None
    places = clean.shortlists.place_of(tried.labels)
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
