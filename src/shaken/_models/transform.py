"""A user's own preprocessing function, split into its geometry and its normalisation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from shaken._data.arrays import from_array, to_numpy
from shaken._data.decode import from_pil
from shaken._data.images import Picture, as_uint8
from shaken._errors import ShakenError, cause, explained, warn
from shaken._models.preprocess import Preprocess, denormalise, to_pixels

_FAINTEST_SPAN = 0.05


@dataclass(frozen=True)
class _Transform:
    function: Callable[[Any], Any]
    takes_pil: bool
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def __call__(self, picture: Picture) -> Picture:
        given: Any
        if self.takes_pil:
            picture = as_uint8(picture)
            given = Image.fromarray(picture[..., 0] if picture.shape[2] == 1 else picture)
        else:
            given = to_pixels([picture])[0].contiguous()
        with explained("The preprocess function failed", "It must take one image and give one."):
            made = self.function(given)
        if isinstance(made, Image.Image):
            return from_pil(made)
        if hasattr(made, "keys"):  # a Hugging Face processor gives a batch of one
            made = made["pixel_values"][0]
        made = from_array(to_numpy(made))
        if made.dtype == np.uint8:
            return made
        return denormalise(made, self.mean, self.std)


def from_function(function: Callable[[Any], Any], like: Picture) -> Preprocess:
    """Noise must enter before normalisation, so measure that on flat pictures and undo it."""
    flats = [np.full(like.shape, level, np.uint8) for level in (0, 51, 255)]
    for takes_pil in (True, False):
        transform = _Transform(function, takes_pil)
        try:
            made = to_pixels([transform(flat) for flat in flats])
            break
        except ShakenError as error:
            failure = error
    else:
        raise ShakenError(
            "The preprocess function takes neither a PIL image nor a tensor "
            f"({cause(failure.__cause__ or failure)}). It must take one image and give one."
        )
    height, width = made.shape[2:]
    black, grey, white = made[:, :, height // 2, width // 2].double()
    span = white - black
    if not span.abs().min() > 0 or not torch.allclose(
        (grey - black) / span, span.new_tensor(0.2), atol=0.01
    ):
        raise ShakenError(
            "The preprocess function doesn't scale pixels by a fixed mean and std, so shaken "
            "can't tell where noise belongs. Move that step into the model."
        )
    if not np.array_equal(transform(like), transform(like)):
        raise ShakenError("The preprocess function is random. Pass the one for evaluation.")
    if span.abs().max() < _FAINTEST_SPAN:
        warn(
            f"The preprocess function leaves only {span.abs().max():.2g} between black and white. "
            "It may divide by 255 twice: a tensor comes to it with pixels from 0 to 1."
        )
    plain = Preprocess(size=(height, width), transform=transform)
    if black.abs().max() < 1e-4 and (span - 1).abs().max() < 1e-4:
        return plain
    mean, std = tuple((-black / span).tolist()), tuple((1 / span).tolist())
    return replace(plain, mean=mean, std=std, transform=replace(transform, mean=mean, std=std))
