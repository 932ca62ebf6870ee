"""What every source of models gives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shaken._data.classes import Classes, Members
from shaken._labels.overlap import TrainingImages
from shaken._models.preprocess import Preprocess
from shaken._store.model import Architecture, Origin

OFFLINE_MEND = "Check the name and the network, or pass --weights with a local file."


@dataclass(frozen=True)
class Loaded:
    module: nn.Module
    preprocess: Preprocess = field(default_factory=Preprocess)
    classes: Classes | None = None
    outputs: str | None = None
    architecture: Architecture | None = (
        None  # enough to build the module again without the user's code
    )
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
    questions: Mapping[str, "Question"] = field(default_factory=dict)  # by the option that answers


@dataclass(frozen=True)
class Question:
    """Something about a model that can be read in several ways."""

    text: str
    advice: str
    readings: Mapping[str, Callable[[Loaded], Loaded]]
    presumed: tuple[str, ...] = ()  # those that hold unless a fact speaks against them


# Whether, of these readings, the named one agrees with what a job knows.
Fact = Callable[[Mapping[str, Loaded], str], bool]
