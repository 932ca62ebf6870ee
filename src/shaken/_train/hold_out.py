"""Keeps whole groups of images out of the training."""

import numpy as np

from shaken._data.images import Rows
from shaken._errors import ShakenError
from shaken._stats import Array


def held_out_mask(groups: Rows, labels: Rows, share: float, seed: int) -> Array:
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
