"""Accept or review new images."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import asdict

from shaken._arrays import Array
from shaken._data.images import Images
from shaken._data.open import describe_data
from shaken._engine.noise.settings import Noises
from shaken._engine.options import DataOptions, RunOptions
from shaken._engine.runner import running
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import ReviewOptions
from shaken._gate.decisions import Decision, Decisions, mean_of
from shaken._gate.gate import Gate, as_targets
from shaken._gate.passes.model_runner import ModelRunner
from shaken._gate.passes.open_model import open_model
from shaken._gate.policy.policy import Predictions
from shaken._gate.queue import QueuedImages, QueueFiles
from shaken._gate.records import BegunTriage, CheckedTriage, TriageIdentity, TriageSummary
from shaken._gate.stored import read_gate
from shaken._models.classifier import ModelOptions
from shaken._store.files import Location
from shaken._store.model import relative_path, whereabouts_of
from shaken._store.output import growing_table, require_replaceable, table_mark, work_beside
from shaken.stats.selective import aurc
from shaken.stats.votes import NO_CLASS


def triage(
    gate: Gate | Location,
    data: object,
    *,
    out: Location | None = None,
    model: object = None,
    report: Location | None = None,
    tasks: Location | None = None,
    explain: bool = False,
    spot_check: float | None = None,
    on_drift: str | None = None,
    noise: Noises | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Decisions:
    """Run a gate, or the folder of one, on `data`. Labels, if any, only serve to check it.

    Args:
        out: A CSV file. An interrupted run resumes. Earlier results in its place, or in that of
            the queue, are kept under their date.
        model: The gate's model, if it came from your own code or has moved.
        report: An HTML file in which a reviewer works through the queue.
        tasks: A JSON file with the same queue for Label Studio.
        explain: Add the column `reason`.
        spot_check: The share of the accepted images that join the queue, for `monitor`. By
            default a queue gets up to about 100 of them.
        on_drift: "review" accepts nothing where the images have drifted, and "warn" only warns.
        seed: Of the spot checks, and of the sample that `limit` takes.
    """
    run = RunOptions(batch_size, device, dtype, ray, strict, progress)
    on_drift = on_drift or (gate.on_drift if isinstance(gate, Gate) else "review")
    table, files = None if out is None else Path(out), QueueFiles.checked(report, tasks)
    options = ReviewOptions(on_drift, spot_check, str(seed), explain, queued=bool(files.paths))
    if table is not None:
        require_replaceable(table, table_mark(table, Decision._fields))
    gate, model_runner = _opened(gate, model, noise, model_options, run)
    record = gate._record
    images = DataOptions(
        labels, split, limit, seed, label_column, glob, needs_all_images=True
    ).open(data)
    targets = None if images.labels is None else as_targets(images.labels, record.model)
    begun = BegunTriage(identity=TriageIdentity(record.key, images.fingerprint()))

    # The saved work stays until the last file is written.
    with (
        work_beside(table or next(iter(files.paths), None), begun) as blocks,
        running(model_runner.engine, run, blocks, model_runner.one_size) as runner,
    ):
        runner.say(str(gate._preprocessing))
        predictions, unreadable = model_runner.predict_all(runner, images, for_review=True)
        name = describe_data(data)
        decisions = gate._decide(model_runner, images, name, predictions, unreadable, options)
        decisions = _with_source(decisions, images, data, table)
        rows = decisions._rows()
        with growing_table(table, list(map(str, next(rows)))) as add:
            add(rows)
        queue = QueuedImages(runner, images, gate._contents, predictions, decisions)
        pictures = queue.pictures(whole=options.queued)
        summary = _checked(decisions, predictions, targets)
        decisions = replace(decisions, _figures=summary, _pictures=pictures)
        files.write(queue, decisions, pictures)
    return decisions


def _with_source(
    decisions: Decisions, images: Images, data: object, table: Path | None
) -> Decisions:
    found, folder = whereabouts_of(data), Path() if table is None else table.parent
    source = "" if found is None else relative_path(found.path, folder)
    provenance = replace(decisions._provenance, source=source)
    return replace(decisions, _provenance=provenance, _images=images)


def _opened(
    gate: Gate | Location,
    model: object,
    noise: Noises | None,
    options: ModelOptions,
    run: RunOptions,
) -> tuple[Gate, ModelRunner]:
    stored = gate._contents if isinstance(gate, Gate) else read_gate(Path(gate))
    precision = stored.manifest.identity.precision
    if run.dtype not in ("auto", precision):
        raise ShakenError(f"The gate was certified in {precision}. Leave out --dtype.")
    if stored.manifest.record.cut is None:
        warn("The gate is not certified, so every image goes to review.")
    if not isinstance(gate, Gate) or model is not None or options:
        runner = open_model(stored, model, noise, options, run)
        return Gate(stored, runner, earlier=gate if isinstance(gate, Gate) else None), runner
    stays = run.device is None and run.batch_size is None
    return gate, gate._runner if stays else gate._runner.moved(run)


def _checked(
    decisions: Decisions, predictions: Predictions, targets: Array | None
) -> TriageSummary:
    """With the true figures, if there are labels."""
    read = predictions.passes > 0
    if targets is None or not read.any():
        return decisions._summary
    right, model_is_right = predictions.answers == targets, predictions.model_answers == targets
    in_sets = None
    if decisions.candidates is not None:
        pairs = zip(targets, predictions.candidates, strict=True)
        listed = np.array([label in (own or ()) for label, own in pairs])
        in_sets = mean_of(listed[read & (targets != NO_CLASS)])
    return CheckedTriage(
        **asdict(decisions._summary),
        accuracy=float(right[read].mean()),
        error=mean_of(~right[decisions.accepted]),
        aurc=aurc(predictions.log_odds[read], right[read]),
        baseline_aurc=aurc(predictions.model_log_odds[read], model_is_right[read]),
        sets_coverage=in_sets,
    )
