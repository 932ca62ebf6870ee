"""Which views suit the data (test-time augmentation), from a trial on some labelled images."""

import numpy as np

from shaken._gate.fitting.gains import ClassGains, weights_of, z_score
from shaken._gate.fitting.search import Search
from shaken._gate.policy.evidence import Evidence, LabelledEvidence
from shaken._stats import Array

MOST_VIEWS = 7

_TRIAL_IMAGES = 1000  # at least, if there are so many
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
    return suitable_views(tried, min(most, search.draws_for_all))


def _probabilities(evidence: Evidence, draw: int) -> Array:
    assert evidence.shortlists is not None
    return np.asarray(np.exp(evidence.shortlists.passes["log_p"][:, draw], dtype=np.float64))


def _changes_anything(view: Evidence) -> bool:
    changes = np.log(_probabilities(view, 1) / _probabilities(view, 0))
    return bool(np.abs(changes).mean() > _LEAST_CHANGE) and view.invalid.mean() < 0.01


def _harmless(tried: LabelledEvidence) -> dict[str, Array]:
    """The probabilities under each view that changes something, and that costs no class much.

    A mirror may help on average, and yet turn two rare classes into each other.
    """
    clean, units = _of_labels(tried, _probabilities(tried.evidence, 0)), tried.units
    found, harmful = {}, set()
    for name in tried.sources:
        view = tried.under(name)
        probabilities = _probabilities(view, 1)
        gains = _of_labels(tried, probabilities) - clean
        each = ClassGains.of(gains, units, tried.labels, tried.classes)
        # The root bounds what chance does, even in a class of two images.
        if np.any(-each.summed > _BEARABLE_FOR_A_CLASS * each.units + np.sqrt(each.units)):
            harmful.add(name)
        elif _changes_anything(view):
            found[name] = probabilities
    return _without(found, harmful)


def _without(views: dict[str, Array], harmful: set[str]) -> dict[str, Array]:
    """A view such as mirror+zoom-in also goes with any of its parts."""
    return {n: each for n, each in views.items() if harmful.isdisjoint([n, *n.split("+")])}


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
    """For a handful of images, too few to rank views by: those that help, in the order given.

    Pooling gains rarely, and so few labels show that badly. They show well when a view by itself
    is worse than the clean pass, so the two pieces of evidence are added.
    """
    views, clean = _harmless(tried), _probabilities(tried.evidence, 0)
    units, right = tried.units, tried.evidence.answers == tried.labels
    weights = weights_of(units)
    sure = weights * (right & (clean[:, 0] >= np.median(clean[:, 0])))
    alone = _log_likelihoods(tried, clean, weights)

    def overturns(view: Array) -> bool:
        """Most classes have too few images here to be judged alone."""
        return bool(sure @ (view[:, 0] < _OVERTURNED) > _FEW * sure.sum())

    def helps(view: Array) -> bool:
        pooled = _log_likelihoods(tried, clean + view, weights) - alone
        by_itself = _of_labels(tried, view - clean)
        return z_score(pooled, units) + z_score(by_itself, units) > 0

    views = _without(views, {name for name, view in views.items() if overturns(view)})
    return [name for name, view in views.items() if helps(view)][:most]


def order_views(tried: LabelledEvidence, most: int) -> list[str]:
    """Greedily: next comes the view whose pooling makes the labels likeliest, while one helps."""
    left, weights = _harmless(tried), weights_of(tried.units)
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
