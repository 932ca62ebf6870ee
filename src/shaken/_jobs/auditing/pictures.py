"""The small pictures that an audit keeps, so that its report needs no data."""

from collections.abc import Sequence

import torch

from shaken._data.images import Images
from shaken._data.thumbnails import thumbnail
from shaken._engine.blocks import read_block
from shaken._engine.engine import Engine
from shaken._jobs.auditing.result import Audit
from shaken._jobs.thumbnails import thumbnails
from shaken._noise.keys import pixel_normal, view_uniform
from shaken._noise.kinds import PixelNoise, ViewNoise
from shaken._noise.settings import Setting
from shaken._report.audit_gallery import shaken_picture_name


def audit_pictures(
    audit: Audit, images: Images, engine: Engine, settings: Sequence[Setting]
) -> dict[str, bytes]:
    preprocess, seed, shown = engine.probed.preprocess, engine.blueprint.seed, audit._shown
    pictures = thumbnails(images, shown.rows(), preprocess)
    block = read_block(images, [shown.example], preprocess, views=True, strict=False)
    for at, setting in enumerate(settings if len(block) else ()):
        noise = setting.noise
        if isinstance(noise, PixelNoise):
            normal = pixel_normal(seed, 0, block.hashes, torch.empty_like(block.pixels))
            noisy = noise.shake(block.pixels.clone(), normal, setting.sigma)
            pictures[shaken_picture_name(at)] = thumbnail(noisy[0].permute(1, 2, 0).numpy())
        elif isinstance(noise, ViewNoise):
            usual = preprocess.clean_window(block.pictures[0].shape)
            window = noise.shake(usual, view_uniform(seed, 0), setting.sigma)
            pictures[shaken_picture_name(at)] = thumbnail(
                preprocess.view(block.pictures[0], window)
            )
    return pictures
