"""What a training script saved. Nothing in it is ever run."""

import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from shaken._errors import ShakenError, explained
from shaken._models.metadata import parsed
from shaken._store.files import UNFINISHED_SUFFIX

State = dict[str, torch.Tensor]

_DICTIONARY, _NO_ARRAY = re.compile("[Dd]ict$"), re.compile("(?!numpy)")
_DEPTH = 4
_SHADOWS = "shadow_params"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: State  # wherever they lie in it, by their keys joined with dots
    settings: dict[str, object]  # its plain values, likewise
    key: str | None = None  # of the set of weights that the user named
    # Averaged parameters as torch-ema saves them, without names or buffers.
    shadows: dict[str, list[torch.Tensor]] = field(default_factory=dict)


def read_checkpoint(source: Path | Mapping[str, Any]) -> Checkpoint:
    name, key, saved = "The state dict", None, source
    if isinstance(source, Path):
        file, _, after = str(source).rpartition(":")
        if not source.exists() and file and Path(file).is_file():
            source, key = Path(file), after
        name, saved = str(source), _read(source)
    entries = dict(_entries(saved, ""))
    tensors = {path: value for path, value in entries.items() if isinstance(value, torch.Tensor)}
    if not tensors and any(_is_a_module(each) for each in (saved, *entries.values())):
        raise _whole_model(name)
    shadows = {
        path: list(value.values() if isinstance(value, Mapping) else value)
        for path, value in entries.items()
        if path.endswith(_SHADOWS) and isinstance(value, Mapping | list | tuple) and value
    }
    if key:
        key = next((path for path in shadows if path == f"{key}.{_SHADOWS}"), key)
        shadows = {path: value for path, value in shadows.items() if path == key}
    if key and not shadows:  # which need the buffers of the plain weights
        tensors = {path: value for path, value in tensors.items() if path.startswith(f"{key}.")}
    if not tensors:
        under = "" if key is None else f" under {key!r}"
        raise ShakenError(f"{name} holds no state dict{under}. Save model.state_dict().")
    return Checkpoint(name, tensors, dict(_entries(_settings(saved), "")), key, shadows)


class _Inert:
    """Stands in for any class or function that a checkpoint names, and only keeps its state."""

    arguments: tuple[object, ...] = ()
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _InertDictionary:
    """The same for kinds of dictionary, which torch fills only if they are its own."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ShakenError(f"{path} does not exist. Check the path of --weights.")
    problem = f"{path} is cut short, or holds more than tensors"
    hint = "Copy it again, or save model.state_dict() alone."
    named = []
    with explained(problem, hint):
        if path.name.lower().removesuffix(UNFINISHED_SUFFIX).endswith(".safetensors"):
            with safetensors.safe_open(path, "pt") as file:
                metadata = parsed(file.metadata() or {})
            return metadata | safetensors.torch.load(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                    raise _whole_model(str(path))
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    # A name doesn't tell whether its class is a kind of dictionary, so both are tried.
    for is_dictionary in (_DICTIONARY.search, _NO_ARRAY.match):
        stand_ins: list[Any] = [
            (_InertDictionary if is_dictionary(n) else _Inert, n) for n in named
        ]
        # Not quoted: torch's text advises switching the safeguard off.
        with suppress(Exception), torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    if any(name.startswith("torch.nn.modules.") for name in named):
        raise _whole_model(str(path))
    raise ShakenError(f"{problem}. {hint}")


def _is_a_module(value: object) -> bool:
    return isinstance(value, _Inert) and isinstance(value.state, dict) and "_modules" in value.state


def _whole_model(name: str) -> ShakenError:
    return ShakenError(
        f"{name} holds a whole pickled model, and opening that would run its code. If you trust "
        "it, load it yourself in a file.py:factory, or save model.state_dict()."
    )


def _holds_tensors(saved: object) -> bool:
    return isinstance(saved, Mapping) and any(map(torch.is_tensor, saved.values()))


def _entries(saved: object, path: str, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Every value in nested mappings and in lists of state dicts, the outer ones first."""
    if isinstance(saved, list | tuple) and any(map(_holds_tensors, saved)):
        saved = dict(enumerate(saved))
    if isinstance(saved, Mapping) and depth < _DEPTH:
        yield from ((f"{path}{key}", value) for key, value in saved.items())
        for key, value in saved.items():
            yield from _entries(value, f"{path}{key}.", depth + 1)


def _settings(saved: object, depth: int = 0) -> object:
    """Its plain values, with those of objects such as a script's arguments, but no weights."""
    if isinstance(saved, _Inert):
        saved = saved.state if isinstance(saved.state, dict) else _plain_values(saved)
    elif isinstance(saved, Namespace):
        saved = vars(saved)
    if isinstance(saved, torch.Tensor):
        return saved.flatten().tolist() if saved.numel() <= 3 and not saved.is_quantized else None
    if depth > _DEPTH:
        return None
    if isinstance(saved, list | tuple) and len(saved) <= 3:
        return [_settings(each, depth + 1) for each in saved]
    if isinstance(saved, Mapping):
        is_state = any(str(key).rpartition(".")[2] == "weight" for key in saved)
        return {
            key: _settings(value, depth + 1)
            for key, value in saved.items()
            if not (is_state and isinstance(value, torch.Tensor))
        }
    return saved


def _plain_values(array: _Inert) -> list[Any] | None:
    """A NumPy array's names, or its few floats. It is saved as its type and its bytes."""
    parts = array.state if isinstance(array.state, tuple) else array.arguments
    kinds = [each.arguments[:1] for each in parts if isinstance(each, _Inert)]
    if len(kinds) != 1 or not kinds[0]:
        return None
    kind, raw = str(kinds[0][0]), parts[-1]
    if isinstance(raw, bytes) and (kind[:1] == "U" or (kind in ("f4", "f8") and len(raw) <= 24)):
        with suppress(TypeError, ValueError):
            return list(np.frombuffer(raw, kind).tolist())
    return raw if isinstance(raw, list) else None
