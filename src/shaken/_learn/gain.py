"""What a new gate gains over the old one, on the images that certify the new one."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from shaken._data.images import Images
from shaken._gate.certificate import accepted_at
from shaken._gate.decisions import mean_of
from shaken._gate.gate import Gate

_LEAST_GAIN = 0.005


class Gain(NamedTuple):
    images: int
    old_coverage: float
    old_error: float | None
    old_accuracy: float
    is_clear: bool


def gain_over(old: Gate, new: Gate, images: Images) -> Gain:
    tested = new.to_arrow().filter(pc.field("part") == "certifying")
    row_of = {name: row for row, name in enumerate(images.ids)}
    rows = np.array([row_of[name] for name in tested["image"].to_pylist()])
    order = np.argsort(rows)
    predictions, _ = old._runner.predict(images.take(rows[order]))
    answers = np.array([*old.classes, ""])[predictions.answers.clip(-1)]
    wrong = answers != np.array(tested["label"].to_pylist())[order]
    accepted = accepted_at(predictions.scores, old._record.cut)
    gains = np.asarray(tested["accepted"])[order].astype(float) - accepted
    is_clear = gains.mean() > max(_LEAST_GAIN, 2 * gains.std() / np.sqrt(len(gains)))
    coverage, accuracy = float(accepted.mean()), float(1 - wrong.mean())
    return Gain(len(rows), coverage, mean_of(wrong[accepted]), accuracy, bool(is_clear))
