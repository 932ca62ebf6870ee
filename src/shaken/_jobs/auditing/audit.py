"""Shake a model, and count its votes."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shaken._data.classes import Classes, match_labels
from shaken._data.images import Images
from shaken._data.open import describe_data, open_images
from shaken._engine.choices import choose_precision, find_ladder, only_felt, sample_block
from shaken._engine.engine import Engine
from shaken._engine.runner import gather
from shaken._errors import ShakenError, require_count, warn
from shaken._jobs.auditing.counting import CLEAN, CountVotes, by_draw
from shaken._jobs.auditing.criteria import parse_criteria
from shaken._jobs.auditing.pictures import audit_pictures
from shaken._jobs.auditing.result import Audit, refuse_to_shrink
from shaken._jobs.start import (
    MOST_DRAWS,
    SAMPLE,
    announce,
    check_run_options,
    running,
    start_engine,
    warn_if_at_chance,
    workplace,
)
from shaken._jobs.unreadable import name_unreadable
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.probe import Probed, probe, readable_sample
from shaken._noise.kinds import WeightNoise
from shaken._noise.settings import (
    Asked,
    Noises,
    Setting,
    aim,
    check_layers,
    find_noise,
    parse_noises,
    share_shaken,
)
from shaken._progress import say
from shaken._stats.stability import Votes
from shaken._stats.votes import INVALID
from shaken._store.files import Json, Location
from shaken._store.manifest import earlier_work, write_manifest


def audit(
    model: Any,
    data: Any,
    *,
    out: Location | None = None,
    noise: Noises | None = None,
    sigma: Any = None,
    draws: int | None = None,
    layers: str | None = None,
    like: Audit | Location | None = None,
    fail_if: str | list[str] | None = None,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Audit:
    """Run `model` on `data` `draws` times (10) under each noise and σ, and measure its votes.

    PI = α − α_σ is the accuracy lost. PSI(λ) = α_σ − λ·corr(a, H) also rewards a model whose vote
    entropy H shows which images it gets wrong.

    Args:
        out: A folder for the result. Work saved there is resumed, or extended by more σ or draws.
        noise: Names, as "pixels" or "pixels:0.1,0.5", or your own objects. By default
            weights-relative and pixels.
        sigma: For each noise that names none. By default a ladder found on a sample.
        layers: "head", "backbone", "each" or "glob:PATTERN", for noise on weights.
        like: Another audit, whose settings, draws and sample fill in what is not given here.
        fail_if: Criteria such as "pi>0.05". Those that are met are listed in `failures`.
    """
    asked = None
    if like is not None:
        other = (like if isinstance(like, Audit) else Audit._read(Path(like)))._record
        asked = _asked_like(other, noise, sigma)
        layers, draws = layers or other["layers"], other["draws"] if draws is None else draws
        seed, limit = other["seed"] if seed is None else seed, limit or other["limit"]
        split = split or (other["split"] if other["data"] == describe_data(data) else None)
    draws, seed = 10 if draws is None else draws, seed or 0
    require_count("--draws", draws, most=MOST_DRAWS)
    check_run_options(batch_size, dtype)
    if asked is None and noise is not None:
        asked = parse_noises(noise, sigma)
    check_layers(layers, asked or parse_noises("weights-relative", sigma))
    folder = None if out is None else Path(out)
    if folder is not None:
        earlier_work(folder, "audit")

    images = open_images(data, labels=labels, split=split, limit=limit, seed=seed)
    criteria = parse_criteria(fail_if, labelled=images.labels is not None)
    probed = probe(Classifier(model, **model_options), readable_sample(images))
    reading = probed.reading
    targets, classes = None, reading.classes or Classes.numbered(reading.count)
    if images.labels is not None:
        targets, classes = match_labels(images.labels, reading.classes, reading.count)
    asked = asked or _default_noises(probed, sigma, layers)
    aimed = {each: aim(probed, each, layers) for each in asked}
    identity = probed.identity() | {"data": images.fingerprint(), "classes": classes.fingerprint()}
    identity["seed"] = int(seed)

    engine = start_engine(probed, seed, device, batch_size, ray)
    earlier = folder and earlier_work(folder, "audit", identity)
    stored: Json = earlier["record"] if earlier else {}
    ladders = _ladders(engine, images, asked, layers, stored.get("ladders", {}), progress)
    settings = [
        replace(part, sigma=value)
        for each, parts in aimed.items()
        for part in parts
        for value in asked[each] or ladders[each.name]
    ]
    sample = sample_block(engine, images, SAMPLE)
    settings = only_felt(engine, sample, settings)
    engine, precision = choose_precision(engine, sample, settings, dtype, stored.get("precision"))
    record = {
        "model": probed.name,
        "data": describe_data(data),
        "split": split,
        "limit": limit and int(limit),
        "seed": int(seed),
        "draws": int(draws),
        "layers": layers,
        "ladders": ladders,
        "precision": precision,
        "classes": list(classes.ids),
        "criteria": criteria,
        "settings": [_described(probed, setting) for setting in settings],
    }

    with workplace(folder, "audit", identity) as earlier:
        if folder is not None:
            if earlier is not None and earlier["finished"]:
                refuse_to_shrink(earlier["record"], record, folder)
            else:
                write_manifest(folder, "audit", identity, {"record": record}, finished=False)
        passes = len(images) * (1 + draws * sum(setting.sigma > 0 for setting in settings))
        announce(engine, sample, settings, passes, progress, bool(layers or earlier or ray))
        with running(engine, ray, device, strict, progress) as runner:
            reducer = CountVotes(settings, draws, targets)
            state, unreadable = gather(
                runner.run("Shaking", images, reducer, folder and folder / "blocks")
            )
        unreadable |= _without_clean_answer(state)
        record["unreadable"] = name_unreadable(images, unreadable)
        result = Audit._of(identity, record, _votes(state, images, targets, settings, draws))
        if targets is not None:
            warn_if_at_chance(state[f"{CLEAN}/vote"] == targets[state["rows"]], len(classes))
        for message in result._cautions():
            warn(message)
        result._pictures = audit_pictures(result, images.take(state["rows"]), engine, settings)
        if folder is not None:
            result._write(folder)
    return result


def _asked_like(other: Json, noise: Noises | None, sigma: Any) -> Asked:
    """The other run's noises and σ, but for those given here."""
    theirs: dict[str, list[float]] = {}
    for setting in other["settings"]:
        theirs.setdefault(setting["noise"], []).append(setting["sigma"])
    asked = parse_noises([find_noise(name) for name in theirs] if noise is None else noise, sigma)
    return {
        each: own or tuple(dict.fromkeys(theirs.get(each.name, ()))) or None
        for each, own in asked.items()
    }


def _default_noises(probed: Probed, sigma: Any, layers: str | None) -> Asked:
    if layers is not None:
        return parse_noises("weights-relative", sigma)
    has_weights = probed.has_weights
    if not has_weights:
        warn("The model has no weights to shake, so it gets pixels and views.")
    return parse_noises(
        ["weights-relative", "pixels"] if has_weights else ["pixels", "views"], sigma
    )


def _ladders(
    engine: Engine, images: Images, asked: Asked, layers: str | None, stored: Json, progress: bool
) -> Json:
    ladders = dict(stored)
    for noise, sigmas in asked.items():
        if sigmas is None and noise.name not in ladders:
            say(f"Finding the range of σ for {noise.name} on a sample.", progress)
            each = layers == "each" and isinstance(noise, WeightNoise)
            rungs = find_ladder(
                engine, images, aim(engine.probed, noise, None if each else layers)[0]
            )
            # One block bears more than the whole network does, and there are many blocks.
            ladders[noise.name] = list(rungs[-2:] if each else rungs)
    return ladders


def _described(probed: Probed, setting: Setting) -> Json:
    share = share_shaken(probed, setting) if setting.parameters else None
    return setting.to_json() | {"key": setting.key, "weights_shaken": share}


def _without_clean_answer(state: dict[str, Any]) -> dict[int, str]:
    """Drop the images that the clean model has no finite answer for, as if they were unreadable."""
    broken = state[f"{CLEAN}/vote"] == INVALID
    if broken.all():
        raise ShakenError(
            "The model gives NaN or infinity on every clean image. Pass --dtype fp32."
        )
    reasons = dict.fromkeys(
        state["rows"][broken].tolist(), "the model gives NaN or infinity for it"
    )
    if reasons:
        state.update({name: values[~broken] for name, values in state.items()})
    return reasons


def _votes(
    state: dict[str, Any], images: Images, targets: Any, settings: list[Setting], draws: int
) -> Votes:
    rows = state["rows"]
    return Votes(
        [images.ids[row] for row in rows.tolist()],
        None if targets is None else targets[rows],
        state[f"{CLEAN}/vote"],
        state[f"{CLEAN}/probability"],
        [by_draw(state, setting, draws, "vote") for setting in settings],
        [by_draw(state, s, draws, "probability").mean(1, dtype=np.float64) for s in settings],
    )
