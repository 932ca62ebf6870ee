"""Which images get more passes. It ignores the limit on the error, so one gate serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._gate.policy.evidence import Evidence
from shaken._gate.policy.policy import Stage
from shaken.stats.selective import aurc

# After 1, 3 and 7 views, the mirrored passes and the plain ones can weigh the same.
_CHECKPOINTS = (0, 1, 3, 7, 12, 20, 35, 60)
_SAFETY = 0.97  # of the budget, since new images spend a little more or less
_FAR = 1e6  # in log-odds: an open end
_WORTH_OF_THE_BUDGET = 0.01  # of the AURC; a smaller gain doesn't pay for the passes


@dataclass(frozen=True)
class Bands:
    """An image goes on while it ranks near a centre, and nearer at each stage."""

    centre: float  # a quantile of the log-odds
    narrowing: float  # of the share of images, from one stage to the next
    spending: float  # a share of the budget


_TRIED = [Bands(*each) for each in product((0.02, 0.2, 0.4, 0.6), (0.15, 0.35, 0.6), (1, 0.5))]


def checkpoints(draws: int, passes: float) -> list[int]:
    """The draws after which an image may stop. Within the budget, all get all."""
    if passes >= 1 + draws:
        return [draws]
    return [count for count in _CHECKPOINTS if count < draws] + [draws]


def with_early_stops(
    stages: Sequence[Stage], evidence: Evidence, labels: Array, power: int, passes: float
) -> tuple[Stage, ...]:
    """The stages with the bands that rank these images best, within `passes` on average."""
    if len(stages) == 1:
        return tuple(stages)
    answers, scores = zip(*(stage(evidence, power) for stage in stages), strict=True)
    log_odds, right = np.stack(scores, 1), np.stack(answers, 1) == labels[:, None]
    draws, rows = np.array([stage.draws for stage in stages]), np.arange(len(labels))

    def cost(bands: Bands) -> float:
        last = _last_stage(log_odds, _edges(bands, log_odds, draws, passes))
        area = aurc(log_odds[rows, last], right[rows, last])
        return (area + 1e-9) * (1 + _WORTH_OF_THE_BUDGET * bands.spending)

    edges = _edges(min(_TRIED, key=cost), log_odds, draws, passes).tolist()
    early = [
        replace(stage, unclear=tuple(band)) for stage, band in zip(stages, edges, strict=False)
    ]
    return *early, stages[-1]


def _edges(bands: Bands, log_odds: Array, draws: Array, passes: float) -> Array:
    """The widest bands of this shape that keep the budget: (early stages, low and high)."""
    ranked = np.sort(log_odds[:, :-1].clip(-_FAR), 0)
    ranked = np.pad(ranked, [(1, 1), (0, 0)], constant_values=[(-_FAR, _FAR), (0, 0)])
    stages = np.arange(ranked.shape[1])

    def at(log_share: float) -> Array:
        shares = np.minimum(np.exp(log_share) * bands.narrowing**stages, 1)[:, None]
        quantiles = bands.centre + shares * [-bands.centre, 1 - bands.centre]
        places = np.round(quantiles * (len(ranked) - 1)).astype(int)
        # Between two scores, or just below tied ones, so that float noise moves no image.
        around = ranked[places, stages[:, None]], ranked[(places - 1).clip(0), stages[:, None]]
        return np.asarray(np.mean(around, 0) - 1e-4)

    narrow, wide = -12.0, 12.0
    for _ in range(18):
        middle = (narrow + wide) / 2
        spent = draws[_last_stage(log_odds, at(middle))].mean()
        if spent <= _SAFETY * bands.spending * (passes - 1):
            narrow = middle
        else:
            wide = middle
    return at(narrow)


def _last_stage(log_odds: Array, edges: Array) -> Array:
    inside = (edges[:, 0] < log_odds[:, :-1]) & (log_odds[:, :-1] < edges[:, 1])
    return np.asarray(np.logical_and.accumulate(inside, 1).sum(1))
