"""Out-of-distribution detection, from an image's statistics and the model's layers, unlabelled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._arrays import Array, Product
from shaken.stats.selective import tally

IMAGE_STATISTICS = ("brightness", "contrast", "sharpness", "colour")  # which people can see
FEWEST_IMAGES, FEWEST_EXAMPLES = 40, 10

_FOLDS = 4
_AXES = 48  # of each layer; all other directions share one variance
_LEAST_VARIANCE = 0.02
_MOST_CENTROIDS, _LLOYD_STEPS = 16, 8
_FEWEST_IN_A_CLUSTER = 5  # so that no centroid shows a picture
_WEIGHT_OF_THE_LAST_LAYER = 0.2  # it has learnt to ignore all that doesn't tell its classes apart
_TURNED_AWAY = 0.015  # of the ordinary images
_LOWEST_LIMIT = 1.8  # in deviations
_COST_OF_A_REVIEW, _MOST_LIKE_EXAMPLES = 3.0, 0.1


@dataclass(frozen=True)
class OodFindings:
    drift_features: Array  # (images, the statistics and each other part's OOD score)
    foreign: Array

    def __getitem__(self, rows: Array | slice) -> "OodFindings":
        return OodFindings(self.drift_features[rows], self.foreign[rows])


class OodDetector:
    """A mixture of Gaussians for each fold and each part of an image's `descriptors`.

    The parts are its statistics, each layer's values and its edges, of the given `widths`.
    A new image gets the mean over the folds, and so compares with the held-out calibration images.
    """

    def __init__(self, layers: Sequence[str], arrays: Mapping[str, Array]) -> None:
        self.layers, self.arrays = tuple(layers), dict(arrays)

    def __call__(self, descriptors: Array, product: Product = np.matmul) -> OodFindings:
        arrays = self.arrays
        descriptors = _finite(descriptors[:, : arrays["widths"].sum()])
        distances = _distances(arrays, descriptors, product).mean(0)
        ood_scores = (distances - arrays["middle"]) / arrays["spread"]
        foreign = _overall(arrays, ood_scores) > arrays["limit"]
        if "example_weights" in arrays:
            likeness = product(np.hstack([descriptors, ood_scores]), arrays["example_weights"])
            foreign |= likeness > arrays["example_limit"]
        return _findings(descriptors, ood_scores, foreign)


def _finite(descriptors: Array) -> Array:
    return np.nan_to_num(descriptors).clip(-1e9, 1e9).astype(np.float32, copy=False)


def _findings(descriptors: Array, ood_scores: Array, foreign: Array) -> OodFindings:
    drift_features = descriptors[:, : len(IMAGE_STATISTICS)], ood_scores[:, 1:]
    return OodFindings(np.hstack(drift_features, dtype=np.float32), foreign)


def _overall(arrays: Mapping[str, Array], ood_scores: Array) -> Array:
    """Several odd layers count for more than one, and a very usual one excuses nothing."""
    overall: Array = np.sqrt((arrays["weights"] * np.square(ood_scores.clip(0))).mean(1))
    return overall


def _by_layer(widths: Array, descriptors: Array) -> list[Array]:
    return np.split(descriptors, np.cumsum(widths)[:-1], 1)


def _distances(
    arrays: Mapping[str, Array], descriptors: Array, product: Product = np.matmul
) -> Array:
    """The logarithms of squared Mahalanobis distances to the nearest centroid.

    Their shape is (folds, images, layers).
    """
    found = []
    for at, values in enumerate(_by_layer(arrays["widths"], descriptors)):
        scaled = (values - arrays[f"{at}/centre"]) / arrays[f"{at}/deviation"]
        points, centroids = product(scaled, arrays[f"{at}/axes"]), arrays[f"{at}/centroids"]
        squares, along = np.square(points), arrays[f"{at}/along"]
        outside = (np.square(scaled).sum(2) - squares.sum(2)).clip(0) / arrays[f"{at}/across"]
        # |p − c|² = |p|² + (|c|² − 2 p·c), which takes one product for all centroids.
        nearer = (np.square(centroids) / along).sum(2)[:, None]
        nearer = nearer - 2 * product(points / along, centroids.swapaxes(1, 2))
        found.append(((squares / along).sum(2) + nearer.min(2)).clip(0) + outside)
    return np.log(np.stack(found, 2, dtype=np.float64) + 1e-3)


def _fit_layer(values: Array, groups: Array, clusters: int) -> dict[str, Array]:
    centre, deviation = values.mean(0, keepdims=True), values.std(0, keepdims=True)
    # A channel that hardly ever fires would otherwise decide alone.
    deviation = deviation.clip(0.1 * deviation.mean() + 1e-6)
    scaled = (values - centre) / deviation
    variances, axes = _principal_axes(scaled)
    others = variances[:-_AXES] if len(variances) > _AXES else np.ones(1)
    centroids, offsets = _k_means(scaled @ axes[:, -_AXES:], groups, clusters)
    # The axes are turned to those of the covariance within clusters, which all of them share.
    within, turn = _principal_axes(offsets)
    return {
        "centre": centre,
        "deviation": deviation,
        "axes": axes[:, -_AXES:] @ turn,
        "centroids": centroids @ turn,
        "along": within[None],
        "across": others.mean(keepdims=True),
    }


def _principal_axes(centred: Array) -> tuple[Array, Array]:
    """Their variances in rising order, and the axes as columns."""
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(centred))
    return variances.clip(0) + _LEAST_VARIANCE, axes


def _k_means(points: Array, groups: Array, clusters: int) -> tuple[Array, Array]:
    """The centroids, and each point's offset from its own. A small cluster gets the largest's."""
    _, firsts, group_of, shots = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    centroids = points[firsts[:clusters]]
    for _ in range(_LLOYD_STEPS):
        nearest = (np.square(centroids).sum(1) - 2 * points @ centroids.T).argmin(1)
        members = (nearest == np.arange(clusters)[:, None]) / shots[group_of]
        sizes = members.sum(1, keepdims=True)
        centroids = members @ points / sizes.clip(1e-9)
    kept = np.where(sizes >= _FEWEST_IN_A_CLUSTER, centroids, centroids[sizes.argmax()])
    return kept, points - centroids[nearest]


@dataclass(frozen=True)
class OodSample:
    """The images that fit a detector. One may be neither `ordinary` nor an `example`."""

    descriptors: Array
    widths: Sequence[int]
    groups: Array  # equal for the images of a group
    ordinary: Array
    examples: Array  # of what must be refused


def fit_ood_detector(layers: Sequence[str], sample: OodSample) -> tuple[OodDetector, OodFindings]:
    """The detector, and each image as it was judged by a fold that did not see it."""
    descriptors, ordinary = _finite(sample.descriptors), sample.ordinary
    folds = _folds(sample)
    weights = np.ones(len(sample.widths))
    weights[1 : 1 + len(layers)] = np.linspace(1, _WEIGHT_OF_THE_LAST_LAYER, len(layers))
    arrays = {"widths": np.array(sample.widths), "weights": weights / weights.mean()}
    parts = [ordinary & (folds != fold) for fold in range(_FOLDS)]
    fewest = min(len(np.unique(sample.groups[part])) for part in parts)
    clusters = int(np.clip(fewest // (2 * _FEWEST_IN_A_CLUSTER), 1, _MOST_CENTROIDS))
    for at, values in enumerate(_by_layer(arrays["widths"], descriptors)):
        fits = [_fit_layer(values[part], sample.groups[part], clusters) for part in parts]
        for name in fits[0]:
            arrays[f"{at}/{name}"] = np.stack([fit[name] for fit in fits], dtype=np.float32)

    distances = _distances(arrays, descriptors)[folds, np.arange(len(descriptors))]
    arrays["middle"] = distances[ordinary].mean(0)
    arrays["spread"] = distances[ordinary].std(0).clip(0.05)
    ood_scores = (distances - arrays["middle"]) / arrays["spread"]
    overall = _overall(arrays, ood_scores)
    # This kind of quantile leaves the same share of new images beyond it, however few it rests on.
    usual = np.quantile(overall[ordinary], 1 - _TURNED_AWAY, method="weibull")
    arrays["limit"] = np.array([max(usual, _LOWEST_LIMIT)])
    foreign = overall > arrays["limit"]
    if len(np.unique(sample.groups[sample.examples])) >= FEWEST_EXAMPLES:
        weights, likeness = _tell_from_examples(np.hstack([descriptors, ood_scores]), sample, folds)
        limit = _example_limit(likeness, sample, foreign)
        arrays |= {"example_weights": weights, "example_limit": np.array([limit])}
        foreign |= likeness > limit
    return OodDetector(layers, arrays), _findings(descriptors, ood_scores, foreign)


def _folds(sample: OodSample) -> Array:
    """Dealt in turn, so that each has its share of the ordinary images and of the examples."""
    _, firsts, group_of = np.unique(sample.groups, return_index=True, return_inverse=True)
    order = np.lexsort((sample.examples[firsts], sample.ordinary[firsts]))
    return np.asarray(np.argsort(order)[group_of] % _FOLDS)


def _tell_from_examples(values: Array, sample: OodSample, folds: Array) -> tuple[Array, Array]:
    """A linear score's weights, and each image's held-out score."""
    from sklearn.linear_model import LogisticRegression

    centre, deviation = values.mean(0), values.std(0).clip(1e-6)
    scaled, weights = ((values - centre) / deviation).astype(np.float32), []
    held_out = np.zeros(len(values))
    for fold in range(_FOLDS):
        known = (sample.ordinary | sample.examples) & (folds != fold)
        model = LogisticRegression(C=0.01, class_weight="balanced", max_iter=300)
        weights.append(model.fit(scaled[known], sample.examples[known]).coef_[0])
        held_out[folds == fold] = scaled[folds == fold] @ weights[-1]
    unscaled = np.mean(weights, 0, np.float64) / deviation
    return unscaled, held_out + centre @ unscaled


def _example_limit(likeness: Array, sample: OodSample, foreign: Array) -> float:
    """Where the most examples are stopped for the fewest ordinary images."""
    left = (sample.ordinary | sample.examples) & ~foreign
    scores, stopped, lost = tally(likeness[left], sample.examples[left])
    stopped, lost = stopped / sample.examples.sum(), lost / sample.ordinary.sum()
    gains = np.where(lost <= _MOST_LIKE_EXAMPLES, stopped - _COST_OF_A_REVIEW * lost, -1)[:-1]
    if gains.max(initial=0) <= 0:
        return float(scores[0])
    return float(scores[gains.argmax() : gains.argmax() + 2].mean())
