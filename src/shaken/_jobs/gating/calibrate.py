"""Fit a score on some labelled images, and certify a cut on the others."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shaken._data.classes import Classes, match_labels
from shaken._data.groups import read_groups
from shaken._data.open import describe_data, open_images
from shaken._engine.choices import choose_precision, only_felt, sample_block
from shaken._engine.runner import gather
from shaken._errors import ShakenError, explained, require_count, require_share, warn
from shaken._jobs.gating.candidates import noises_to_try, rate_candidates, settings_to_try, take
from shaken._jobs.gating.gate import Gate
from shaken._jobs.gating.live import Live, describe_model
from shaken._jobs.gating.observing import Decide, Observe, evidence_of
from shaken._jobs.gating.split import split as split_images
from shaken._jobs.gating.summary import Part, calibration_table, entropy_map, queue_rows, summarise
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
from shaken._jobs.thumbnails import thumbnails
from shaken._jobs.unreadable import name_unreadable
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.probe import probe, readable_sample
from shaken._noise.settings import Noises
from shaken._report.gate import gate_cautions
from shaken._stats.certify import Promise, certify
from shaken._stats.procedure import Procedure, fit_stage, with_early_stops
from shaken._stats.selection import best_power
from shaken._stats.votes import INVALID
from shaken._store.files import Json, Location
from shaken._store.manifest import earlier_work, write_manifest

_PASSES = 3.0


def calibrate(
    model: Any,
    data: Any,
    *,
    max_error: float,
    out: Location | None = None,
    max_miss: Mapping[Any, float] | Sequence[str] | str | None = None,
    confidence: float = 0.95,
    score: str | None = None,
    passes: float | None = None,
    group: Any = None,
    fit_share: float | None = None,
    noise: Noises | None = None,
    sigma: Any = None,
    draws: int = 10,
    layers: str | None = None,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Gate:
    """A gate whose accepted answers, with this `confidence`, are wrong at most `max_error` often.

    Where the data can't support that, the gate is not `certified` and reviews everything.

    Args:
        max_miss: For a true class, the largest share of its images that may be accepted as
            another class: {"defect": 0.05} or "defect=0.05".
        score: Use this score, such as "max-softmax", "entropy" or "fusion:views:0.2".
        passes: The most passes an image may cost on average. By default 3, but a forced score
            other than "fusion" gets all its draws.
        group: What makes images related: "folder", "regex:PATTERN", a column of the label table,
            a table with a `group` column, or one value an image.
        fit_share: The share of images that fit the score. By default 0.4, up to 4,000 images.
        dtype: "auto" means fp32 here, since a gate may run on other machines.
    """
    for option, share in (("--max-error", max_error), ("--confidence", confidence)):
        require_share(option, math.nan if share is None else share)
    require_share("--fit-share", fit_share)
    require_count("--draws", draws, most=MOST_DRAWS)
    if passes is not None and not 1 <= passes < math.inf:
        raise ShakenError(f"--passes must be 1 or more, not {passes!r}.")
    check_run_options(batch_size, dtype)
    limits = _parse_misses(max_miss)
    noises_to_try(score, noise, sigma, layers)
    folder = None if out is None else Path(out)
    if folder is not None:
        earlier_work(folder, "gate")

    images = open_images(data, labels=labels, split=split, limit=limit, seed=seed)
    if images.labels is None:
        raise ShakenError(
            "Calibration needs labels. Use one folder a class, or pass --labels FILE."
        )
    groups = None if group is None else read_groups(group, images, [labels, data])
    classifier = Classifier(model, **model_options)
    probed = probe(classifier, readable_sample(images))
    targets, classes = match_labels(images.labels, probed.reading.classes, probed.reading.count)
    promise = Promise(float(max_error), float(confidence), _by_output(limits, classes))
    asked = (
        noises_to_try(score, noise, sigma, layers, probed.has_weights)
        if passes != 1 or score
        else {}
    )
    identity: Json = probed.identity() | {
        "data": images.fingerprint(groups),
        "classes": classes.fingerprint(),
        "seed": int(seed),
        "promise": [promise.max_error, promise.confidence, sorted(promise.max_miss.items())],
        "score": [score, passes, fit_share, int(draws), layers],
        "noises": [[each.name, sigmas] for each, sigmas in asked.items()],
        "precision": "bf16" if dtype == "bf16" else "fp32",
    }
    exact = start_engine(probed, seed, device, batch_size, ray)
    sample = sample_block(exact, images, SAMPLE)
    engine, precision = choose_precision(exact, sample, [], identity["precision"], None)

    with (
        workplace(folder, "gate", identity) as earlier,
        running(engine, ray, device, strict, progress) as runner,
    ):

        def run(title: str, rows: Any, reducer: Observe | Decide) -> tuple[Json, dict[int, str]]:
            blocks = folder and folder / "blocks" / f"{title.lower()}{reducer.key}"
            return gather(runner.run(title, images.take(rows), reducer, blocks))

        if folder is not None and earlier is None:
            write_manifest(folder, "gate", identity, {"record": {"ladders": {}}}, finished=False)
        first, unreadable = run("Reading", np.arange(len(images)), Observe())
        usable = evidence_of(first).answers != INVALID
        unreadable |= dict.fromkeys(first["rows"][~usable].tolist(), "the model gives NaN for it")
        rows, hashes = first["rows"][usable], first["hashes"][usable]
        warn_if_at_chance(evidence_of(first).answers[usable] == targets[rows], len(classes))
        parts = split_images(hashes, None if groups is None else groups[rows], fit_share, seed)
        fitting, certifying = rows[parts.fitting], rows[parts.certifying]

        # All that shapes the score sees the fitting images only.
        stored = earlier["record"]["ladders"] if earlier else {}
        settings, ladders = settings_to_try(exact, images.take(fitting), asked, layers, stored)
        settings = only_felt(exact, sample, settings)
        if folder is not None and not (earlier and earlier["finished"]):
            write_manifest(
                folder, "gate", identity, {"record": {"ladders": ladders}}, finished=False
            )
        expected = len(fitting) * (1 + len(settings) * draws) + 3 * len(certifying)
        announce(engine, sample, settings, expected, progress, bool(earlier))
        state, _ = run("Fitting", fitting, Observe(settings, draws))
        right = evidence_of(state).answers == targets[fitting]
        candidates = rate_candidates(state, settings, draws, right, parts, len(classes))
        chosen = take(candidates, score, right)
        setting = None if chosen.setting is None else settings[chosen.setting]
        evidence = evidence_of(state, setting, 0 if setting is None else draws)
        power = best_power(evidence, right)
        procedure = Procedure(power, (fit_stage(chosen.kind, evidence, right, power),))
        budget = passes or (_PASSES if score is None or chosen.kind == "fusion" else math.inf)
        procedure = with_early_stops(
            procedure, evidence, targets[fitting], promise, len(certifying), budget
        )

        # The very procedure that will run on new images is what gets certified.
        decide = Decide(procedure, setting)
        fitted = Part(fitting, targets[fitting], evidence, procedure(evidence))
        tested, _ = run("Certifying", certifying, decide)
        fresh = Part(certifying, targets[certifying], *decide.outcome(tested))
        cut = certify(fitted.judged, fresh.judged, promise)

        summary = summarise(fitted, fresh, cut, promise, candidates, chosen, classes.ids) | {
            "model": probed.name,
            "data": describe_data(data),
            "images": len(rows),
            "duplicates": parts.duplicates,
            "grouped": groups is not None,
            "unreadable": name_unreadable(images, unreadable),
            "draws": int(draws),
            "seed": int(seed),
            "dtype": precision["dtype"],
            "entropy_map": entropy_map(
                candidates, [evidence_of(state, s, draws) for s in settings], fitted
            ),
        }
        record = {
            "summary": summary,
            "cut": cut,
            "procedure": procedure.to_json(),
            "setting": setting
            and setting.to_json() | {"key": setting.key, "parameters": setting.parameters},
            "ladders": ladders,
            "model": describe_model(classifier, probed, classes),
            "queue": [images.ids[row] for row in queue_rows(fresh, cut)],
        }
        table = calibration_table(
            images.ids, rows, hashes, fitted, fresh, cut, candidates, classes.ids
        )
        gate = Gate(
            identity, record, table, thumbnails(images, queue_rows(fresh, cut), probed.preprocess)
        )
        gate._live = Live(engine, decide)
        for caution in gate_cautions(summary):
            warn(caution)
        if folder is not None:
            gate._write(folder)
    return gate


def _parse_misses(given: Mapping[Any, float] | Sequence[str] | str | None) -> dict[str, float]:
    with explained("--max-miss takes CLASS=RATE", "Write it as in defect=0.05."):
        if isinstance(given, Mapping):
            limits = {str(name): float(rate) for name, rate in given.items()}
        else:
            pairs = [
                text.rsplit("=", 1) for text in ([given] if isinstance(given, str) else given or [])
            ]
            limits = {name.strip(): float(rate) for name, rate in pairs}
    for rate in limits.values():
        require_share("--max-miss", rate)
    return limits


def _by_output(limits: dict[str, float], classes: Classes) -> dict[int, float]:
    return dict(zip(classes.require(list(limits), "--max-miss"), limits.values(), strict=True))
