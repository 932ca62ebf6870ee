"""Which images are worth a person's time."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from shaken._arrays import Array

_MOST_CLUSTERED, _COMPONENTS = 10_000, 32
_CANDIDATES_A_QUESTION, _MOST_SPREAD = 3, 1000


def diverse_sample(sketches: Array, count: int, seed: int) -> Array:
    """The rows nearest to the centres of so many clusters, in a random order."""
    random = np.random.default_rng(seed)
    rows = random.permutation(len(sketches))[:_MOST_CLUSTERED]
    looks = sketches[rows].astype(np.float32)
    looks = _directions(looks - looks.mean(1, keepdims=True))  # so that the exposure doesn't count
    looks -= looks.mean(0)
    looks = looks @ np.linalg.eigh(looks.T @ looks)[1][:, -_COMPONENTS:]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # copies
        clusters = KMeans(min(count, len(rows)), n_init=1, max_iter=20, random_state=seed)
        nearest = clusters.fit_transform(looks).argmin(0)
    return np.asarray(random.permutation(np.unique(rows[nearest])))


def question_order(margins: Array, features: Array, count: int) -> Array:
    """The least sure first. Among the first `count`, near copies of an earlier one have to wait."""
    order = np.argsort(margins, kind="stable")
    count = min(count, _MOST_SPREAD, len(order) // _CANDIDATES_A_QUESTION)
    if count < 2:
        return order
    candidates = order[: _CANDIDATES_A_QUESTION * count]
    points = _directions(features[candidates].astype(np.float32) - features[candidates].mean(0))
    distances = (1 - points @ points.T).clip(1e-6)
    # About as far as an image's neighbours lie once all these questions are spread evenly.
    usual = np.median(np.sort(distances, 1)[:, min(4 * _CANDIDATES_A_QUESTION, count)])
    worth = np.exp(-margins[candidates].clip(max=30) / 2)
    novelty, picked = np.ones(len(candidates)), []
    for _ in range(count):
        picked.append(int(np.argmax(worth * novelty)))
        novelty = np.minimum(novelty, distances[picked[-1]] / usual)
        novelty[picked[-1]] = -1
    return np.append(candidates[picked], order[~np.isin(order, candidates[picked])])


def _directions(points: Array) -> Array:
    return np.asarray(points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12))
