"""Train one of the papers' models, fine-tune another, or fit a new head on it."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._data.images import Images
from shaken._data.open import Data, DataOptions, describe_data
from shaken._data.selection import ALL_SPLITS, SPLITS, choose_split
from shaken._data.sketches import Sketches, read_sketches
from shaken._engine.hardware import choose_device
from shaken._errors import ShakenError, require_choice, require_count, require_share
from shaken._labels.groups import Grouping, held_out_groups
from shaken._labels.overlap import TrainingImages, label_table
from shaken._models.classifier import Classifier, Model, ModelOptions
from shaken._models.loaded import Loaded
from shaken._options import documented
from shaken._progress import say
from shaken._report.page import Page, Step
from shaken._report.result import Shown
from shaken._store.files import Json, Location, as_dict
from shaken._store.manifest import claim, earlier_work, read_manifest, write_manifest
from shaken._store.model import CHECKPOINT, BegunModel, ModelManifest
from shaken._train.inputs import compact_pixels, stored_inputs
from shaken._train.training import ModelInTraining, TrainingDtype, TrainingOptions, is_ours

RecipeName = Literal["views", "paper"]


class Trained(Classifier, Shown):
    """A model that `train` wrote, ready to hand to any job."""

    def __init__(
        self, model: "Model | Loaded", folder: Path, **options: Unpack[ModelOptions]
    ) -> None:
        super().__init__(model, **options)
        self.name = folder.absolute().name
        self.folder = folder

    def to_dict(self) -> Json:
        """Its classes, losses and accuracies."""
        manifest = read_manifest(self.folder, ModelManifest)
        return {"classes": list(manifest.classes), **as_dict(manifest.training)}

    def _page(self) -> Page:
        """What the command prints."""
        training = read_manifest(self.folder, ModelManifest).training
        tested = training.test_accuracy is not None
        command = f"shaken audit MODEL {'DATA' if tested else 'OTHER_IMAGES'} --out run"
        step = Step("see how stable it is, on images that it was not trained on", command)
        if training.held_out:
            command = "shaken calibrate MODEL DATA --max-error 0.02 --out gate"
            step = Step("make a gate from the images that were held out", command)
        return Page(f"Trained {self.folder}", self._described(), steps=[step])

    def __repr__(self) -> str:
        return f"{self.folder}: {self._described()}"

    def _described(self) -> str:
        manifest = read_manifest(self.folder, ModelManifest)
        training = manifest.training
        text = (
            f"{len(manifest.classes)} classes, {len(training.losses)} epochs on "
            f"{training.images:,} images, loss {training.losses[-1]:.4f}"
        )
        if training.held_out_accuracy is not None:
            text += (
                f", accuracy {training.held_out_accuracy:.1%} on {training.held_out:,} held-out "
                "images"
            )
        if training.test_accuracy is None:
            return text
        return f"{text}, test accuracy {training.test_accuracy:.1%}"


@documented
def train(
    arch: Model,
    data: Data,
    *,
    out: Location,
    recipe: RecipeName | None = None,
    epochs: int | None = None,
    head_only: bool = False,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    mirror: bool | None = None,
    keep_checkpoints: bool = False,
    hold_out: float | None = None,
    group: Location | Sequence[object] | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: TrainingDtype = "auto",
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Trained:
    """Train a model on labelled images. An interrupted run goes on from its last whole epoch.

    A pretrained model is tuned under the views that suit its pictures, and keeps its classes.

    Args:
        arch: "linear", "cct-2", "cct-7", or any model to start from.
        data: The labelled images.
        out: A new or empty folder, or one with this job's saved work.
        recipe: "paper" trains as the first paper does. A pretrained model gets "views" by default.
        epochs: By default 10, or more if a pretrained model would get under 300 steps.
        head_only: Freeze the backbone, compute its features once, and fit a new head.
        learning_rate: By default the recipe's.
        batch_size: By default the recipe's.
        mirror: Whether to train on mirrored pictures too. By default the pictures decide.
        keep_checkpoints: Leave the model of each epoch in `out/epoch-N`.
        hold_out: Keep this share of each class aside, in whole groups. `calibrate` then finds those
            images in the same data, and carries on with `group`.
        dtype: auto tunes a pretrained model in bf16 where that is fast.
    """
    options = TrainingOptions(
        epochs, head_only, learning_rate, batch_size, mirror, dtype, seed, recipe
    )
    folder = Path(out)
    _check(arch, options)
    require_share("--hold-out", hold_out)
    begun = earlier_work(folder, BegunModel)
    if (
        begun is not None
        and not is_ours(arch)
        and recipe is None
        and "decay" not in begun.identity.recipe
    ):
        options = dataclasses.replace(options, recipe="paper")  # it goes on as it began
    if begun is not None and "kept_classes" not in begun.identity.recipe:
        options = dataclasses.replace(options, keeps_classes=False)
    sample = DataOptions(labels, split, limit, seed, label_column, glob)
    whole = sample.open(data, preferred_split="train")
    grouping = Grouping.of(group, [labels, data, whole.pictures])
    sketches = read_sketches(whole, progress)
    groups, aside = _hold_out(whole, sketches, grouping, hold_out, seed)
    images = whole.take(np.flatnonzero(~aside))
    model = ModelInTraining(arch, images, options, model_options, choose_device(device))
    ancestors = model.loaded.trained_on
    rows = np.flatnonzero(aside)
    if len(rows) and ancestors.exists:
        rows = rows[~label_table(whole.take(rows), sketches[rows], grouping, ancestors).trained]
    held_out = whole.take(rows)
    model.trained_on = dataclasses.replace(
        ancestors.extended(sketches[~aside]),
        held_out=sketches.hashes[rows],
        held_out_groups=groups[rows],
        groups=np.union1d(ancestors.groups, groups[~aside & grouping.is_named]),
        grouping=ancestors.grouping if group is None else grouping.stored,
    )
    start = model.loaded
    say(str(model.identity.preprocessing), progress)

    with ExitStack() as closing:
        earlier = closing.enter_context(claim(folder, BegunModel, model.identity))
        finished = earlier is not None and earlier.finished
        # A finished folder only needs its pixels checked, not its features computed again.
        keep = model.head_features if head_only and not finished else compact_pixels
        inputs = closing.enter_context(
            stored_inputs(images, start.preprocess, keep, strict, progress)
        )
        model.identity = replace(model.identity, pixels=inputs.checksum)
        earlier_work(folder, BegunModel, model.identity)
        if not finished:
            write_manifest(folder, BegunModel(identity=model.identity))
            training = model.fit(inputs, describe_data(data), folder, keep_checkpoints, progress)
            if split is None and _has_test_split(images):
                training = replace(training, test_accuracy=model.accuracy(sample.open(data)))
            if len(held_out):
                training = replace(
                    training,
                    held_out=len(held_out),
                    held_out_accuracy=model.accuracy(held_out),
                    held_out_split=_training_split(whole, split),
                )
            model.save(folder, training)
            (folder / CHECKPOINT).unlink()
    return Trained(start if start.architecture is None else folder, folder, weights=folder)


def _hold_out(
    images: Images, sketches: Sketches, grouping: Grouping, share: float | None, seed: int
) -> tuple[Array, Array]:
    """Each image's group, and a mask of those that are kept aside."""
    groups, aside = sketches.hashes, np.zeros(len(images), bool)
    if share is not None or grouping.is_named:
        groups = label_table(images, sketches, grouping, TrainingImages()).group
    if share is not None and images.labels is not None:
        aside = held_out_groups(groups, images.labels.codes, share, np.random.default_rng(seed))
        if not aside.any():
            raise ShakenError(
                f"--hold-out {share:g} keeps nothing aside, since the images form only "
                f"{len(np.unique(groups)):,} groups. Add other groups, or pass --group none if "
                "the images are independent."
            )
    return groups, aside


def _check(arch: object, options: TrainingOptions) -> None:
    require_choice("--recipe", options.recipe, get_args(RecipeName))
    require_choice("--dtype", options.dtype, get_args(TrainingDtype))
    if options.recipe == "views" and (options.head_only or is_ours(arch)):
        raise ShakenError("--recipe views tunes the whole of a pretrained model. Leave it out.")
    require_count("--epochs", options.epochs)
    require_count("--batch-size", options.batch_size)
    if options.learning_rate is not None and not 0 < options.learning_rate < math.inf:
        raise ShakenError(f"--learning-rate must be above 0, not {options.learning_rate!r}.")
    if options.head_only and is_ours(arch):
        raise ShakenError(f"{arch} has no pretrained backbone. Drop --head-only, or name a model.")


def _training_split(images: Images, asked: str | None) -> str | None:
    if asked is not None and asked.casefold() == ALL_SPLITS:
        return ALL_SPLITS
    return choose_split(images.splits, asked, "train") if len(images.splits) > 1 else None


def _has_test_split(images: Images) -> bool:
    return len(images.splits) > 1 and any(s.casefold() in SPLITS["test"] for s in images.splits)
