"""A model's scores for each picture, from one look or from many views."""

from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import asdict

from shaken._errors import ShakenError, require_count
from shaken._jobs.labelling.looking import Look
from shaken._jobs.labelling.scores import Scores
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.outputs import Reading
from shaken._noise.settings import NOISES, Setting
from shaken._stats import Array
from shaken._store.files import Location
from shaken._store.labelling import (
    BegunScores,
    ScoreOrigin,
    ScoresIdentity,
    ScoresNote,
    require_replaceable_note,
    write_note,
)
from shaken._store.output import AddRows, is_plain_file
from shaken._workspace.options import DataOptions, RunOptions
from shaken._workspace.workspace import Options, Workspace

_MOST_VIEWS = 1024
_MOST_SCORES = 2**25  # views × classes, which one picture needs at once
_DIGITS = 7  # all that fp32 holds


def predict(
    model: object,
    data: object,
    *,
    out: Location | None = None,
    views: int = 1,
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
) -> Scores:
    """One score for each image and class.

    One view is the model's own output for the whole picture, squashed to its input so that no
    object is cut off; `resize="crop"` gives the model's usual crop. More views are windows of
    several sizes, pooled so that a class counts where it holds. Such scores don't sum to 1.
    """
    require_count("--views", views, most=_MOST_VIEWS)
    sample = DataOptions(
        "none" if labels in (None, "folders") else labels, split, limit, seed, strict
    )
    options = Options(sample, RunOptions(batch_size, device, dtype, ray, progress), {})
    file = Path(out) if out is not None and is_plain_file(Path(out)) else None
    if file is not None:
        require_replaceable_note(file)

    with Workspace(_seeing_all(model, model_options), data, options, out) as work:
        _check_views(views, work.probed.reading)
        about_as_strong = [Setting(NOISES["views"], 0.2)] if views > 1 else []
        precision = work.choose_precision(about_as_strong).dtype
        origin = ScoreOrigin(**asdict(work.model_identity(sketches=False)), views=int(views))
        identity = ScoresIdentity(
            **asdict(origin), data=work.images.fingerprint(), seed=int(seed), precision=precision
        )
        work.announce(len(work.images) * views, about_as_strong)
        header = ["image", *work.probed.reading.names.ids]
        add = work.table(BegunScores(identity=identity), header)
        values = _look(work, views, add)
        note = _note(work, origin, precision)
        if file is not None:
            write_note(file, header, note)
    return Scores(list(work.images.ids), list(note.classes), values, note)


def _check_views(views: int, reading: Reading) -> None:
    if views > 1 and reading.kind == "class":
        raise ShakenError("Views are pooled by their scores, and this model returns only a class.")
    require_count(
        f"With {reading.count:,} classes, --views", views, most=_MOST_SCORES // reading.count
    )


def _seeing_all(model: object, options: ModelOptions) -> Classifier:
    """Squashed, unless the user says otherwise: a crop would cut objects off."""
    classifier = Classifier(model, **options)
    if classifier.loaded.states_resize or classifier.loaded.function is not None:
        return classifier
    return Classifier(classifier, resize="squash")


def _look(work: Workspace, views: int, add: AddRows) -> Array:
    values = np.full((len(work.images), work.probed.reading.count), np.nan, np.float32)
    for block in work.stream("Looking", Look(views)):
        if len(block.state["rows"]):
            values[block.state["rows"]] = block.state["scores"]
            work.drop(block.state, np.isnan(block.state["scores"].sum(1)))
        add([work.images.ids[row], *_cells(values[row])] for row in block.span)
    return values


def _cells(scores: Array) -> list[str]:
    if np.isnan(scores).any():
        return [""] * len(scores)
    return [f"{score:.{_DIGITS}g}" for score in scores.tolist()]


def _note(work: Workspace, origin: ScoreOrigin, precision: str) -> ScoresNote:
    classes = work.probed.reading.names
    return ScoresNote(
        model=work.probed.name,
        views=origin.views,
        dtype=precision,
        origin=origin,
        unreadable=work.name_unreadable(),
        classes=classes.ids,
        aliases=classes.aliases,
        fast_paths=work.engine.fast_paths([]),
    )
