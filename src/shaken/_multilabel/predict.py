"""A model's scores for each picture, from one view, many views or a search."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, Unpack

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from shaken._arrays import Array
from shaken._data.images import Images, name_unreadable
from shaken._data.open import Data, DataOptions
from shaken._data.score_tables import ScoreOrigin, ScoresNote, note_path
from shaken._engine.choices import choose_precision
from shaken._engine.job import model_identity, output_table, probe_on
from shaken._engine.noise.settings import NOISES, Setting
from shaken._engine.options import RunOptions
from shaken._engine.runner import Runner, running, start_engine
from shaken._engine.sliding import Slide, find_slide
from shaken._errors import ShakenError, require_count
from shaken._labels.groups import Grouping
from shaken._labels.overlap import has_training_images, seen_in_training
from shaken._models.classifier import Classifier, Model, ModelOptions, loaded_of
from shaken._models.loaded import Loaded
from shaken._models.probe import Probed
from shaken._multilabel.detections import Box
from shaken._multilabel.scores import Scores
from shaken._multilabel.search import MOST_WINDOWS, FixedViews, LocatedScores, WindowSearch
from shaken._options import Dtype, documented
from shaken._store.files import Location, staged, sync
from shaken._store.manifest import Manifest, document_bytes, read_document
from shaken._store.output import (
    AddRows,
    is_plain_file,
    replacing_own,
    require_replaceable,
    set_aside,
    table_mark,
)
from shaken._store.run_records import FastPath

Views = int | Literal["auto"]

_MOST_VIEWS = 1024
_MOST_SCORES = 2**25  # views × classes, which one picture needs at once
_DIGITS = 7  # all that fp32 holds
_LEAST_BOXED_SCORE = 0.001


class ScoresIdentity(ScoreOrigin, frozen=True, kw_only=True):
    data: str
    seed: int
    precision: str


class BegunScores(Manifest[ScoresIdentity], frozen=True, kw_only=True, tag="scores"):
    pass


@documented
def predict(
    model: Model,
    data: Data,
    *,
    out: Location | None = None,
    views: Views = 1,
    boxes: Location | None = None,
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
    **model_options: Unpack[ModelOptions],
) -> Scores:
    """One score for each image and class.

    One view is the model's own output for the whole picture, squashed to its input so that no
    object is cut off; `resize="crop"` gives the model's usual crop. More views are windows of
    several sizes, pooled so that a class counts where it holds. Such scores don't sum to 1.

    Args:
        model: A MODEL string, a `Classifier`, or anything that one takes.
        data: The images, in any form that `audit` takes. They need no labels.
        out: A CSV or Parquet file, or "-" for standard output.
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
        require_replaceable(earlier := note_path(file), b'"kind": "scores"')
        if earlier.is_file() and earlier.stat().st_size:
            read_document(earlier, ScoresNote)  # an edited one fails its checksum
    if boxes is not None:
        _check_boxes(Path(boxes), file, views)

    loaded, images = _seeing_all(model, model_options), sample.open(data)
    # Stored thresholds rest on the very pixels that the first sampler gives.
    probed = probe_on(loaded, images, sampler=1, progress=progress)
    look, search_paths = _reducer(probed, views, boxes is not None)
    about_as_strong = [Setting(NOISES["views"], 0.2)] if views != 1 else []
    exact = start_engine(probed, seed, run)
    engine, precision = choose_precision(exact, images, about_as_strong, dtype)
    method = look.method if isinstance(look, WindowSearch) else None
    identity = asdict(model_identity(probed, images, sketches=False))
    origin = ScoreOrigin(**identity, views=views, search=method)
    begun = ScoresIdentity(
        **asdict(origin), data=images.fingerprint(), seed=int(seed), precision=precision.dtype
    )
    engine.expect(0 if method == "sliding" else len(images) * look.passes)
    classes = probed.reading.names
    header = ["image", *classes.ids]

    with (
        output_table(out, BegunScores(identity=begun), header, of_scores=True) as (add, blocks),
        running(engine, run, blocks) as runner,
    ):
        runner.announce(images, round(len(images) * look.passes), about_as_strong)
        values, located, unreadable = _look(runner, images, look, add, boxes is not None)
        note = ScoresNote(
            model=probed.name,
            views=views,
            dtype=engine.blueprint.dtype,
            origin=origin,
            unreadable=name_unreadable(images, unreadable),
            classes=classes.ids,
            aliases=classes.aliases,
            fast_paths=[*engine.fast_paths([]), *search_paths],
        )
        if has_training_images(images, found := Grouping.of(None, []), loaded.trained_on):
            seen = seen_in_training(images, found, loaded.trained_on)
            note = replace(note, trained=tuple(images.take(np.flatnonzero(seen)).ids))
        if boxes is not None:
            with replacing_own(Path(boxes), None) as scratch:
                scratch.write_bytes(msgspec.json.encode(located))
        if file is not None:
            beside = None if boxes is None else os.path.relpath(boxes, file.parent)
            _write_note(file, header, replace(note, boxes=beside))
    return Scores(list(images.ids), list(note.classes), values, note, located)


def _parse_views(views: int | str) -> Views:
    if isinstance(views, str):
        if views.strip().lower() == "auto":
            return "auto"
        try:
            views = int(views)
        except ValueError:
            raise ShakenError(f"--views takes auto or a number, not {views!r}.") from None
    require_count("--views", views, most=_MOST_VIEWS)
    return int(views)


def _check_boxes(path: Path, table: Path | None, views: Views) -> None:
    if views == 1:
        raise ShakenError("One view shows no places. Pass --views auto with --boxes.")
    taken = [] if table is None else [table.resolve(), note_path(table).resolve()]
    if path.suffix.lower() != ".json" or path.resolve() in taken:
        raise ShakenError(f"--boxes needs a .json file of its own, not {path}. Try boxes.json.")
    require_replaceable(path, None)


def _reducer(
    probed: Probed, views: Views, locates: bool
) -> tuple[FixedViews | WindowSearch, list[FastPath]]:
    classes = probed.reading.count
    if views != 1 and probed.reading.kind == "class":
        raise ShakenError("Views are pooled by their scores, and this model returns only a class.")
    if views != "auto":
        require_count(f"With {classes:,} classes, --views", views, most=_MOST_SCORES // classes)
        return FixedViews(views, locates), []
    if classes > (most := _MOST_SCORES // MOST_WINDOWS):
        raise ShakenError(
            f"--views auto takes at most {most:,} classes. Pass a number of views, or --class-map."
        )
    found = find_slide(probed)
    slide, why_not = (found, None) if isinstance(found, Slide) else (None, found)
    path = FastPath("windows on the feature map", slide is not None, why_not)
    return WindowSearch(slide, probed.is_slow), [path]


def _seeing_all(model: Model, options: ModelOptions) -> Loaded:
    """Squashed, unless the user says otherwise: a crop would cut objects off."""
    classifier = Classifier(model, **options)
    loaded = loaded_of(classifier)
    if loaded.states_resize or loaded.function is not None:
        return loaded
    return loaded_of(classifier, {"resize": "squash"})


def _look(
    runner: Runner, images: Images, look: FixedViews | WindowSearch, add: AddRows, locates: bool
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
                boxes += _boxes(block.found, [ids[row] for row in block.rows], classes)
        unreadable |= block.unreadable
        add([ids[row], *_cells(values[row])] for row in block.span)
    return values, boxes, unreadable


def _cells(scores: Array) -> list[str]:
    if np.isnan(scores).any():
        return [""] * len(scores)
    return [f"{score:.{_DIGITS}g}" for score in scores.tolist()]


def _boxes(found: LocatedScores, images: list[str], classes: Sequence[str]) -> Iterator[Box]:
    assert found.best is not None and found.corners is not None
    for at, image in enumerate(images):
        for best, corners in zip(found.best[at], found.corners[at].tolist(), strict=True):
            left, top, right, bottom = (round(each, 2) for each in corners)
            place = left, top, round(right - left, 2), round(bottom - top, 2)
            if (score := float(found.scores[at, best])) >= _LEAST_BOXED_SCORE:
                yield Box(image, classes[best], place, float(f"{score:.{_DIGITS}g}"))


def _write_note(table: Path, header: Sequence[str], note: ScoresNote) -> None:
    """While the new table is whole but still staged."""
    with staged(note_path(table)) as scratch:
        scratch.write_bytes(document_bytes(note))
        sync(scratch)
        # An older table must not stand beside the new model's description, even for a moment.
        require_replaceable(table, table_mark(table, header))
        earlier = note_path(table)
        if not earlier.exists() or earlier.read_bytes() != scratch.read_bytes():
            set_aside(table)
        scratch.replace(note_path(table))
