"""Pictures -> pixels in [0, 1] at the model's input size. Normalisation comes after the noise."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import asdict
from PIL import Image

from shaken._data.decode import from_array, from_pil, to_numpy
from shaken._data.images import Picture, as_uint8
from shaken._errors import ShakenError, cause, explained, warn
from shaken._models.modules import on_device
from shaken._store.identity import Preprocessing

Size = tuple[int, int]  # height, width

LONGEST_SIDE = 4096  # of a model's input
RANGE_SLACK = 0.02  # rounding and resampling may leave floats a little outside [0, 1]
OVERSHOOT = 0.25  # the most that bicubic resampling adds; anything beyond is normalised
_MOST_SCALED_PIXELS = 2**24  # of a picture so thin that it grows past this, only the crop is scaled
_LEAST_DETAIL = 3  # in inputs across, so that our own resizing still decides the pixels
CPU = torch.device("cpu")
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FAINTEST_SPAN = 0.05


class Window(NamedTuple):
    """A part of a picture, in shares of its width and height."""

    left: float = 0.0
    top: float = 0.0
    right: float = 1.0
    bottom: float = 1.0
    mirrored: bool = False


@dataclass(frozen=True)
class Preprocess:
    size: Size | None = None  # None takes pictures at the size they have
    resize: str = "squash"  # "crop" keeps the proportions and cuts off the ends
    before_crop: Size | None = None  # resized to this first, where a margin is cut off
    interpolation: str = "bilinear"
    channels: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    input_is_normalised: bool = False
    bgr: bool = False  # whether the model takes its channels in reverse
    transform: Callable[[Picture], Picture] | None = None  # replaces our own resizing
    # Both round the pixels otherwise. They follow from the sampler, and are not stored.
    batched_views: bool = False
    drafts: bool = False  # whether large JPEGs are decoded smaller

    @property
    def least_side(self) -> int:
        """Down to which a JPEG may be decoded smaller, or 0."""
        if not self.drafts or self.size is None or self.transform is not None:
            return 0
        return _LEAST_DETAIL * max(self.size)

    def resized(self, size: Size) -> "Preprocess":
        """To another input size, with a margin of the same share."""
        margin = None
        if self.size and self.before_crop:
            margin = (
                size[0] * self.before_crop[0] // self.size[0],
                size[1] * self.before_crop[1] // self.size[1],
            )
        return replace(self, size=size, before_crop=margin)

    def to_record(self) -> Preprocessing:
        fields = dict(vars(self))
        del fields["batched_views"], fields["drafts"]
        fields["transform"] = self.transform is not None
        return Preprocessing(**fields)

    @classmethod
    def from_record(cls, stored: Preprocessing) -> "Preprocess":
        return replace(cls(**asdict(stored)), transform=None)

    def standardise(self, picture: Picture) -> Picture:
        """The picture with the model's channels and, if it is floats, in [0, 1]."""
        if picture.dtype != np.uint8:
            picture = self._in_unit_range(picture)
        have = picture.shape[2]
        if self.channels is None or have == self.channels:
            return picture
        if have == 1:
            return picture.repeat(self.channels, 2)
        if (have, self.channels) != (3, 1):
            raise ShakenError(
                f"An image has {have} channels and the model takes {self.channels}. Convert it."
            )
        grey = picture @ LUMA[:, None]
        return grey.round().astype(np.uint8) if picture.dtype == np.uint8 else grey

    def _in_unit_range(self, picture: Picture) -> Picture:
        slack = RANGE_SLACK
        if self.input_is_normalised:
            picture = denormalise(picture, self.mean, self.std)
            slack = OVERSHOOT
        low, high = picture.min(), picture.max()
        if -slack <= low and high <= 1 + slack:
            return picture
        if self.input_is_normalised:
            raise ShakenError(
                f"With this mean and std undone, pixels run from {low:.3g} to {high:.3g}, not "
                "from 0 to 1. Give the mean and std that the data was normalised with."
            )
        raise ShakenError(
            f"Pixels run from {low:.3g} to {high:.3g}, not from 0 to 1. If they are normalised, "
            "give the mean and std that was used (--mean, --std). If they run to 255, "
            "store them as uint8."
        )

    def fit(self, picture: Picture) -> Picture:
        """The model's clean view of a standardised picture."""
        if self.transform is not None:
            return self.transform(picture)
        if self.size is None:
            return picture
        scaled, top, left = self._geometry(picture.shape[:2], self.size)
        if scaled[0] * scaled[1] > _MOST_SCALED_PIXELS:
            return self.view(picture, self.clean_window(picture.shape))
        picture = resample(picture, scaled, self.interpolation)
        if scaled[0] < self.size[0] or scaled[1] < self.size[1]:  # timm's crop_pct above 1
            short = [max(side - own, 0) for side, own in zip(self.size, scaled, strict=True)]
            picture = np.pad(picture, [*((gap // 2, gap - gap // 2) for gap in short), (0, 0)])
        return np.ascontiguousarray(picture[top : top + self.size[0], left : left + self.size[1]])

    def clean_window(self, shape: tuple[int, ...]) -> Window:
        """The part of a picture of this shape that `fit` shows the model."""
        if self.size is None or self.transform is not None:
            return Window()
        (height, width), top, left = self._geometry(shape[:2], self.size)
        bottom, right = min(top + self.size[0], height), min(left + self.size[1], width)
        return Window(left / width, top / height, right / width, bottom / height)

    def view(self, picture: Picture, window: Window) -> Picture:
        """A part of a standardised picture, cut before resizing."""
        size = self.size or (picture.shape[0], picture.shape[1])
        part = resample(picture, size, self.interpolation, window)
        part = part[:, ::-1] if window.mirrored else part
        return part if self.transform is None else self.transform(part)

    def _geometry(self, shape: tuple[int, ...], size: Size) -> tuple[Size, int, int]:
        height, width = scaled = self.before_crop or size
        if self.resize == "crop":
            if shape[0] * width <= shape[1] * height:
                scaled = height, height * shape[1] // shape[0]
            else:
                scaled = width * shape[0] // shape[1], width
        top, left = (max(round((scaled[axis] - size[axis]) / 2), 0) for axis in (0, 1))
        return scaled, top, left


def resample(
    picture: Picture, size: Size, interpolation: str, window: Window | None = None
) -> Picture:
    """Through Pillow, as the models' own pipelines do."""
    height, width, channels = picture.shape
    if window is None and (height, width) == size:
        return picture
    left, top, right, bottom, _ = window or Window()
    box = (
        max(left, 0) * width,
        max(top, 0) * height,
        min(right, 1) * width,
        min(bottom, 1) * height,
    )
    method = Image.Resampling[interpolation.upper()]

    def resized(plane: Picture) -> Picture:
        return np.asarray(Image.fromarray(plane).resize(size[::-1], method, box))

    if picture.dtype == np.uint8 and channels == 3:
        return resized(picture)
    planes = np.stack([resized(picture[..., channel]) for channel in range(channels)], 2)
    return planes if picture.dtype == np.uint8 else planes.clip(0, 1)


def to_pixels(
    pictures: Sequence[Picture], names: Sequence[str] = (), device: torch.device = CPU
) -> torch.Tensor:
    """Stack fitted pictures as float32 (images, channels, height, width), channels last."""
    shapes = [picture.shape for picture in pictures]
    if len(set(shapes)) > 1:
        (usual, _), *_, (odd, _) = Counter(shapes).most_common()
        name = f"the image {names[shapes.index(odd)]!r}" if names else "one"
        raise ShakenError(
            f"The images differ in shape: {name} is {odd} where others are {usual}, and the model "
            "states no input size. Pass --size."
        )
    # For one picture, torch's threads would spin on long after, and slow ONNX Runtime's down.
    if len(pictures) > 1 and all(picture.dtype == np.uint8 for picture in pictures):
        pixels = on_device(torch.from_numpy(np.array(pictures)), device).float().div_(255)
    else:
        pixels = on_device(torch.from_numpy(np.array(list(map(as_floats, pictures)))), device)
    return pixels.permute(0, 3, 1, 2)


def as_floats(picture: Picture) -> Picture:
    if picture.dtype == np.uint8:
        return np.divide(picture, 255, dtype=np.float32, order="C")
    return np.ascontiguousarray(picture, np.float32)


def denormalise(
    picture: Picture, mean: Sequence[float] | None, std: Sequence[float] | None
) -> Picture:
    return np.asarray(picture * np.array(std, np.float32) + np.array(mean, np.float32))


def normalise(pixels: torch.Tensor, preprocess: Preprocess, width: int = 1) -> torch.Tensor:
    """`width` is how often the mean and the deviation are spelt out along a row."""
    if preprocess.bgr:
        pixels = pixels.flip(-3)
    if preprocess.mean is None or preprocess.std is None:
        return pixels
    by_channel = _kept_by_channel if pixels.is_cuda else _by_channel  # each copy would wait
    mean, std = by_channel(
        tuple(preprocess.mean), tuple(preprocess.std), width, pixels.dtype, pixels.device
    )
    return (pixels - mean).div_(std)


@torch.inference_mode(False)  # training uses them too
def _by_channel(
    mean: tuple[float, ...],
    std: tuple[float, ...],
    width: int,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[torch.Tensor, ...]:
    rows = ([[[value] * width] for value in each] for each in (mean, std))
    return tuple(torch.tensor(each, dtype=dtype).to(device) for each in rows)


_kept_by_channel = lru_cache(maxsize=8)(_by_channel)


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
