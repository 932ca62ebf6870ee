"""How strange an image is to each of the model's layers. It needs no labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shaken._gate.policy.runtime import LOOKS
from shaken._stats import Array, Product
from shaken._stats.ranking import tally

FEWEST_IMAGES, FEWEST_EXAMPLES = 40, 10

_FOLDS = 4
_AXES = 48  # of each layer; all other directions share one variance
_LEAST_VARIANCE = 0.02
_TURNED_AWAY = 0.01  # of the ordinary images
_LOWEST_LIMIT, _LOWEST_LIMIT_FOR_FEW = 2.0, 3.0  # in deviations
_COST_OF_A_REVIEW, _MOST_LIKE_EXAMPLES = 3.0, 0.1


@dataclass(frozen=True)
class Screening:
    signs: Array  # (images, looks and layers): what drift is told by
    foreign: Array

    def __getitem__(self, rows: Array | slice) -> "Screening":
        return Screening(self.signs[rows], self.foreign[rows])


class Screen:
    """A Gaussian for each layer and fold. `descriptors` are an image's looks, then each layer's.

    A new image gets the mean over the folds, and so compares with the held-out calibration images.
    """

    def __init__(self, layers: Sequence[str], arrays: Mapping[str, Array]) -> None:
        self.layers, self.arrays = tuple(layers), dict(arrays)

    def __call__(self, descriptors: Array, product: Product = np.matmul) -> Screening:
        arrays, descriptors = self.arrays, _finite(descriptors)
        distances = _distances(arrays, descriptors, product).mean(0)
        strangeness = (distances - arrays["middle"]) / arrays["spread"]
        foreign = _overall(strangeness) > arrays["limit"]
        if "example_weights" in arrays:
            likeness = product(np.hstack([descriptors, strangeness]), arrays["example_weights"])
            foreign |= likeness > arrays["example_limit"]
        return _screened(descriptors, strangeness, foreign)


def _finite(descriptors: Array) -> Array:
    return np.asarray(np.nan_to_num(descriptors).clip(-1e9, 1e9), np.float32)


def _screened(descriptors: Array, strangeness: Array, foreign: Array) -> Screening:
    signs = np.hstack([descriptors[:, : len(LOOKS)], strangeness[:, 1:]], dtype=np.float32)
    return Screening(signs, foreign)


def _overall(strangeness: Array) -> Array:
    """Several odd layers count for more than one, and a very usual one excuses nothing."""
    return np.asarray(np.sqrt(np.mean(strangeness.clip(0) ** 2, 1)))


def _by_layer(widths: Array, descriptors: Array) -> list[Array]:
    return np.split(descriptors, np.cumsum(widths)[:-1], 1)


def _distances(
    arrays: Mapping[str, Array], descriptors: Array, product: Product = np.matmul
) -> Array:
    """The logarithms of squared Mahalanobis distances: (folds, images, layers)."""
    found = []
    for at, values in enumerate(_by_layer(arrays["widths"], descriptors)):
        scaled = (values - arrays[f"{at}/centre"]) / arrays[f"{at}/deviation"]
        along = np.square(product(scaled, arrays[f"{at}/axes"]))
        across = (np.square(scaled).sum(2) - along.sum(2)).clip(0)
        found.append((along / arrays[f"{at}/along"]).sum(2) + across / arrays[f"{at}/across"])
    return np.log(np.stack(found, 2, dtype=np.float64) + 1e-3)


def _gaussian(values: Array) -> dict[str, Array]:
    centre, deviation = values.mean(0, keepdims=True), values.std(0, keepdims=True)
    # A channel that hardly ever fires would otherwise decide alone.
    deviation = deviation.clip(0.1 * deviation.mean() + 1e-6)
    scaled = (values - centre) / deviation
    variances, axes = np.linalg.eigh((scaled.T @ scaled).astype(np.float64) / len(values))
    variances = variances.clip(0) + _LEAST_VARIANCE
    others = variances[:-_AXES] if len(variances) > _AXES else np.ones(1)
    return {
        "centre": centre,
        "deviation": deviation,
        "axes": axes[:, -_AXES:],
        "along": variances[None, -_AXES:],
        "across": others.mean(keepdims=True),
    }


@dataclass(frozen=True)
class ScreenSample:
    """The images that a screen is fitted on. One may be neither `ordinary` nor an `example`."""

    descriptors: Array
    widths: Sequence[int]
    units: Array  # equal for copies and related shots
    ordinary: Array
    examples: Array  # of what must be refused


def fit_screen(layers: Sequence[str], sample: ScreenSample, few: bool) -> tuple[Screen, Screening]:
    """The screen, and each image as it was judged by a fold that did not see it.

    With `few` labels it is more lenient, since each image that it turns away is a test less.
    """
    descriptors, ordinary = _finite(sample.descriptors), sample.ordinary
    folds = _folds(sample)
    arrays = {"widths": np.array(sample.widths)}
    for at, values in enumerate(_by_layer(arrays["widths"], descriptors)):
        fits = [_gaussian(values[ordinary & (folds != fold)]) for fold in range(_FOLDS)]
        for name in fits[0]:
            arrays[f"{at}/{name}"] = np.stack([fit[name] for fit in fits], dtype=np.float32)

    distances = _distances(arrays, descriptors)[folds, np.arange(len(descriptors))]
    arrays["middle"] = distances[ordinary].mean(0)
    arrays["spread"] = distances[ordinary].std(0).clip(0.05)
    strangeness = (distances - arrays["middle"]) / arrays["spread"]
    usual = np.quantile(_overall(strangeness[ordinary]), 1 - _TURNED_AWAY)
    arrays["limit"] = np.array([max(usual, _LOWEST_LIMIT_FOR_FEW if few else _LOWEST_LIMIT)])
    foreign = _overall(strangeness) > arrays["limit"]
    if len(np.unique(sample.units[sample.examples])) >= FEWEST_EXAMPLES:
        weights, likeness = _tell_from_examples(
            np.hstack([descriptors, strangeness]), sample, folds
        )
        limit = _example_limit(likeness, sample, foreign)
        arrays |= {"example_weights": weights, "example_limit": np.array([limit])}
        foreign |= likeness > limit
    return Screen(layers, arrays), _screened(descriptors, strangeness, foreign)


def _folds(sample: ScreenSample) -> Array:
    """Dealt in turn, so that each has its share of the ordinary images and of the examples."""
    _, firsts, unit_of = np.unique(sample.units, return_index=True, return_inverse=True)
    order = np.lexsort((sample.examples[firsts], sample.ordinary[firsts]))
    return np.asarray(np.argsort(order)[unit_of] % _FOLDS)


def _tell_from_examples(values: Array, sample: ScreenSample, folds: Array) -> tuple[Array, Array]:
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


def _example_limit(likeness: Array, sample: ScreenSample, foreign: Array) -> float:
    """Where the most examples are stopped for the fewest ordinary images."""
    left = (sample.ordinary | sample.examples) & ~foreign
    scores, stopped, lost = tally(likeness[left], sample.examples[left])
    stopped, lost = stopped / sample.examples.sum(), lost / sample.ordinary.sum()
    gains = np.where(lost <= _MOST_LIKE_EXAMPLES, stopped - _COST_OF_A_REVIEW * lost, -1)[:-1]
    if gains.max(initial=0) <= 0:
        return float(scores[0])
    return float(scores[gains.argmax() : gains.argmax() + 2].mean())
