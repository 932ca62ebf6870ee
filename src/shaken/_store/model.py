"""The records of a trained model's folder."""

from msgspec import UNSET, Struct, UnsetType, field

from shaken._store.behaviour import Behaviour
from shaken._store.files import Json
from shaken._store.identity import Preprocessing
from shaken._store.manifest import Manifest
from shaken._store.run_records import FastPath

WEIGHTS = "weights.safetensors"
TRAINING_IMAGES = "training-images.safetensors"
CHECKPOINT = "checkpoint.safetensors"  # while training is unfinished


class Origin(Struct, frozen=True, omit_defaults=True):
    """The MODEL and --weights that load a model again."""

    model: str
    weights: str | None = None


class Whereabouts(Struct, frozen=True):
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
