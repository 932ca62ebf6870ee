"""The folder that `train` writes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shaken._data.classes import Classes
from shaken._errors import ShakenError
from shaken._labels.overlap import TrainingImages
from shaken._models.architectures import build
from shaken._models.checkpoints import read_checkpoint
from shaken._models.preprocess import Preprocess
from shaken._models.sources.from_hf import build_hf
from shaken._models.sources.from_timm import load_timm
from shaken._models.sources.from_torchvision import load_torchvision
from shaken._models.sources.loaded import Loaded
from shaken._models.weights import load_weights, weight_sets
from shaken._store.manifest import checked_file, read_manifest
from shaken._store.model import (
    TRAINING_IMAGES,
    WEIGHTS,
    HfArchitecture,
    ModelManifest,
    OwnArchitecture,
    TimmArchitecture,
)


def load_folder(folder: Path) -> Loaded:
    architecture = read_manifest(folder, ModelManifest).architecture
    if architecture is None:
        raise ShakenError(
            f"{folder} was trained from your own code, which opening a folder never runs. "
            f"Name that model again, with --weights {folder}."
        )
    if isinstance(architecture, OwnArchitecture):
        empty = Loaded(build(architecture.name, architecture.shape, architecture.outputs))
    elif isinstance(architecture, HfArchitecture):
        empty = build_hf(architecture)
    else:
        load = load_timm if isinstance(architecture, TimmArchitecture) else load_torchvision
        empty = load(architecture.name, False)
    return with_folder(replace(empty, architecture=architecture), folder)


def with_folder(loaded: Loaded, folder: Path) -> Loaded:
    """`loaded` with the folder's weights, preprocessing and classes."""
    manifest = read_manifest(folder, ModelManifest)
    checkpoint = read_checkpoint(checked_file(folder, manifest, WEIGHTS))
    module: Any = loaded.module
    if getattr(module, "num_classes", None) == 0 and hasattr(module, "reset_classifier"):
        module.reset_classifier(len(manifest.classes))  # a timm backbone that came without a head
    load_weights(loaded.module, checkpoint, weight_sets(checkpoint, loaded.module)[0])
    return replace(
        loaded,
        preprocess=Preprocess.from_record(manifest.preprocess),
        classes=Classes(manifest.classes),
        outputs=manifest.outputs,
        trained_on=training_images_of(folder),
        held_out_split=manifest.training.held_out_split,
    )


def training_images_of(folder: Path) -> TrainingImages:
    manifest = read_manifest(folder, ModelManifest)
    if TRAINING_IMAGES in manifest.files:
        return TrainingImages.from_bytes(
            checked_file(folder, manifest, TRAINING_IMAGES).read_bytes()
        )
    checksums = [int(manifest.identity.pixels, 16) % 2**64] if manifest.identity.pixels else []
    return TrainingImages(checksums=np.array(checksums, np.uint64))
