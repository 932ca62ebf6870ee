"""Shake a model, and count its votes."""

import dataclasses
import os
from collections.abc import Sequence, Sized
from typing import Unpack

import numpy as np
from msgspec.structs import replace

from shaken._audit.counting import Counted, count_votes
from shaken._audit.criteria import against_baseline, needs_labels, require_measurable
from shaken._audit.page.findings import cautions
from shaken._audit.page.gallery import shaken_picture_name
from shaken._audit.pairing import Run
from shaken._audit.records import AuditManifest, AuditRecord, votes_table
from shaken._audit.request import Request, described, plan_engine, plan_settings, sample_like
from shaken._audit.result import Audit, Measured, open_audit, refuse_to_shrink, run_of
from shaken._audit.stability import Votes
from shaken._data.images import Images, name_unreadable, sample_rows, sampling_order
from shaken._data.open import describe_data
from shaken._data.thumbnails import thumbnail
from shaken._engine.blocks import read_block
from shaken._engine.engine import Cell
from shaken._engine.inputs import open_inputs
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.noise.settings import Noises, Setting
from shaken._engine.options import DataOptions, RunOptions
from shaken._engine.output import output_folder, sampler_for
from shaken._engine.runner import Runner, running, start_engine
from shaken._errors import Numbers, as_written, warn
from shaken._labels.groups import FOUND, Grouping
from shaken._labels.guards import copied_labels
from shaken._labels.overlap import (
    TrainingImages,
    has_training_images,
    seen_in_training,
    trained_on_them,
)
from shaken._labels.table import require_peoples_labels
from shaken._models.classifier import Classifier, ModelOptions
from shaken._store.contents import Contents
from shaken._store.files import Location

_ENOUGH_UNSEEN, _ENOUGH_SHARE = 30, 0.1  # either will do
_FOR_COMPARISONS = 150


def audit(
    model: object,
    data: object,
    *,
    out: Location | None = None,
    noise: Noises | None = None,
    sigma: Numbers | None = None,
    draws: int | None = None,
    layers: str | None = None,
    like: Audit | Location | None = None,
    baseline: Audit | Location | None = None,
    fail_if: str | list[str] | None = None,
    within: float | None = None,
    group: object = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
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
        noise: Names, as "pixels", "blur:1,2" or "camera" for all real harms, or your own objects.
            By default weights-relative and pixels.
        sigma: For each noise that names none. By default a ladder found on a sample.
        layers: "head", "backbone", "each" or "glob:PATTERN", for noise on weights.
        like: Another audit, whose settings, sample and precision fill in what is not given here.
        baseline: As `like`, and the result is compared with it.
        fail_if: Criteria such as "accuracy_drop>0.02". `failures` is empty only if they all pass.
        within: Take seeded images only until every accuracy is known this well.
        group: As for `calibrate`. Each group counts as one image in intervals and checks.
    """
    earlier = (None if run is None else open_audit(run) for run in (like, baseline))
    request = Request.of(noise, sigma, draws, layers, fail_if, within, *earlier)
    run = RunOptions(batch_size, device, dtype, ray, strict, progress)
    sample, sampler = DataOptions(labels, split, limit, seed or 0, label_column, glob), SAMPLER
    if request.like is not None:
        sample = sample_like(request.like, data, sample, seed)
        sampler = request.like._contents.manifest.identity.sampler
    sampler = sampler_for(out, AuditManifest, sampler)
    given, classifier = sample.open(data), Classifier(model, **model_options)
    require_peoples_labels(given, ", or pass --labels none")
    as_before = FOUND if request.like is None else request.like._record.group
    grouping = Grouping.of(group, [labels, data, given.pictures], as_before)
    trained_on = classifier._as_loaded.trained_on
    images = _unseen_images(data, sample, given, grouping, trained_on, is_a_check=bool(fail_if))
    criteria = request.criteria(images)
    request.require_the_baselines_images(data, sample, given)
    reading = None if request.like is None else request.like._contents.manifest.identity
    inputs = open_inputs(classifier, images, {}, sampler, progress, like=reading)
    inputs = inputs.without_classless()
    identity, images = inputs.identity(sample.seed), inputs.images
    if request.stops_early:  # its work lies in another order
        identity = replace(identity, data=f"{identity.data} in stages")

    with output_folder(out, AuditManifest, identity) as folder:
        before = None if folder.earlier is None else folder.earlier.record
        exact = start_engine(inputs.probed, sample.seed, run)
        settings, ladders = plan_settings(exact, images, request, before, progress)
        engine, precision = plan_engine(exact, images, request, settings, dtype, before)
        record = AuditRecord(
            model=inputs.probed.name,
            data=describe_data(data),
            split=sample.split,
            glob=sample.glob,
            group=grouping.stored,
            limit=sample.limit and int(sample.limit),
            seed=identity.seed,
            draws=request.draws,
            layers=request.layers,
            ladders=ladders,
            precision=precision,
            classes=list(inputs.classes.ids),
            criteria=criteria,
            settings=[described(engine, setting) for setting in settings],
            fast_paths=engine.fast_paths(settings),
            within=request.within,
            skipped=given.skipped,
        )
        require_measurable(record)
        request.require_a_shared_setting(record)
        if folder.earlier is not None and folder.earlier.finished:
            refuse_to_shrink(folder.earlier.record, record, str(folder.path))
        folder.begin(AuditManifest(identity=identity, record=record))
        with running(engine, run, folder.blocks) as runner:
            stopping = request.stopping_rule(before)
            counted = count_votes(
                runner, exact, inputs, settings, request.draws, stopping, grouping
            )
        if counted.copied:
            refusal = copied_labels(counted.copied, "", "Use labels that people gave.")
            if needs_labels(criteria):
                raise refusal
            warn(as_written(refusal))
        unreadable = name_unreadable(images, counted.unreadable)
        manifest = AuditManifest(
            identity=folder.with_pixels(identity, counted.hashes),
            record=replace(record, unreadable=unreadable, taken=counted.taken),
        )
        if request.baseline is not None:
            manifest = against_baseline(run_of(request.baseline), Run(manifest, counted.votes))
        measured = Measured(manifest.record, counted.votes)
        for caution in cautions(measured.summary):
            warn(caution)
        table = votes_table(manifest.record, counted.votes, measured.images)
        pictures = audit_pictures(runner, images, counted, measured, settings)
        noises = [setting.noise for setting in settings]
        return Audit(Contents(manifest, table, pictures), measured, noises)._written_to(folder.path)


def _unseen_images(
    data: object,
    sample: DataOptions,
    images: Images,
    grouping: Grouping,
    model: TrainingImages,
    is_a_check: bool,
) -> Images:
    """Those that the model was not trained on. Other images fill a limited sample up again."""
    grouping.named(images.ids, images.rows, np.array(not grouping.is_named))  # before any pass
    if not has_training_images(images, grouping, model):
        return images
    whole = images
    if len(images) == sample.limit and isinstance(data, os.PathLike | Sized):  # not a stream
        whole = dataclasses.replace(sample, limit=None).open(data)
    # In the order of any sample, so that audits of two models share as many images as they can.
    order, count, rows = sampling_order(len(whole), sample.seed), 0, np.arange(0)
    while len(rows) < len(images) and count < len(whole):
        count = 4 * count or len(images)
        taken = sample_rows(len(whole), count, sample.seed)
        unseen = taken[~seen_in_training(whole.take(taken), grouping, model)]
        rows = order[np.isin(order, unseen)][: len(images)]
    if len(rows) >= min(_ENOUGH_UNSEEN, _ENOUGH_SHARE * len(images)):
        warn(
            "The model was trained on some of these images. They are left out, and the audit takes "
            f"{len(rows):,} others."
        )
        return whole.take(np.sort(rows))
    if is_a_check:
        raise trained_on_them(len(whole) - len(rows), len(whole))
    warn(
        "The model was trained on all or nearly all of these images, so the figures flatter it. "
        "Audit it on other images, or train again with --hold-out 0.3."
    )
    return images


def audit_pictures(
    runner: Runner,
    images: Images,
    counted: Counted,
    measured: Measured,
    settings: Sequence[Setting],
) -> dict[str, bytes]:
    shown, rows, compared = measured.shown, counted.rows, measured.summary.comparison
    changed = set() if compared is None else {each.image for each in compared.changes.examples}
    places = [at for at, image in enumerate(counted.votes.ids) if image in changed]
    pictures = runner.thumbnails(
        images, rows[shown.rows + places + _may_change(counted.votes)].tolist()
    )
    preprocess = runner.engine.probed.preprocess
    example = read_block(images, [int(rows[shown.example])], preprocess, views=True, strict=False)
    for at, setting in enumerate(settings if len(example) else ()):
        pixels = runner.engine.shown(example, Cell(setting))
        if pixels is not None:
            shaken = pixels[0].permute(1, 2, 0).cpu().numpy()
            pictures[shaken_picture_name(at)] = thumbnail(shaken, like=example.fitted[0])
    return pictures


def _may_change(found: Votes) -> list[int]:
    """For a later comparison: an answer that changes is wrong in one run, and mostly unsure."""
    order = np.lexsort((found.confidence, found.clean == found.image_classes))
    return list(order[:_FOR_COMPARISONS].tolist())
