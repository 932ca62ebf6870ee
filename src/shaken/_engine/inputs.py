"""A job's model and images, opened and fitted to each other."""

from dataclasses import dataclass, field, replace

import numpy as np
from msgspec.structs import asdict

from shaken._data.classes import Classes, match_labels, match_sample
from shaken._data.images import Images, Rows
from shaken._errors import ShakenError, warn
from shaken._models.classifier import ModelOptions, loaded_of
from shaken._models.imagenet import by_wordnet_ids
from shaken._models.probe import Probed, probe, readable_sample
from shaken._models.sources.loaded import Loaded
from shaken._models.trials import behaviour_of, choose_trials
from shaken._progress import say
from shaken._store.identity import ModelIdentity, RunIdentity
from shaken._store.tables import NONE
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
    like: RunIdentity | None = None,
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
