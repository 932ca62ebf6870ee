"""Which of the given images make up a calibration's sample."""

from dataclasses import dataclass, replace

import numpy as np

from shaken._data.groups import scenes_and_groups
from shaken._data.images import UNLABELLED, Images, Rows, sample_rows, sampling_order
from shaken._data.selection import ALL_SPLITS
from shaken._data.sketches import Sketches, read_sketches
from shaken._errors import ShakenError
from shaken._models.sources.loaded import Loaded
from shaken._run.options import DataOptions

_MOST_LEFT_OPEN = 1 / 3  # if more images than this go unmentioned, nobody meant to label them all
_UNLABELLED_COMPARED = 1000
_FEWEST_UNSEEN = 30


@dataclass(frozen=True)
class Sample:
    images: Images  # those without a label were skipped, and may be the hardest
    groups: Rows | None  # None where only exact copies are related
    seen_in_training: int  # so many were left out
    unlabelled: Images | None  # some of those that nobody was asked about
    groups_were_named: bool = False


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
    asked, unlabelled = _asked_about(images, options.seed)
    asked = asked[sample_rows(len(asked), options.limit, options.seed)]
    images = images.take(asked)
    sketches = read_sketches(images, progress) if sketched is None else sketched[asked]
    scenes, groups = scenes_and_groups(group, images, sketches, [options.labels, data])
    if group is None:
        groups = trained.with_held_out_groups(sketches, groups)
    seen = trained.seen(sketches, images.label_codes, scenes)
    # Groups that the user names outrank those by which training held images out.
    stays = np.isin(sketches.hashes, trained.held_out) & (group is None)
    seen |= np.isin(groups, groups[seen]) & ~stays
    rows = np.flatnonzero(~seen)
    if seen.any() and len(rows) < _FEWEST_UNSEEN:
        raise trained_on_them(int(seen.sum()), len(images))
    related = _unless_copies(groups[rows], sketches[rows])
    is_named = not isinstance(group, str | None) or group not in (None, "none")
    return Sample(images.take(rows), related, int(seen.sum()), unlabelled, is_named)


def trained_on_them(seen: int, images: int) -> ShakenError:
    return ShakenError(
        f"The model was trained on {seen:,} of these {images:,} images, or on other shots of their "
        "scenes, so they can't show how it does on new ones. Calibrate on other images, or train "
        "again with --hold-out 0.3."
    )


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


def _unless_copies(groups: Rows, sketches: Sketches) -> Rows | None:
    _, groups = np.unique(groups, return_inverse=True)
    kinds = np.unique(np.stack([groups, sketches.hashes]), axis=1).shape[1]
    only_copies = kinds == groups.max() + 1 == len(np.unique(sketches.hashes))
    return None if only_copies else groups
