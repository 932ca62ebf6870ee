"""A model's scores for each picture, from one look, many views or a search."""

import os
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import asdict, replace

from shaken._engine.task import Reducer
from shaken._errors import ShakenError, require_count
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.outputs import Reading
from shaken._multilabel.detections import Box, write_boxes
from shaken._multilabel.records import (
    BegunScores,
    ScoreOrigin,
    ScoresIdentity,
    ScoresNote,
    note_path,
    require_replaceable_note,
    write_note,
)
from shaken._multilabel.scores import Scores
from shaken._multilabel.windows.boxes import boxes_in
from shaken._multilabel.windows.fixed import Look
from shaken._multilabel.windows.search import MOST_WINDOWS, Sliding, WindowSearch, choose_search
from shaken._noise.settings import NOISES, Setting
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace
from shaken._stats import Array
from shaken._store.files import Location
from shaken._store.output import AddRows, is_plain_file, require_replaceable

_MOST_VIEWS = 1024
_MOST_SCORES = 2**25  # views × classes, which one picture needs at once
_DIGITS = 7  # all that fp32 holds


def predict(
    model: object,
    data: object,
    *,
    out: Location | None = None,
    views: int | str = 1,
    boxes: Location | None = None,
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

    Args:
        views: A number of fixed windows, or "auto" to search the picture as suits the model.
        boxes: A JSON file for the rough places of each picture's best classes, as COCO results.
    """
    views = _parse_views(views)
    sample = DataOptions(
        "none" if labels in (None, "folders") else labels, split, limit, seed, strict
    )
    options = Options(sample, RunOptions(batch_size, device, dtype, ray, progress), {})
    file = Path(out) if out is not None and is_plain_file(Path(out)) else None
    if file is not None:
        require_replaceable_note(file)
    locates = boxes is not None
    if boxes is not None:
        _check_boxes(Path(boxes), file, views)

    # Stored thresholds rest on the very pixels that the first sampler gives.
    with Workspace(_seeing_all(model, model_options), data, options, out, sampler=1) as work:
        _check_views(views, work.probed.reading)
        look = choose_search(work.probed) if isinstance(views, str) else Look(views, locates)
        about_as_strong = [Setting(NOISES["views"], 0.2)] if views != 1 else []
        precision = work.choose_precision(about_as_strong).dtype
        method = look.method if isinstance(look, WindowSearch) else None
        identity = asdict(work.model_identity(sketches=False))
        origin = ScoreOrigin(**identity, views=views, search=method)
        begun = ScoresIdentity(
            **asdict(origin), data=work.images.fingerprint(), seed=int(seed), precision=precision
        )
        work.engine.expect(0 if isinstance(look, Sliding) else len(work.images) * look.passes)
        work.announce(round(len(work.images) * look.passes), about_as_strong)
        header = ["image", *work.probed.reading.names.ids]
        add = work.table(BegunScores(identity=begun), header, of_scores=True)
        values, located = _look(work, look, add, locates)
        note = _note(work, look, origin, precision)
        if boxes is not None:
            write_boxes(Path(boxes), located)
        if file is not None:
            beside = None if boxes is None else os.path.relpath(boxes, file.parent)
            write_note(file, header, replace(note, boxes=beside))
    return Scores(list(work.images.ids), list(note.classes), values, note, located)


def _parse_views(views: int | str) -> int | str:
    if isinstance(views, str):
        if views.strip().lower() == "auto":
            return "auto"
        try:
            views = int(views)
        except ValueError:
            raise ShakenError(f"--views takes auto or a number, not {views!r}.") from None
    require_count("--views", views, most=_MOST_VIEWS)
    return int(views)


def _check_boxes(path: Path, table: Path | None, views: int | str) -> None:
    if views == 1:
        raise ShakenError("One look shows no places. Pass --views auto with --boxes.")
    taken = [] if table is None else [table.resolve(), note_path(table).resolve()]
    if path.suffix.lower() != ".json" or path.resolve() in taken:
        raise ShakenError(f"--boxes needs a .json file of its own, not {path}. Try boxes.json.")
    require_replaceable(path, None)


def _check_views(views: int | str, reading: Reading) -> None:
    if views != 1 and reading.kind == "class":
        raise ShakenError("Views are pooled by their scores, and this model returns only a class.")
    most = _MOST_SCORES // reading.count
    if isinstance(views, int):
        require_count(f"With {reading.count:,} classes, --views", views, most=most)
    elif most < MOST_WINDOWS:
        raise ShakenError(
            f"--views auto takes at most {_MOST_SCORES // MOST_WINDOWS:,} classes. Pass a number "
            "of views, or --class-map."
        )


def _seeing_all(model: object, options: ModelOptions) -> Classifier:
    """Squashed, unless the user says otherwise: a crop would cut objects off."""
    classifier = Classifier(model, **options)
    if classifier.loaded.states_resize or classifier.loaded.function is not None:
        return classifier
    return Classifier(classifier, resize="squash")


def _look(work: Workspace, look: Reducer, add: AddRows, locates: bool) -> tuple[Array, list[Box]]:
    classes, images, boxes = work.probed.reading.names.ids, list(work.images.ids), []
    values = np.full((len(images), len(classes)), np.nan, np.float32)
    for block in work.stream("Looking", look):
        if len(block.state["rows"]):
            values[block.state["rows"]] = block.state["scores"]
            readable = work.drop(block.state, np.isnan(block.state["scores"].sum(1)))
            if locates:
                boxes += boxes_in(readable, images, classes)
        add([images[row], *_cells(values[row])] for row in block.span)
    return values, boxes


def _cells(scores: Array) -> list[str]:
    if np.isnan(scores).any():
        return [""] * len(scores)
    return [f"{score:.{_DIGITS}g}" for score in scores.tolist()]


def _note(work: Workspace, look: Reducer, origin: ScoreOrigin, precision: str) -> ScoresNote:
    classes, paths = work.probed.reading.names, work.engine.fast_paths([])
    return ScoresNote(
        model=work.probed.name,
        views=origin.views,
        dtype=precision,
        origin=origin,
        unreadable=work.name_unreadable(),
        classes=classes.ids,
        aliases=classes.aliases,
        fast_paths=[*paths, look.path] if isinstance(look, WindowSearch) else paths,
    )
