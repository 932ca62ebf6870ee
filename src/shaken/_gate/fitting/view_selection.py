"""Which views suit the data (test-time augmentation), from a trial on some labelled images."""

from collections.abc import Iterable

import numpy as np

from shaken._arrays import Array
from shaken._gate.fitting.score_selection import ClassGains, weights_of, z_score
from shaken._gate.fitting.search import Search
from shaken._gate.policy.evidence import Evidence, LabelledEvidence

MOST_VIEWS = 7

_TRIAL_IMAGES = 1000  # at least, if there are so many
_DISAGREEMENT, _DISAGREEMENT_AN_ERROR = 0.12, 0.5  # the most, which grows with the error rate
_OVERTURNED, _FEW = 0.1, 0.05  # a probability, and a share of the sure images
_LEAST_CHANGE = 1e-3  # in the mean log-probability
_BEARABLE_FOR_A_CLASS = 0.1  # in the mean probability of its label, beyond what chance explains
_SHARPNESSES = np.array([0.6, 0.8, 1, 1.25, 1.6])


def trial_share(fitting: int) -> slice:
    """The fitting images on which everything is tried."""
    return slice(None, None, max(fitting // _TRIAL_IMAGES, 1))


def choose_views(tried: LabelledEvidence, search: Search, many_labels: bool) -> list[str]:
    """Each source of `tried` is one view."""
    most = min(search.draws, MOST_VIEWS)
    if many_labels:
        return order_views(tried, most)
    return helpful_views(tried, min(most, search.draws_for_all))


def _probabilities(evidence: Evidence, draw: int) -> Array:
    assert evidence.shortlists is not None
    return np.asarray(np.exp(evidence.shortlists.passes["log_p"][:, draw], dtype=np.float64))


def _changes_anything(view: Evidence) -> bool:
    changes = np.log(_probabilities(view, 1) / _probabilities(view, 0))
    return bool(np.abs(changes).mean() > _LEAST_CHANGE) and view.invalid.mean() < 0.01


def _harmless(tried: LabelledEvidence, names: Iterable[str]) -> dict[str, Array]:
    """The probabilities under each of these views, unless it costs some class much.

    A mirror may help on average, and yet turn two rare classes into each other.
    """
    clean, groups = _of_labels(tried, _probabilities(tried.evidence, 0)), tried.groups
    views, harmful = {name: _probabilities(tried.under(name), 1) for name in tried.sources}, set()
    for name, view in views.items():
        each = ClassGains.of(_of_labels(tried, view) - clean, groups, tried.labels, tried.classes)
        # The root bounds what chance does, even in a class of two images.
        if np.any(-each.summed > _BEARABLE_FOR_A_CLASS * each.groups + np.sqrt(each.groups)):
            harmful.add(name)
    # A view such as mirror+zoom-in also goes with either of its parts.
    return {name: views[name] for name in names if harmful.isdisjoint([name, *name.split("+")])}


def _of_labels(tried: LabelledEvidence, probabilities: Array) -> Array:
    """0 for a label outside the shortlist."""
    assert tried.evidence.shortlists is not None
    is_label = tried.evidence.shortlists.classes == tried.labels[:, None]
    return np.asarray((probabilities * is_label).sum(-1))


def _log_likelihoods(tried: LabelledEvidence, summed: Array, weights: Array) -> Array:
    """At the best temperature, or a view would win by merely softening a bold model."""
    powers = summed ** _SHARPNESSES[:, None, None]
    each = np.log(_of_labels(tried, powers) / powers.sum(2) + 1e-4)
    return np.asarray(each[np.argmax(each @ weights)])


def suitable_views(tried: LabelledEvidence, most: int) -> list[str]:
    """For a handful of images: in the order given, those that the model takes for the same thing.

    Such a view must agree with the clean pass nearly as well as that does with itself. The labels
    are too few to rank views by, but they veto one that overturns sure, right answers, as a
    mirror does where two classes are each other's image.
    """
    clean, weights = _probabilities(tried.evidence, 0), weights_of(tried.groups)
    right = tried.evidence.answers == tried.labels
    bearable = _DISAGREEMENT + _DISAGREEMENT_AN_ERROR * np.average(~right, weights=weights)
    sure = weights * (right & (clean[:, 0] >= np.median(clean[:, 0])))
    found = []
    for name in tried.sources:
        view = tried.under(name)
        other = _probabilities(view, 1)
        agreement = np.sum(weights @ (clean * other)) / np.sum(weights @ (clean * clean))
        overturned = sure @ (other[:, 0] < _OVERTURNED) > _FEW * sure.sum()
        if _changes_anything(view) and 1 - agreement <= bearable and not overturned:
            found.append(name)
    return found[:most]


def helpful_views(tried: LabelledEvidence, most: int) -> list[str]:
    """Of the suitable views, those that a handful of labels speak for.

    Pooling gains on few images, which so few labels show badly. They show well when a view by
    itself is worse than the clean pass, so the two pieces of evidence are added.
    """
    clean, groups = _probabilities(tried.evidence, 0), tried.groups
    weights, found = weights_of(groups), []
    alone = _log_likelihoods(tried, clean, weights)
    for name, view in _harmless(tried, suitable_views(tried, len(tried.sources))).items():
        pooled = _log_likelihoods(tried, clean + view, weights) - alone
        if z_score(pooled, groups) + z_score(_of_labels(tried, view - clean), groups) > 0:
            found.append(name)
    return found[:most]


def order_views(tried: LabelledEvidence, most: int) -> list[str]:
    """Greedily: next comes the view whose pooling makes the labels likeliest, while one helps."""
    changing = [name for name in tried.sources if _changes_anything(tried.under(name))]
    left, weights = _harmless(tried, changing), weights_of(tried.groups)
    order, summed = list[str](), _probabilities(tried.evidence, 0)
    while left and len(order) < most:
        before = _log_likelihoods(tried, summed, weights)
        gains = {n: _log_likelihoods(tried, summed + v, weights) - before for n, v in left.items()}
        best = max(gains, key=lambda name: gains[name] @ weights)
        if gains[best] @ weights <= 0:
            break
        order.append(best)
        summed = summed + left.pop(best)
    return order
