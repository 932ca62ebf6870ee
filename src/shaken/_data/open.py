"""Which reader takes which DATA."""

import os
from dataclasses import replace
from pathlib import Path

from shaken._data.cifar import cifar_splits, read_cifar
from shaken._data.download import DOWNLOADS, download
from shaken._data.folder import list_files, only_images, read_folder
from shaken._data.idx import idx_splits, read_idx
from shaken._data.images import Images, Split
from shaken._data.npz import read_npz
from shaken._data.parquet import parquet_splits, read_parquet_images
from shaken._data.table import TABLE_SUFFIXES, label_from_table, read_table
from shaken._errors import ShakenError, listed, require_count
from shaken._store.files import Location

_FORMS = "a folder of images, a table, IDX files, Parquet, .npz or CIFAR's binary batches"


def open_images(
    data: object,
    *,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    preferred_split: str = "test",
) -> Images:
    require_count("--limit", limit)
    require_count("--seed", seed, least=0)
    choice = Split(split, preferred_split)
    table = None if labels is None or labels in ("none", "folders") else Path(labels)
    own_labels = "none" if table else None if labels is None else str(labels)
    if isinstance(data, Images):
        images = data
    elif isinstance(data, str | os.PathLike):
        images = _read_path(data, choice, own_labels)
    else:
        from shaken._data.objects import read_object  # imports torch

        images = read_object(data, choice, own_labels != "none", None if table else limit, seed)
    if not len(images):
        raise ShakenError("The data holds no images. Check the path and the split.")
    if own_labels == "none":
        images = replace(images, labels=None)
    if table:
        images = label_from_table(images, table, choice)
    if split is not None and not set(images.splits) - {"all"}:
        raise ShakenError("The data has no splits. Leave out --split.")
    return images if limit is None else images.sample(limit, seed)


def describe_data(data: object) -> str:
    if isinstance(data, str | os.PathLike):
        return Path(data).absolute().name
    return f"the given {type(data).__name__}"


def _read_path(data: Location, split: Split, labels: str | None) -> Images:
    path = Path(data).expanduser().absolute()
    labelled = labels != "none"
    if not path.exists():
        if str(data).lower() in DOWNLOADS:
            return download(str(data).lower(), split)
        raise ShakenError(f"{data} does not exist. Name {_FORMS}, or one of {listed(DOWNLOADS)}.")
    if path.is_dir():
        root, names = path, list_files(path)
    elif path.suffix.lower() in TABLE_SUFFIXES:
        return read_table(path, split, labelled)
    elif path.suffix.lower() == ".npz":
        return read_npz(path, labelled)
    else:
        root, names = path.parent, [path.name]
    pictures = only_images(names)
    others = [root / name for name in sorted(set(names) - set(pictures))]
    # A packed data set often comes with a preview picture or two beside it.
    if len(pictures) <= 2:
        if idx := idx_splits(others):
            return read_idx(idx, split, labelled)
        if cifar := cifar_splits(others):
            return read_cifar(cifar, split)
        if parquet := parquet_splits(others):
            return read_parquet_images(parquet, split, labelled)
    if not pictures:
        raise ShakenError(f"Found no images in {data}. Name {_FORMS}.")
    return read_folder(root, pictures, split, labels)
