"""What a training script saved. Nothing in it is ever run."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from shaken._data.classes import parse_class_names
from shaken._errors import ShakenError, explained, listed, warn
from shaken._store.files import UNFINISHED_SUFFIX

State = dict[str, torch.Tensor]

_PLAIN = ("state_dict", "model_state_dict", "model", "net")
_AVERAGED = re.compile(r"(^|[._])ema([._]|$)", re.IGNORECASE)
_CLASS_KEYS = (
    "classes", "class_names", "classnames", "class_to_idx", "idx_to_class", "id2label", "label2id",
    "label_names", "names", "categories", "labels",
)  # fmt: skip
_DICTIONARY, _NO_ARRAY = re.compile("[Dd]ict$"), re.compile("(?!numpy)")
_DEPTH = 4


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: State  # wherever they lie in it, by their keys joined with dots
    class_names: list[str] | None = None

    def choose(self, prefixes: list[str]) -> str:
        """Among whole sets: the averaged one, as timm takes, or else the one with a usual key."""
        if len(prefixes) == 1:
            return prefixes[0]
        plain = [each for key in _PLAIN for each in prefixes if each.partition(".")[0] == key]
        usual = [each for each in plain if each.partition(".")[0] == plain[0].partition(".")[0]]
        chosen = [each for each in prefixes if _AVERAGED.search(each)][:1] or usual
        keys = [each.removesuffix(".") for each in (*chosen, *prefixes)]
        if len(chosen) != 1:
            raise ShakenError(
                f"{self.name} holds several models, under {listed(dict.fromkeys(keys))}. Name the "
                f"one you mean, as in --weights {self.name}:{keys[0]}"
            )
        other = next(key for key in keys if key != keys[0])
        warn(
            f"{self.name} holds several sets of weights, and {keys[0]!r} is used. For another, "
            f"pass --weights {self.name}:{other}"
        )
        return chosen[0]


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
    if key is not None:
        tensors = {path: value for path, value in tensors.items() if path.startswith(f"{key}.")}
    if not tensors:
        under = "" if key is None else f" under {key!r}"
        raise ShakenError(f"{name} holds no state dict{under}. Save model.state_dict().")
    return Checkpoint(name, tensors, _class_names(entries))


def with_plain_key(path: str) -> str:
    """As `FILE:KEY`, with the key of the plain weights, where averaged ones lie beside them."""
    if not Path(path).is_file():
        return path
    keys = {name.partition(".")[0] for name in read_checkpoint(Path(path)).tensors}
    plain = [key for key in _PLAIN if key in keys]
    return f"{path}:{plain[0]}" if plain and any(map(_AVERAGED.search, keys)) else path


class _Inert:
    """Stands in for any class or function that a checkpoint names, and only keeps its state."""

    state: object = None

    def __init__(self, *arguments: object) -> None:
        pass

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
    mend = "Copy it again, or save model.state_dict() alone."
    named = []
    with explained(problem, mend):
        if path.name.lower().removesuffix(UNFINISHED_SUFFIX).endswith(".safetensors"):
            return safetensors.torch.load(path.read_bytes())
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
    raise ShakenError(f"{problem}. {mend}")


def _is_a_module(value: object) -> bool:
    return isinstance(value, _Inert) and isinstance(value.state, dict) and "_modules" in value.state


def _whole_model(name: str) -> ShakenError:
    return ShakenError(
        f"{name} holds a whole pickled model, and opening that would run its code. If you trust "
        "it, load it yourself in a file.py:factory, or save model.state_dict()."
    )


def _entries(saved: object, path: str, depth: int = 0) -> Iterator[tuple[str, object]]:
    """Every value in nested mappings, the outer ones first."""
    if isinstance(saved, Mapping) and depth < _DEPTH:
        yield from ((f"{path}{key}", value) for key, value in saved.items())
        for key, value in saved.items():
            yield from _entries(value, f"{path}{key}.", depth + 1)


def _class_names(entries: Mapping[str, object]) -> list[str] | None:
    for key in _CLASS_KEYS:
        for path, value in entries.items():
            if path.rpartition(".")[2].lower() == key and isinstance(value, list | tuple | dict):
                cells = [*value, *value.values()] if isinstance(value, dict) else value
                if any(isinstance(cell, str) for cell in cells):
                    with suppress(ShakenError):
                        return parse_class_names(value)
    return None
