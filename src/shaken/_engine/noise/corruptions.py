"""What cameras and pipelines really do to a picture, applied to the model's input."""

import io
import math
from abc import ABC, abstractmethod
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from shaken._engine.noise.kinds import Noise
from shaken._models.probe import Probed

_USUAL_SIDE = 224


def _vision() -> ModuleType:
    """It takes as long to import as torch does."""
    return import_module("torchvision.transforms.functional")


class Corruption(Noise, ABC):
    """Unless it `is_random`, it does the same to an image in every draw."""

    is_random = False
    meaning: str  # of σ
    strengths: tuple[float, float, float]  # light to heavy, for `--noise camera`
    in_pixels = False  # whether its σ must shrink with the input

    @abstractmethod
    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        """`angles` holds a uniform direction for each image."""

    def camera_strengths(self, probed: Probed) -> tuple[float, ...]:
        # By the root, since a small input's pixels each hold more of the picture.
        scale = math.sqrt(min(probed.input_shape[:2]) / _USUAL_SIDE) if self.in_pixels else 1
        return tuple(float(f"{scale * sigma:.2g}") for sigma in self.strengths)


class Blur(Corruption):
    name, meaning = "blur", "a Gaussian's deviation, in pixels of the model's input"
    heaviest, limit, strengths, in_pixels = 16, 100, (1, 2, 4), True

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        tall, wide = (2 * min(math.ceil(4 * sigma), side - 1) + 1 for side in pixels.shape[2:])
        for kernel in ([wide, 1], [1, tall]):
            pixels = _vision().gaussian_blur(pixels, kernel, sigma)
        return pixels


class Motion(Corruption):
    name = "motion"
    meaning = "the length of a streak in a random direction, in pixels of the model's input"
    heaviest, limit, strengths, in_pixels = 48, 100, (5, 10, 20), True
    is_random = True

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        count, _, height, width = pixels.shape
        reach = min(math.ceil(sigma / 2), height - 1, width - 1)
        points = math.ceil(4 * sigma) + 1
        along = (torch.arange(points, device=pixels.device) + 0.5) / points * sigma - sigma / 2
        cells = torch.arange(-reach, reach + 1, device=pixels.device)
        # Each point of the streak is shared among its four nearest pixels.
        down, across = (
            (1 - ((way[:, None] * along)[..., None] - cells).abs()).clamp_min(0)
            for way in (angles.sin(), angles.cos())
        )
        kernels = down.transpose(1, 2) @ across
        kernels = (kernels / kernels.sum((1, 2), keepdim=True)).to(pixels.dtype)
        padded = F.pad(pixels, [reach] * 4, "reflect").transpose(0, 1)
        return F.conv2d(padded, kernels[:, None], groups=count).transpose(0, 1).clamp_(0, 1)


class Jpeg(Corruption):
    name, meaning = "jpeg", "compression at the quality 100 · (1 − σ)"
    heaviest, limit, strengths = 0.99, 1, (0.5, 0.75, 0.9)

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        pictures = (255 * pixels.clamp(0, 1)).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        for picture in pictures:
            file = io.BytesIO()
            image = Image.fromarray(picture if picture.shape[2] == 3 else picture[..., 0])
            image.save(file, "JPEG", quality=max(round(100 * (1 - sigma)), 1))
            picture[:] = np.asarray(Image.open(file)).reshape(picture.shape)
        return torch.from_numpy(pictures).permute(0, 3, 1, 2).to(pixels) / 255


class Dark(Corruption):
    name, meaning = "dark", "stops less exposure: each halves the pixels' values"
    heaviest, limit, strengths = 8, 30, (1, 2, 3)

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(_vision().adjust_brightness(pixels, 2**-sigma))


class Bright(Corruption):
    name, meaning = "bright", "stops more exposure: each doubles the pixels' values, up to white"
    heaviest, limit, strengths = 6, 30, (0.5, 1, 2)

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(_vision().adjust_brightness(pixels, 2**sigma))


class Contrast(Corruption):
    name, meaning = "contrast", "the share of the contrast that is lost"
    heaviest, limit, strengths = 0.99, 1, (0.4, 0.6, 0.8)

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(_vision().adjust_contrast(pixels, 1 - sigma))


class LowResolution(Corruption):
    name, meaning = "low-resolution", "shrunk to 1 / (1 + σ) of its side, and enlarged again"
    heaviest, limit, strengths, in_pixels = 24, 1000, (1, 3, 5), True

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        size = list(pixels.shape[2:])
        small = _vision().resize(pixels, [max(round(side / (1 + sigma)), 1) for side in size])
        return torch.as_tensor(_vision().resize(small, size))


class Rotate(Corruption):
    name, meaning = "rotate", "degrees, to the left for half of the images and else to the right"
    heaviest, limit, strengths = 90, 180, (5, 15, 30)

    def apply(self, pixels: torch.Tensor, sigma: float, angles: torch.Tensor) -> torch.Tensor:
        """The corners are filled by reflection, since black ones would do damage of their own."""
        height, width = pixels.shape[2:]
        turn = torch.where(angles < 0, -math.radians(sigma), math.radians(sigma))
        cos, sin, zero = turn.cos(), turn.sin(), torch.zeros_like(turn)
        moves = torch.stack([cos, -sin * height / width, zero, sin * width / height, cos, zero], 1)
        grid = F.affine_grid(moves.view(-1, 2, 3).to(pixels), list(pixels.shape), False)
        return F.grid_sample(pixels, grid, padding_mode="reflection", align_corners=False)


CAMERA = "camera"
CORRUPTIONS = (Blur(), Motion(), Jpeg(), Dark(), Bright(), Contrast(), LowResolution(), Rotate())
