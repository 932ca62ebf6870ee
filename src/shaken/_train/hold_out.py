"""Keeps whole groups of images out of the training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shaken._data.groups import scenes_and_groups
from shaken._data.images import Images, Rows
from shaken._data.sketches import Sketches, read_sketches
from shaken._data.training_images import TrainingImages
from shaken._errors import ShakenError
from shaken._stats import Array


@dataclass(frozen=True)
class Division:
    """Which images train, and which are kept aside."""

    images: Images
    sketches: Sketches
    aside: Array  # a mask
    groups: Rows
    scenes: Rows | None

    @property
    def training(self) -> Images:
        return self.images.take(np.flatnonzero(~self.aside))

    def recorded(self, ancestors: TrainingImages) -> tuple[TrainingImages, Images]:
        """The model's record, and the held-out images that its `ancestors` have not seen either."""
        rows = np.flatnonzero(self.aside)
        scenes = None if self.scenes is None else self.scenes[rows]
        rows = rows[~ancestors.seen(self.sketches[rows], self.images.label_codes[rows], scenes)]
        trained, held_out = self.sketches[~self.aside], self.sketches[rows]
        return ancestors.extended(trained, held_out, self.groups[rows]), self.images.take(rows)


def divide(
    images: Images,
    share: float | None,
    group: object,
    tables: Sequence[object],
    seed: int,
    progress: bool,
) -> Division:
    sketches = read_sketches(images, progress)
    if share is None or images.labels is None:
        return Division(images, sketches, np.zeros(len(images), bool), np.arange(len(images)), None)
    scenes, groups = scenes_and_groups(group, images, sketches, tables)
    aside = _random_groups(groups, images.labels.codes, share, seed)
    return Division(images, sketches, aside, groups, scenes)


def _random_groups(groups: Rows, labels: Rows, share: float, seed: int) -> Array:
    """A mask of about this share of the images, in random groups.

    A class's last group stays, since the model could not learn the class without it.
    """
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    held = np.cumsum(np.bincount(groups)[order]) <= round(share * len(groups))
    mask = np.isin(groups, order[held])
    for label in np.setdiff1d(labels, labels[~mask]):
        mask[groups == groups[labels == label][0]] = False
    if not mask.any():
        raise ShakenError(
            f"--hold-out {share:g} keeps nothing aside, since the images form only "
            f"{len(np.unique(groups)):,} groups of related shots. Add other scenes, or pass "
            "--group none if they are independent."
        )
    return mask
