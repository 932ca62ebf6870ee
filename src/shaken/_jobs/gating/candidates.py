"""The scores that a gate may use, and the one that it takes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shaken._data.images import Images
from shaken._engine.choices import find_ladder
from shaken._engine.engine import Engine
from shaken._errors import ShakenError, listed, warn
from shaken._jobs.gating.observing import evidence_of
from shaken._jobs.gating.split import Parts
from shaken._noise.settings import (
    Asked,
    Noises,
    Setting,
    aim,
    check_layers,
    find_noise,
    parse_noises,
)
from shaken._stats import Array
from shaken._stats.ranking import aurc
from shaken._stats.scores import FREE, SHAKEN
from shaken._stats.selection import Candidate, choose, fold_powers, held_out_scores
from shaken._stats.votes import fallback_classes
from shaken._store.files import Arrays, Json

_DEFAULT_NOISES = ["weights-relative", "pixels", "views", "views-mirrored"]


def noises_to_try(
    score: str | None,
    noise: Noises | None,
    sigma: Any,
    layers: str | None,
    has_weights: bool = True,
) -> Asked:
    """A score is named KIND, KIND:NOISE or KIND:NOISE:SIGMA."""
    kind, _, named = (score or "fusion").partition(":")
    if kind not in FREE + SHAKEN or (kind in FREE and named):
        raise ShakenError(
            f"There is no score {score!r}. Use {listed(FREE + SHAKEN)}; the last four may add a "
            "noise and a σ, as in probability:views:0.2."
        )
    if kind in FREE:
        return {}
    asked = parse_noises(_DEFAULT_NOISES[not has_weights :] if noise is None else noise, sigma)
    if named:
        name, _, own = named.partition("@")[0].partition(":")
        only = find_noise(name, noise)
        asked = parse_noises(only, own or asked.get(only) or sigma)
    check_layers(layers, asked)
    return asked


def settings_to_try(
    engine: Engine, images: Images, asked: Asked, layers: str | None, stored: Json
) -> tuple[list[Setting], Json]:
    """Without a σ, the ladder's light middle, where a tenth or so of the votes flip."""
    ladders, settings = dict(stored), []
    for noise, sigmas in asked.items():
        parts = aim(engine.probed, noise, layers)
        # A mirror flips votes at any σ, so those views take the plain views' ladder.
        plain = next(iter(parse_noises("views", None))) if noise.name == "views-mirrored" else noise
        if sigmas is None and plain.name not in ladders:
            whole = aim(engine.probed, plain, None if layers == "each" else layers)[0]
            rungs = find_ladder(engine, images, whole)
            ladders[plain.name] = list(rungs[1 : 3 + whole.needs_pictures])
        settings += [
            replace(p, sigma=value) for p in parts for value in sigmas or ladders[plain.name]
        ]
    return settings, ladders


def score_name(kind: str, setting: Setting) -> str:
    layers = "" if setting.layers in (None, "all") else f"@{setting.layers}"
    return f"{kind}:{setting.noise.name}:{setting.sigma:g}{layers}"


def rate_candidates(
    state: Arrays, settings: Sequence[Setting], draws: int, right: Array, parts: Parts, classes: int
) -> list[Candidate]:
    clean = evidence_of(state)
    powers = fold_powers(clean, right, parts.folds)
    entries = [(kind, kind, None, clean) for kind in FREE]
    collapsed = []
    for at, setting in enumerate(settings):
        evidence = evidence_of(state, setting, draws)
        if fallback_classes(evidence.votes, evidence.answers, classes):
            collapsed.append(score_name("", setting)[1:])
        else:
            entries += [(score_name(kind, setting), kind, at, evidence) for kind in SHAKEN]  # type: ignore[misc]
    if collapsed:
        warn(
            f"No score is taken from {listed(collapsed)}: the votes collapse onto a fallback class."
        )
    return [
        Candidate(name, kind, at, scores, aurc(scores, right))
        for name, kind, at, evidence in entries
        for scores in [held_out_scores(kind, evidence, right, parts.folds, powers)]
    ]


def take(candidates: Sequence[Candidate], score: str | None, right: Array) -> Candidate:
    if score is None:
        return choose(candidates, right)
    # A noise and a σ in its name have already narrowed the candidates.
    kind, layers = score.partition(":")[0], score.partition("@")[2]
    matching = [
        c for c in candidates if c.kind == kind and layers in ("", c.name.partition("@")[2])
    ]
    if not matching:
        raise ShakenError(
            f"The score {score!r} is not among the candidates, or its votes collapse onto a "
            f"fallback class. Lower σ, or use one of {listed(c.name for c in candidates)}."
        )
    return min(matching, key=lambda candidate: candidate.aurc)
