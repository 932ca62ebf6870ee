"""What a job opens: its model and images, fitted to each other, and the place where it writes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from msgspec import Struct, structs
from msgspec.structs import asdict

from shaken._arrays import Array
from shaken._data.classes import Classes, match_labels, match_sample
from shaken._data.images import Images, Rows
from shaken._engine.noise.keys import NEWEST_SAMPLER
from shaken._errors import ShakenError, warn
from shaken._models.classifier import ModelOptions, loaded_of
from shaken._models.imagenet import by_wordnet_ids
from shaken._models.loaded import Loaded
from shaken._models.probe import Probed, probe, readable_sample
from shaken._models.trials import behaviour_of, choose_trials
from shaken._progress import say
from shaken._store.contents import REPORT
from shaken._store.files import Location
from shaken._store.identity import ModelIdentity, RunIdentity
from shaken._store.manifest import AnyManifest, Manifest, claim, earlier_work, write_manifest
from shaken._store.output import (
    REPORT_MARK,
    AddRows,
    growing_table,
    require_replaceable,
    work_beside,
)
from shaken._store.tables import NONE
from shaken.stats.bounds import binomial_p
from shaken.stats.votes import NO_CLASS


@dataclass(frozen=True)
class Inputs:
    images: Images
    loaded: Loaded
    probed: Probed
    classes: Classes
    targets: Rows | None  # each image's label, as an output of the model
    unknown_classes: dict[str, int] = field(default_factory=dict)  # with their numbers of images

    def take(self, rows: Rows) -> "Inputs":
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, images=self.images.take(rows), targets=targets)

    def without_classless(self) -> "Inputs":
        """For jobs that measure accuracy, which an image without a class can't have."""
        if self.targets is None or not (classless := self.targets == NO_CLASS).any():
            return self
        if classless.all():
            raise ShakenError(f"Every image is labelled {NONE!r}. Pass --labels none.")
        warn(f"{classless.sum():,} images are labelled {NONE!r}, and are left out.")
        return self.take(np.flatnonzero(~classless))

    def identity(self, seed: int, groups: Rows | None = None) -> RunIdentity:
        return RunIdentity(
            **asdict(model_identity(self.probed, self.images)),
            data=self.images.fingerprint(groups),
            classes=self.classes.fingerprint(),
            seed=int(seed),
            sampler=self.probed.sampler,
            scores_from=self.probed.reading.part,
        )


def open_inputs(
    model: object,
    images: Images,
    options: ModelOptions,
    sampler: int,
    progress: bool,
    allows_gaps: bool = False,
) -> Inputs:
    """With `allows_gaps`, some images may lack a label or be of a class that the model lacks."""
    loaded = loaded_of(model, options)
    probed = probe_on(loaded, images, sampler, progress)
    reading = probed.reading
    if images.labels is None:
        return Inputs(images, loaded, probed, reading.names, None)
    named = reading.classes or by_wordnet_ids(images.labels.names, reading.count)
    if allows_gaps:
        targets, classes, unknown = match_sample(images.labels, named, reading.count)
        return Inputs(images, loaded, probed, classes, targets, unknown)
    targets, classes = match_labels(images.labels, named, reading.count)
    return Inputs(images, loaded, probed, classes, targets)


def probe_on(loaded: Loaded, images: Images, sampler: int, progress: bool) -> Probed:
    probed = probe(loaded, readable_sample(images)).with_sampler(sampler)
    say(str(probed.preprocess.to_record()), progress)
    return probed


def model_identity(probed: Probed, images: Images, sketches: bool = True) -> ModelIdentity:
    """Without `sketches` it holds nothing of the images, and compares across data sets."""
    return ModelIdentity(
        weights=probed.weights_fingerprint,
        preprocessing=probed.preprocess.to_record(),
        outputs=probed.reading.kind,
        class_map=probed.reading.groups,
        behaviour=behaviour_of(probed, choose_trials(probed, images, sketches)),
    )


def warn_if_at_chance(inputs: Inputs, answers: Array) -> None:
    """Hint at the usual causes if these clean answers are no better than chance."""
    # What `train` made has our order of classes and our preprocessing.
    if inputs.targets is None or inputs.loaded.trained_on.exists:
        return
    right = (inputs.targets == answers)[(inputs.targets >= 0) & (answers >= 0)]
    chance = 1 / len(inputs.classes)
    if not len(right) or right.mean() >= 1.5 * chance:
        return
    if binomial_p((~right).sum(), np.array(right.size), 1 - chance) > 0.01:
        warn(
            f"The clean accuracy, {right.mean():.1%}, is at chance or below. Check the labels, the "
            "order of --classes, the weights and the preprocessing."
        )


AnyRun = TypeVar("AnyRun", bound=RunIdentity)


def sampler_for(out: Location | None, form: type[Manifest[RunIdentity]], if_new: int) -> int:
    """Work that is there keeps its own. A folder of another kind is refused at once."""
    earlier = None if out is None else earlier_work(Path(out), form)
    return min(if_new if earlier is None else earlier.identity.sampler, NEWEST_SAMPLER)


@dataclass(frozen=True)
class OutputFolder(Generic[AnyManifest]):
    path: Path | None  # without one, nothing is written
    form: type[AnyManifest]
    earlier: AnyManifest | None  # of the work to go on with

    @property
    def blocks(self) -> Path | None:
        return None if self.path is None else self.path / "blocks"

    def begin(self, manifest: AnyManifest) -> None:
        """Store the choices that saved work rests on. A finished result keeps its own manifest."""
        if self.path is not None and not (self.earlier and self.earlier.finished):
            write_manifest(self.path, manifest)

    def with_pixels(self, identity: AnyRun, hashes: Array) -> AnyRun:
        """`identity` with the images' pixels, which an earlier result here must share."""
        whole = structs.replace(identity, pixels=hashlib.sha256(hashes.tobytes()).hexdigest()[:32])
        if self.path is not None:
            earlier_work(self.path, self.form, whole)
        return whole


@contextmanager
def output_folder(
    out: Location | None, form: type[AnyManifest], identity: Struct
) -> Iterator[OutputFolder[AnyManifest]]:
    """Be the folder's only writer."""
    if out is None:
        yield OutputFolder(None, form, None)
        return
    with claim(Path(out), form, identity) as earlier:
        require_replaceable(Path(out) / REPORT, REPORT_MARK)
        yield OutputFolder(Path(out), form, earlier)


@contextmanager
def output_table(
    out: Location | None, begun: Manifest[Struct], header: Sequence[str], of_scores: bool = False
) -> Iterator[tuple[AddRows, Path | None]]:
    """What writes `out` row by row, and the folder for the blocks until the table is whole."""
    path = None if out is None else Path(out)
    with (
        work_beside(path, begun) as blocks,
        growing_table(path, header, of_scores=of_scores) as add,
    ):
        yield add, blocks
