"""Train one of the papers' models, fine-tune another, or fit a new head on it."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from msgspec.structs import replace

from shaken._data.images import SPLITS, Images
from shaken._data.open import describe_data
from shaken._engine.hardware import choose_device
from shaken._errors import ShakenError, require_count
from shaken._models.classifier import ModelOptions
from shaken._progress import say
from shaken._run.options import DataOptions
from shaken._store.files import Location
from shaken._store.manifest import claim, earlier_work, write_manifest
from shaken._store.model import CHECKPOINT, BegunModel
from shaken._train.inputs import compact_pixels, stored_inputs
from shaken._train.learner import Course, Learner, is_ours
from shaken._train.trained import Trained


def train(
    arch: object,
    data: object,
    *,
    out: Location,
    epochs: int = 10,
    head_only: bool = False,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    mirror: bool | None = None,
    keep_checkpoints: bool = False,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Trained:
    """Train `arch` ("linear", "cct-2", "cct-7" or any model) on `data`, into the folder `out`.

    `head_only` freezes the backbone, computes its features once and fits a new head.
    `keep_checkpoints` leaves the model of each epoch in `out/epoch-N`. An interrupted run goes on
    from its last whole epoch.
    """
    course, folder = Course(epochs, head_only, learning_rate, batch_size, mirror, seed), Path(out)
    _check(arch, course)
    earlier_work(folder, BegunModel)
    sample = DataOptions(labels, split, limit, seed)
    images = sample.open(data, preferred_split="train")
    learner = Learner(arch, images, course, model_options, choose_device(device))
    start = learner.loaded
    say(str(learner.identity.preprocessing), progress)

    with ExitStack() as closing:
        earlier = closing.enter_context(claim(folder, BegunModel, learner.identity))
        finished = earlier is not None and earlier.finished
        # A finished folder only needs its pixels checked, not its features computed again.
        keep = learner.head_features if head_only and not finished else compact_pixels
        inputs = closing.enter_context(
            stored_inputs(images, start.preprocess, keep, strict, progress)
        )
        learner.identity = replace(learner.identity, pixels=inputs.checksum)
        earlier_work(folder, BegunModel, learner.identity)
        if not finished:
            write_manifest(folder, BegunModel(identity=learner.identity))
            training = learner.learn(
                inputs, describe_data(data), folder, keep_checkpoints, progress
            )
            if split is None and _has_test_split(images):
                training = replace(training, test_accuracy=learner.accuracy(sample.open(data)))
            learner.save(folder, training)
            (folder / CHECKPOINT).unlink()
    return Trained(start if start.architecture is None else folder, folder, weights=folder)


def _check(arch: object, course: Course) -> None:
    require_count("--epochs", course.epochs)
    require_count("--batch-size", course.batch_size)
    if course.learning_rate is not None and not 0 < course.learning_rate < math.inf:
        raise ShakenError(f"--learning-rate must be above 0, not {course.learning_rate!r}.")
    if course.head_only and is_ours(arch):
        raise ShakenError(f"{arch} has no pretrained backbone. Drop --head-only, or name a model.")


def _has_test_split(images: Images) -> bool:
    return len(images.splits) > 1 and any(s.casefold() in SPLITS["test"] for s in images.splits)
