"""An audit's images, without those that its model was trained on."""

import os
from collections.abc import Sized
from dataclasses import replace

import numpy as np

from shaken._data.images import Images, Rows, sampling_order
from shaken._data.sketches import read_sketches
from shaken._errors import warn
from shaken._run.options import DataOptions
from shaken._stats import Array

_TRIED = 500  # so that a test set isn't read twice
_ENOUGH_UNSEEN, _ENOUGH_SHARE = 30, 0.1  # either will do
_IMAGES_AT_ONCE = 1000


def without_training_images(
    data: object, sample: DataOptions, images: Images, trained_hashes: Array
) -> Images:
    """`images` is the `sample` of `data`. Other images fill a limited sample up again."""
    if not len(trained_hashes) or not _seen(images.sample(_TRIED, 0), trained_hashes).any():
        return images
    whole = images
    if len(images) == sample.limit and isinstance(data, os.PathLike | Sized):  # not a stream
        whole = replace(sample, limit=None).open(data)
    rows = _first_unseen(whole, trained_hashes, len(images), sample.seed)
    if len(rows) < min(_ENOUGH_UNSEEN, _ENOUGH_SHARE * len(images)):
        warn(
            "The model was trained on all or nearly all of these images, so the figures flatter "
            "it. Audit it on other images, or train again with --hold-out 0.3."
        )
        return images
    warn(
        "The model was trained on some of these images. They are left out, and the audit takes "
        f"{len(rows):,} others."
    )
    return whole.take(rows)


def _first_unseen(images: Images, trained_hashes: Array, count: int, seed: int) -> Rows:
    """In the order of any sample, so that audits of two models share as many images as they can."""
    order, unseen = sampling_order(len(images), seed), list[int]()
    for start in range(0, len(order), _IMAGES_AT_ONCE):
        rows = order[start : start + _IMAGES_AT_ONCE]
        ascending = np.sort(rows)  # files are read fastest in their own order
        seen = ascending[_seen(images.take(ascending), trained_hashes)]
        unseen += rows[~np.isin(rows, seen)].tolist()
        if len(unseen) >= count:
            break
    return np.sort(np.array(unseen[:count], np.int64))


def _seen(images: Images, trained_hashes: Array) -> Array:
    return np.isin(read_sketches(images, progress=False).hashes, trained_hashes)
