"""Which of the given images make up a calibration's sample."""

from dataclasses import dataclass, replace

import numpy as np

from shaken._data.contents import picture_id
from shaken._data.images import UNLABELLED, Images, Rows, sample_rows, sampling_order
from shaken._data.selection import ALL_SPLITS
from shaken._data.sketches import read_sketches
from shaken._errors import ShakenError
from shaken._labels.groups import Grouping
from shaken._labels.overlap import label_table, trained_on_them
from shaken._labels.table import LabelTable, require_peoples_labels
from shaken._models.sources.loaded import Loaded
from shaken._run.options import DataOptions

_MOST_LEFT_OPEN = 1 / 3  # if more images than this go unmentioned, nobody meant to label them all
_UNLABELLED_COMPARED = 1000
_FEWEST_UNSEEN = 30


@dataclass(frozen=True)
class Sample:
    images: Images  # those without a label were skipped, and may be the hardest
    table: LabelTable
    grouping: Grouping
    groups: Rows | None  # as numbers, or None where only exact copies are related
    seen_in_training: int = 0  # so many were left out
    unlabelled: Images | None = None  # some of those that nobody was asked about
    is_divided: bool = False  # already: the table says which rows certify, and the others fit


def open_data(data: object, options: DataOptions) -> Images:
    """A table of labels may cover a small part of the data, so `--limit` has to wait."""
    has_table = options.labels not in (None, "none", "folders")
    return (replace(options, limit=None) if has_table else options).open(data)


def choose_sample(
    data: object, images: Images, options: DataOptions, group: object, model: Loaded, progress: bool
) -> Sample:
    trained, sketched = model.trained_on, None
    if (
        options.split is None
        and images.splits
        and model.held_out_split in (*images.splits, ALL_SPLITS)
    ):
        own = open_data(data, replace(options, split=model.held_out_split))
        of_own = read_sketches(own, progress)
        if np.isin(of_own.hashes, trained.held_out).any():
            images, sketched = own, of_own
    require_peoples_labels(images)
    asked, unlabelled = _asked_about(images, options.seed)
    asked = asked[sample_rows(len(asked), options.limit, options.seed)]
    images = images.take(asked)
    sketches = read_sketches(images, progress) if sketched is None else sketched[asked]
    grouping = Grouping.of(group, [options.labels, data], trained.grouping)
    table = label_table(images, sketches, grouping, trained)
    rows, seen = np.flatnonzero(table.may_test), int(table.trained.sum())
    if seen and len(rows) < _FEWEST_UNSEEN:
        raise trained_on_them(seen, len(images))
    images, table = images.take(rows), table[rows]
    pictures = np.array([picture_id(images, row) for row in range(len(images))], object)
    related = len(np.unique(table.group)) < len(np.unique(sketches.hashes[rows]))
    groups = grouping.numbered(images, table.group) if related else None
    return Sample(images, replace(table, picture=pictures), grouping, groups, seen, unlabelled)


def _asked_about(images: Images, seed: int) -> tuple[Rows, Images | None]:
    """The rows that were put before a labeller, and some of the other images."""
    if images.labels is None:
        raise ShakenError(
            "Calibration needs labels. Use one folder a class, or pass --labels FILE."
        )
    mentioned = (images.labels.codes != UNLABELLED) | images.labels.skipped
    if np.mean(~mentioned) <= _MOST_LEFT_OPEN:
        return np.arange(len(images)), None
    # If they all lie in a sample that `--limit` takes, that sample was the labeller's task.
    places = np.argsort(sampling_order(len(images), seed))
    drawn = sample_rows(len(images), places[mentioned].max() + 1, seed)
    if len(drawn) < 2 * mentioned.sum() and len(drawn) < 0.9 * len(images):
        return drawn, None
    others = images.take(np.flatnonzero(~mentioned)).sample(_UNLABELLED_COMPARED, seed)
    return np.flatnonzero(mentioned), replace(others, labels=None)
