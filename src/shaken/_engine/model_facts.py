"""What a job knows that can settle how its model is read: the labels, and an earlier audit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shaken._arrays import Array
from shaken._data.classes import Classes, groups_of, match_sample
from shaken._data.images import Images, Picture, sample_rows
from shaken._errors import ShakenError
from shaken._models.imagenet import by_wordnet_ids
from shaken._models.outputs import possible_scores
from shaken._models.preprocess import Preprocess, normalise, to_pixels
from shaken._models.probe import readable_sample, runnable_copy, settle_preprocess
from shaken._models.questions import all_readings
from shaken._models.sources.loaded import Loaded
from shaken._models.weights import fingerprint
from shaken._store.identity import RunIdentity
from shaken.stats.bounds import binomial_p

_BY_LUCK = 0.01
_MOST_CLASSES_TO_MATCH = 2000
_IMAGES, _BATCH = 96, 16

_Scores = tuple[list[int], dict[str, torch.Tensor]]  # the rows that ran, and each part's scores


class Order(NamedTuple):
    how: str
    outputs: Array  # for each class as it is named now, the output that seems to be its
    accuracy: float


def far_better(right: Array, right_now: Array) -> bool:
    gained, lost = int(np.sum(right & ~right_now)), int(np.sum(right_now & ~right))
    halves_the_errors = 1 - right.mean() <= (1 - right_now.mean()) / 2
    enough = gained - lost >= (0.1 if halves_the_errors else 0.3) * len(right)
    return bool(enough and binomial_p(np.array(lost), np.array(gained + lost), 0.5) < _BY_LUCK)


def better_order(labels: Array, answers: Array, names: Sequence[str]) -> Order | None:
    count, right_now = len(names), labels == answers
    known = {
        "sorted as text, as ImageFolder sorts folders": np.argsort(np.argsort(names)),
        "each one later, as behind a background class": np.roll(np.arange(count), -1),
        "each one earlier, as where labels count from 1": np.roll(np.arange(count), 1),
    }
    for how, outputs in known.items() if count > 2 else ():
        right = outputs[labels] == answers
        if far_better(right, right_now):
            return Order(how, outputs, float(right.mean()))
    if count > _MOST_CLASSES_TO_MATCH or right_now.mean() > 0.9:
        return None
    # Each half is rated by the order that suits the other, since some order suits any sample.
    half, right = np.arange(len(labels)) % 2 == 0, right_now.copy()
    for rated in (half, ~half):
        right[rated] = (
            _matched(labels[~rated], answers[~rated], count)[labels[rated]] == answers[rated]
        )
    if not far_better(right, right_now):
        return None
    return Order("in another order", _matched(labels, answers, count), float(right.mean()))


def _matched(labels: Array, answers: Array, count: int) -> Array:
    from scipy.optimize import linear_sum_assignment

    confusions = np.eye(count) / 2  # a tie leaves a class where it is
    np.add.at(confusions, (labels, answers), 1)
    return np.asarray(linear_sum_assignment(confusions, maximize=True)[1])


class FitsLabels:
    """A reading agrees with the labels unless another is right far more often on a sample."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._rows = sample_rows(len(images), _IMAGES, 0)
        self._scores: dict[tuple[nn.Module, Preprocess], _Scores] = {}

    def __call__(self, readings: Mapping[str, Loaded], name: str) -> bool:
        right = {key: self._at_best(reading) for key, reading in readings.items()}
        return not far_better(max(right.values(), key=np.sum), right[name])

    def _at_best(self, loaded: Loaded) -> Array:
        """Which images it gets right, with the best answers to its other questions."""
        found = [np.zeros(len(self._images), bool)]
        for reading in all_readings(loaded):
            if (key := (reading.module, reading.preprocess)) not in self._scores:
                self._scores[key] = [], {}
                with suppress(ShakenError):  # what doesn't run gets nothing right
                    self._scores[key] = self._run(reading)
            rows, parts = self._scores[key]
            for part, scores in parts.items():
                if reading.scores_from in (None, part):
                    found.append(np.zeros(len(self._images), bool))
                    with suppress(ShakenError):  # and neither do outputs that no label fits
                        answers, targets = self._answers_and_targets(reading, scores)
                        found[-1][rows] = answers == targets[rows]
        return np.asarray(max(found, key=np.sum)[self._rows])

    def _answers_and_targets(self, loaded: Loaded, scores: torch.Tensor) -> tuple[Array, Array]:
        labels, classes = self._images.labels, loaded.classes
        assert labels is not None
        if scores.shape[1] == 1:
            is_share = bool(((scores >= 0) & (scores <= 1)).all())
            scores = F.pad(scores, (1, 0), value=0.5 if is_share else 0.0)
        if classes is not None and len(classes) != scores.shape[1]:
            raise ShakenError("These are not the scores of its classes.")
        if loaded.class_map is not None:
            groups = groups_of(loaded.class_map, classes or Classes.numbered(scores.shape[1]))
            scores = torch.stack([scores[:, list(group)].amax(1) for group in groups], 1)
            classes = Classes(tuple(loaded.class_map))
        classes = classes or by_wordnet_ids(labels.names, scores.shape[1])
        return scores.argmax(1).numpy(), match_sample(labels, classes, scores.shape[1]).targets

    @torch.no_grad()
    def _run(self, loaded: Loaded) -> _Scores:
        steps = settle_preprocess(loaded, list(readable_sample(self._images).values()))
        rows, answers, module = list[int](), [], None
        for batch in self._batches(steps):
            inputs = normalise(to_pixels(list(batch.values())), steps).contiguous()
            if module is None:
                module, dtype = runnable_copy(loaded.module, inputs[:2])
            answers.append(possible_scores(module(inputs.to(dtype))))
            rows += batch
        parts = answers[0] if answers else {}
        return rows, {part: torch.cat([each[part] for each in answers]) for part in parts}

    def _batches(self, steps: Preprocess) -> Iterator[dict[int, Picture]]:
        """By their rows. An image of another shape than the first is left out."""
        shape = None
        for start in range(0, len(self._rows), _BATCH):
            batch = {}
            for row in self._rows[start : start + _BATCH].tolist():
                for picture in self._images.readable([row]):
                    fitted = steps.fit(steps.standardise(picture))
                    if fitted.shape == (shape := shape or fitted.shape):
                        batch[row] = fitted
            if batch:
                yield batch


def read_as_in(earlier: RunIdentity, readings: Mapping[str, Loaded], name: str) -> bool:
    """Whether this reading is the one that an earlier job had, of the same weights."""
    return any(_is_as_in(earlier, reading) for reading in all_readings(readings[name]))


def _is_as_in(earlier: RunIdentity, loaded: Loaded) -> bool:
    own, steps, state = loaded.preprocess, earlier.preprocessing, loaded.module.state_dict()
    in_fp32 = {key: each.float() if _is_float(each) else each for key, each in state.items()}
    classes = None if loaded.class_map else loaded.classes
    return (
        loaded.scores_from in (None, earlier.scores_from)
        and (
            steps.transform or (own.size, own.mean, own.std) == (steps.size, steps.mean, steps.std)
        )
        and (classes is None or classes.fingerprint() == earlier.classes)
        and (not state or earlier.weights in map(fingerprint, (in_fp32, state)))
    )


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
