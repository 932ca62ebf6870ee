"""Small worlds whose true error is known. Each has pictures, one model of them and a reviewer.

The top row of a picture holds the model's lead, which is its log-odds for class 1. The other rows
are texture, by which copies and bursts can be found.
"""

import csv
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.special import expit
from torch import nn

import shaken

GROUP = r"regex:(g.+)_"
QUIET = {"progress": False}

_GREYS_A_LEAD = 12
_UNSURE, _STUCK_AT = (0, 0.6), 4.5
_TRAINED, _POPULATION = 400, 250


def leads_of(pixels):
    """A trace of the texture keeps the scores of a scene's frames apart."""
    top, second = pixels[:, 0, 0].mean(1), pixels[:, 0, 1].mean(1)
    return (255 * top - 127.5) / _GREYS_A_LEAD + (second - 0.5) / 10


def model(pixels):
    return np.outer(leads_of(np.asarray(pixels)), [-0.5, 0.5])


class Network(nn.Module):
    """The same model in a form that `train` takes."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 2)
        self.head.weight.data, self.head.bias.data = torch.tensor([[-0.5], [0.5]]), torch.zeros(2)

    def forward(self, pixels):
        return self.head(leads_of(pixels)[:, None])


def _reader_of(column):
    """Its answers lie in the last bit of one pixel, where no fit finds them."""

    def rival(pixels):
        return np.outer((255 * np.asarray(pixels)[:, 0, -1, column]).round() % 2 - 0.5, [-3, 3])

    return rival


perfect_model, equal_model = _reader_of(0), _reader_of(1)


def painted(leads, truth, equal_answers, textures, random):
    images = textures.clip(0, 255).astype("u1")
    images[:, 0] = 127.5 + _GREYS_A_LEAD * leads[:, None] + random.random((len(leads), 8))
    images[:, -1, :2] = images[:, -1, :2] // 2 * 2 + np.stack([truth, equal_answers], 1)
    return images


@dataclass(frozen=True)
class Pictures:
    images: np.ndarray
    truth: np.ndarray
    groups: np.ndarray
    weights: np.ndarray | None = None  # in a population

    @cached_property
    def leads(self):
        return leads_of(self.images[:, None] / 255)

    @property
    def answers(self):
        return (self.leads > 0).astype(int)

    def mean(self, values, among=True):
        weights = self.weights * among
        return float(weights @ values / weights.sum()) if weights.any() else 0.0


@dataclass(frozen=True)
class Labelled:
    """Pictures as a user hands them over."""

    pictures: Pictures
    names: list[str]
    data: object  # an array or a folder
    reviews: dict[str, str]  # "" for a skipped image
    table: Path | None = None  # holds the labels of a folder
    by_a_pool: bool = False

    def for_a_test(self):
        """DATA and its labels, as keywords."""
        if isinstance(self.data, Path):
            return {"data": self.data, "labels": self.table}
        return {"data": (self.data, list(self.reviews.values()))}

    def reviews_of(self, decisions):
        if self.by_a_pool:
            return self.table
        rows = zip(decisions.image, decisions["asked"], strict=True)
        return {name: self.reviews[name] for name, asked in rows if asked and self.reviews[name]}

    def truth_of(self, names):
        truth = dict(zip(self.names, self.pictures.truth.astype(str), strict=True))
        return np.array([truth[name] for name in names], str)


def honest(pictures, random):
    return pictures.truth.astype(str)


def skips_hard_cases(pictures, random):
    """Nine in ten of those that the model gets wrong."""
    is_hard = (pictures.answers != pictures.truth) & (random.random(len(pictures.truth)) < 0.9)
    return np.where(is_hard, "", pictures.truth.astype(str))


def confirms(pictures, random):
    return pictures.answers.astype(str)


@dataclass(frozen=True)
class World:
    """By default the model is sure of 55% of the pictures, and nearly guesses on the others."""

    limit: float = 0.1
    scenes: int = 300  # in a sample
    unsure: float = 0.45
    sure: tuple[float, float] = (4, 8)  # the range of the other leads
    slips: float = 0.0  # the chance of an error however sure the model is
    frames: int = 1  # of a scene, with its label and its lead
    named: str | None = None  # if its frames look unrelated: the steps that are given --group
    stuck: float = 0.0  # the share of one frame, on which the model is sure and wrong
    trained: float = 0.0  # the share of training images, on which it is sure and right
    reviewer: object = honest
    pool: str | None = None  # its "table" or its "folders" stand in for the reviewer

    def group(self, first_step=False):
        return GROUP if self.named == "all" or (self.named and first_step) else None

    def model(self, folder):
        return _trained_model(Path(folder)) if self.trained else model

    def _chance_of_an_error(self, sureness):
        return self.slips + (1 - 2 * self.slips) * expit(-sureness)

    def _sureness(self, ranks):
        """From the least to the most, for ranks between 0 and 1."""
        steps = [0, self.unsure, self.unsure + 1e-9, 1]
        return np.interp(ranks, steps, [*_UNSURE, *self.sure])

    def _leads(self, truth, random):
        sureness = self._sureness(random.random(len(truth)))
        wrong = random.random(len(truth)) < self._chance_of_an_error(sureness)
        return np.where(truth != wrong, sureness, -sureness)

    def draw(self, random, size=1.0):
        scenes = round(size * self.scenes)
        truth, groups = random.permutation(scenes) % 2, np.arange(scenes).repeat(self.frames)
        leads, equal = self._leads(truth, random), self._leads(truth, random) > 0
        textures = random.uniform(40, 216, (len(groups), 8, 8))
        if self.frames > 1 and not self.named:
            textures = textures[groups] + random.normal(0, 12, textures.shape)
        truth = truth[groups]
        images = painted(leads[groups], truth, equal[groups], textures, random)
        rows = np.flatnonzero(random.random(len(groups)) < self.stuck)
        images[rows], truth[rows], groups[rows] = _stuck_frame(), 0, scenes
        if self.trained:
            rows = random.permutation(len(groups))[: round(self.trained * len(groups))]
            seen = random.choice(_TRAINED, len(rows), replace=len(rows) > _TRAINED)
            images[rows], truth[rows] = (each[seen] for each in _training_set())
        order = random.permutation(len(groups)) if self.named else np.arange(len(groups))
        return Pictures(images[order], truth[order], groups[order])

    @cached_property
    def population(self):
        """New pictures at even ranks, each with both labels at their chances."""
        random = np.random.default_rng(0)
        sureness = self._sureness((np.arange(_POPULATION) + 0.5) / _POPULATION).repeat(2)
        answers, wrong = np.arange(2 * _POPULATION) // 2 % 2, np.arange(2 * _POPULATION) % 2
        weights = abs(1 - wrong - self._chance_of_an_error(sureness)) / _POPULATION
        textures, truth = random.uniform(40, 216, (len(wrong), 8, 8)), answers ^ wrong
        images = painted((2 * answers - 1) * sureness, truth, truth, textures, random)
        images[1::2] = images[::2]
        return Pictures(
            np.append(images, [_stuck_frame()], 0),
            np.append(truth, 0),
            np.arange(len(truth) + 1),
            np.append((1 - self.stuck) * weights, self.stuck),
        )

    @cached_property
    def best_coverage(self):
        """Of any threshold that keeps the limit."""
        everyone = self.population
        order = np.argsort(-abs(everyone.leads))
        accepted = np.cumsum(everyone.weights[order])
        errors = np.cumsum((everyone.weights * (everyone.answers != everyone.truth))[order])
        return accepted[errors <= self.limit * accepted].max(initial=0)

    def labelled(self, folder, seed, size=1.0, as_files=False):
        """Jobs that ask for the same sample share it, and so its files."""
        return _labelled(self, Path(folder), seed, size, bool(as_files or self.named or self.pool))

    def at_first(self):
        """For a first gate, which has a few honest labels of single frames."""
        scenes = 100 if self.reviewer is honest and self.scenes > 100 else 8
        return replace(self, scenes=scenes, frames=1, reviewer=honest, pool=None)


@cache
def _stuck_frame():
    random, one = np.random.default_rng(1), np.ones(1, int)
    return painted(_STUCK_AT * one, 0 * one, one, random.uniform(40, 216, (1, 8, 8)), random)[0]


@cache
def _training_set():
    pictures = World(scenes=_TRAINED, unsure=0).draw(np.random.default_rng(2))
    return pictures.images, pictures.answers


@cache
def _trained_model(folder):
    """It hardly moves, so it stays the world's model, and knows what it was trained on."""
    options = {"epochs": 1, "learning_rate": 1e-9, "recipe": "paper", **QUIET}
    return shaken.train(Network(), _training_set(), out=folder / "model", **options)


def write_pictures(folder, images, names):
    for name, image in zip(names, images, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return folder


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@cache
def _labelled(world, root, seed, size, as_files):
    random = np.random.default_rng([seed, round(size * world.scenes)])
    pictures = world.draw(random, size)
    labels, rows = world.reviewer(pictures, random).tolist(), range(len(pictures.truth))
    if not as_files:
        names = list(map(str, rows))
        return Labelled(pictures, names, pictures.images, dict(zip(names, labels, strict=True)))
    folder = root / f"sample-{len(list(root.glob('sample-*')))}"
    names = [f"{row}.png" for row in rows]
    if world.named:  # no two samples share a group
        names = [f"g{len(rows)}-{pictures.groups[row]}_{names[row]}" for row in rows]
    reviews = dict(zip(names, labels, strict=True))
    photos = write_pictures(folder / "photos", pictures.images, names)
    if world.pool is None:
        table = write_table(folder / "labels.csv", ["image", "label"], reviews.items())
        return Labelled(pictures, names, photos, reviews, table)
    options = {"model": model, "classes": "0,1", "answers": reviews, **QUIET}
    if world.pool == "folders":
        options["folders"] = folder / "sorted"
    assert shaken.annotate(photos, max_error=0.6, out=folder / "pool", **options).certified
    if world.pool == "folders":
        return Labelled(pictures, names, folder / "sorted", reviews, None, True)
    return Labelled(pictures, names, photos, reviews, folder / "pool/labels.csv", True)


# Where the model errs over the limit at every score, any certificate is false. In five
# scenes it is usually right on all, which looks like proof to a job that counts their frames.
_OVERCONFIDENT = {"limit": 0.05, "slips": 0.055, "unsure": 0.0, "sure": (6, 6)}

WORLDS = {
    "independent images": World(),
    "short bursts": World(scenes=200, frames=3),
    "long bursts": World(scenes=5, frames=60, **_OVERCONFIDENT),
    "small named groups": World(scenes=200, frames=2, named="all"),
    "large groups, named once": World(scenes=5, frames=60, named="first", **_OVERCONFIDENT),
    "a stuck frame": World(scenes=400, stuck=0.15),
    "skipped hard cases": World(reviewer=skips_hard_cases),
    # People's labels are the truth of every promise, so their slips are errors of the model.
    "a reviewer who errs on 3%": World(limit=0.05, scenes=1100, unsure=0.0, slips=0.027),
    "a reviewer who only confirms": World(reviewer=confirms),
    "a pool's labels.csv": World(pool="table", slips=0.14, unsure=0.0),
    "a pool's folders": World(pool="folders", slips=0.14, unsure=0.0),
    "training images": World(scenes=500, trained=0.6),
}
