"""What a job knows that can settle how its model is read: the labels, and an earlier audit."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from shaken._arrays import Array
from shaken._data.class_map import groups_of
from shaken._data.classes import Classes, match_sample
from shaken._data.images import Images, Picture, sample_rows
from shaken._errors import ShakenError
from shaken._models.imagenet import by_wordnet_ids
from shaken._models.outputs import possible_scores
from shaken._models.preprocess import Preprocess, normalise, to_pixels
from shaken._models.probe import readable_sample, runnable_copy, settle_preprocess
from shaken._models.questions import all_readings
from shaken._models.sources.loaded import Loaded
from shaken._models.weights import fingerprint
from shaken._run.class_order import far_better
from shaken._store.identity import RunIdentity

_IMAGES, _BATCH = 96, 16

_Scores = tuple[list[int], dict[str, torch.Tensor]]  # the rows that ran, and each part's scores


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
