"""Which images get more passes."""

import numpy as np
from msgspec.structs import replace

from shaken._stats import Array
from shaken._stats.certify import Judged, Promise, likely_cut
from shaken._stats.evidence import Evidence
from shaken._stats.procedure import Procedure, Stage
from shaken._stats.scores import FreeFusion, Fusion

_CHECKPOINTS = (0, 2, 4, 7, 12, 20, 35, 60)
_WIDEST = 3.0  # standard deviations: further from the cut, more draws change no decision
_CUT_UNCERTAINTY = 0.15  # in log-odds, between the forecast cut and the certified one
_SAFETY = 0.95  # of the budget, since new images spend a little more or less


def with_early_stops(
    whole: Procedure,
    evidence: Evidence,
    labels: Array,
    promise: Promise,
    images: int,
    passes: float,
) -> Procedure:
    """Put stages ahead of `whole` that shake only images near the cut, within `passes` on average.

    `images` is the number that will certify the cut, which decides where it is likely to fall.
    """
    last, right = whole.stages[-1], evidence.answers == labels
    if passes >= 1 + last.draws:
        return whole
    final = whole(evidence).log_odds
    valid = np.isfinite(final)
    cut = likely_cut(Judged(final, ~right, labels), promise, images)
    cut = max(cut, final[valid].min(initial=0))
    early, reaches = [], []
    for draws in (count for count in _CHECKPOINTS if count < last.draws):
        score = Fusion() if draws else FreeFusion()
        early.append(Stage.fit(score, evidence.first(draws), right, whole.power))
        moves = early[-1].log_odds(evidence[valid], whole.power) - final[valid]
        reaches.append(float(np.hypot(np.std(moves), _CUT_UNCERTAINTY)))
    for width in np.linspace(_WIDEST, 0, 121).tolist():
        stages = [
            replace(stage, unclear=(float(cut - width * reach), float(cut + width * reach)))
            for stage, reach in zip(early, reaches, strict=True)
        ]
        staged = Procedure(whole.power, (*stages, last))
        if staged(evidence).draws.mean() <= _SAFETY * (passes - 1):
            break
    return staged
