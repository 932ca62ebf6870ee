"""Shake a model, and count its votes."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from shaken._audit.counting import Counted, count_votes
from shaken._audit.criteria import (
    against_baseline,
    needs_labels,
    parse_criteria,
    require_measurable,
)
from shaken._audit.pairing import shared_out
from shaken._audit.records import AuditedSetting, AuditManifest, AuditRecord
from shaken._audit.report import cautions, choose_shown, extremes, shaken_picture_name
from shaken._audit.request import (
    Request,
    require_a_shared_setting,
    require_its_images,
    require_pairing,
    sample_like,
    unseen_images,
)
from shaken._audit.result import Audit, open_audit, refuse_to_shrink, run_of, write_audit
from shaken._audit.run import Run, votes_table
from shaken._data.images import Images, name_unreadable
from shaken._data.open import Data, DataOptions, describe_data
from shaken._data.sketches import source_hashes, thumbnail
from shaken._engine.blocks import read_block
from shaken._engine.engine import Cell, Engine
from shaken._engine.job import (
    Inputs,
    OutputFolder,
    open_inputs,
    output_folder,
    sampler_for,
    warn_if_at_chance,
)
from shaken._engine.noise.draw import share_shaken
from shaken._engine.noise.keys import SAMPLER
from shaken._engine.noise.settings import Noises, Setting
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, running, start_engine
from shaken._errors import Numbers, ShakenError, warn
from shaken._labels.groups import FOUND, Grouping
from shaken._labels.table import copied_labels, count_copied, require_peoples_labels
from shaken._models.classifier import Classifier, Model, ModelOptions, loaded_of
from shaken._options import Dtype, documented
from shaken._store.contents import Contents
from shaken._store.files import Location
from shaken.stats.votes import INVALID

_FOR_COMPARISONS = 150  # pictures


@documented
def audit(
    model: Model,
    data: Data,
    *,
    out: Location | None = None,
    noise: Noises | None = None,
    sigma: Numbers | None = None,
    draws: int | None = None,
    layers: str | None = None,
    like: Audit | Location | None = None,
    baseline: Audit | Location | None = None,
    fail_if: str | Sequence[str] | None = None,
    within: float | None = None,
    group: Location | ArrayLike | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: Dtype = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Audit:
    """Run `model` on `data` `draws` times (10) under each noise and σ, and measure its votes.

    PI = α − α_σ is the accuracy lost. PSI(λ) = α_σ − λ·corr(a, H) also rewards a model whose vote
    entropy H shows which images it gets wrong.

    Args:
        model: A module or function, a `Classifier`, a model's folder or file, or a name such as
            "timm:resnet18".
        data: Images, with or without labels: a path, arrays, a data set or a stream.
        out: A folder for the result. Work saved there is resumed, or extended by more σ or draws.
        noise: Names, as "pixels", "blur:1,2" or "camera" for all corruptions, or your own objects.
            By default weights-relative and pixels.
        sigma: For each noise that names none. By default five values, found on a sample.
        draws: How often each random noise is drawn.
        layers: "head", "backbone", "each" or "glob:PATTERN", for noise on weights.
        like: Another audit, whose settings, sample and precision fill in what is not given here.
        baseline: As `like`, and the result is compared with it.
        fail_if: Criteria such as "accuracy_drop>0.02". `failures` is empty only if they all pass.
        within: Take seeded images only until every accuracy is known this well.
    """
    if like is not None and baseline is not None:
        raise ShakenError("--baseline repeats its own settings. Leave out --like.")
    old = None if baseline is None else run_of(open_audit(baseline))
    repeated = old if like is None else run_of(open_audit(like))
    request = Request(noise, sigma, draws, layers, within, repeated)
    options = RunOptions(batch_size, device, dtype, ray, strict, progress)
    sample = DataOptions(labels, split, limit, seed or 0, label_column, glob)
    sampler, their_group, least = SAMPLER, FOUND, 0
    if repeated is not None:
        sample = sample_like(repeated.record, data, sample, seed)
        sampler = repeated.manifest.identity.sampler
        their_group, least = repeated.record.group, repeated.record.taken or 0
    sampler = sampler_for(out, AuditManifest, sampler)

    given, classifier = sample.open(data), Classifier(model, **model_options)
    require_peoples_labels(given, ", or pass --labels none")
    grouping = Grouping.of(group, [labels, data, given.pictures], their_group)
    trained_on = loaded_of(classifier).trained_on
    images, overlap = unseen_images(data, sample, given, grouping, trained_on, bool(fail_if))
    is_labelled = images.labels is not None and (old is None or old.labels is not None)
    if old is not None:
        require_pairing(old, images, request.draws)
    criteria = parse_criteria(fail_if, is_labelled, paired=old is not None)
    if old is not None and criteria:
        require_its_images(old, data, sample, given)
    inputs = open_inputs(classifier, images, {}, sampler, progress).without_classless()
    identity = inputs.identity(sample.seed)
    if stops_early := bool(within or least):  # its work lies in another order
        identity = replace(identity, data=f"{identity.data} in stages")

    with output_folder(out, AuditManifest, identity) as folder:
        earlier = None if folder.earlier is None else folder.earlier.record
        if stops_early and earlier is not None:
            least = max(least, earlier.taken or 0)
        exact = start_engine(inputs.probed, sample.seed, options)
        settings, grids, engine, precision = request.plan(exact, inputs.images, earlier, options)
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
            ladders=grids,
            precision=precision,
            classes=list(inputs.classes.ids),
            criteria=criteria,
            settings=[_described(engine, setting) for setting in settings],
            fast_paths=engine.fast_paths(settings),
            within=within,
            skipped=given.skipped,
            training_images=overlap,
        )
        require_measurable(record)
        if old is not None and (noise is not None or sigma is not None):
            require_a_shared_setting(old, record)
        if folder.earlier is not None and folder.earlier.finished:
            refuse_to_shrink(folder.earlier.record, record, folder.path)
        folder.begin(begun := AuditManifest(identity=identity, record=record))
        with running(engine, options, folder.blocks) as runner:
            counted = count_votes(runner, inputs, settings, request.draws, grouping, within, least)
        run = _finished(begun, folder, exact, inputs, settings, counted)
        if old is not None:
            run = against_baseline(old, run)
        for caution in cautions(run):
            warn(caution)
        pictures = _pictures(runner, inputs.images.take(counted.reduced.rows), run, settings)
        result = Audit(Contents(run.manifest, votes_table(run), pictures), run)
        write_audit(result, folder.path)
    return result


def _described(engine: Engine, setting: Setting) -> AuditedSetting:
    parameters = setting.reach.parameters
    return AuditedSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        layers=setting.reach.layers,
        key=setting.key,
        response=engine.response(setting),
        random=setting.noise.is_random,
        meaning=setting.meaning,
        weights_shaken=share_shaken(engine.probed, parameters) if parameters else None,
    )


def _finished(
    begun: AuditManifest,
    folder: OutputFolder[AuditManifest],
    engine: Engine,
    inputs: Inputs,
    settings: Sequence[Setting],
    counted: Counted,
) -> Run:
    """An image on which the model gives NaN stays, and counts against the model."""
    reduced, found = counted.reduced, counted.reduced.found
    if (found.clean == INVALID).all():
        raise ShakenError(
            "The model gives NaN or infinity on every clean image. Pass --dtype fp32."
        )
    read, copied = inputs.take(reduced.rows), 0
    warn_if_at_chance(read, found.clean)
    if read.targets is not None:
        agrees = found.clean == read.targets
        copied = count_copied(agrees, found.leads, counted.groups, reduced.hashes)
    if copied and needs_labels(begun.record.criteria):
        raise copied_labels(copied, "", "Use labels that people gave.")
    unreadable = name_unreadable(inputs.images, reduced.unreadable)
    record = replace(begun.record, unreadable=unreadable, taken=counted.taken, copied_labels=copied)
    return Run(
        AuditManifest(identity=folder.with_pixels(begun.identity, counted.hashes), record=record),
        list(read.images.ids),
        read.targets,
        found.clean,
        found.confidence,
        found.votes,
        found.certainty,
        np.stack([reduced.hashes, source_hashes(read.images)], 1),
        counted.groups,
        [setting.noise for setting in settings],
    )


def _pictures(
    runner: Runner, images: Images, run: Run, settings: Sequence[Setting]
) -> dict[str, bytes]:
    """Those that its report shows, and those that a later comparison is likely to."""
    shown, every = choose_shown(run), np.ones(len(run.ids), bool)
    rows = [shown.example, *(row for at in shown.settings for row in extremes(run, at, every))]
    if run.record.baseline is not None:
        changed = {each.image for each in run.record.baseline.changes.examples}
        rows += [row for row, image in enumerate(run.ids) if image in changed]
    # An answer that changes is wrong in one of the two runs, and mostly unsure.
    wrong = run.clean != run.image_classes
    unsure_first = np.lexsort((run.confidence, ~wrong))
    likely = shared_out(unsure_first, run.image_classes, run.class_sums(wrong))
    pictures = runner.thumbnails(images, [*rows, *likely[:_FOR_COMPARISONS].tolist()])

    preprocess = runner.engine.probed.preprocess
    example = read_block(images, [shown.example], preprocess, views=True, strict=False)
    for at, setting in enumerate(settings if len(example) else ()):
        pixels = runner.engine.shown(example, Cell(setting))
        if pixels is not None:
            shaken = pixels[0].permute(1, 2, 0).cpu().numpy()
            pictures[shaken_picture_name(at)] = thumbnail(shaken, like=example.fitted[0])
    return pictures
