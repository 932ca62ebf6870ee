"""A model in training: how it starts, what it computes, and how it is saved."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from msgspec import UNSET

from shaken._data.classes import Classes, Names, match_labels, parse_class_names
from shaken._data.images import Images, Labels, Picture, Rows
from shaken._errors import ShakenError, warn
from shaken._models.architectures import ARCHITECTURES
from shaken._models.classifier import ModelOptions
from shaken._models.imagenet import recognise
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise
from shaken._models.probe import readable_sample
from shaken._models.randomness import seeded_torch
from shaken._models.trials import behaviour_in, pattern_trials
from shaken._models.weights import fingerprint, state_bytes
from shaken._progress import progress_bar, say
from shaken._store.behaviour import Behaviour
from shaken._store.manifest import write_result
from shaken._store.model import (
    CHECKPOINT,
    TRAINING_IMAGES,
    WEIGHTS,
    ModelManifest,
    Training,
    TrainingIdentity,
)
from shaken._train.initial_model import fresh_model, with_new_head
from shaken._train.inputs import HeadFeatures, TrainingInputs, in_blocks
from shaken._train.loop import Trainer
from shaken._train.recipes import CCT_RECIPE, Recipe


@dataclass(frozen=True)
class TrainingOptions:
    """What the user asks of the training. None leaves it to the architecture's recipe."""

    epochs: int
    head_only: bool
    learning_rate: float | None
    batch_size: int | None
    mirror: bool | None
    dtype: str
    seed: int


def is_ours(arch: object) -> bool:
    return isinstance(arch, str) and arch in ARCHITECTURES


class Learner:
    def __init__(
        self,
        arch: object,
        images: Images,
        options: TrainingOptions,
        model_options: ModelOptions,
        device: torch.device,
    ) -> None:
        self._options, self._device, self._ours = options, device, is_ours(arch)
        self._targets, self.classes = _targets(images, model_options.pop("classes", None))
        with seeded_torch(options.seed):
            if self._ours:
                self.loaded, self._head = fresh_model(
                    str(arch), images, len(self.classes), model_options
                )
            else:
                pictures = list(readable_sample(images).values())
                self.loaded, self._head = with_new_head(
                    arch, pictures, len(self.classes), model_options
                )
        behaviour = UNSET if self._ours else self._behaviour(pictures[0])
        self.trained_on = self.loaded.trained_on
        self._module = self.loaded.module.to(device)
        self.head_features = HeadFeatures(
            self._module,
            self._head,
            self.loaded.preprocess,
            torch.bfloat16 if options.dtype == "bf16" else torch.float32,
        )
        recipe = CCT_RECIPE if self._ours and arch != "linear" else Recipe()
        # Grey pictures are mostly digits, letters or scans, which a mirror makes wrong.
        mirrors = recipe.annealed and self.loaded.preprocess.channels == 3
        self._recipe = replace(
            recipe,
            learning_rate=options.learning_rate or recipe.learning_rate,
            batch_size=options.batch_size or recipe.batch_size,
            mirror=mirrors if options.mirror is None else options.mirror,
        )
        self.identity = TrainingIdentity(
            starting_weights=fingerprint(self._module.state_dict()),
            data=images.fingerprint(),
            preprocessing=self.loaded.preprocess.to_record(),
            recipe=asdict(self._recipe) | {"head_only": options.head_only},
            epochs=options.epochs,
            seed=options.seed,
            classes=self.classes.ids,
            behaviour=behaviour,
        )

    def _behaviour(self, like: Picture) -> Behaviour:
        preprocess, module = self.loaded.preprocess, self.loaded.module
        trials = pattern_trials(preprocess, like)
        return behaviour_in(trials, preprocess, lambda inputs: scores_of(module(inputs)))

    def learn(
        self, inputs: TrainingInputs, data: str, folder: Path, keep_epochs: bool, progress: bool
    ) -> Training:
        """From the folder's checkpoint on, if it has one."""
        trainer, epochs = self._trainer(inputs, folder / CHECKPOINT), self._options.epochs

        def so_far() -> Training:
            count, paths = len(inputs.rows), self.head_features.fast_paths
            return Training(data, count, inputs.unreadable, list(trainer.losses), None, paths)

        with progress_bar("Training", epochs * len(inputs.rows), progress) as advance:
            for epoch in trainer.run(advance):
                say(f"Epoch {epoch} of {epochs}: loss {trainer.losses[-1]:.4f}", progress)
                if keep_epochs:
                    self.save(folder / f"epoch-{epoch}", so_far())
        return so_far()

    def _trainer(self, inputs: TrainingInputs, checkpoint: Path) -> Trainer:
        options = self._options
        layout = torch.channels_last if self._ours else torch.contiguous_format

        def logits(chosen: torch.Tensor) -> torch.Tensor:
            batch = torch.from_numpy(inputs.values[chosen.numpy()].astype(np.float32))
            if options.head_only:
                return _pooled(self._head(batch.to(self._device)))
            pixels = self._recipe.augment(batch.div_(65535))
            return self._forward(pixels.contiguous(memory_format=layout))

        wanted = torch.from_numpy(self._targets[inputs.rows]).to(self._device)
        learning = self._head if options.head_only else self._module
        return Trainer(
            learning, logits, wanted, self._recipe, options.epochs, options.seed, checkpoint
        )

    def _forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return scores_of(self._module(normalise(pixels.to(self._device), self.loaded.preprocess)))

    @torch.no_grad()
    def accuracy(self, images: Images) -> float | None:
        if images.labels is None:
            return None
        # A class that training never saw counts as wrong; it must not cost the trained model.
        known = self.classes.find(images.labels.names)
        if not known and images.labels.numbers is not None:  # --classes named these numbers
            known = dict(zip(images.labels.names, images.labels.numbers, strict=True))
        outputs = np.array([known.get(name, -1) for name in images.labels.names])
        targets, right = outputs[images.labels.codes], []
        self._module.eval()
        for block in in_blocks(images, self.loaded.preprocess, strict=False):
            if len(block):
                logits = self._forward(block.pixels.contiguous()).cpu().numpy()
                answers = np.where(np.isfinite(logits).all(1), logits.argmax(1), -2)
                right.append(answers == targets[block.rows])
        return float(np.concatenate(right).mean()) if right else None

    def save(self, folder: Path, training: Training) -> None:
        manifest = ModelManifest(
            identity=self.identity,
            architecture=self.loaded.architecture,
            preprocess=replace(self.loaded.preprocess, input_is_normalised=False).to_record(),
            classes=self.classes.ids,
            outputs=self.loaded.outputs,
            training=training,
        )
        files = {
            WEIGHTS: state_bytes(self._module.state_dict()),
            TRAINING_IMAGES: self.trained_on.to_bytes(),
        }
        write_result(folder, manifest, files)


def _targets(images: Images, order: Names | None) -> tuple[Rows, Classes]:
    labels = images.labels
    if labels is None:
        raise ShakenError("Training needs labels. Use one folder a class, or pass --labels FILE.")
    if order is not None:
        named = recognise(parse_class_names(order))
        targets, classes = match_labels(labels, named, len(named))
        if (targets < 0).any():
            raise ShakenError(
                "Some images are labelled 'none'. Remove them, or add it to --classes."
            )
        return targets, classes
    if len(np.unique(labels.codes)) < 2:
        raise ShakenError("All the images have one class. Training needs two or more.")
    labels.warn_if_guessed()
    folded = Labels.of([name.casefold() for name in labels.names])
    if len(folded.names) < len(labels.names):
        warn("Some class names differ only in letter case. They are trained as separate classes.")
    return labels.codes, Classes.named(labels.names)


def _pooled(logits: torch.Tensor) -> torch.Tensor:
    """A convolutional head gives a map, which its model averages."""
    return logits.flatten(2).mean(2) if logits.ndim == 4 else logits
