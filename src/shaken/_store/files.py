"""Writes that leave the old file or the whole new one, never half of one."""

import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from shaken._arrays import Array
from shaken._errors import ShakenError

Location = str | os.PathLike[str]
Json = dict[str, Any]  # only at the edge: what `to_dict` returns, or another library wrote
Arrays = dict[str, NDArray[Any]]

UNFINISHED_SUFFIX = ".partial"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_NAMES, _CHECKSUM = "names", "sha256"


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
def locked(path: Path, lock_file: Path) -> Iterator[None]:
    """Be the only writer of `path`."""
    lock = FileLock(lock_file, timeout=0)
    with writing(path):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise ShakenError(
                f"Another process is writing to {path}. Wait for it, or name another place."
            ) from None
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            raise ShakenError(
                f"The file system of {path} has no locks, so two writers could mix their work. "
                "Write to a local disk, and copy the result."
            ) from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()


def scratch_of(path: Path) -> Path:
    return path.with_name(path.name + UNFINISHED_SUFFIX)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`. It is removed if the block fails."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch_of(path)
        except BaseException:
            with suppress(OSError):
                scratch_of(path).unlink()
            raise


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, which takes the place of `path` once the block ends well."""
    with staged(path) as scratch:
        yield scratch
        sync(scratch)
        scratch.replace(path)


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    raise NotImplementedError(type(value))


def encoded(record: object) -> bytes:
    return msgspec.json.encode(record, enc_hook=_plain)


def hash_of(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def as_dict(record: msgspec.Struct | Json) -> Json:
    """A fresh copy, as its JSON would be read."""
    plain: Json = msgspec.json.decode(encoded(record))
    return plain


def to_json(document: object) -> str:
    return json.dumps(msgspec.json.decode(encoded(document)), indent=1)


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
