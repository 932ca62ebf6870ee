"""How new images rank among the calibration's, and how a change is put in words."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from scipy.special import ndtri

from shaken._arrays import Array
from shaken._gate.policy.ood import IMAGE_STATISTICS
from shaken._report.words import series

SCORE = "score"
TROUBLE = "trouble"  # how much higher the layers' OOD scores are, and how much harder

# In nats. Independent images would need half of it, but ordinary traffic has its runs, such as the
# digits of one writer.
ALARM = 30.0
_CEILING = ALARM + 10  # so that a long drift is forgotten as soon as a short one

# The shifts that are looked for, in deviations. Ordinary runs move the image statistics far, and
# the score least, which in turn falls under nearly every harmful change.
_GROSS_SHIFT, _GROSS_SHIFT_OF_A_STATISTIC = 4.0, 5.0
_SLIGHT_FALL_OF_THE_SCORE, _WEIGHT_OF_THE_SCORE, _SLIGHT_TROUBLE = 0.9, 1.6, 1.5
_MOST_IF_SLIGHT = 2.25  # an odder image speaks no more for a slight change
_MOST_OF_ONE_IMAGE = 4.0  # nats, so that a few odd images raise no alarm
_LEAST_SPREAD = 1e-3
_IMAGES_OF_THE_PRIOR = 10  # an answer's own spread needs so many to outweigh that of all answers

CHANGES_SHOWN = 4

_LESS_AND_MORE = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("blurrier", "grainier or sharper"),
    "colour": ("less colourful", "more colourful"),
    SCORE: ("harder for the model", "easier for the model"),
}
_OF_A_LAYER = ("plainer in shape or texture", "stranger in shape or texture")


def drift_feature_names(count: int) -> list[str]:
    return [*IMAGE_STATISTICS, *(f"layer {at}" for at in range(1, count))][:count]


class Reference:
    """What the calibration images with each answer look like. Answers count from −1, for invalid.

    An answer with few images borrows from the others, as far as the answers are alike.
    """

    def __init__(self, features: Mapping[str, Array], answers: Array, classes: int) -> None:
        self._given = list(features)
        self._layers = [
            at for at, name in enumerate(features) if name not in (*IMAGE_STATISTICS, SCORE)
        ]
        self.names = [*features, TROUBLE]
        values = self._as_matrix(features)
        self._centre, self._spread = values.mean(0), values.std(0).clip(_LEAST_SPREAD)
        scaled = self.scaled(features)

        counts = np.bincount(answers + 1, minlength=classes + 1)[:, None]
        sums, squares = np.zeros((2, classes + 1, len(features)))
        np.add.at(sums, answers + 1, scaled)
        np.add.at(squares, answers + 1, (scaled - (sums / counts.clip(1))[answers + 1]) ** 2)
        freedom = (counts - 1).clip(0)
        # The share of each feature's variance that lies within the answers. With few images, 0.6.
        within = ((squares.sum(0) + 3) / (freedom.sum() + 5)).clip(0.05, 0.95)
        weights = counts + within / (1 - within)
        self._means, of_the_mean = sums / weights, within / weights
        variances = (squares + _IMAGES_OF_THE_PRIOR * within) / (freedom + _IMAGES_OF_THE_PRIOR)
        self._deviations = np.sqrt(variances + of_the_mean)
        # How far each answer's mean may be off, in its deviations.
        self.uncertainty = np.mean((weights + 1) ** -0.5, 1)

        of_the_others = (sums[answers + 1] - scaled) / (weights[answers + 1] - 1)
        self._sorted = np.sort(self._residuals(scaled - of_the_others, answers), 0)
        # Where many images tie, as under vote entropy, an answer's ranks may still lie off centre.
        offsets = np.zeros((classes + 1, len(self.names)))
        np.add.at(offsets, answers + 1, self._among_all(scaled, answers))
        self._offsets = offsets / (counts + _IMAGES_OF_THE_PRIOR)

    def _as_matrix(self, features: Mapping[str, Array]) -> Array:
        """Rounded, so that float noise breaks no tie."""
        return np.column_stack([features[name] for name in self._given]).astype(np.float64).round(4)

    def scaled(self, features: Mapping[str, Array]) -> Array:
        """(images, features), in the deviations of all calibration images."""
        return np.asarray((self._as_matrix(features) - self._centre) / self._spread)

    def _residuals(self, centred: Array, answers: Array) -> Array:
        residuals = centred / self._deviations[answers + 1]
        ood_scores = residuals[:, self._layers].sum(1) / max(len(self._layers), 1)
        trouble = ood_scores - residuals[:, self._given.index(SCORE)]
        return np.column_stack([residuals, trouble]).round(1)

    def normal_scores(self, scaled: Array, answers: Array) -> Array:
        """(images, `names`): each image's ranks, as values of a standard normal."""
        return np.asarray(self._among_all(scaled, answers) - self._offsets[answers + 1])

    def _among_all(self, scaled: Array, answers: Array) -> Array:
        residuals = self._residuals(scaled - self._means[answers + 1], answers)
        ranks = [
            known.searchsorted(new) + known.searchsorted(new, "right")
            for known, new in zip(self._sorted.T, residuals.T, strict=True)
        ]
        # Past the last rank the distance still tells, which a small calibration needs.
        beyond = residuals - residuals.clip(self._sorted[0], self._sorted[-1])
        return np.asarray(ndtri((np.transpose(ranks) + 1) / (2 * len(self._sorted) + 2)) + beyond)

    def log_ratios(self, scores: Array, slack: Array) -> Array:
        """(rows, kinds of drift): how much likelier each row's normal scores are under each.

        A gross change may touch only half the images, and move any feature either way. A slight one
        counts only if it makes the images harder. The `slack` of each row is forgiven.
        """
        gross = [
            _GROSS_SHIFT_OF_A_STATISTIC if name in IMAGE_STATISTICS else _GROSS_SHIFT
            for name in self.names
        ]
        rises, falls = scores - slack[:, None], -scores - slack[:, None]
        harder, trouble = falls[:, self.names.index(SCORE)], rises[:, self.names.index(TROUBLE)]
        ratios = [
            np.logaddexp(_log_ratio(np.hstack([rises, falls]), np.tile(gross, 2)), 0) - np.log(2),
            _WEIGHT_OF_THE_SCORE
            * _log_ratio(harder.clip(max=_MOST_IF_SLIGHT), _SLIGHT_FALL_OF_THE_SCORE),
            _log_ratio(trouble.clip(max=_MOST_IF_SLIGHT), _SLIGHT_TROUBLE),
        ]
        return np.asarray(np.column_stack(ratios).clip(-_MOST_OF_ONE_IMAGE, _MOST_OF_ONE_IMAGE))


def _log_ratio(scores: Array, shift: Array | float) -> Array:
    return np.asarray(shift * (scores - shift / 2))


def cusum(log_ratios: Array, start: Array) -> Array:
    """Page's sums, before each row and after the last: the evidence of the best stretch so far."""
    sums = np.empty((len(log_ratios) + 1, log_ratios.shape[1]))
    sums[0] = start
    for at, row in enumerate(log_ratios):
        sums[at + 1] = np.minimum(np.maximum(sums[at] + row, 0), _CEILING)
    return sums


def stretch_evidence(log_ratios: Array, sums: Array) -> Array:
    """For each row, the evidence of the best stretch that holds it. `sums` are their `cusum`."""
    later = cusum(log_ratios[::-1], np.zeros(log_ratios.shape[1]))[-2::-1]
    return np.asarray((sums[:-1] + log_ratios + later).max(1))


def harmful_mix(
    answers: Array, independent: float, labels: Array, wrong: Array, limit: float
) -> tuple[int, float] | None:
    """The class that most raises the error and its gain in share, if the mix breaks the limit.

    `answers` are the accepted ones of a batch, and worth so many `independent` images. `labels` and
    `wrong` are of the accepted calibration images.
    """
    classes, of_image, counts = np.unique(labels, return_inverse=True, return_counts=True)
    ordered = np.sort(answers)
    shares = (ordered.searchsorted(classes, "right") - ordered.searchsorted(classes)) / len(answers)
    excess = np.bincount(of_image, wrong) / counts - limit
    rates = (excess + limit).clip(limit, 0.5)
    variance = shares**2 @ (rates * (1 - rates) / counts) + shares @ excess**2 / independent
    if shares @ excess <= 3 * np.sqrt(variance):
        return None
    gains = shares - counts / len(labels)
    worst = np.argmax(gains * (excess + limit))
    return int(classes[worst]), float(gains[worst])


class DriftChange(Struct, frozen=True):
    """One way in which new images differ from the calibration's."""

    what: str  # in words, such as "darker"
    size: float  # the shift of their mean rank, up to 0.5, or the growth of a class's share
    examples: list[str]


class DriftedStretch(Struct, frozen=True):
    first: str
    last: str
    images: int


class Drift(Struct, frozen=True):
    """How a running gate's traffic stands. All but `images` are of the present lapse."""

    images: int = 0  # how many the gate has seen
    lapsed: bool = False  # whether it accepts none, until they are ordinary again
    lapsed_after: int | None = None  # how many images came before that
    changes: list[DriftChange] = []  # what differs
    message: str | None = None  # the same in a sentence
    pictures: list[bytes] = []  # small JPEG files of images that show it


def in_words(feature: str, has_risen: bool) -> str:
    less, more = _LESS_AND_MORE.get(feature, _OF_A_LAYER)
    return more if has_risen else less


def changes_in_words(changes: Sequence[DriftChange]) -> str:
    return series([change.what for change in changes[:CHANGES_SHOWN]])


def drift_message(changes: Sequence[DriftChange]) -> str:
    return (
        f"The images differ from the calibration's: {changes_in_words(changes)}. So the guarantee "
        "lapses. Fix the cause, or review these images and run shaken learn."
    )
