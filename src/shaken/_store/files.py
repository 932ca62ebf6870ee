"""Writes that leave the old file or the whole new one, never half of one."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from shaken._errors import ShakenError, explained

Location = str | os.PathLike[str]
Json = dict[str, Any]  # only at the edge: what `to_dict` returns, or another library wrote
Arrays = dict[str, NDArray[Any]]

UNFINISHED_SUFFIX = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShakenError(
            f"Could not write {path}: {error.strerror or error}. Free some space or check the "
            "path, then run the same command again; saved work is kept."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block ends well."""
    scratch = path.with_name(path.name + UNFINISHED_SUFFIX)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


def encoded(record: object) -> bytes:
    return msgspec.json.encode(record, enc_hook=_plain)


def as_dict(record: msgspec.Struct) -> Json:
    """A fresh copy, as its JSON would be read."""
    plain: Json = msgspec.json.decode(encoded(record))
    return plain


def to_json(document: object) -> str:
    return json.dumps(msgspec.json.decode(encoded(document)), indent=1)


def write_json(path: Path, record: msgspec.Struct) -> None:
    write_bytes(path, (to_json(record) + "\n").encode())


def write_arrays(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(packed))


def read_arrays(path: Path) -> Arrays:
    with explained(f"{path} is missing or damaged", "Delete it and run the job again."):
        return safetensors.numpy.load(path.read_bytes())
