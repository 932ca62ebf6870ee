"""A model's scores for each picture, from one look, many views or a search."""

import os
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import asdict, replace

from shaken._arrays import Array
from shaken._data.images import Images, name_unreadable
from shaken._engine.choices import choose_precision
from shaken._engine.engine import Engine
from shaken._engine.inputs import model_identity, probe_on
from shaken._engine.noise.settings import NOISES, Setting
from shaken._engine.options import DataOptions, RunOptions
from shaken._engine.output import output_table
from shaken._engine.runner import Runner, running, start_engine
from shaken._errors import ShakenError, require_count
from shaken._labels.groups import Grouping
from shaken._labels.overlap import has_training_images, seen_in_training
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
from shaken._multilabel.windows.pooling import ScoreReducer
from shaken._multilabel.windows.search import (
    MOST_WINDOWS,
    Look,
    Sliding,
    WindowSearch,
    choose_search,
)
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
        "none" if labels in (None, "folders") else labels, split, limit, seed, label_column, glob
    )
    run = RunOptions(batch_size, device, dtype, ray, strict, progress)
    file = Path(out) if out is not None and is_plain_file(Path(out)) else None
    if file is not None:
        require_replaceable_note(file)
    locates = boxes is not None
    if boxes is not None:
        _check_boxes(Path(boxes), file, views)

    loaded, images = _seeing_all(model, model_options)._as_loaded, sample.open(data)
    # Stored thresholds rest on the very pixels that the first sampler gives.
    probed = probe_on(loaded, images, sampler=1, progress=progress)
    _check_views(views, probed.reading)
    look = choose_search(probed) if isinstance(views, str) else Look(views, locates)
    about_as_strong = [Setting(NOISES["views"], 0.2)] if views != 1 else []
    exact = start_engine(probed, seed, run)
    engine, precision = choose_precision(exact, images, about_as_strong, dtype)
    method = look.method if isinstance(look, WindowSearch) else None
    identity = asdict(model_identity(probed, images, sketches=False))
    origin = ScoreOrigin(**identity, views=views, search=method)
    begun = ScoresIdentity(
        **asdict(origin), data=images.fingerprint(), seed=int(seed), precision=precision.dtype
    )
    engine.expect(0 if isinstance(look, Sliding) else len(images) * look.passes)
    header = ["image", *probed.reading.names.ids]

    with (
        output_table(out, BegunScores(identity=begun), header, of_scores=True) as (add, blocks),
        running(engine, run, blocks) as runner,
    ):
        runner.announce(images, round(len(images) * look.passes), about_as_strong)
        values, located, unreadable = _look(runner, images, look, add, locates)
        note = _note(engine, look, origin, name_unreadable(images, unreadable))
        if has_training_images(images, found := Grouping.of(None, []), loaded.trained_on):
            seen = seen_in_training(images, found, loaded.trained_on)
            note = replace(note, trained=images.take(np.flatnonzero(seen)).ids)
        if boxes is not None:
            write_boxes(Path(boxes), located)
        if file is not None:
            beside = None if boxes is None else os.path.relpath(boxes, file.parent)
            write_note(file, header, replace(note, boxes=beside))
    return Scores(list(images.ids), list(note.classes), values, note, located)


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
    if classifier._as_loaded.states_resize or classifier._as_loaded.function is not None:
        return classifier
    return Classifier(classifier, resize="squash")


def _look(
    runner: Runner, images: Images, look: ScoreReducer, add: AddRows, locates: bool
) -> tuple[Array, list[Box], dict[int, str]]:
    """The scores, the boxes, and why the other images are unreadable."""
    classes, ids = runner.engine.probed.reading.names.ids, list(images.ids)
    values = np.full((len(ids), len(classes)), np.nan, np.float32)
    boxes, unreadable = list[Box](), dict[int, str]()
    for block in runner.stream("Looking", images, look):
        if len(block):
            values[block.rows] = block.found.scores
            block = block.without_invalid(np.isnan(block.found.scores.sum(1)))
            if locates:
                boxes += block.found.boxes([ids[row] for row in block.rows], classes)
        unreadable |= block.unreadable
        add([ids[row], *_cells(values[row])] for row in block.span)
    return values, boxes, unreadable


def _cells(scores: Array) -> list[str]:
    if np.isnan(scores).any():
        return [""] * len(scores)
    return [f"{score:.{_DIGITS}g}" for score in scores.tolist()]


def _note(
    engine: Engine, look: ScoreReducer, origin: ScoreOrigin, unreadable: dict[str, str]
) -> ScoresNote:
    classes, paths = engine.probed.reading.names, engine.fast_paths([])
    return ScoresNote(
        model=engine.probed.name,
        views=origin.views,
        dtype=engine.blueprint.dtype,
        origin=origin,
        unreadable=unreadable,
        classes=classes.ids,
        aliases=classes.aliases,
        fast_paths=[*paths, look.path] if isinstance(look, WindowSearch) else paths,
    )
