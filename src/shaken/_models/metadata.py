"""What a checkpoint or an ONNX file says of its own classes and preprocessing."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch
from torch import nn

from shaken._data.classes import Classes, parse_class_names
from shaken._errors import ShakenError
from shaken._models.imagenet import recognise
from shaken._models.preprocess import LONGEST_SIDE, Size
from shaken._models.structure import first_layer

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # mean and std

_CLASS_KEYS = (
    "classes", "class_names", "classnames", "class_to_idx", "idx_to_class", "id2label", "label2id",
    "label_names", "class_labels", "label_to_idx", "idx_to_label", "class2idx", "idx2class",
    "label2idx", "idx2label", "label_map", "names", "categories", "labels",
)  # fmt: skip
_MEAN = re.compile(
    r"(?P<start>(?P<within>.*\.)?((img|image|input|pixel|rgb|data|norm)[a-z]*_)*)mean(?P<end>s?)"
)
# A single mean and std are rather a metric's, if they stand elsewhere or the std is tiny.
_LEAST_STD = 0.05
_SETTINGS = re.compile(r"arg|cfg|conf|param|opt|setting|meta|norm|process|transform|data")
_OTHER_SETTINGS = re.compile(r"(noise|init|prior)\.$")  # which have a mean and std too
_SIZE = re.compile(r"imgsz|(img|image|im|input|(val_|eval_|test_)?crop)_?(size|shape)|resolution")
_SHORTEST_SIDE = 4


@dataclass(frozen=True)
class Stated:
    """Each value stands under the key at which the file has it."""

    file: str = ""
    classes: dict[str, Classes] = field(default_factory=dict)  # one list for each order
    normalisations: dict[str, Normalisation] = field(default_factory=dict)
    sizes: dict[str, Size] = field(default_factory=dict)


def stated_in(
    file: str, entries: Mapping[str, object], module: nn.Module, widths: Sequence[int | None]
) -> Stated:
    """`entries` are the file's plain values, by their keys joined with dots.

    `widths` are those of the model's outputs, where None fits any number of names.
    """
    entries = {path.lower(): value for path, value in entries.items()}
    normalisations = _normalisations(entries)
    first = first_layer(module)
    # Before a linear layer, "input_size" counts all pixels.
    flat = (first.in_features,) * 2 if isinstance(first, nn.Linear) else None
    return Stated(
        file,
        _class_orders(entries, widths),
        {key: each for key, each in normalisations.items() if not _subtracts(module, each[0])},
        {key: size for key, size in _sizes(entries, normalisations).items() if size != flat},
    )


def first_moved(own: Classes, other: Classes) -> int | None:
    """The first output that they name differently, if `other` has its names in another order."""
    if len(own) != len(other) or own.ids == Classes.numbered(len(own)).ids:
        return None
    ours, theirs = ([name.casefold() for name in each.ids] for each in (own, other))
    differing = [at for at in range(len(own)) if ours[at] != theirs[at]]
    moved = {ours[at] for at in differing} & {theirs[at] for at in differing}
    # Among many new names, a few may be those of other classes by chance.
    return differing[0] if moved and 2 * len(moved) >= len(differing) else None


def parsed(metadata: Mapping[str, str]) -> dict[str, object]:
    """Metadata holds only text: JSON, a Python literal, or a list with commas or line ends."""

    def value_of(text: str) -> object:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(text)
        return re.split("\n" if "\n" in text else ",", text)

    return {key: value_of(text.strip()) for key, text in metadata.items()}


def _class_orders(
    entries: Mapping[str, object], widths: Sequence[int | None]
) -> dict[str, Classes]:
    found: dict[str, Classes] = {}
    for key, (path, value) in product(_CLASS_KEYS, entries.items()):
        names = _names(value) if path.rpartition(".")[2] == key else []
        if names and any(width is None or max(width, 2) == len(names) for width in widths):
            classes = recognise(names)
            if all(first_moved(earlier, classes) is not None for earlier in found.values()):
                found[path] = classes
    return found


def _names(value: object) -> list[str]:
    """Empty for anything but a list or dictionary of class names."""
    if isinstance(value, list | tuple | dict):
        cells = [*value, *value.values()] if isinstance(value, dict) else value
        if any(isinstance(cell, str) for cell in cells):
            with suppress(ShakenError):
                return parse_class_names(value)
    return []


def _numbers(value: object) -> list[float]:
    """Empty for anything but one to three of them."""
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")]
    with suppress(TypeError, ValueError):
        numbers = np.ravel(np.asarray(value, float))
        if len(numbers) <= 3 and np.isfinite(numbers).all():
            return [float(f"{number:.7g}") for number in numbers]
    return []


def _normalisations(entries: Mapping[str, object]) -> dict[str, Normalisation]:
    found = {}
    for path, value in entries.items():
        if not (key := _MEAN.fullmatch(path)):
            continue
        mean, std = _numbers(value), _numbers(entries.get(f"{key['start']}std{key['end']}"))
        if {len(mean), len(std)} - {1, 3} or min(mean) < 0 or min(std) <= 0:
            continue
        scale = 255 if max(mean) > 1 or min(std) > 2 else 1  # they are of pixels from 0 to 255
        if _OTHER_SETTINGS.search(key["within"] or ""):
            continue
        is_a_setting = not key["within"] or _SETTINGS.search(key["within"])
        if len(mean) == 3 or (is_a_setting and min(std) / scale >= _LEAST_STD):
            found[path] = tuple(each / scale for each in mean), tuple(each / scale for each in std)
    return found


def _subtracts(module: nn.Module, mean: Sequence[float]) -> bool:
    """Whether the model has this mean among its own values, and so normalises by itself."""
    attributes = (vars(part).get("mean") for part in module.modules())
    for value in (*module.buffers(), *attributes) if any(mean) else ():
        if isinstance(value, torch.Tensor | list | tuple | float):
            own = torch.as_tensor(value).flatten()
            if len(own) == len(mean) and torch.tensor(mean).allclose(own.cpu().float()):
                return True
    return False


def _sizes(entries: Mapping[str, object], normalisations: Mapping[str, object]) -> dict[str, Size]:
    found = {}
    # A bare "size" may be anything's, unless it stands beside the mean.
    beside = {path.removesuffix("mean") + "size" for path in normalisations}
    for path, value in entries.items():
        if _SIZE.fullmatch(path.rpartition(".")[2]) or path in beside:
            sides = [side for side in _numbers(value) if side not in (1, 3)]  # less the channels
            if len(sides) in (1, 2) and all(
                side % 1 == 0 and _SHORTEST_SIDE <= side <= LONGEST_SIDE for side in sides
            ):
                found[path] = int(sides[0]), int(sides[-1])
    # A crop comes last, after any resizing.
    return {path: size for path, size in found.items() if "crop" in path} or found
