"""Data sets that torchvision downloads."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from shaken._data.arrays import Stack, to_numpy
from shaken._data.images import Images, Labels, Split
from shaken._errors import explained

DOWNLOADS = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}


def download(name: str, split: Split) -> Images:
    import torch
    import torchvision

    splits = ("train", "test")
    train = split.choose(splits) == "train"
    root = Path(torch.hub.get_dir()).parent / "datasets"
    with (
        explained(f"Could not download {name}", "Check the network, or name a local copy."),
        redirect_stdout(sys.stderr),
    ):
        dataset = getattr(torchvision.datasets, DOWNLOADS[name])(root, train=train, download=True)
    return Images.numbered(
        Stack(to_numpy(dataset.data)),
        len(dataset),
        Labels.of(to_numpy(dataset.targets), class_names(dataset)),
        splits,
    )


def class_names(dataset: object) -> list[str] | None:
    """A torchvision data set's classes. Its MNIST calls them "0 - zero", which no model does."""
    names = getattr(dataset, "classes", None)
    if names is None or names[0] == "0 - zero":
        return None
    # The items' numbers come from this, and a folder's `find_classes` may give them in any order.
    numbers = getattr(dataset, "class_to_idx", {})
    if sorted(numbers.values()) == list(range(len(names))) and numbers.keys() == set(names):
        return sorted(names, key=numbers.__getitem__)
    return list(names)
