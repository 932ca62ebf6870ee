"""A model as its source gives it, before it has seen an image."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shaken._data.classes import Classes, Members
from shaken._labels.overlap import TrainingImages
from shaken._models.metadata import Stated
from shaken._models.preprocess import Preprocess
from shaken._store.model import Architecture, Origin


@dataclass(frozen=True)
class Loaded:
    module: nn.Module
    preprocess: Preprocess = field(default_factory=Preprocess)
    classes: Classes | None = None
    outputs: str | None = None
    architecture: Architecture | None = None  # enough to build it again without the user's code
    function: Callable[[Any], Any] | None = None  # preprocessing that only code can describe
    name: str = ""
    trained_on: TrainingImages = field(default_factory=TrainingImages)  # known if `train` made it
    held_out_split: str | None = None  # the split from which `train` kept images aside
    origin: Origin | None = None  # None where loading it again would run the user's code
    # Only a mean and std from the user may be undone on data that is already normalised.
    states_normalisation: bool = False
    states_resize: bool = False
    class_map: Members | None = None
    scores_from: str | None = None
    stated: Stated = field(default_factory=Stated)  # until `Classifier` has applied it
