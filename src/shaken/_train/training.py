"""A model in training: how it starts, what it computes, and how it is saved."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from msgspec import UNSET
from torch import nn

from shaken._data.classes import (
    Classes,
    Names,
    match_labels,
    parse_class_names,
    require_known_level,
)
from shaken._data.images import Images, Labels, Picture, Rows
from shaken._engine.hardware import device_that_runs, has_fast_bf16
from shaken._engine.network import failure_of
from shaken._errors import ShakenError, explained, warn
from shaken._models.architectures import ARCHITECTURES, build
from shaken._models.classifier import ModelOptions, load_backbone, loaded_of
from shaken._models.imagenet import recognise
from shaken._models.loaded import Loaded
from shaken._models.modules import module_on_device, private_copy, seeded_torch
from shaken._models.outputs import scores_of
from shaken._models.preprocess import normalise, to_pixels
from shaken._models.probe import readable_sample, sampled_pictures, settle_preprocess
from shaken._models.structure import find_head, trace
from shaken._models.trials import behaviour_in, pattern_trials
from shaken._models.weights import fingerprint, resize_head, state_bytes
from shaken._progress import progress_bar, say
from shaken._store.identity import Behaviour
from shaken._store.manifest import write_result
from shaken._store.model import (
    CHECKPOINT,
    TRAINING_IMAGES,
    WEIGHTS,
    ModelManifest,
    OwnArchitecture,
    Training,
    TrainingIdentity,
)
from shaken._train.inputs import HeadFeatures, TrainingInputs, TwoHeads, in_blocks
from shaken._train.recipes import (
    CCT_RECIPE,
    Recipe,
    Symmetries,
    Trainer,
    shrunk_pixels,
    symmetries_of,
    views_recipe,
)

TrainingDtype = Literal["fp32", "bf16", "auto"]

_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 10, 50, 300
_PICTURES_FOR_SYMMETRIES = 1000
_LARGEST_NATIVE_SIDE = 64
_DEFAULT_SIDE = 32
_SAMPLE = 256


@dataclass(frozen=True)
class TrainingOptions:
    """What the user asks of the training. None leaves it to the architecture's recipe."""

    epochs: int | None
    head_only: bool
    learning_rate: float | None
    batch_size: int | None
    mirror: bool | None
    dtype: str
    seed: int
    recipe: str | None = None
    keeps_classes: bool = True  # whether the head starts from that of the same classes


def is_ours(arch: object) -> bool:
    return isinstance(arch, str) and arch in ARCHITECTURES


class ModelInTraining:
    def __init__(
        self,
        arch: object,
        images: Images,
        options: TrainingOptions,
        model_options: ModelOptions,
        device: torch.device,
    ) -> None:
        self._options, self._ours = options, is_ours(arch)
        order, kept = model_options.pop("classes", None), dict[int, int]()
        tunes = options.recipe != "paper" and not self._ours and not options.head_only
        with seeded_torch(options.seed):
            if self._ours:
                self._targets, self.classes = _targets(images, order)
                self.loaded, self.head = fresh_model(
                    str(arch), images, len(self.classes), model_options
                )
            else:
                backbone = load_backbone(arch, model_options)
                pictures = list(readable_sample(images).values())
                earlier = backbone.classes if options.keeps_classes else None
                if order is None and backbone.trained_on.exists:
                    order = _with_earlier_classes(images, earlier)
                self._targets, self.classes = _targets(images, order)
                kept = _kept_outputs(self.classes, earlier)
                self.loaded, self.head = with_new_head(backbone, pictures, len(self.classes), kept)
        behaviour = UNSET if self._ours else self._behaviour(pictures[0])
        self.trained_on = self.loaded.trained_on
        steps, module = self.loaded.preprocess, self.loaded.module
        seen = to_pixels(
            [steps.fit(steps.standardise(each)) for each in readable_sample(images, 1).values()]
        )
        self._device = device = device_that_runs(module, normalise(seen, steps), device)
        self._module = module_on_device(module, device)
        self._in_bf16 = options.dtype == "bf16" or (
            options.dtype == "auto" and tunes and has_fast_bf16(device)
        )
        self.head_features = HeadFeatures(
            self._module,
            self.head,
            self.loaded.preprocess,
            torch.bfloat16 if self._in_bf16 else torch.float32,
        )
        recipe = self._recipe_for(arch, images, tunes)
        self.recipe = replace(
            recipe,
            learning_rate=options.learning_rate or recipe.learning_rate,
            batch_size=options.batch_size or recipe.batch_size,
        )
        enough = math.ceil(_FEWEST_STEPS / math.ceil(len(images) / self.recipe.batch_size))
        self._epochs = options.epochs or (
            int(np.clip(enough, _EPOCHS, _MOST_EPOCHS)) if tunes else _EPOCHS
        )
        self.identity = TrainingIdentity(
            starting_weights=fingerprint(self._module.state_dict()),
            data=images.fingerprint(),
            preprocessing=self.loaded.preprocess.to_record(),
            recipe=self.recipe.to_record()
            | {"head_only": options.head_only}
            | ({"kept_classes": len(kept)} if kept else {}),
            epochs=self._epochs,
            seed=options.seed,
            classes=self.classes.ids,
            behaviour=behaviour,
        )

    def _recipe_for(self, arch: object, images: Images, tunes: bool) -> Recipe:
        asked = self._options.mirror
        if tunes:
            found = Symmetries(False, False) if asked is False else self._symmetries(images)
            mirror = bool(asked) or found.mirror
            recipe = views_recipe(self._module, self.trained_on.exists)
            return replace(recipe, mirror=mirror, turns=found.turns)
        is_cct = self._ours and arch != "linear" and self._options.recipe != "paper"
        # Grey pictures are mostly digits, letters or scans, which a mirror makes wrong.
        mirror = is_cct and self.loaded.preprocess.channels == 3 if asked is None else asked
        return replace(CCT_RECIPE if is_cct else Recipe(), mirror=mirror)

    def _symmetries(self, images: Images) -> Symmetries:
        rows = _balanced_rows(self._targets, _PICTURES_FOR_SYMMETRIES)
        blocks = in_blocks(images.take(rows), self.loaded.preprocess, strict=False)
        read = [(shrunk_pixels(block.pixels), block.rows) for block in blocks if len(block)]
        labels = self._targets[rows[np.concatenate([own for _, own in read])]]
        return symmetries_of(torch.cat([small for small, _ in read]), torch.from_numpy(labels))

    def _behaviour(self, like: Picture) -> Behaviour:
        preprocess, module = self.loaded.preprocess, self.loaded.module
        trials = pattern_trials(preprocess, like)
        return behaviour_in(trials, preprocess, lambda inputs: scores_of(module(inputs)))

    def fit(
        self,
        inputs: TrainingInputs,
        data: str,
        folder: Path | None,
        keep_epochs: bool,
        progress: bool,
    ) -> Training:
        """From the folder's checkpoint on, if it has one."""
        trainer, epochs = self._trainer(inputs, folder and folder / CHECKPOINT), self._epochs

        def so_far() -> Training:
            count, paths = len(inputs.rows), self.head_features.fast_paths
            return Training(data, count, inputs.unreadable, list(trainer.losses), None, paths)

        with progress_bar("Training", epochs * len(inputs.rows), progress) as advance:
            for epoch in trainer.run(advance):
                say(f"Epoch {epoch} of {epochs}: loss {trainer.losses[-1]:.4f}", progress)
                if keep_epochs and folder is not None:
                    self.save(folder / f"epoch-{epoch}", so_far())
        return so_far()

    def _trainer(self, inputs: TrainingInputs, checkpoint: Path | None) -> Trainer:
        options = self._options
        is_fast = self._ours or (self.recipe.decay and self._takes_channels_last(inputs))
        layout = torch.channels_last if is_fast else torch.contiguous_format

        def logits(chosen: torch.Tensor) -> torch.Tensor:
            batch = torch.from_numpy(inputs.values[chosen.numpy()].astype(np.float32))
            if options.head_only:
                return _pooled(self.head(batch.to(self._device)))
            pixels = self.recipe.augment(batch.div_(65535))
            with torch.autocast(self._device.type, torch.bfloat16, self._in_bf16):
                return self._forward(pixels.contiguous(memory_format=layout)).float()

        wanted = torch.from_numpy(self._targets[inputs.rows]).to(self._device)
        learning = self.head if options.head_only else self._module
        return Trainer(
            learning, self.head, logits, wanted, self.recipe, self._epochs, options.seed, checkpoint
        )

    @torch.no_grad()
    def _takes_channels_last(self, inputs: TrainingInputs) -> bool:
        """If so its weights stay in that layout, in which a step takes half the time."""
        pixels = torch.from_numpy(inputs.values[:2].astype(np.float32)).div_(65535)
        plain, last = self._forward(pixels), pixels.contiguous(memory_format=torch.channels_last)
        kernels = [weight for weight in self._module.parameters() if weight.ndim == 4]
        for weight in kernels:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)
        if failure_of(lambda: (self._forward(last), plain)) is None:
            return True
        for weight in kernels:
            weight.data = weight.data.contiguous()
        return False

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


def _with_earlier_classes(images: Images, earlier: Classes | None) -> list[str] | None:
    """A trained model's classes and then the new ones, unless these labels are of another task."""
    if earlier is None or images.labels is None:
        return None
    names = [images.labels.names[code] for code in np.unique(images.labels.codes)]
    known = earlier.find(names)
    return [*earlier.ids, *(name for name in names if name not in known)] if known else None


def _kept_outputs(classes: Classes, earlier: Classes | None) -> dict[int, int]:
    outputs = {} if earlier is None else {name: at for at, name in enumerate(earlier.ids)}
    return {at: outputs[name] for at, name in enumerate(classes.ids) if name in outputs}


def _balanced_rows(labels: Rows, count: int) -> Rows:
    """A seeded sample in which rare classes stay whole."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    place_in_class = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.sort(order[np.argsort(place_in_class, kind="stable")[:count]])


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
    require_known_level(labels, None)
    folded = Labels.of([name.casefold() for name in labels.names])
    if len(folded.names) < len(labels.names):
        warn("Some class names differ only in letter case. They are trained as separate classes.")
    return labels.codes, Classes.named(labels.names)


def _pooled(logits: torch.Tensor) -> torch.Tensor:
    """A convolutional head gives a map, which its model averages."""
    return logits.flatten(2).mean(2) if logits.ndim == 4 else logits


def fresh_model(
    arch: str, images: Images, outputs: int, options: ModelOptions
) -> tuple[Loaded, nn.Module]:
    if options.get("weights") is not None or options.get("preprocess") is not None:
        raise ShakenError(
            f"{arch} starts afresh. To go on from a trained folder, name that folder."
        )
    pictures = list(readable_sample(images, _SAMPLE).values())
    steps = settle_preprocess(loaded_of(nn.Identity(), options), pictures)
    if steps.size is None:
        height, width = pictures[0].shape[:2]
        native = (
            len({p.shape[:2] for p in pictures}) == 1 and max(height, width) <= _LARGEST_NATIVE_SIDE
        )
        steps = replace(steps, size=(height, width) if native else (_DEFAULT_SIDE, _DEFAULT_SIDE))
    sample = sampled_pictures(images, _SAMPLE)
    pixels = to_pixels([steps.fit(steps.standardise(picture)) for _, picture in sample])
    if steps.mean is None and arch != "linear":
        mean, std = pixels.mean((0, 2, 3)).tolist(), pixels.std((0, 2, 3)).clamp_min(0.01).tolist()
        steps = replace(
            steps, mean=tuple(round(m, 3) for m in mean), std=tuple(round(s, 3) for s in std)
        )
    module = build(arch, pixels.shape[1:], outputs)
    architecture = OwnArchitecture(arch, tuple(pixels.shape[1:]), outputs)
    return Loaded(module, steps, None, "logits", architecture), module.get_submodule("head")


def with_new_head(
    backbone: Loaded, pictures: list[Picture], outputs: int, kept: Mapping[int, int]
) -> tuple[Loaded, nn.Module]:
    """`kept` gives, for some of the new outputs, the old ones that they start from."""
    steps = settle_preprocess(backbone, pictures)
    module = private_copy(backbone.module).to("cpu", torch.float32).eval().requires_grad_()
    example = normalise(to_pixels([steps.fit(steps.standardise(pictures[0]))]), steps).contiguous()
    if hasattr(module, "reset_classifier") and not kept:  # a timm backbone may come without a head
        module.reset_classifier(outputs)  # type: ignore[operator]
    with explained("The model fails on these images", "Check --size."):
        name = find_head(module, trace(module, example))
    head = None if name is None else module.get_submodule(name)
    if not isinstance(head, nn.Linear | nn.Conv2d):
        raise ShakenError("The model doesn't end in a linear layer, so it has no head to replace.")
    twin = _twin_of(head, module, example)
    for each in (head,) if twin is None else (twin, head):
        before = [weight.detach() for weight in each.parameters()]
        resize_head(each, outputs)
        for old, new in zip(before, each.parameters(), strict=True):
            new.data[list(kept)] = old[list(kept.values())]
    with torch.no_grad():
        answer = scores_of(module(example))
    if answer.shape[1] != outputs or (answer.min() >= 0 and abs(answer.sum() - 1) < 1e-5):
        raise ShakenError("The model doesn't return its last layer's logits. Make it return them.")
    function = backbone.function
    architecture = None if function else backbone.architecture
    loaded = Loaded(
        module, steps, None, "logits", architecture, function, trained_on=backbone.trained_on
    )
    return loaded, head if twin is None else TwoHeads([twin, head])


@torch.no_grad()
def _twin_of(head: nn.Module, module: nn.Module, example: torch.Tensor) -> nn.Module | None:
    """The layer before the head, if the model answers with the mean of the two."""
    linear = [call.module for call in trace(module, example) if isinstance(call.module, nn.Linear)]
    if (
        len(linear) < 2
        or linear[-1] is not head
        or linear[-2].weight.shape != linear[-1].weight.shape
    ):
        return None
    seen: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for layer in linear[-2:]:
            hooks.enter_context(layer.register_forward_hook(lambda *call: seen.append(call[2])))
        answer = scores_of(module(example))
    same_shapes = len(seen) == 2 and seen[0].shape == seen[1].shape == answer.shape
    return (
        linear[-2]
        if same_shapes and torch.allclose(answer, (seen[0] + seen[1]) / 2, atol=1e-6)
        else None
    )
