import csv
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import shaken

ROOT = Path(__file__).parent.parent


class SmallNet(nn.Module):
    """With batch norm, dropout, a residual path and tied weights, for 8 × 8 grey images."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.narrow = nn.Linear(512, 24)
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 24)
        self.second.weight = self.first.weight
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(24, 10)

    def forward(self, pixels):
        features = self.stem(pixels)
        features = self.narrow((features + self.inner(features)).relu().flatten(1))
        return self.head(self.dropout(self.second(self.first(features).relu())))


class Wrapped(nn.Module):
    """A network with something done to its input or its answer."""

    def __init__(self, inner, after=None, before=None):
        super().__init__()
        self.inner, self.after, self.before = inner, after, before

    def forward(self, pixels):
        answer = self.inner(self.before(pixels) if self.before else pixels)
        return self.after(answer) if self.after else answer


def as_pixels(images):
    return torch.from_numpy(images[:, None].astype(np.float32)) / 255


def write_folders(root, images, labels, names=None):
    paths = []
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        paths.append(f"{label if names is None else names[label]}/{row}.png")
        (root / paths[-1]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / paths[-1])
    return paths


def read_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def as_people_save(text):
    """A comma-separated table in the forms that spreadsheets give it."""
    header, *rows = text.splitlines()
    return {
        "semicolons": text.replace(",", ";"),
        "tabs": text.replace(",", "\t"),
        "bom and crlf": "\ufeff" + text.replace("\n", "\r\n"),
        "title": "Results, second batch\n\n" + text,
        "empty rows": "\n".join([header, ",", *rows[:2], "", *rows[2:], ",,", ""]),
        "capitals": "\n".join([header.replace("image", "Image").replace("label", "LABEL"), *rows]),
        "backslashes": text.replace("/", "\\"),
        "quotes and spaces": "\n".join(
            ", ".join(f'"{cell}"' for cell in line.split(",")) for line in (header, *rows)
        ),
    }


@contextmanager
def opened(browser, path):
    """A page in a browser. Whatever it logs or asks the network for fails the test."""
    url, faults = Path(path).resolve().as_uri(), []
    with browser.new_context() as context:
        page = context.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happened: faults.append(happened))
        page.on("request", lambda r: r.url.startswith((url, "data:")) or faults.append(r.url))
        page.goto(url)
        yield page
    assert not faults


COLOURS = ["red", "green", "blue"]


def swatches(count=12):
    """Speckled 8 × 8 pictures of each of `COLOURS` in turn, and their numbers."""
    labels = np.arange(count) % 3
    images = np.random.default_rng(count).integers(50, size=(count, 8, 8, 3), dtype=np.uint8)
    images[np.arange(count), :, :, labels] += 150
    return images, labels


def colour_reader(gain=6.0):
    """Its logits are a picture's mean red, green and blue, times `gain`, less 1."""
    head = nn.Linear(3, 3)
    head.weight.data, head.bias.data = gain * torch.eye(3), -torch.ones(3)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def clean_audit(model, data, **options):
    options.setdefault("classes", COLOURS)
    return shaken.audit(model, data, noise="dark:0.1", progress=False, **options).to_dict()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
