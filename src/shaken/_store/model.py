"""A trained model's records, and where a result's model and data lie."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict, replace

from shaken._store.files import Json
from shaken._store.identity import Behaviour, Preprocessing
from shaken._store.manifest import Manifest
from shaken._store.run_records import FastPath

WEIGHTS = "weights.safetensors"
TRAINING_IMAGES = "training-images.safetensors"
CHECKPOINT = "checkpoint.safetensors"  # while training is unfinished
Record = TypeVar("Record", bound=Struct)

# What stands before the path in a MODEL string. A name on a hub has no path, and doesn't match.
_BEFORE_A_PATH = re.compile(r"hf:(?=[./]|\w:)|timm:local-dir:|(?!hf:|timm:|torchvision:)")


class Origin(Struct, frozen=True, omit_defaults=True):
    """The MODEL and --weights that load a model again."""

    model: str
    weights: str | None = None


class StoredPath(Struct, frozen=True):
    """A file or a folder that a result refers to."""

    path: str


class OwnArchitecture(Struct, frozen=True, tag_field="source", tag="shaken"):
    name: str
    shape: tuple[int, ...]
    outputs: int


class HfArchitecture(Struct, frozen=True, tag_field="source", tag="hf"):
    config: Json  # as transformers writes and reads it


class TimmArchitecture(Struct, frozen=True, tag_field="source", tag="timm"):
    name: str


class TorchvisionArchitecture(Struct, frozen=True, tag_field="source", tag="torchvision"):
    name: str


Architecture = OwnArchitecture | HfArchitecture | TimmArchitecture | TorchvisionArchitecture


class TrainingIdentity(Struct, frozen=True, kw_only=True):
    starting_weights: str = field(name="starting weights")
    data: str
    preprocessing: Preprocessing
    recipe: dict[str, bool | int | float | None]
    epochs: int
    seed: int
    pixels: str | UnsetType = UNSET  # known once the images are read
    classes: tuple[str, ...] | UnsetType = UNSET
    behaviour: Behaviour | UnsetType = UNSET  # of a model that is not ours, at the start


class Training(Struct, frozen=True):
    data: str
    images: int
    unreadable: dict[str, str]
    losses: list[float]
    test_accuracy: float | None = None
    fast_paths: list[FastPath] = []
    held_out: int = 0  # images
    held_out_accuracy: float | None = None
    held_out_split: str | None = None


class BegunModel(Manifest[TrainingIdentity], frozen=True, kw_only=True, tag="model"):
    pass


class ModelManifest(BegunModel, frozen=True, kw_only=True, tag="model"):
    architecture: Architecture | None  # None for the user's own code
    preprocess: Preprocessing
    classes: tuple[str, ...]
    outputs: str | None
    training: Training


def with_path(model: str, change: Callable[[str], str]) -> str:
    """The MODEL string with its path changed, if it has one."""
    found = _BEFORE_A_PATH.match(model)
    return model if found is None else found[0] + change(model[found.end() :])


def stored_path_of(data: object) -> StoredPath | None:
    if isinstance(data, str | os.PathLike) and (path := Path(data).expanduser()).exists():
        return StoredPath(str(path.absolute()))
    return None


def relative_path(path: str, folder: Path) -> str:
    if Path(path).drive != folder.absolute().drive:  # on Windows, no way leads there
        return f"./{Path(path).name}"
    return f"./{Path(os.path.relpath(path, folder)).as_posix()}"


def absolute_path(path: str, folder: Path) -> str:
    # The folder may be named through a link, or have moved while the model stayed here.
    places = folder / path, folder.resolve() / path, Path(path.replace("../", ""))
    paths = [os.path.normpath(place.absolute()) for place in places]
    return next(filter(_exists, paths), paths[0])


def without_folder(names: Collection[str]) -> list[str]:
    """Images' names, with those that are absolute paths taken from the folder that they share."""
    folders = [path.parent for path in map(Path, names) if path.is_absolute()]
    if not folders:
        return list(names)
    shared = Path(os.path.commonpath(folders))
    return [
        Path(name).relative_to(shared).as_posix() if Path(name).is_absolute() else name
        for name in names
    ]


def _exists(path: str) -> bool:
    """Also as FILE:KEY."""
    return Path(path).exists() or Path(path.rpartition(":")[0]).is_file()


def with_paths(record: Record, change: Callable[[str], str]) -> Record:
    """With each path of a model or of data changed, however deep it lies."""
    if isinstance(record, StoredPath):
        return replace(record, path=change(record.path))
    if isinstance(record, Origin):
        weights = record.weights and change(record.weights)
        return replace(record, model=with_path(record.model, change), weights=weights)
    parts = {name: part for name, part in asdict(record).items() if isinstance(part, Struct)}
    return replace(record, **{name: with_paths(part, change) for name, part in parts.items()})
