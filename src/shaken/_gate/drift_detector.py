"""Follows a gate's traffic, and says which images its guarantee doesn't speak of. No torch."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs
from scipy.special import ndtr

from shaken._arrays import Array
from shaken._errors import cause, warn
from shaken._gate.certificate import accepted_at
from shaken._gate.drift import (
    ALARM,
    SCORE,
    TROUBLE,
    Drift,
    DriftChange,
    DriftedStretch,
    Reference,
    cusum,
    drift_message,
    harmful_mix,
    in_words,
    stretch_evidence,
)
from shaken._gate.policy.evidence import tamed
from shaken._gate.policy.ood import IMAGE_STATISTICS
from shaken._gate.stored import DRIFT_FEATURE
from shaken._store.contents import class_numbers

_REMEMBERED = 8  # images, for retries and cameras that take turns
_ESTABLISHED = 3  # shots, of this burst or of the usual one, with which steps may be longer
_MOST_SHOTS = 60
_FAR_OUT = 10  # deviations
_PAIRS_OF_AN_IMAGE = 10
_MOST_SHOTS_WEIGHED, _GROWTH_OF_WEIGHT = 30, 0.25
EXAMPLES = 6

_FEWEST_FOR_A_TEST, _FEWEST_FOR_A_MIX = 30, 200  # a burst counts by its weight
# The images of a small call can't wait for those after them, so less evidence holds them back.
_FEWEST_FOR_HINDSIGHT, _DOUBT = 50, ALARM / 2
_RECENT_IMAGES = _RECENT_BURSTS = 20
_FEW_FOREIGN = 10  # in a row, which count for at most one nat an image
_SLACK = 1.5  # standard errors
_SUREST = 50  # log-odds

Pictures = Callable[
    [Sequence[str]], Mapping[str, bytes]
]  # of some of a call's images, by their names


@dataclass(frozen=True)
class Burst:
    """An image that stands alone is a burst of one shot."""

    first: Array  # that shot's features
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

    def __init__(self, features: Array, answers: Array) -> None:
        shuffled = np.random.default_rng(0).permutation(len(answers))
        by_answer = features[shuffled[np.argsort(answers[shuffled], kind="stable")]]
        unrelated = [
            np.linalg.norm(by_answer - np.roll(by_answer, offset, 0), axis=1)
            for offset in range(1, _PAIRS_OF_AN_IMAGE + 1)
        ]
        # Unrelated images come so near by chance this often.
        limits = np.quantile(unrelated, [0.005, 0.03, 0.25, 0.75])
        if features.shape[1] == 1:  # one number tells only copies
            limits[:] = 0
        self._echo, self._first_steps, self._later_steps, self._reach = limits.tolist()

    def extend(
        self,
        last: Burst | None,
        earlier: Array,
        features: Array,
        answers: Array,
        foreign: Array,
        scores: Array,
    ) -> tuple[list[Burst], Array]:
        """The bursts from the `last` one on, and each new image's place among them.

        `earlier` holds the features of the images before. A copy or a near copy of a recent image
        adds nothing, and stands with the burst that it interrupts.
        """
        gaps = _gaps(earlier, features)
        # A fault such as darkness makes all images alike. Far out, only a true copy is no new one.
        gaps[(gaps > 0) & (abs(scores).max(1) > _FAR_OUT)] = np.inf
        bursts, places = [] if last is None else [last], np.empty(len(features), np.int64)
        for at, (step, nearest) in enumerate(zip(gaps[0], gaps.min(0), strict=True)):
            if nearest > 0 and bursts and self._goes_on(bursts[-1], features[at], step):
                burst = bursts[-1]
                bursts[-1] = replace(burst, total=burst.total + scores[at], shots=burst.shots + 1)
            elif nearest > self._echo:
                before = bursts[-1] if bursts else None
                bursts.append(
                    _begun(before, features[at], int(answers[at]), foreign[at], scores[at])
                )
            places[at] = len(bursts) - 1
        return bursts, places

    def _goes_on(self, burst: Burst, features: Array, step: float) -> bool:
        """Its length and its reach are limited, so that no video passes for one endless burst."""
        established = max(burst.shots, burst.usual_shots) >= _ESTABLISHED
        longest = self._later_steps if established else self._first_steps
        if step >= longest or burst.shots >= _MOST_SHOTS:
            return False
        return bool(np.linalg.norm(features - burst.first) < self._reach)


def _begun(
    before: Burst | None, features: Array, answer: int, foreign: bool, scores: Array
) -> Burst:
    usual_shots, foreign_before = 1.0, 0
    if before is not None:
        usual_shots = 0.8 * before.usual_shots + 0.2 * before.shots
        foreign_before = before.foreign_in_a_row
    in_a_row = foreign_before + 1 if foreign else 0
    return Burst(features.copy(), answer, in_a_row, scores.copy(), usual_shots)


def _gaps(earlier: Array, features: Array) -> Array:
    """(`_REMEMBERED`, images): each image's distance to the one before it, and so on."""
    stream = np.vstack([np.full((_REMEMBERED, features.shape[1]), np.inf), earlier, features])
    start = len(stream) - len(features)
    before = (stream[start - back : -back] for back in range(1, _REMEMBERED + 1))
    return np.array([np.linalg.norm(features - each, axis=1) for each in before])


@dataclass(frozen=True)
class Traffic:
    """The readable images of one call."""

    images: Sequence[str]
    hashes: Array
    features: Mapping[str, Array]  # the OOD detector's
    log_odds: Array
    answers: Array
    foreign: Array
    accepted: Array  # but for drift


@dataclass(frozen=True)
class DriftFound:
    drifted: Array  # for each image
    tested: bool
    changes: list[DriftChange] = field(default_factory=list)
    stretches: list[DriftedStretch] = field(default_factory=list)


class _History(msgspec.Struct, frozen=True):
    """What one call leaves to the next. The last burst may go on, so the rest is without it."""

    features: Array = msgspec.field(name="signs")  # of the recent images
    scores: Array
    last: Burst | None = None
    evidence: Array = msgspec.field(default_factory=lambda: np.zeros(1))
    answers: tuple[int, ...] = ()  # of the recent bursts
    weight: float = 0.0


class DriftDetector:
    """Its reference is the certifying images, since a fit makes the others look too usual."""

    def __init__(
        self,
        calibration: pa.Table,
        classes: Sequence[str],
        max_error: float,
        threshold: float | None = -np.inf,
    ) -> None:
        self._hashes = np.sort(calibration["hash"])
        rows = calibration.filter(pc.field("part") == "certifying")
        columns = [name for name in rows.column_names if name.startswith(DRIFT_FEATURE)]
        features = {name.removeprefix(DRIFT_FEATURE): np.asarray(rows[name]) for name in columns}
        features = _with_score(features, np.asarray(rows["log_odds"]))
        answers, labels = (class_numbers(rows[name], classes) for name in ("prediction", "label"))
        self._reference = Reference(features, answers, len(classes))
        self._bursts = BurstFinder(self._reference.scaled(features), answers)
        # Those that get a coarser answer say nothing of the mix of classes.
        accepted = np.asarray(rows["accepted"], bool)
        accepted = accepted & accepted_at(np.asarray(rows["log_odds"]), threshold)
        self._labels, self._wrong = labels[accepted], (answers != labels)[accepted]
        self._classes, self._max_error = classes, max_error
        self._blank = _History(
            np.zeros((0, len(features))), np.zeros((0, len(self._reference.names)))
        )
        self._lock = threading.Lock()
        self.callbacks: list[Callable[[Drift], object]] = []
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self.state, self._history = Drift(), self._blank

    def go_on_from(self, other: Self) -> None:
        """It must have the same calibration images."""
        with other._lock:
            self.state, self._history = other.state, other._history
            self.callbacks = list(other.callbacks)

    def saved(self) -> bytes:
        with self._lock:
            return msgspec.msgpack.encode((self.state, self._history), enc_hook=_packed)

    def restore(self, saved: bytes) -> None:
        found = msgspec.msgpack.decode(saved, type=tuple[Drift, _History], dec_hook=_unpacked)
        with self._lock:
            self.state, self._history = found

    def seen(self, hashes: Array) -> int:
        """How many of these images were used in calibration."""
        places = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
        return int((self._hashes[places] == hashes).sum())

    def follow(self, traffic: Traffic, pictures: Pictures) -> DriftFound:
        """Judge these images folder by folder, together with those that came before."""
        if not len(traffic.images):
            return DriftFound(np.zeros(0, bool), tested=False)
        order, steps = _by_folder(traffic.images), np.diff(traffic.log_odds.clip(-1e30))
        if not traffic.features and (np.all(steps >= 0) or np.all(steps <= 0)):
            order = np.argsort(traffic.hashes)  # a table that is sorted by its score has no order
        images, answers = [traffic.images[at] for at in order], traffic.answers[order]
        features = self._reference.scaled(_with_score(traffic.features, traffic.log_odds))[order]
        scores = self._reference.normal_scores(features, answers)
        if not traffic.features:  # different images may well have equal scores
            features = traffic.hashes[order, None].astype(np.float64)
        with self._lock:
            before, past = self.state, self._history
            drifted, evidence, weight = self._scan(
                features, answers, traffic.foreign[order], scores
            )
            changes = self._changes(images, np.vstack([past.scores, scores]), drifted)
            mix = self._mix(traffic, order[~drifted], weight)
            if mix is not None:
                drifted, changes = np.ones_like(drifted), [*changes, mix]
            state = structs.replace(before, images=before.images + len(images))
            if changes and (before.lapsed or mix is not None or evidence.max() >= ALARM):
                state = _lapsed(state, changes, pictures)
            self.state = state if evidence[-1] >= _DOUBT else Drift(state.images)
        if state.lapsed and not before.lapsed:
            self._call_back(state)
        stretches = [
            DriftedStretch(images[start], images[stop - 1], stop - start)
            for start, stop in _runs(drifted)
        ]
        tested = past.weight + weight >= _FEWEST_FOR_A_TEST or bool(changes)
        return DriftFound(drifted[np.argsort(order)], tested, changes, stretches)

    def _scan(
        self, features: Array, answers: Array, foreign: Array, scores: Array
    ) -> tuple[Array, Array, float]:
        """Which images have drifted, the evidence after each burst, and the bursts' weight."""
        past = self._history
        bursts, places = self._bursts.extend(
            past.last, past.features, features, answers, foreign, scores
        )
        weights = np.array([burst.weight for burst in bursts])
        means = np.array([burst.total / burst.shots for burst in bursts])
        of_bursts = [burst.answer for burst in bursts]
        # The error in an answer's mean adds up only where the traffic keeps to that answer.
        slack = _SLACK * self._reference.uncertainty[np.add(of_bursts, 1)]
        slack *= np.sqrt(_recent_shares(past.answers, of_bursts))
        ratios = weights[:, None] * self._reference.log_ratios(means, slack)
        # A foreign image is stopped anyway, so a few must not hold back their neighbours.
        most = [
            burst.shots if 0 < burst.foreign_in_a_row <= _FEW_FOREIGN else np.inf
            for burst in bursts
        ]
        ratios = np.minimum(ratios, np.array(most)[:, None])
        # A batch that is plainly ordinary owes nothing to the one before it.
        sums = cusum(ratios, np.where(ratios.sum(0) < -ALARM, 0, past.evidence))
        self._history = _History(
            np.vstack([past.features, features[-_RECENT_IMAGES:]])[-_RECENT_IMAGES:],
            np.vstack([past.scores, scores[-_RECENT_IMAGES:]])[-_RECENT_IMAGES:],
            bursts[-1],
            sums[-2].copy(),
            (*past.answers, *of_bursts[:-1])[-_RECENT_BURSTS:],
            past.weight + float(weights[:-1].sum()),
        )
        enough = _DOUBT if len(answers) < _FEWEST_FOR_HINDSIGHT else ALARM
        drifted = stretch_evidence(ratios, sums)[places] >= enough
        return drifted, sums[1:].max(1), float(weights.sum())

    def _changes(self, images: Sequence[str], scores: Array, drifted: Array) -> list[DriftChange]:
        """How the stretches differ, the longest first. `scores` begin with some earlier images'."""
        names, earlier = self._reference.names, len(scores) - len(images)
        changes: dict[str, DriftChange] = {}
        for start, stop in sorted(_runs(drifted), key=lambda run: run[0] - run[1]):
            first = max(min(earlier + start, earlier + stop - _RECENT_IMAGES), 0)
            shifts = ndtr(scores[first : earlier + stop]).mean(0) - 0.5
            shifts[[name == TROUBLE for name in names]] = 0  # its two parts speak for it
            marked = np.flatnonzero(abs(shifts) >= abs(shifts).max() / 2).tolist()
            # What people can see comes first.
            for at in sorted(
                marked, key=lambda at: (names[at] not in IMAGE_STATISTICS, -abs(shifts[at]))
            ):
                leads = scores[earlier + start : earlier + stop, at] * np.sign(shifts[at])
                examples = [images[start + row] for row in np.argsort(-leads)[:EXAMPLES]]
                what = in_words(names[at], shifts[at] > 0)
                changes.setdefault(what, DriftChange(what, abs(float(shifts[at])), examples))
        return list(changes.values())

    def _mix(self, traffic: Traffic, rows: Array, weight: float) -> DriftChange | None:
        """Of a whole batch's `rows` only, since any stretch of sorted traffic has another mix."""
        rows = rows[traffic.accepted[rows]]
        if weight < _FEWEST_FOR_A_MIX or not len(rows):
            return None
        answers, independent = traffic.answers[rows], weight * len(rows) / len(traffic.images)
        found = harmful_mix(answers, independent, self._labels, self._wrong, self._max_error)
        if found is None:
            return None
        answer, gain = found
        examples = [traffic.images[row] for row in rows[answers == answer][:EXAMPLES]]
        return DriftChange(f"another mix of classes (more {self._classes[answer]})", gain, examples)

    def _call_back(self, state: Drift) -> None:
        for callback in self.callbacks:
            try:
                callback(state)
            except Exception as error:  # a pager that is down must not lose the decisions
                warn(f"A callback for drift failed: {cause(error)}.")


def _packed(value: Array) -> object:
    return (value.shape, value.ravel().tolist()) if value.ndim else value.item()


def _unpacked(_: type, packed: tuple[list[int], list[float]]) -> Array:
    return np.array(packed[1], np.float64).reshape(packed[0])


def _with_score(features: Mapping[str, Array], log_odds: Array) -> dict[str, Array]:
    return {**features, SCORE: tamed(log_odds.clip(-_SUREST, _SUREST))}


def _by_folder(images: Sequence[str]) -> Array:
    """An order that joins each folder's images, which a table may list in turns."""
    numbers: dict[str, int] = {}
    folders = [numbers.setdefault(image.rpartition("/")[0], len(numbers)) for image in images]
    return np.argsort(folders, kind="stable")


def _recent_shares(earlier: Sequence[int], answers: Sequence[int]) -> Array:
    """For each burst, the share of those just before it that have its answer."""
    recent, shares = deque(earlier, _RECENT_BURSTS), []
    for answer in answers:
        shares.append(recent.count(answer) / _RECENT_BURSTS)
        recent.append(answer)
    return np.array(shares)


def _runs(mask: Array) -> list[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _lapsed(state: Drift, changes: list[DriftChange], pictures: Pictures) -> Drift:
    """A lapse's words follow its latest images, which have seen more of the change."""
    wanted = changes[0].examples[: EXAMPLES - len(state.pictures)]
    return structs.replace(
        state,
        lapsed=True,
        lapsed_after=state.lapsed_after or state.images,
        changes=changes,
        message=drift_message(changes),
        pictures=[*state.pictures, *pictures(wanted).values()],
    )
