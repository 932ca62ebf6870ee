"""Accept or review new images."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec import Struct

from shaken._data.images import Images, Labels, Rows
from shaken._data.open import Data, DataOptions, describe_data
from shaken._data.predictions import holds_predictions, pictures_for
from shaken._data.score_tables import ScoreSource
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import ReviewOptions
from shaken._gate.decisions import Decision, Decisions
from shaken._gate.gate import Gate, LiveGate, live_gate
from shaken._gate.per_group import require_whole_groups, with_one_label_a_group
from shaken._gate.queue import QueuedImages, QueueFiles
from shaken._gate.stored import as_targets, with_more_classes
from shaken._gate.tables import TableRunner
from shaken._labels.groups import Group
from shaken._options import Dtype, OnDrift, documented
from shaken._store.files import Location
from shaken._store.manifest import Manifest
from shaken._store.model import relative_path, stored_path_of
from shaken._store.output import growing_table, require_replaceable, table_mark, work_beside

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._models.classifier import Model, ModelOptions


class _TriageIdentity(Struct, frozen=True):
    gate: str
    data: str


class _BegunTriage(Manifest[_TriageIdentity], frozen=True, kw_only=True, tag="triage"):
    pass


@documented
def triage(
    gate: Gate | Location,
    source: Data | ScoreSource | None = None,
    *,
    data: Data | None = None,
    out: Location | None = None,
    model: "Model | None" = None,
    report: Location | None = None,
    tasks: Location | None = None,
    explain: bool = False,
    spot_check: float | None = None,
    on_drift: OnDrift | None = None,
    group: Group | None = None,
    noise: "Noises | None" = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: Dtype = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: "Unpack[ModelOptions]",
) -> Decisions:
    """Run a gate on new images. Their labels, if any, only serve to check it.

    Args:
        gate: A gate, or the folder of one.
        source: The images, or a table of predictions if the gate was calibrated on one.
        data: With such a table, the pictures that its queue shows. Alone, it is the `source`.
        out: A CSV file. An interrupted run resumes. Earlier results in its place, or in that of
            the queue, are kept under their date.
        model: The gate's model, if it came from your own code or has moved.
        report: An HTML file in which a reviewer works through the queue.
        tasks: A JSON file with the same queue for Label Studio.
        explain: Add the column `reason`.
        spot_check: The share of the accepted images that join the queue, for `monitor`. By
            default a queue gets up to about 100 of them.
        on_drift: "review" accepts nothing where the images have drifted, and "warn" only warns.
        group: For a gate made with `per_group`: each image's group. By default as for `calibrate`.
        noise: The gate's noise, if it is one of your own.
        seed: Of the spot checks, and of the sample that `limit` takes.
    """
    run, live = RunOptions(batch_size, device, dtype, ray, strict, progress), live_gate(gate)
    stored, path = live.stored, None if out is None else Path(out)
    files = QueueFiles.checked(report, tasks)
    options = ReviewOptions(
        on_drift or live.on_drift, spot_check, str(seed), explain, bool(files.paths)
    )
    if path is not None:
        require_replaceable(path, table_mark(path, Decision._fields))
    if dtype not in ("auto", stored.identity.precision):
        raise ShakenError(
            f"The gate was certified in {stored.identity.precision}. Leave out --dtype."
        )
    if stored.threshold is None:
        warn("The gate is not certified, so every image goes to review.")
    live = live.with_model(model, noise, model_options, run)
    wanted = DataOptions(labels, split, limit, seed, label_column, glob, needs_all_images=True)
    if source is None:
        source, data = data, None
    if stored.per_group:
        require_whole_groups(limit)
    images, shown = _opened(live, source, data, wanted, group)
    groups = live.groups_of(images, group, [labels, source])
    if groups is not None:
        images = with_one_label_a_group(images, groups)
    if shown is None and files.tasks is not None:
        raise ShakenError("Tasks show the pictures. Name their folder with --data.")
    targets = None if images.labels is None else _targets(live, images, images.labels)
    begun = _BegunTriage(identity=_TriageIdentity(stored.record.key, images.fingerprint()))

    # The saved work stays until the last file is written.
    with work_beside(path or next(iter(files.paths), None), begun) as blocks:
        predictions, unreadable = live.runner.predict_for_review(images, run, blocks)
        table = live.decide(images, describe_data(source), predictions, unreadable, options, groups)
        found, folder = stored_path_of(source), Path() if path is None else path.parent
        hint = "" if found is None else relative_path(found.path, folder)
        table = replace(table, targets=targets, source=hint)
        if path is not None:
            rows = table.rows()
            with growing_table(path, list(map(str, next(rows)))) as add:
                add(rows)
        queue = QueuedImages(live, shown, table)
        pictures = queue.pictures(whole=options.queued)
        files.write(queue, pictures)
    return Decisions(table, pictures, images)


def _opened(
    gate: LiveGate, source: object, data: object, options: DataOptions, group: object
) -> tuple[Images, Images | None]:
    """What is decided, and the pictures of it if there are any."""
    if source is None:
        raise ShakenError("There is nothing to decide on. Name the images or the predictions.")
    if not isinstance(runner := gate.runner, TableRunner):
        if data is not None:
            raise ShakenError("This gate runs its model on the images. Leave out --data.")
        images = options.open(source)
        return images, images
    if not holds_predictions(source):
        raise ShakenError(
            "This gate was calibrated on saved predictions. Name a table of those, and their "
            "pictures with --data."
        )
    rows = runner.open(source, options.label_column if options.labels is None else None, group)
    of_rows = options if options.labels else replace(options, label_column=None)
    rows = replace(of_rows, split=None, glob=None).open(rows)
    if data is None:
        return rows, None
    pictures = DataOptions("none", options.split or "all", glob=options.glob).open(data)
    return rows, pictures_for(rows, pictures)


def _targets(gate: LiveGate, images: Images, labels: Labels) -> Rows:
    model = gate.stored.record.model
    if model.takes_confidences:
        model = with_more_classes(model, [*gate.runner.classes(images), *labels.names])
    return as_targets(labels, model)
