"""One decision for the pictures of a part, an animal or a track. No torch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from PIL import Image

from shaken._arrays import Array, first_of_each
from shaken._data.images import UNLABELLED, Images, Picture
from shaken._data.predictions import SavedPredictions
from shaken._errors import ShakenError, listed
from shaken._gate.policy.evidence import tamed
from shaken._gate.policy.policy import Predictions
from shaken._labels.groups import Grouping
from shaken.stats.logistic import Logistic, log_odds
from shaken.stats.votes import INVALID

_GAP = 0.02  # between the pictures of a contact sheet, as a share of their side


def group_names(images: Images, grouping: Grouping) -> Array:
    """Each image's. Found bursts won't do, since a wrong one would pool two things."""
    if isinstance(saved := images.pictures, SavedPredictions) and saved.groups:
        grouping = replace(grouping, by_row=saved.groups)
    names = np.array(grouping.names(images.ids, images.rows), object)
    if lacking := [images.ids[row] for row in np.flatnonzero(names == "")[:4].tolist()]:
        raise ShakenError(
            f"One decision for each group needs to know the groups, such as that of "
            f"{listed(lacking, 3)}. Name them with --group: folder, regex:PATTERN or a column."
        )
    return names


def numbered(groups: Array) -> Array:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) for each in groups.tolist()], int)


def leaders_of(groups: Array | None, found: Predictions) -> Array:
    """For each row, the one that stands for its group: by the pixels, and so a random one."""
    if groups is None:
        return np.arange(len(found))
    numbers, order = numbered(groups), np.lexsort((found.hashes, found.passes == 0))
    firsts = np.flatnonzero(first_of_each(numbers, order))
    return np.asarray(firsts[np.argsort(numbers[firsts])][numbers])


def with_one_label_a_group(images: Images, names: Array) -> Images:
    """A label of any of its pictures is the group's."""
    if (labels := images.labels) is None:
        return images
    groups, found = names.tolist(), dict[str, int]()
    for group, code in zip(groups, labels.codes.tolist(), strict=True):
        if code != UNLABELLED and found.setdefault(group, code) != code:
            raise labels_differ(group, labels.names[found[group]], labels.names[code])
    skipped = set(compress(groups, labels.skipped)) - found.keys()
    codes = np.array([found.get(group, UNLABELLED) for group in groups])
    is_skipped = np.array([group in skipped for group in groups])
    return replace(images, labels=replace(labels, codes=codes, skipped=is_skipped))


def labels_differ(group: str, one: str, other: str) -> ShakenError:
    return ShakenError(
        f"The group {group!r} has the labels {one!r} and {other!r}, but gets one decision. Give it "
        "one label, or split it."
    )


def require_whole_groups(limit: int | None) -> None:
    if limit is not None:
        raise ShakenError("--limit would take groups apart, which get one decision. Leave it out.")


def pooled(found: Predictions, groups: Array, calibration: Logistic | None) -> Predictions:
    """Each image gets the answer of its group's mean probabilities.

    A picture that is unreadable or invalid may be the one that shows the fault, so its group fails.
    """
    numbers, (_, length) = numbered(groups), found.shortlists.shape
    sizes = np.bincount(numbers)

    def mean(values: Array) -> Array:
        return np.asarray((np.bincount(numbers, values) / sizes)[numbers])

    # An unread image's placeholders must differ, so that each group has enough classes.
    classes = np.where(found.shortlists < 0, np.arange(length), found.shortlists)
    count = int(classes.max(initial=0)) + 1
    cells, cell_of = np.unique(numbers[:, None] * count + classes, return_inverse=True)
    sums = np.bincount(cell_of.ravel(), np.exp(found.log_p, dtype=np.float64).ravel())
    order = np.lexsort((-sums, cells // count))
    top = order[np.searchsorted(cells // count, numbers)[:, None] + np.arange(length)]
    probabilities = sums[top] / sizes[numbers, None]
    scores = tamed(log_odds(probabilities[:, 0], 1e-15))
    if calibration is not None:
        scores = calibration(scores[:, None])
    has_failed = mean(~(found.log_odds > -np.inf)) > 0
    return replace(
        found,
        answers=np.where(has_failed, INVALID, cells[top[:, 0]] % count),
        log_odds=np.where(has_failed, -np.inf, scores),
        foreign=mean(found.foreign) >= 0.5,
        shortlists=(cells[top] % count).astype(np.int32),
        log_p=np.log(probabilities.clip(1e-30)).astype(np.float32),
    )


def contact_sheet(pictures: Sequence[Picture], side: int) -> Picture:
    """Pictures of 8 bits side by side, so that a reviewer gives them one label."""
    if len(pictures) == 1:
        return pictures[0]
    columns = math.ceil(math.sqrt(len(pictures)))
    cell = max(side // columns, 8)
    inner = cell - max(round(_GAP * cell), 1)
    sheet = Image.new("RGB", (columns * cell, math.ceil(len(pictures) / columns) * cell), "grey")
    for at, picture in enumerate(pictures):
        image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
        width, height = (max(round(each * inner / max(image.size)), 1) for each in image.size)
        place = (
            at % columns * cell + (cell - width) // 2,
            at // columns * cell + (cell - height) // 2,
        )
        sheet.paste(image.resize((width, height)), place)
    return np.asarray(sheet)
