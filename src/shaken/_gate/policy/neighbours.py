"""How near an image's features lie to those of each class's labelled images."""

from collections.abc import Mapping

import numpy as np

from shaken._arrays import Array, Product, log_softmax, looked_up

KINDS = ("nearest", "neighbours_vote", "discriminant")
MOST_FEATURES = 4096  # a model with more goes without

# These bound what a gate stores, to 1 MB and the projection, and what a decision costs.
_MOST_IMAGES, _DIMENSIONS = 4000, 128
_VOTERS = 20
_SHRINKAGE = 0.1
_LEAST_DISCRIMINANT = -20.0
_ROWS_AT_ONCE = 512


class Neighbours:
    """Labelled images as directions in the main components of their features."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = dict(arrays)
        self._centre = arrays["centre"]
        self._projection = arrays["projection"].astype(np.float32)
        self._bank, self._labels = arrays["bank"].astype(np.float32), arrays["labels"]
        self._classes, self._starts, sizes = np.unique(
            self._labels, return_index=True, return_counts=True
        )
        # A linear discriminant is the model's head fitted again, in closed form.
        means = np.add.reduceat(self._bank.astype(np.float64), self._starts) / sizes[:, None]
        within = self._bank - means.repeat(sizes, 0)
        covariance = within.T @ within / len(within)
        covariance += np.eye(len(covariance)) * (_SHRINKAGE * covariance.diagonal().mean() + 1e-6)
        self._weights = np.linalg.solve(covariance, means.T)
        self._biases = -(means * self._weights.T).sum(1) / 2

    @classmethod
    def fit(
        cls, features: Array, labels: Array, folds: Array
    ) -> "tuple[Neighbours, list[Neighbours]]":
        """Of all these images, and for each fold of the others."""
        kept = np.random.default_rng(0).permutation(len(labels))[:_MOST_IMAGES]
        kept = kept[np.argsort(labels[kept], kind="stable")]
        centre = features[kept].mean(0, np.float32)
        centred = features[kept].astype(np.float64) - centre
        variances, components = np.linalg.eigh(centred.T @ centred)
        shares = variances.clip(0) / max(variances.mean(), 1e-30)
        # Half way to whitening, so that the few largest don't decide alone.
        projection = (components / (shares + 1e-3) ** 0.25)[:, -_DIMENSIONS:].astype(np.float16)
        bank = _directions(centred @ projection).astype(np.float16)

        def of(rows: Array) -> Neighbours:
            shared = {"centre": centre, "projection": projection}
            return cls(shared | {"bank": bank[rows], "labels": labels[kept][rows]})

        parts = [folds[kept] != fold for fold in np.unique(folds)]
        return of(np.arange(len(kept))), list(map(of, parts))

    def nearness(self, features: Array, shortlist: Array, product: Product = np.matmul) -> Array:
        """(images, shortlist, `KINDS`). Higher is nearer."""
        batches = [slice(at, at + _ROWS_AT_ONCE) for at in range(0, len(features), _ROWS_AT_ONCE)]
        parts = [
            self.nearness_at_once(features[rows], shortlist[rows], product) for rows in batches
        ]
        return np.concatenate(parts, dtype=np.float32)

    def nearness_at_once(self, features: Array, shortlist: Array, product: Product) -> Array:
        directions = _directions(product(np.nan_to_num(features) - self._centre, self._projection))
        cosines = product(directions, self._bank.T)
        nearest = -np.log(1.001 - np.maximum.reduceat(cosines, self._starts, 1).clip(max=1))
        # Weighed by their lead over the first that has no vote, so that float noise moves none far.
        voters = min(_VOTERS, len(self._bank) - 1)
        edge = -np.partition(-cosines, voters, 1)[:, voters, None]
        leads = np.add.reduceat((cosines - edge).clip(0), self._starts, 1)
        votes = voters * leads / (leads.sum(1, keepdims=True) + 1e-3)
        discriminant = log_softmax(product(directions, self._weights) + self._biases)

        place = np.searchsorted(self._classes, shortlist).clip(max=len(self._classes) - 1)
        known = looked_up(self._classes, place) == shortlist

        def of_shortlist(by_class: Array, otherwise: float) -> Array:
            return np.where(known, np.take_along_axis(by_class, place, 1), otherwise)

        kinds = [
            of_shortlist(nearest, 0),
            np.log(of_shortlist(votes, 0) + 0.5),
            of_shortlist(discriminant.clip(_LEAST_DISCRIMINANT), _LEAST_DISCRIMINANT),
        ]
        return np.stack(kinds, 2)


def held_out_nearness(
    features: Array, labels: Array, folds: Array, shortlist: Array
) -> tuple[Neighbours, Array]:
    """The neighbours for new images, and these images' nearness to those of other folds."""
    whole, others = Neighbours.fit(features, labels, folds)
    nearness = np.zeros((*shortlist.shape, len(KINDS)), np.float32)
    for fold, neighbours in zip(np.unique(folds), others, strict=True):
        held = folds == fold
        nearness[held] = neighbours.nearness(features[held], shortlist[held])
    return whole, nearness


def _directions(points: Array) -> Array:
    directions: Array = points / np.linalg.norm(points, 2, 1).clip(1e-20)[:, None]
    return directions
