"""Whether an exported file decides as its gate does."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit

from shaken._arrays import Array
from shaken._engine.blocks import Block
from shaken._engine.onnx_graphs import open_session
from shaken._errors import ShakenError
from shaken._gate.export.program import IMAGE
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.stored import StoredGate
from shaken._models.trials import seeded_pictures
from shaken.stats.logistic import log_odds

_PICTURES, _PICTURES_IF_SLOW, _PATTERNS = 200, 24, 6
_BATCH = 8
# Rounding can move an image across an early stop or the threshold, but seldom.
_MOST_APART, _MOST_THAT_DIFFER, _USUALLY_APART = 0.05, 0.01, 0.05
_USUAL_EFFECT_OF_ROUNDING = 0.5  # on the log-odds


class Agreement(NamedTuple):
    images: int
    same_decisions: float


def check(
    file: bytes, gate: StoredGate, runner: ModelRunner, shape: tuple[int, int, int]
) -> Agreement:
    probed, session = runner.engine.probed, open_session(file)
    pictures = _pictures(gate, shape, _PICTURES_IF_SLOW if probed.is_slow else _PICTURES)
    batches = np.split(pictures, range(1, len(pictures), _BATCH))  # of several sizes
    answers = [session.run(None, {IMAGE: batch}) for batch in batches]
    labels, p_correct, accepted = map(np.concatenate, zip(*answers, strict=True))

    standardised = [probed.preprocess.standardise(picture) for picture in pictures]
    expected = runner.predict_block(Block.of_pictures(standardised, probed.preprocess))
    if gate.record.exceeds_8_bits is None:
        _require_little_effect_of_rounding(runner, standardised, expected.log_odds)
    answered = gate.answered(expected)
    same = (labels == answered.answers) & (accepted == answered.accepted)
    apart = np.abs(p_correct - expit(answered.log_odds))
    differing = np.sum(~(same & (apart <= _MOST_APART)))
    # In log-odds too, since the model may be sure of nearly all these pictures.
    usually = np.median(
        np.abs(log_odds(p_correct, 1e-6) - log_odds(expit(answered.log_odds), 1e-6))
    )
    if differing > max(1, _MOST_THAT_DIFFER * len(same)) or not usually <= _USUALLY_APART:
        raise ShakenError(
            "The gate can't be exported: in ONNX its model answers otherwise than in torch "
            f"({differing} of {len(same)} trial pictures are decided otherwise). "
            "`shaken serve` runs any gate."
        )
    return Agreement(len(same), float(same.mean()))


def _require_little_effect_of_rounding(
    runner: ModelRunner, pictures: list[Array], usual_log_odds: Array
) -> None:
    """A gate that doesn't know its pictures' depth is tried on values between the 256 levels."""
    random = np.random.default_rng(0)
    finer = [(each + random.uniform(-0.5, 0.5, each.shape)).clip(0, 255) / 255 for each in pictures]
    found = runner.predict_block(Block.of_pictures(finer, runner.engine.probed.preprocess))
    if np.median(np.abs(found.log_odds - usual_log_odds)) > _USUAL_EFFECT_OF_ROUNDING:
        raise ShakenError(
            "The gate can't be exported: it depends on detail that the file's 8 bits would lose. "
            "If its pictures have only 8 bits, calibrate again. `shaken serve` runs any gate."
        )


def _pictures(gate: StoredGate, shape: tuple[int, int, int], most: int) -> Array:
    """Its report's pictures, which hold the hard cases too, and patterns that are foreign."""
    height, width, channels = shape
    stored = list(gate.pictures.values()) if channels == 3 else []
    chosen = np.random.default_rng(0).permutation(len(stored))[:most]
    pictures = [Image.open(io.BytesIO(stored[at]), formats=["JPEG"]) for at in chosen]
    resized = [np.asarray(each.convert("RGB").resize((width, height))) for each in pictures]
    return np.stack(resized + seeded_pictures(shape, _PATTERNS))
