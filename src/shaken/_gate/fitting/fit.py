"""Labelled evidence -> the policy that will be certified. It needs neither model nor images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array
from shaken._errors import warn
from shaken._gate.fitting.early_stopping import checkpoints, with_early_stops
from shaken._gate.fitting.gains import beats_the_model, classes_to_keep
from shaken._gate.fitting.score_selection import Candidate, best_power, choose, find, rate
from shaken._gate.fitting.search import PASSES, Search
from shaken._gate.fitting.split import FOLDS
from shaken._gate.policy.evidence import POWERS, LabelledEvidence
from shaken._gate.policy.neighbours import Neighbours, held_out_nearness
from shaken._gate.policy.policy import Policy, Stage
from shaken._gate.policy.scores import FreeFusion, Fusion, MaxSoftmax, Pooled, Score
from shaken._gate.policy.screen import FEWEST_IMAGES, ScreenSample, fit_screen
from shaken.stats.votes import NO_CLASS


@dataclass(frozen=True)
class Selection:
    """A policy, and how it was chosen."""

    policy: Policy
    chosen: Candidate
    candidates: Sequence[Candidate]
    # As given, but its nearness and screening come from folds that left each image out.
    observed: LabelledEvidence

    @property
    def held_out(self) -> LabelledEvidence:
        """The observed images, under the policy's own draws."""
        return replace(self.observed, evidence=self.observed.under(self.chosen.source), sources={})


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
        return candidates, choose(allowed, observed.units)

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


def unfitted_policy(observed: LabelledEvidence, scouts: int, best: bool) -> Policy:
    """The plain mean of the views, or max softmax without any.

    The first images are the `scouts`, which chose the views and say where the model is overruled.
    The other labels only turn the score into a probability, so they can still certify.
    """
    evidence, scouted = observed.evidence, observed[np.arange(scouts)]
    score, kept = Pooled() if evidence.draws else MaxSoftmax(), tuple[int, ...]()
    if best := best and score.pools and scouts > 0:
        answers, _ = Stage.unfitted(score, evidence.draws, best)(scouted.evidence, POWERS[0])
        # The scouts have spoken for these views already, and are too few for a second proof.
        best, kept = beats_the_model(scouted, answers, by=0), classes_to_keep(scouted, answers)
    stage = Stage.fit(score, evidence, observed.labels, 0, POWERS[0], best, kept if best else ())
    return Policy((stage,), POWERS[0], evidence.shortlist)


def select_unfitted(
    observed: LabelledEvidence, search: Search, views_suit: bool, scouts: int
) -> Selection:
    """With the other scores rated as well, but only for the report."""
    candidates = rate(observed, observed.units % FOLDS, best=False)
    # The votes may have collapsed, which leaves no pooled score.
    views_suit &= any(isinstance(candidate.score, Pooled) for candidate in candidates)
    name = search.score or (Pooled if views_suit else MaxSoftmax).name
    # Pooled over the clean pass alone, the score is max softmax.
    chosen = find(candidates, name if search.draws_for_all else MaxSoftmax.name)
    evidence = observed.under(chosen.source).first(search.draws_for_all)
    policy = unfitted_policy(replace(observed, evidence=evidence), scouts, search.best)
    return Selection(policy, chosen, candidates, observed)


def with_screen(
    selection: Selection, layers: Sequence[str], foreign: Array | None, few: bool
) -> Selection:
    """With a screen from the same images, and the descriptors of `foreign` ones.

    With `few` labels these very images certify, so their labels must teach it nothing.
    """
    observed, units = selection.observed, selection.observed.units
    ordinary = observed.labels != NO_CLASS
    if len(np.unique(units[ordinary])) < FEWEST_IMAGES:
        warn(f"With fewer than {FEWEST_IMAGES} images to fit it, the gate gets no screen.")
        return selection
    descriptors, examples = np.hstack(observed.evidence.descriptors), ~ordinary & (not few)
    if foreign is not None:
        descriptors = np.vstack([descriptors, foreign])
        units = np.append(units, -1 - np.arange(len(foreign)))
        ordinary = np.append(ordinary, [False] * len(foreign))
        examples = np.append(examples, [True] * len(foreign))
    widths = [values.shape[1] for values in observed.evidence.descriptors]
    sample = ScreenSample(descriptors, widths, units, ordinary, examples)
    screen, screening = fit_screen(layers, sample)
    evidence = observed.evidence.with_screening(screening[: len(observed)])
    policy = replace(selection.policy, screen=screen)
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
