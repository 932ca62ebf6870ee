"""Cuts on the scores of pictures with several classes: the paper's, and tuned ones. No torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._data.classes import Names
from shaken._data.decode import decode
from shaken._data.images import Rows, Unreadable
from shaken._data.open import open_images
from shaken._data.sketches import read_sketches
from shaken._data.thumbnails import thumbnail
from shaken._errors import ShakenError, require_choice, require_share, warn
from shaken._labels.groups import Grouping
from shaken._labels.guards import require_a_fair_sample
from shaken._labels.overlap import TrainingImages, label_table, trained_on_them
from shaken._multilabel.page.thresholds import thresholds_page
from shaken._multilabel.prevalence import Prevalence
from shaken._multilabel.records import (
    FIRST_SHOWN,
    Mistake,
    Mistakes,
    MosaicManifest,
    ThresholdsIdentity,
    ThresholdsManifest,
    ThresholdsRecord,
    scored_table,
)
from shaken._multilabel.rules import TRIVIAL_RULES
from shaken._multilabel.score_tables import ScoreStream
from shaken._multilabel.scores import open_scores
from shaken._multilabel.truth import GivenTruth, Truth
from shaken._multilabel.tuning import Goal, ThresholdSummary, summarise_thresholds, tune
from shaken._report.page import Page, ShownBox
from shaken._report.result import Stored
from shaken._store.contents import Contents, read_contents
from shaken._store.files import Location
from shaken._store.identity import Preprocessing
from shaken._store.manifest import MANIFEST, earlier_work, finished_kind, read_manifest
from shaken._store.tables import IMAGE_COLUMNS, image_key, open_table

_MISTAKES_A_RULE, _SIDE, _MOST_BOXES = 8, 384, 8
_BINS = np.linspace(0, 1, 51)
_FEWEST_UNSEEN = 30
_COARSE = 1000  # scores with no more digits than this can be equal by chance


def with_examples(
    record: ThresholdsRecord,
    stream: ScoreStream,
    folders: Sequence[Path],
    ids: Sequence[str],
    scores: Array,
    present: Array,
) -> tuple[ThresholdsRecord, dict[str, bytes]]:
    """The first pictures, and for each rule a sample of those that it gets wrong."""
    names, mistakes = np.array(record.classes, object), {}
    first = record.summary.named(record.shown_rule, scores[:FIRST_SHOWN])
    wanted = {image: set(names[mask]) for image, mask in zip(ids, first, strict=False)}
    for rule in record.summary.rules:
        if rule in TRIVIAL_RULES:
            continue
        named = record.summary.named(rule, scores)
        wrong = np.flatnonzero((named != present).any(1))
        examples = [
            Mistake(ids[row], names[present[row]].tolist(), names[named[row]].tolist())
            for row in wrong[:: len(wrong) // _MISTAKES_A_RULE or 1][:_MISTAKES_A_RULE]
        ]
        mistakes[rule] = Mistakes(len(wrong), examples)
        for each in examples:
            wanted.setdefault(each.image, set()).update(each.named)
    pictures, boxes = _pictures(folders, wanted, stream)
    return replace(record, shown_boxes=boxes, mistakes=mistakes), pictures


def _pictures(
    folders: Sequence[Path], wanted: Mapping[str, set[str]], stream: ScoreStream
) -> tuple[dict[str, bytes], dict[str, list[ShownBox]]]:
    """Those that can be found, and the boxes of these classes in them."""
    pictures, shown = {}, {}
    boxes = sorted((box for box in stream.boxes() if box.image in wanted), key=lambda b: -b.score)
    for image, names in wanted.items():
        if Path(image).is_absolute() or ".." in Path(image).parts:
            continue
        for file in [folder / image for folder in folders if (folder / image).is_file()][:1]:
            with suppress(Unreadable):
                picture = decode(file)
                pictures[image], size = thumbnail(picture, _SIDE), np.tile(picture.shape[1::-1], 2)
                shown[image] = [
                    ShownBox(box.category, tuple((box.bbox / size).clip(0, 1).round(4).tolist()))
                    for box in boxes
                    if box.image == image and box.category in names
                ][:_MOST_BOXES]
    return pictures, shown


class Thresholds(Stored[ThresholdsManifest]):
    """The result of `shaken.threshold`. Its table has a row for each labelled picture."""

    @property
    def _summary(self) -> ThresholdSummary:
        return self._contents.manifest.record.summary

    @property
    def certified(self) -> bool:
        """False if a guarantee was asked for and can't be given."""
        return self._summary.tuned.cuts is not None

    @property
    def _preprocessing(self) -> Preprocessing | None:
        origin = self._contents.manifest.record.origin
        return None if origin is None else origin.preprocessing

    def _page(self) -> Page:
        stored = self._contents
        return thresholds_page(stored.manifest.record, stored.table, stored.pictures)


def open_thresholds(given: Thresholds | Location) -> Thresholds:
    if isinstance(given, Thresholds):
        return given
    return Thresholds(read_contents(Path(given), ThresholdsManifest))


def threshold(
    scores: object,
    truth: object,
    *,
    out: Location | None = None,
    min_recall: float | None = None,
    min_precision: float | None = None,
    confidence: float = 0.95,
    cut: str = "auto",
    group: object = None,
    classes: Names | None = None,
    images: Location | None = None,
) -> Thresholds:
    """Methods 1 and 2 of "Knee or ROC", and the cut with the best F1.

    Args:
        scores: A CSV, Parquet or .npy file, a detector's COCO results, what `predict` returned, an
            array or a data frame.
        truth: A table `image,labels` or one-hot, a YOLO or Pascal VOC folder, COCO JSON, a mapping
            or a 0/1 array. It may cover a sample of `scores`.
        min_recall: The tuned cut's mean recall a picture is at least this, with `confidence`.
        min_precision: The same for precision, over the pictures that get a label.
        cut: "shared", "per-class", or "auto", which cross-validates the two.
        group: As for `calibrate`. Each group counts as one picture in the guarantee.
        classes: Names for the columns of an array.
        images: The pictures' folder, for the report and to find bursts. By default that of `truth`.
    """
    goal = _goal(min_recall, min_precision, confidence)
    require_choice("--cut", cut, ("auto", "shared", "per-class"))
    if out is not None:
        earlier_work(Path(out), ThresholdsManifest)
    given = GivenTruth(truth)
    with open_scores(scores, classes, given) as stream:
        ids, rows, values, present, unnamed, others = _joined(stream, Truth(given, stream))
    names, folders = stream.classes.ids, [*([Path(images)] if images else []), *given.folders]

    independent = np.ones(len(ids), bool)
    if goal is not None:
        independent = independent_pictures(ids, rows, values, folders, Grouping.of(group, [truth]))
        require_a_fair_sample(values[independent].max(1), others, ", or score only those pictures")
    if not independent.all():
        warn(
            f"Only {independent.sum():,} of the {len(ids):,} pictures count as evidence for the "
            "guarantee: the others are copies, share a group, or are mosaics that reuse a source "
            "image. Label other pictures, or pass --group none if these are independent."
        )
    tuned = tune(values, present, names, cut, goal, independent)
    summary = replace(summarise_thresholds(values, present, tuned), unnamed_classes=unnamed)
    if summary.roc.no_cut:
        warn(f"The rule roc (Method 1) gives no cut: {summary.roc.no_cut}.")
    record = _record(summary, stream, values, present)
    record, pictures = with_examples(record, stream, folders, ids, values, present)
    identity = ThresholdsIdentity(
        sha256(values.tobytes() + repr(names).encode()).hexdigest()[:32],
        sha256(present.tobytes()).hexdigest()[:32],
        (min_recall, min_precision, confidence, cut),
    )
    contents = Contents(
        ThresholdsManifest(identity=identity, record=record),
        scored_table(record, ids, values, present),
        pictures,
    )
    return Thresholds(contents) if out is None else Thresholds(contents).save(out)


def _goal(min_recall: float | None, min_precision: float | None, confidence: float) -> Goal | None:
    require_share("--min-recall", min_recall)
    require_share("--min-precision", min_precision)
    require_share("--confidence", confidence)
    if min_recall is not None and min_precision is not None:
        raise ShakenError("Give --min-recall or --min-precision, not both.")
    if min_recall is not None:
        return Goal("recall", min_recall, confidence)
    return None if min_precision is None else Goal("precision", min_precision, confidence)


def _joined(
    stream: ScoreStream, truth: Truth
) -> tuple[list[str], Array, Array, Array, dict[str, int], Array]:
    """The labelled pictures in the order of their names, so that no row order matters.

    Last come the top scores of the other pictures.
    """
    others, trained = [], set(stream.trained)
    ids, places, values, present, example, start = [], [], [], [], "", 0
    for images, chunk in stream.chunks:
        rows, masks, counted = truth.join(images)
        ids += [images[row] for row in rows]
        others.append(np.delete(chunk, rows, 0).max(1))
        values.append(chunk[rows] * counted)  # at 0 and absent, it is neither a hit nor a miss
        present.append(masks)
        places += [start + row for row in rows]
        example, start = images[0], start + len(images)
    unnamed = truth.finish(example)
    scores, masks = np.concatenate(values), np.concatenate(present)
    order = [at for at in np.argsort(ids).tolist() if not np.isnan(scores[at, 0])]
    if len(set(ids)) < len(ids):
        raise ShakenError(f"{stream.name} has two rows for one image. Keep one.")
    if len(order) < len(ids):
        warn(f"{len(ids) - len(order)} labelled images have empty or NaN scores and are left out.")
    if seen := sum(ids[at] in trained for at in order):
        if len(order) - seen < _FEWEST_UNSEEN:
            raise trained_on_them(seen, len(order))
        warn(f"The model was trained on {seen:,} of the labelled pictures, which are left out.")
        order = [at for at in order if ids[at] not in trained]
    for side, mask in (("present", masks[order]), ("absent", ~masks[order])):
        if mask.sum() < 2 or len(order) < 2:
            raise ShakenError(
                f"In {truth.name}, {mask.sum()} classes are {side} in {len(order)} pictures. A cut "
                "needs several positives and negatives: label more pictures."
            )
    tops = np.concatenate(others)
    labelled = [ids[at] for at in order], np.array(places)[order], scores[order], masks[order]
    return *labelled, unnamed, tops[~np.isnan(tops)]


def _record(
    summary: ThresholdSummary, stream: ScoreStream, values: Array, present: Array
) -> ThresholdsRecord:
    return ThresholdsRecord(
        summary=summary,
        classes=stream.classes.ids,
        origin=stream.origin,
        prevalence=Prevalence.fit(values, present),
        histograms=[
            np.histogram(values[side], _BINS, density=True)[0].tolist()
            for side in (present, ~present)
        ],
        sorted_scores=np.sort(values[:6], 1).tolist(),
        shown_rule="knee" if summary.tuned.cuts is None else "tuned",
        categories=dict(stream.categories),
    )


def independent_pictures(
    ids: Sequence[str], rows: Rows, scores: Array, folders: Sequence[Path], grouping: Grouping
) -> Array:
    """A mask of pictures of which none shares a group or a source image with another.

    Copies show in their scores. Bursts are found if one of `folders` holds the pictures, and
    sources if it holds our mosaics. `rows` are their places in the table of scores.
    """
    groups = _groups(ids, rows, folders, grouping)
    sources: dict[str, set[str]] = {}
    for folder in folders:
        sources = sources or _sources(folder)
    telling = (np.abs(scores * _COARSE - np.round(scores * _COARSE)) > 1e-3).any(1)
    independent = np.zeros(len(ids), bool)
    seen: set[object] = set()
    for row, image in enumerate(ids):
        parts: set[object] = {groups[row], *sources.get(image, ())}
        if telling[row]:
            parts.add(scores[row].tobytes())
        if seen.isdisjoint(parts):
            independent[row] = True
            seen |= parts
    return independent


def _groups(ids: Sequence[str], rows: Rows, folders: Sequence[Path], grouping: Grouping) -> Array:
    if grouping.is_named:
        return grouping.named(ids, rows, np.array(0))
    for folder in folders:
        if all((folder / name).is_file() for name in ids):
            images = open_images([folder / name for name in ids], labels="none")
            return label_table(
                images, read_sketches(images, False), grouping, TrainingImages()
            ).group
    return np.arange(len(ids))


def _sources(folder: Path) -> dict[str, set[str]]:
    if not (folder / MANIFEST).is_file() or not (folder / "objects.csv").is_file():
        return {}
    if finished_kind(folder) != MosaicManifest.kind():
        return {}
    copies, sources = read_manifest(folder, MosaicManifest).copies, dict[str, set[str]]()
    with open_table(folder / "objects.csv") as table:
        image, source = table.require(IMAGE_COLUMNS), table.require(["source"])
        for _, row in table.rows:
            first = copies.get(row[source], row[source])
            sources.setdefault(image_key(row[image]), set()).add(first)
    return sources
