"""Labelled evidence -> the policy that will be certified. It needs neither model nor images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from msgspec import structs

from shaken._arrays import Array
from shaken._errors import warn
from shaken._gate.fitting.score_selection import (
    Candidate,
    beats_the_model,
    best_power,
    choose,
    classes_to_keep,
    find,
    rate,
)
from shaken._gate.fitting.search import FOLDS, PASSES, Parts, Search
from shaken._gate.policy.evidence import POWERS, Evidence, LabelledEvidence, tamed
from shaken._gate.policy.neighbours import Neighbours, held_out_nearness
from shaken._gate.policy.ood import FEWEST_IMAGES, OodSample, fit_ood_detector
from shaken._gate.policy.policy import Policy, Stage
from shaken._gate.policy.scores import FreeFusion, Fusion, MaxSoftmax, Pooled, Score
from shaken.stats.logistic import Logistic, fit_logistic
from shaken.stats.selective import aurc
from shaken.stats.votes import NO_CLASS

# After 1, 3 and 7 views, the mirrored passes and the plain ones can weigh the same.
_CHECKPOINTS = (0, 1, 3, 7, 12, 20, 35, 60)
_SAFETY = 0.97  # of the budget, since new images spend a little more or less
_FAR = 1e6  # in log-odds: an open end
_WORTH_OF_THE_BUDGET = 0.01  # of the AURC; a smaller gain doesn't pay for the passes
_LEAST_SHARE_WITH_VIEWS = 0.3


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
    """The stages with the bands that rank these images best, within `passes` on average.

    They ignore the limit on the error, so that one gate serves every limit.
    """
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
    bands = zip(stages, map(tuple, edges), strict=False)
    early = [structs.replace(stage, unclear=band) for stage, band in bands]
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


@dataclass(frozen=True)
class Selection:
    """A policy, and how it was chosen."""

    policy: Policy
    chosen: Candidate
    candidates: Sequence[Candidate]
    # As given, but its nearness and OOD findings come from folds that left each image out.
    observed: LabelledEvidence

    @property
    def held_out(self) -> LabelledEvidence:
        """The observed images, under the policy's own draws."""
        return replace(self.observed, evidence=self.observed.under(self.chosen.source), sources={})


def select(observed: LabelledEvidence, parts: Parts, search: Search, views_suit: bool) -> Selection:
    """With a fit, all that shapes the policy sees the fitting images only."""
    if parts.fits_a_score:
        return fit_policy(observed, parts.folds, search, views_suit)
    return select_unfitted(observed, search, views_suit, len(parts.fitting))


def fit_policy(
    observed: LabelledEvidence, folds: Array, search: Search, views_suit: bool = True
) -> Selection:
    """Cross-validate each score, take the best or the one asked for, and stop clear cases early."""
    neighbours, observed = _with_nearness(observed, folds)

    def rated_and_chosen(best: bool) -> tuple[list[Candidate], Candidate]:
        candidates = rate(observed, folds, best)
        if search.score is not None:
            return candidates, find(candidates, search.score)
        allowed = [each for each in candidates if views_suit or not each.score.shakes]
        return candidates, choose(allowed, observed.groups)

    candidates, chosen = rated_and_chosen(search.best)
    best = search.best and beats_the_model(observed, chosen.answers)
    if search.best and chosen.score.pools and not best:
        candidates, chosen = rated_and_chosen(best=False)
    kept = classes_to_keep(observed, chosen.answers) if best else ()
    evidence, labels = observed.under(chosen.source), observed.labels
    power, passes = best_power(evidence, labels), _budget(search, chosen.score)
    stages = []
    for draws in checkpoints(evidence.draws, passes):
        score = chosen.score if draws == evidence.draws else _early(chosen.score, draws)
        seen = evidence.first(draws)
        stages.append(Stage.fit(score, seen, labels, observed.classes, power, best, kept))
    stops = with_early_stops(stages, evidence, labels, power, passes)
    uses_neighbours = chosen.score.pools and chosen.score.needs_fitting
    policy = Policy(stops, power, evidence.shortlist, neighbours if uses_neighbours else None)
    return Selection(policy, chosen, candidates, observed)


def unfitted_policy(
    observed: LabelledEvidence, trial_images: int, best: bool, limit: float | None = None
) -> Policy:
    """The plain mean of the views, or max softmax without any.

    The first `trial_images` chose the views, and say where the model is overruled.
    The other labels only turn the score into a probability, so they can still certify.
    With the `limit` on the error, images that are surer than it needs get no views.
    """
    evidence, tried = observed.evidence, observed[np.arange(trial_images)]
    score, kept = Pooled() if evidence.draws else MaxSoftmax(), tuple[int, ...]()
    if best := best and score.pools and trial_images > 0:
        answers, _ = Stage.unfitted(score, evidence.draws, best)(tried.evidence, POWERS[0])
        # These have spoken for the views already, and are too few for a second proof.
        best, kept = beats_the_model(tried, answers, by=0), classes_to_keep(tried, answers)
    last = structs.replace(Stage.unfitted(score, evidence.draws, best), kept=kept if best else ())
    stages = [last]
    answers, scores = last(evidence, POWERS[0])
    if limit is not None and evidence.draws:
        first = structs.replace(last, draws=0)
        own_answers, own_scores = first(evidence, POWERS[0])
        share = _share_with_views(observed, trial_images, limit)
        edge = np.quantile(own_scores[trial_images:].clip(-_FAR), share, method="midpoint") - 1e-4
        stages = [structs.replace(first, unclear=(-_FAR, edge)), last]
        answers, scores = np.where(own_scores < edge, (answers, scores), (own_answers, own_scores))
    # One rising line for all stages, or the labels would shape the order of the images.
    valid = np.isfinite(scores)
    line = fit_logistic(scores[valid, None], (answers == observed.labels)[valid])
    return Policy(tuple(_on_line(each, line) for each in stages), POWERS[0], evidence.shortlist)


def _share_with_views(observed: LabelledEvidence, trial_images: int, limit: float) -> float:
    """Views help near the threshold, which lies the higher the more the error exceeds the limit.

    The error is guessed without a label that certifies: from the trial, and from how often a view
    changes the answer. Too high a guess costs only time.
    """
    evidence = observed.evidence
    wrong = (evidence.answers != observed.labels)[:trial_images]
    changed = (evidence.votes != evidence.answers[:, None]).any(1)
    error = max((wrong.sum() + 1) / (len(wrong) + 2), changed.mean())
    return float(max(1 - limit / (2 * error), _LEAST_SHARE_WITH_VIEWS))


def _on_line(stage: Stage, line: Logistic) -> Stage:
    low, high = line(np.array(stage.unclear)[:, None]).tolist()
    return structs.replace(stage, model=line, unclear=(low, high) if low < high else (0.0, 0.0))


def select_unfitted(
    observed: LabelledEvidence, search: Search, views_suit: bool, trial_images: int
) -> Selection:
    """With the other scores rated as well, but only for the report."""
    candidates = rate(observed, observed.groups % FOLDS, best=False)
    # The votes may have collapsed, which leaves no pooled score.
    views_suit &= any(isinstance(candidate.score, Pooled) for candidate in candidates)
    name = search.score or (Pooled if views_suit else MaxSoftmax).name
    # Pooled over the clean pass alone, the score is max softmax.
    chosen = find(candidates, name if search.draws_for_all else MaxSoftmax.name)
    evidence = observed.under(chosen.source).first(search.draws_for_all)
    seen = replace(observed, evidence=evidence)
    policy = unfitted_policy(seen, trial_images, search.best, search.limit_for_views)
    return Selection(policy, chosen, candidates, observed)


def plain_selection(observed: LabelledEvidence) -> Selection:
    """Max softmax, where the evidence has no other score or no other is wanted."""
    policy, evidence = unfitted_policy(observed, 0, best=False), observed.evidence
    right = evidence.answers == observed.labels
    only = Candidate(MaxSoftmax(), None, tamed(evidence.clean["log_odds"]), evidence.answers, right)
    return Selection(policy, only, [only], observed)


def with_ood_detector(
    selection: Selection, layers: Sequence[str], foreign: Array | None, few: bool
) -> Selection:
    """With an OOD detector from the same images, and the descriptors of `foreign` ones.

    With `few` labels these very images certify, so their labels must teach it nothing.
    """
    observed, groups = selection.observed, selection.observed.groups
    ordinary = observed.labels != NO_CLASS
    if len(np.unique(groups[ordinary])) < FEWEST_IMAGES:
        warn(f"With under {FEWEST_IMAGES} images to fit one, the gate gets no OOD detector.")
        return selection
    descriptors, examples = np.hstack(observed.evidence.descriptors), ~ordinary & (not few)
    if foreign is not None:
        descriptors = np.vstack([descriptors, foreign])
        groups = np.append(groups, -1 - np.arange(len(foreign)))
        ordinary = np.append(ordinary, [False] * len(foreign))
        examples = np.append(examples, [True] * len(foreign))
    widths = [values.shape[1] for values in observed.evidence.descriptors]
    sample = OodSample(descriptors, widths, groups, ordinary, examples)
    ood_detector, ood = fit_ood_detector(layers, sample)
    evidence = observed.evidence.with_ood(ood[: len(observed)])
    policy = replace(selection.policy, ood_detector=ood_detector)
    return replace(selection, policy=policy, observed=replace(observed, evidence=evidence))


def _with_nearness(
    observed: LabelledEvidence, folds: Array
) -> tuple[Neighbours | None, LabelledEvidence]:
    evidence = observed.evidence
    if evidence.features is None or evidence.shortlists is None:
        return None, observed
    neighbours, nearness = held_out_nearness(
        evidence.features, observed.labels, folds, evidence.shortlists.classes
    )
    return neighbours, replace(observed, evidence=evidence.with_nearness(nearness))


def _budget(search: Search, score: Score) -> float:
    if search.passes is not None:
        return search.passes
    stops_early = search.score is None or score.pools or isinstance(score, Fusion)
    return PASSES if stops_early else math.inf


def _early(score: Score, draws: int) -> Score:
    """The score for a stage that has only some of the draws."""
    if score.pools:
        return score
    return Fusion() if draws else FreeFusion()
