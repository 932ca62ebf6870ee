"""Models in the user's own files: `file.py:factory`, and the folder that `train` writes."""

import importlib
import importlib.util
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shaken._data.classes import Classes
from shaken._errors import ShakenError, explained
from shaken._labels.overlap import TrainingImages
from shaken._models.architectures import build
from shaken._models.checkpoints import read_checkpoint
from shaken._models.hubs import build_hf, load_timm, load_torchvision
from shaken._models.loaded import Loaded
from shaken._models.preprocess import Preprocess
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

MODULE_PREFIX = "shaken_factory_"


def call_factory(spec: str) -> Any:
    where, _, name = spec.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise ShakenError(f"{where} does not exist. Check the path in {spec}.")
    # As when Python runs a script, its neighbours can be imported.
    folder = str(Path(where).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        with (
            explained(
                f"Could not build a model from {spec}",
                "Name a function that takes no arguments and returns one.",
            ),
            redirect_stdout(sys.stderr),
        ):
            module = _import_file(Path(where)) if is_file else importlib.import_module(where)
            return getattr(module, name)()
    finally:
        sys.path.remove(folder)


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
