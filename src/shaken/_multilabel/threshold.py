"""Thresholds on the scores of pictures with several classes: the paper's, and tuned ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import ArrayLike

from shaken._arrays import Array
from shaken._data.classes import Names
from shaken._data.decode import decode
from shaken._data.images import Rows, Unreadable
from shaken._data.open import open_images
from shaken._data.score_tables import ScoreSource
from shaken._data.sketches import read_sketches, thumbnail
from shaken._errors import ShakenError, require_choice, require_share, warn
from shaken._labels.groups import Grouping, linked
from shaken._labels.overlap import TrainingImages, label_table, trained_on_them
from shaken._labels.table import require_a_fair_sample
from shaken._multilabel.detections import Box
from shaken._multilabel.mosaic import sources_of_mosaics
from shaken._multilabel.records import (
    Expected,
    Mistake,
    Mistakes,
    ThresholdsIdentity,
    ThresholdsManifest,
    ThresholdsRecord,
    ThresholdSummary,
)
from shaken._multilabel.report import FIRST_SHOWN, about_roc, thresholds_page
from shaken._multilabel.rules import TRIVIAL_RULES, Prevalence, Rules
from shaken._multilabel.scores import JoinedTruth, Scores, ScoreStream, open_scores
from shaken._multilabel.truth import Truth, TruthSource, read_truth
from shaken._multilabel.tuning import Goal, expected_if_certified, summarise, tune, tune_for_f1
from shaken._options import documented
from shaken._report.page import Page, ShownBox
from shaken._report.result import Stored
from shaken._store.contents import Contents, read_contents
from shaken._store.files import Location
from shaken._store.identity import Preprocessing
from shaken._store.manifest import earlier_work

ThresholdKind = Literal["auto", "shared", "per-class"]

_MISTAKES_A_RULE, _SIDE, _MOST_BOXES = 8, 384, 8
_BINS = np.linspace(0, 1, 51)
_FEWEST_UNSEEN = 30
_COARSE = 1000  # scores with no more digits than this can be equal by chance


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


@documented
def threshold(
    scores: Scores | ScoreSource,
    truth: TruthSource,
    *,
    out: Location | None = None,
    min_recall: float | None = None,
    min_precision: float | None = None,
    confidence: float = 0.95,
    cut: ThresholdKind = "auto",
    group: Location | ArrayLike | None = None,
    classes: Names | None = None,
    images: Location | None = None,
) -> Thresholds:
    """Methods 1 and 2 of "Knee or ROC", and the threshold with the best F1.

    Args:
        scores: A CSV, Parquet or .npy file, a detector's COCO results, what `predict` returned, an
            array or a data frame.
        truth: A table `image,labels` or one-hot, a YOLO or Pascal VOC folder, COCO JSON, a mapping
            or a 0/1 array. It may cover a sample of `scores`.
        out: A new or empty folder for the thresholds and their report.
        min_recall: Guarantee that a picture's recall is at least this, on average.
        min_precision: The same for precision, over the pictures that get a label.
        cut: One threshold for all classes, or one for each. "auto" cross-validates the two.
        classes: Names for the columns of an array, or for a detector's ids.
        images: The pictures' folder, for the report and to find bursts. By default that of `truth`.
    """
    goal = _goal(min_recall, min_precision, confidence)
    require_choice("--cut", cut, get_args(ThresholdKind))
    if out is not None:
        earlier_work(Path(out), ThresholdsManifest)
    known = read_truth(truth)
    with open_scores(scores, classes, known, {}) as stream:
        sample = LabelledScores(stream, known)
    names, values, present = stream.table.classes.ids, sample.scores, sample.present
    folders = [*([Path(images)] if images else []), *known.folders]
    related = sample.images, sample.rows, values, folders, Grouping.of(group, [truth])

    expected: Expected | None
    if goal is None:
        groups = _groups_for_folds(_ties(*related), stream)
        tuned, expected = tune_for_f1(values, present, names, cut, groups)
    else:
        independent = independent_pictures(*related)
        way_out = ", or score only those pictures"
        require_a_fair_sample(values[independent].max(1), sample.other_top_scores, way_out)
        if not independent.all():
            stream.caution(
                f"Only {independent.sum():,} of the {len(values):,} pictures count as evidence for "
                "the guarantee: the others are copies, share a group, or are mosaics that reuse a "
                "source image. Label other pictures, or pass --group none if these are independent."
            )
        tuned = tune(values, present, names, cut, goal, independent)
        expected = expected_if_certified(values, present, tuned, independent)
    summary = summarise(values, present, sample.rules, tuned)
    summary = replace(summary, unnamed_classes=sample.unnamed, expected=expected)
    for message in about_roc(summary):
        warn(message)

    identity = ThresholdsIdentity(
        sha256(values.tobytes() + repr(names).encode()).hexdigest()[:32],
        sha256(present.tobytes()).hexdigest()[:32],
        (min_recall, min_precision, confidence, cut),
    )
    found = Thresholds(_contents(identity, summary, sample, stream, folders))
    return found if out is None else found.save(out)


def _goal(min_recall: float | None, min_precision: float | None, confidence: float) -> Goal | None:
    require_share("--min-recall", min_recall)
    require_share("--min-precision", min_precision)
    require_share("--confidence", confidence)
    if min_recall is not None and min_precision is not None:
        raise ShakenError("Give --min-recall or --min-precision, not both.")
    if min_recall is not None:
        return Goal("recall", min_recall, confidence)
    return None if min_precision is None else Goal("precision", min_precision, confidence)


class LabelledScores:
    """The labelled pictures in the order of their names, so that no row order matters."""

    def __init__(self, stream: ScoreStream, truth: Truth) -> None:
        joined, start = JoinedTruth(truth, stream), 0
        ids, places, values, masks, others = list[str](), list[int](), [], [], []
        for images, chunk in stream:
            rows, present, counted = joined.join(images)
            ids += [images[row] for row in rows]
            places += [start + row for row in rows]
            values.append(chunk[rows] * counted)  # at 0 and absent, it is neither a hit nor a miss
            masks.append(present)
            others.append(np.delete(chunk.max(1), rows))
            start += len(images)
        self.unnamed = joined.finish()
        scores, tops = np.concatenate(values), np.concatenate(others)
        order = _usable(ids, scores, stream)
        self.images, self.rows = [ids[at] for at in order], np.array(places)[order]
        self.scores, self.present = scores[order], np.concatenate(masks)[order]
        self.other_top_scores, self.rules = tops[~np.isnan(tops)], Rules(self.scores)
        for side, mask in (("present", self.present), ("absent", ~self.present)):
            if mask.sum() < 2 or len(order) < 2:
                raise ShakenError(
                    f"In {truth.name}, {mask.sum()} classes are {side} in {len(order)} pictures. A "
                    "threshold needs several positives and negatives: label more pictures."
                )


def _usable(ids: list[str], scores: Array, stream: ScoreStream) -> list[int]:
    if len(set(ids)) < len(ids):  # which the reader of standard input doesn't check
        raise ShakenError(f"{stream.table.name} has two rows for one image. Keep one.")
    order = [at for at in np.argsort(ids).tolist() if not np.isnan(scores[at, 0])]
    if empty := len(ids) - len(order):
        stream.caution(f"{empty} labelled images have empty or NaN scores and are left out.")
    trained = set(stream.table.note.trained if stream.table.note else ())
    unseen = [at for at in order if ids[at] not in trained]
    if seen := len(order) - len(unseen):
        if len(unseen) < _FEWEST_UNSEEN:
            raise trained_on_them(seen, len(order))
        stream.caution(
            f"The model was trained on {seen:,} of the labelled pictures, which are left out."
        )
    return unseen


def _ties(
    ids: Sequence[str], rows: Rows, scores: Array, folders: Sequence[Path], grouping: Grouping
) -> list[set[object]]:
    """What each picture may share with others: its group, its scores, and its source images.

    Copies show in their scores. Bursts are found if one of `folders` holds the pictures, and
    sources if it holds our mosaics. `rows` are their places in the table of scores.
    """
    groups: Array = np.arange(len(ids))
    homes = (folder for folder in folders if all((folder / name).is_file() for name in ids))
    if grouping.is_named:
        groups = grouping.named(ids, rows, np.array(0))
    elif home := next(homes, None):
        images = open_images([home / name for name in ids], labels="none")
        groups = label_table(images, read_sketches(images, False), grouping, TrainingImages()).group
    sources = next(filter(None, map(sources_of_mosaics, folders)), {})
    ties: list[set[object]] = [{groups[row], *sources.get(n, ())} for row, n in enumerate(ids)]
    telling = (np.abs(scores * _COARSE - np.round(scores * _COARSE)) > 1e-3).any(1)
    for row in np.flatnonzero(telling):
        ties[row].add(scores[row].tobytes())
    return ties


def independent_pictures(
    ids: Sequence[str], rows: Rows, scores: Array, folders: Sequence[Path], grouping: Grouping
) -> Array:
    """A mask of pictures of which none is tied to another."""
    independent, seen = np.zeros(len(ids), bool), set[object]()
    for row, own in enumerate(_ties(ids, rows, scores, folders, grouping)):
        if seen.isdisjoint(own):
            independent[row] = True
            seen |= own
    return independent


def _groups_for_folds(ties: list[set[object]], stream: ScoreStream) -> Array:
    """The same number for pictures that are tied, also through others."""
    firsts: dict[object, int] = {}
    pairs = [(row, firsts.setdefault(tie, row)) for row, own in enumerate(ties) for tie in own]
    groups = linked(len(ties), np.array(pairs))
    if (largest := np.bincount(groups).max()) <= len(ties) / 2:
        return groups
    stream.caution(
        f"{largest:,} of the {len(ties):,} pictures form one group, as copies, a burst or mosaics "
        "that reuse source images. It can't be held out whole, so the F1 to expect may be too high."
    )
    return np.arange(len(ties))


def _contents(
    identity: ThresholdsIdentity,
    summary: ThresholdSummary,
    sample: LabelledScores,
    stream: ScoreStream,
    folders: Sequence[Path],
) -> Contents[ThresholdsManifest]:
    """The scores themselves are not stored, so this is all that a report will show of them."""
    ids, scores, present = sample.images, sample.scores, sample.present
    names = np.array(stream.table.classes.ids, object)

    def sets(masks: Array) -> list[list[str]]:
        return [names[mask].tolist() for mask in masks]

    labels, mistakes = sets(present), {}
    shown = sets(sample.rules.named(summary.shown_rule, summary.threshold_of("tuned")))
    wanted = {image: set(own) for image, own in zip(ids[:FIRST_SHOWN], shown, strict=False)}
    for rule in (rule for rule in summary.rules if rule not in TRIVIAL_RULES):
        named = sample.rules.named(rule, summary.threshold_of(rule))
        wrong = np.flatnonzero((named != present).any(1))
        rows = wrong[:: len(wrong) // _MISTAKES_A_RULE or 1][:_MISTAKES_A_RULE]
        examples = [Mistake(ids[row], labels[row], names[named[row]].tolist()) for row in rows]
        mistakes[rule] = Mistakes(len(wrong), examples)
        for each in examples:
            wanted.setdefault(each.image, set()).update(each.named)
    pictures, boxes = _pictures(folders, wanted, stream.boxes())
    record = ThresholdsRecord(
        summary=summary,
        classes=stream.table.classes.ids,
        origin=stream.origin,
        prevalence=Prevalence.fit(scores, present),
        histograms=[
            np.histogram(scores[side], _BINS, density=True)[0].tolist()
            for side in (present, ~present)
        ],
        sorted_scores=np.sort(scores[:6], 1).tolist(),
        categories=stream.categories,
        shown_boxes=boxes,
        mistakes=mistakes,
        cautions=stream.cautions,
    )
    columns = {
        "image": ids,
        "labels": pa.array(labels, pa.list_(pa.string())),
        "named": pa.array(shown, pa.list_(pa.string())),
        "top_score": scores.max(1),
        "knee": sample.rules.knees,
    }
    manifest = ThresholdsManifest(identity=identity, record=record)
    return Contents(manifest, pa.table(columns), pictures)


def _pictures(
    folders: Sequence[Path], wanted: Mapping[str, set[str]], boxes: list[Box]
) -> tuple[dict[str, bytes], dict[str, list[ShownBox]]]:
    """Those that can be found, and the boxes of these classes in them."""
    pictures, shown = {}, {}
    boxes = sorted((box for box in boxes if box.image in wanted), key=lambda b: -b.score)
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
