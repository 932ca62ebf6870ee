"""What a user asks of a gate, and the threshold that labelled images certify for it. No torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL, Classes
from shaken._data.taxonomy import Taxonomy
from shaken._errors import ShakenError, explained, require_share
from shaken._report.words import percent, quoted, series
from shaken.stats.conformal import conformal_threshold
from shaken.stats.selective import passing_thresholds, thresholds_within_misses

ACCEPT_ALL = -1e30  # images that must be reviewed score −inf, which is lower still
ACCEPT_NONE = 1e30
NO_LIMIT = 1.0  # on the error, where only misses are limited

_FOR_THE_MISSES = 2 / 3  # of the level, since a rare class has the fewest images to show anything

Misses = Mapping[str, float] | Mapping[int, float] | Sequence[str] | str


@dataclass(frozen=True)
class Promise:
    max_error: float
    confidence: float
    max_miss: Mapping[int, float] = field(default_factory=dict)  # true class or node -> rate
    share: float = 1.0  # of the chance of a false certificate, where versions of a gate share it

    @property
    def level(self) -> float:
        return (1 - self.confidence) * self.share

    @property
    def error_limit(self) -> float | None:
        return None if self.max_error == NO_LIMIT else self.max_error

    @classmethod
    def checked(cls, max_error: float | None, confidence: float, has_misses: bool) -> "Promise":
        if max_error is None and not has_misses:
            raise ShakenError("A gate needs a limit. Give --max-error, --max-miss or both.")
        require_share("--max-error", max_error)
        require_share("--confidence", math.nan if confidence is None else confidence)
        return cls(NO_LIMIT if max_error is None else float(max_error), float(confidence))

    def as_json(self, classes: Sequence[str]) -> dict[str, object]:
        misses = {classes[label]: rate for label, rate in self.max_miss.items()}
        return {"max_error": self.error_limit, "confidence": self.confidence, "max_miss": misses}

    def in_words(self, classes: Sequence[str], has_ranks: bool) -> str:
        misses = [
            f"at most {percent(rate)} of {quoted(classes[label])} is missed"
            for label, rate in self.max_miss.items()
        ]
        errors = f"at most {percent(self.max_error)} of accepted answers are wrong"
        errors += " (among the fine ones, and among the coarser ones)" * has_ranks
        return series(misses if self.error_limit is None else [errors, *misses])

    def with_misses(self, rates: Mapping[str, float], classes: Classes) -> "Promise":
        outputs = classes.require(list(rates), "--max-miss")
        added = dict(zip(outputs, rates.values(), strict=True))
        return replace(self, max_miss={**self.max_miss, **added})


def parse_misses(max_miss: Misses | None) -> dict[str, float]:
    """By the classes' names, which can be checked only once the model is open."""
    with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
        if isinstance(max_miss, Mapping):
            rates = {str(name): float(rate) for name, rate in max_miss.items()}
        else:
            texts = [max_miss] if isinstance(max_miss, str) else max_miss or []
            pairs = [text.rsplit("=", 1) for text in texts]
            rates = {name.strip(): float(rate) for name, rate in pairs}
    for rate in rates.values():
        require_share("--max-miss", rate)
    return rates


class GivenAnswers(NamedTuple):
    answers: Array  # a coarser class only where that is accepted
    log_odds: Array
    accepted: Array


@dataclass(frozen=True)
class AcceptanceRule:
    """An answer is accepted if it passes the threshold of every limit that it could break.

    `export` traces it.
    """

    threshold: float | None  # None where the promise is not certified
    coarse: float | None = None
    misses: Mapping[int, float] = field(default_factory=dict)  # by the node that may be missed
    taxonomy: Taxonomy = field(default_factory=Taxonomy)
    max_error: float = NO_LIMIT

    def __call__(self, answers: Array, scores: Array, shares: Array) -> GivenAnswers:
        seen = answers, scores, shares
        accepted = accepted_at(self.unless_missing(answers, scores, *seen), self.threshold)
        if self.coarse is None:
            return GivenAnswers(answers, scores, accepted)
        nodes, raised = self.taxonomy.rolled_up(*seen, self.max_error)
        is_coarse = ~accepted & accepted_at(self.unless_missing(nodes, raised, *seen), self.coarse)
        return GivenAnswers(
            np.where(is_coarse, nodes, answers),
            np.where(is_coarse, raised, scores),
            accepted | is_coarse,
        )

    def unless_missing(self, given: Array, log_odds: Array, *seen: Array) -> Array:
        """The log-odds of the `given` answers, or −inf where a limit on misses holds one back."""
        for node, threshold in self.misses.items():
            is_doubtful = self.taxonomy.apart_from(node, *seen) < threshold
            is_held = self.taxonomy.would_miss(given, node) & is_doubtful
            log_odds = np.where(is_held, -np.inf, log_odds)
        return log_odds

    def least_for(self, answer: int) -> float:
        """The one threshold that this answer must pass, where it has only a confidence."""
        misses = self.misses.items()
        others = (own for node, own in misses if self.taxonomy.would_miss(np.array(answer), node))
        return max([ACCEPT_NONE if self.threshold is None else self.threshold, *others])


@dataclass(frozen=True)
class CalibrationSet:
    """Labelled images under a score."""

    log_odds: Array  # that the answer is right
    wrong: Array
    labels: Array  # `NO_LABEL` for a skipped image, which is taken to be wrong and of any class
    repeated: Array | None = None  # a mask of all but one image of each group that tests
    trained: Array | None = None  # a mask of those repeats whose group has trained something
    answers: Array | None = None  # without them, a wrong one is taken for no class at all
    shares: Array | None = None  # as `Taxonomy.shares_above` gives them
    taxonomy: Taxonomy = field(default_factory=Taxonomy)

    @property
    def seen(self) -> tuple[Array, Array, Array]:
        """What an `AcceptanceRule` takes."""
        answers = np.where(self.wrong, -1, self.labels) if self.answers is None else self.answers
        shares = np.zeros((len(answers), 0)) if self.shares is None else self.shares
        return answers, self.log_odds, shares

    def __getitem__(self, rows: Array | slice) -> "CalibrationSet":
        answers, log_odds, shares = (each[rows] for each in self.seen)
        wrong, labels = self.wrong[rows], self.labels[rows]
        return CalibrationSet(log_odds, wrong, labels, None, None, answers, shares, self.taxonomy)

    def readings(self) -> "list[Array | slice]":
        """A promise must hold for each group alike, and for images as often as they come.

        Repeats of what has trained flatter a model, but a stuck frame must not hide among them. So
        it must hold with and without them.
        """
        masks = [mask for mask in (self.repeated, self.trained) if mask is not None and mask.any()]
        return [*(~mask for mask in masks), slice(None)]

    def rule(self, promise: Promise) -> AcceptanceRule:
        """The most lenient one that keeps the promise. Each limit has its share of the level."""
        rule = AcceptanceRule(None, None, {}, self.taxonomy, promise.max_error)
        level, for_a_miss, misses = promise.level, level_of_a_miss(promise), {}
        for node, rate in promise.max_miss.items():
            if (found := self._within_misses(node, rate, for_a_miss)) is None:
                return rule
            if found != ACCEPT_ALL:  # a test that every threshold passes hands its level on
                misses[node], level = found, level - for_a_miss
        rule = replace(rule, misses=misses)
        if promise.error_limit is None:
            return replace(rule, threshold=ACCEPT_ALL)

        scores = rule.unless_missing(self.seen[0], self.log_odds, *self.seen)
        own = level / 2 if self.taxonomy else level
        fine = self._within_errors(scores, self.wrong, promise.max_error, own)
        if not self.taxonomy:
            return replace(rule, threshold=fine)
        nodes, raised = self.taxonomy.rolled_up(*self.seen, promise.max_error)
        raised = np.where(
            accepted_at(scores, fine), np.nan, rule.unless_missing(nodes, raised, *self.seen)
        )
        wrong = ~self.taxonomy.holds(nodes, self.labels)
        coarse = self._within_errors(raised, wrong, promise.max_error, level - own)
        if fine is None and coarse is not None:
            fine = ACCEPT_NONE
        return replace(rule, threshold=fine, coarse=coarse)

    def threshold(self, promise: Promise) -> float | None:
        return self.rule(promise).threshold

    def _within_errors(
        self, scores: Array, wrong: Array, max_error: float, level: float
    ) -> float | None:
        """Images that score NaN are no part of this test."""
        thresholds = candidate_thresholds(scores)
        passed = np.full(len(thresholds), np.isfinite(scores).any())
        for rows in self.readings():
            among = ~np.isnan(scores[rows])
            tested = scores[rows][among], wrong[rows][among]
            passed &= among.any() and passing_thresholds(*tested, thresholds, max_error, level)
        return float(thresholds[passed][-1]) if passed.any() else None

    def _within_misses(self, node: int, rate: float, level: float) -> float | None:
        scores = self.taxonomy.apart_from(node, *self.seen)
        would_miss = self.taxonomy.would_miss(self.seen[0], node)
        own = self.taxonomy.holds(node, self.labels)
        may_be_its = (self.labels == NO_LABEL) | (self.taxonomy.holds(self.labels, node) & ~own)
        skipped = may_be_its & would_miss
        thresholds = np.append(ACCEPT_NONE, candidate_thresholds(scores[would_miss]))
        passed = np.ones(len(thresholds), bool)
        for rows in self.readings():
            tested = scores[rows], would_miss[rows], own[rows], skipped[rows]
            passed &= thresholds_within_misses(*tested, thresholds, rate, level)
        return float(thresholds[passed][-1]) if passed.any() else None


def level_of_a_miss(promise: Promise) -> float:
    share = 1 if promise.error_limit is None else _FOR_THE_MISSES
    return promise.level * share / max(len(promise.max_miss), 1)


def accepted_at(log_odds: Array, threshold: float | None) -> Array:
    return log_odds >= (math.inf if threshold is None else threshold)


def candidate_thresholds(log_odds: Array) -> Array:
    """From strict to lenient. Each lies between two scores, so float noise flips no tie."""
    ranked = np.sort(log_odds[np.isfinite(log_odds)])[::-1]
    gaps = np.flatnonzero(ranked[:-1] - ranked[1:] > 1e-6)
    return np.append((ranked[gaps] + ranked[gaps + 1]) / 2, ACCEPT_ALL)


class Sets(Struct, frozen=True):
    level: float
    least_log_p: float | None  # None takes every class
    size: float | None = None  # the mean on the certifying images, where their passes are at hand

    def members(self, classes: Array, log_p: Array, answers: Array) -> Array:
        """A mask over the shortlists. The gate's answer is always in it."""
        least = -math.inf if self.least_log_p is None else self.least_log_p
        return np.asarray((log_p >= least) | (classes == answers[:, None]))


def fit_sets(level: float, log_p_of_label: Array, repeated: Array, all_listed: bool) -> Sets:
    """From images that no fit has seen. A label outside the shortlist has −inf,
    and an image without a class NaN.
    """
    in_a_class = ~np.isnan(log_p_of_label)
    log_p_of_label, repeated = log_p_of_label[in_a_class], repeated[in_a_class]
    least = min(
        conformal_threshold(each, level) for each in (log_p_of_label[~repeated], log_p_of_label)
    )
    if math.isfinite(least):
        return Sets(level, least - 1e-6)  # so that float noise breaks no tie
    if not all_listed:
        most = np.isfinite(log_p_of_label).sum() / (len(log_p_of_label) + 1)
        raise ShakenError(
            f"--sets {level:g} is out of reach: these labels and the classes that the gate weighs "
            f"support at most {math.floor(1000 * most) / 1000:g}. Ask for less, label more images, "
            "or give --sets to calibrate, which then weighs more classes."
        )
    return Sets(level, None)
