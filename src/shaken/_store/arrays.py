"""Saved work: named arrays in one safetensors file, with a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from shaken._arrays import Array
from shaken._store.files import Arrays, write_bytes

_NAMES, _CHECKSUM = "names", "sha256"


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Arrays of one shape and type are stacked: a header has no room for a million names."""
    groups: dict[str, list[str]] = {}
    for name, array in arrays.items():
        groups.setdefault(f"{array.dtype}{array.shape}", []).append(name)
    packed = {group: np.stack([arrays[name] for name in names]) for group, names in groups.items()}
    packed[_NAMES] = np.frombuffer(json.dumps(groups).encode(), np.uint8)
    packed = {name: np.ascontiguousarray(array) for name, array in packed.items()}
    write_bytes(path, safetensors.numpy.save(packed | {_CHECKSUM: _checksum(packed)}))


def read_arrays(path: Path) -> tuple[Arrays, bool] | None:
    """The arrays and whether a checksum vouches for them. None if damaged."""
    try:
        packed = safetensors.numpy.load(path.read_bytes())
    except Exception:  # safetensors raises several kinds
        return None
    if _NAMES not in packed and _CHECKSUM not in packed:
        return packed, False
    if not np.array_equal(packed.pop(_CHECKSUM, []), _checksum(packed)):
        return None
    arrays: Arrays = {}
    for group, names in json.loads(packed[_NAMES].tobytes()).items():
        arrays |= zip(names, packed[group], strict=True)
    return arrays, True


def _checksum(arrays: Mapping[str, Array]) -> Array:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
    return np.frombuffer(digest.digest(), np.uint8)
