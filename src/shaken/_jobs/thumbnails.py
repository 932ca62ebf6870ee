"""Small pictures of what the model saw."""

from collections.abc import Iterable

from shaken._data.images import Images
from shaken._data.thumbnails import thumbnail
from shaken._engine.blocks import read_block
from shaken._models.preprocess import Preprocess


def thumbnails(images: Images, rows: Iterable[int], preprocess: Preprocess) -> dict[str, bytes]:
    """By the images' ids. One at a time and in order, so memory stays small."""
    return {
        images.ids[row]: thumbnail(pixels.permute(1, 2, 0).numpy())
        for row in sorted(set(rows))
        for pixels in read_block(images, [row], preprocess, views=False, strict=False).pixels
    }
