"""The small pictures that an audit keeps, so that its report needs no data."""

from collections.abc import Sequence

import numpy as np

from shaken._audit.counting import Counted
from shaken._audit.page.gallery import shaken_picture_name
from shaken._audit.result import Measured
from shaken._audit.stability import Votes
from shaken._data.images import Images
from shaken._data.thumbnails import thumbnail
from shaken._engine.blocks import read_block
from shaken._engine.engine import Cell
from shaken._noise.settings import Setting
from shaken._run.runner import Runner

_FOR_COMPARISONS = 150


def audit_pictures(
    runner: Runner,
    images: Images,
    counted: Counted,
    measured: Measured,
    settings: Sequence[Setting],
) -> dict[str, bytes]:
    shown, rows, compared = measured.shown, counted.rows, measured.summary.comparison
    changed = set() if compared is None else {each.image for each in compared.changes.examples}
    places = [at for at, image in enumerate(counted.votes.ids) if image in changed]
    pictures = runner.thumbnails(
        images, rows[shown.rows + places + _may_change(counted.votes)].tolist()
    )
    preprocess = runner.engine.probed.preprocess
    example = read_block(images, [int(rows[shown.example])], preprocess, views=True, strict=False)
    for at, setting in enumerate(settings if len(example) else ()):
        pixels = runner.engine.shown(example, Cell(setting))
        if pixels is not None:
            shaken = pixels[0].permute(1, 2, 0).cpu().numpy()
            pictures[shaken_picture_name(at)] = thumbnail(shaken, like=example.fitted[0])
    return pictures


def _may_change(found: Votes) -> list[int]:
    """For a later comparison: an answer that changes is wrong in one run, and mostly unsure."""
    order = np.lexsort((found.confidence, found.clean == found.image_classes))
    return list(order[:_FOR_COMPARISONS].tolist())
