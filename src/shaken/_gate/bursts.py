"""Tells which images of a stream are further shots of one scene, by the likeness of their signs."""

from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array

_REMEMBERED = 8  # images, for retries and cameras that take turns
_ESTABLISHED = 3  # shots, of this burst or of the usual one, with which steps may be longer
_MOST_SHOTS = 60
_FAR_OUT = 10  # deviations
_PAIRS_OF_AN_IMAGE = 10
_MOST_SHOTS_WEIGHED, _GROWTH_OF_WEIGHT = 30, 0.25


@dataclass(frozen=True)
class Burst:
    """An image that stands alone is a burst of one shot."""

    first: Array  # that shot's signs
    answer: int
    foreign_in_a_row: int  # bursts, up to this one
    total: Array  # of the shots' normal scores
    usual_shots: float  # a moving mean over the bursts before it
    shots: int = 1

    @property
    def weight(self) -> float:
        """Of its mean. A long burst's is surer, and comes too seldom to cause many false alarms."""
        return float(min(self.shots, _MOST_SHOTS_WEIGHED) ** _GROWTH_OF_WEIGHT)


class BurstFinder:
    """It measures distances against those between unrelated images with the same answer."""

    def __init__(self, signs: Array, answers: Array) -> None:
        shuffled = np.random.default_rng(0).permutation(len(answers))
        by_answer = signs[shuffled[np.argsort(answers[shuffled], kind="stable")]]
        unrelated = [
            np.linalg.norm(by_answer - np.roll(by_answer, offset, 0), axis=1)
            for offset in range(1, _PAIRS_OF_AN_IMAGE + 1)
        ]
        # Unrelated images come so near by chance this often.
        limits = np.quantile(unrelated, [0.005, 0.03, 0.25, 0.75])
        if signs.shape[1] == 1:  # one number tells only copies
            limits[:] = 0
        self._echo, self._first_steps, self._later_steps, self._reach = limits.tolist()

    def extend(
        self,
        last: Burst | None,
        earlier: Array,
        signs: Array,
        answers: Array,
        foreign: Array,
        scores: Array,
    ) -> tuple[list[Burst], Array]:
        """The bursts from the `last` one on, and each new image's place among them.

        `earlier` holds the signs of the images before. A copy or a near copy of a recent image adds
        nothing, and stands with the burst that it interrupts.
        """
        gaps = _gaps(earlier, signs)
        # A fault such as darkness makes all images alike. Far out, only a true copy is no new one.
        gaps[(gaps > 0) & (abs(scores).max(1) > _FAR_OUT)] = np.inf
        bursts, places = [] if last is None else [last], np.empty(len(signs), np.int64)
        for at, (step, nearest) in enumerate(zip(gaps[0], gaps.min(0), strict=True)):
            if nearest > 0 and bursts and self._goes_on(bursts[-1], signs[at], step):
                burst = bursts[-1]
                bursts[-1] = replace(burst, total=burst.total + scores[at], shots=burst.shots + 1)
            elif nearest > self._echo:
                before = bursts[-1] if bursts else None
                bursts.append(_begun(before, signs[at], int(answers[at]), foreign[at], scores[at]))
            places[at] = len(bursts) - 1
        return bursts, places

    def _goes_on(self, burst: Burst, signs: Array, step: float) -> bool:
        """Its length and its reach are limited, so that no video passes for one endless burst."""
        established = max(burst.shots, burst.usual_shots) >= _ESTABLISHED
        longest = self._later_steps if established else self._first_steps
        if step >= longest or burst.shots >= _MOST_SHOTS:
            return False
        return bool(np.linalg.norm(signs - burst.first) < self._reach)


def _begun(before: Burst | None, signs: Array, answer: int, foreign: bool, scores: Array) -> Burst:
    usual_shots, foreign_before = 1.0, 0
    if before is not None:
        usual_shots = 0.8 * before.usual_shots + 0.2 * before.shots
        foreign_before = before.foreign_in_a_row
    in_a_row = foreign_before + 1 if foreign else 0
    return Burst(signs.copy(), answer, in_a_row, scores.copy(), usual_shots)


def _gaps(earlier: Array, signs: Array) -> Array:
    """(`_REMEMBERED`, images): each image's distance to the one before it, and so on."""
    stream = np.vstack([np.full((_REMEMBERED, signs.shape[1]), np.inf), earlier, signs])
    start = len(stream) - len(signs)
    before = (stream[start - back : -back] for back in range(1, _REMEMBERED + 1))
    return np.array([np.linalg.norm(signs - each, axis=1) for each in before])
