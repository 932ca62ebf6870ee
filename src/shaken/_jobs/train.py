"""Train one of the papers' models, fine-tune another, or fit a new head on it."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from shaken._data.classes import Classes, match_labels
from shaken._data.images import SPLITS, Images, Labels, Picture
from shaken._data.open import describe_data, open_images
from shaken._data.randomness import private_randomness
from shaken._engine.blocks import Block, read_block
from shaken._engine.hardware import choose_device
from shaken._errors import ShakenError, explained, require_count, warn
from shaken._jobs.unreadable import name_unreadable
from shaken._models.architectures import ARCHITECTURES, build
from shaken._models.classifier import Classifier, ModelOptions, load_backbone
from shaken._models.copying import private_copy
from shaken._models.outputs import scores_of
from shaken._models.preprocess import Preprocess, normalise, to_pixels
from shaken._models.probe import readable_sample, settle_preprocess
from shaken._models.recipes import CCT_RECIPE, Recipe
from shaken._models.sources.from_folder import WEIGHTS
from shaken._models.sources.loaded import Loaded
from shaken._models.structure import find_head, trace
from shaken._models.training import Trainer
from shaken._models.weights import fingerprint, resize_head, write_state
from shaken._progress import progress_bar, say
from shaken._store.files import Json, Location, writing
from shaken._store.manifest import claim, earlier_work, read_manifest, write_manifest

_CHECKPOINT = "checkpoint.safetensors"
_LARGEST_NATIVE_SIDE = 64
_DEFAULT_SIDE = 32


class Trained(Classifier):
    """A model that `train` wrote, ready to hand to any job."""

    def __init__(self, model: Any, folder: Path, **options: Unpack[ModelOptions]) -> None:
        super().__init__(model, **options)
        self.name = folder.absolute().name
        self.folder = folder

    def to_dict(self) -> Json:
        manifest = read_manifest(self.folder, "model")
        return {"classes": manifest["classes"], **manifest["training"]}


def train(
    arch: Any,
    data: Any,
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
    require_count("--epochs", epochs)
    require_count("--batch-size", batch_size)
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ShakenError(f"--learning-rate must be above 0, not {learning_rate!r}.")
    ours = isinstance(arch, str) and arch in ARCHITECTURES
    if ours and head_only:
        raise ShakenError(f"{arch} has no pretrained backbone. Drop --head-only, or name a model.")
    folder = Path(out)
    earlier_work(folder, "model")
    target = choose_device(device)
    images = open_images(data, labels=labels, split=split, limit=limit, seed=seed, preferred_split="train")
    targets, classes = _targets(images, model_options.pop("classes", None))
    with private_randomness(seed):
        start = _fresh if ours else _with_new_head
        loaded, head = start(arch, readable_sample(images, 256 if ours else 16), len(classes), model_options)
    module, preprocess = loaded.module.to(target), loaded.preprocess
    recipe = CCT_RECIPE if ours and arch != "linear" else Recipe()
    recipe = replace(
        recipe,
        learning_rate=learning_rate or recipe.learning_rate,
        batch_size=batch_size or recipe.batch_size,
        # Grey pictures are mostly digits, letters or scans, which a mirror makes wrong.
        mirror=recipe.annealed and preprocess.channels == 3 if mirror is None else mirror,
    )
    identity = {
        "starting weights": fingerprint(module),
        "data": images.fingerprint(),
        "preprocessing": preprocess.to_json(),
        "recipe": asdict(recipe) | {"head_only": head_only},
        "epochs": epochs,
        "seed": seed,
    }
    described = {
        "architecture": loaded.architecture,
        "preprocess": replace(preprocess, input_is_normalised=False).to_json(),
        "classes": classes.ids,
        "outputs": loaded.outputs,
    }

    def save(where: Path, training: Json) -> None:
        write_state(where / WEIGHTS, module.state_dict())
        write_manifest(where, "model", identity, described | {"training": training}, finished=True)

    def forward(pixels: torch.Tensor) -> torch.Tensor:
        return scores_of(module(normalise(pixels.to(target), preprocess)))

    keep = _features(forward, head) if head_only else _compact
    with (
        claim(folder, "model", identity) as earlier,
        _stored(images, preprocess, keep, strict, progress) as (inputs, rows, unreadable, pixels),
    ):
        identity["pixels"] = pixels
        earlier_work(folder, "model", identity)
        if earlier is None or not earlier["finished"]:
            write_manifest(folder, "model", identity, {}, finished=False)

            def logits(chosen: torch.Tensor) -> torch.Tensor:
                batch = torch.from_numpy(inputs[chosen.numpy()].astype(np.float32))
                if head_only:
                    return _pooled(head(batch.to(target)))
                return forward(recipe.augment(batch.div_(65535)).contiguous(memory_format=layout))

            layout = torch.channels_last if ours else torch.contiguous_format
            wanted = torch.from_numpy(targets[rows]).to(target)
            learner = head if head_only else module
            trainer = Trainer(learner, logits, wanted, recipe, epochs, seed, folder / _CHECKPOINT)
            training = {"data": describe_data(data), "images": len(rows), "unreadable": unreadable}
            with progress_bar("Training", epochs * len(rows), progress) as advance:
                for epoch in trainer.run(advance):
                    say(f"Epoch {epoch} of {epochs}: loss {trainer.losses[-1]:.4f}", progress)
                    if keep_checkpoints:
                        save(folder / f"epoch-{epoch}", training | {"losses": trainer.losses})
            module.eval()
            accuracy = None
            if split is None and len(images.splits) > 1 and set(map(str.casefold, images.splits)) & set(SPLITS["test"]):
                held_out = open_images(data, labels=labels, limit=limit, seed=seed)
                accuracy = _accuracy(forward, held_out, preprocess, classes)
            save(folder, training | {"losses": trainer.losses, "test_accuracy": accuracy})
            (folder / _CHECKPOINT).unlink()
    return Trained(loaded, folder, weights=folder)


def _targets(images: Images, order: Any) -> tuple[np.ndarray, Classes]:
    labels = images.labels
    if labels is None:
        raise ShakenError("Training needs labels. Use one folder a class, or pass --labels FILE.")
    if order is not None:
        named = Classifier(nn.Identity(), classes=order)._loaded.classes
        assert named is not None
        return match_labels(labels, named, len(named))
    if len(np.unique(labels.codes)) < 2:
        raise ShakenError("All the images have one class. Training needs two or more.")
    folded = Labels.of([name.casefold() for name in labels.names])
    if len(folded.names) < len(labels.names):
        warn("Some class names differ only in letter case. They are trained as separate classes.")
    return labels.codes, Classes.named(labels.names)


def _fresh(
    arch: str, pictures: list[Picture], outputs: int, options: ModelOptions
) -> tuple[Loaded, nn.Module]:
    if options.get("weights") is not None or options.get("preprocess") is not None:
        raise ShakenError(f"{arch} starts afresh. To go on from a trained folder, name that folder.")
    steps = settle_preprocess(Classifier(nn.Identity(), **options), pictures)
    if steps.size is None:
        height, width = pictures[0].shape[:2]
        native = len({p.shape[:2] for p in pictures}) == 1 and max(height, width) <= _LARGEST_NATIVE_SIDE
        steps = replace(steps, size=(height, width) if native else (_DEFAULT_SIDE, _DEFAULT_SIDE))
    pixels = to_pixels([steps.fit(steps.standardise(picture)) for picture in pictures])
    if steps.mean is None and arch != "linear":
        mean, std = pixels.mean((0, 2, 3)).tolist(), pixels.std((0, 2, 3)).clamp_min(0.01).tolist()
        steps = replace(steps, mean=tuple(round(m, 3) for m in mean), std=tuple(round(s, 3) for s in std))
    module = build(arch, pixels.shape[1:], outputs)
    architecture = {"source": "shaken", "name": arch, "shape": list(pixels.shape[1:]), "outputs": outputs}
    return Loaded(module, steps, None, "logits", architecture), module.get_submodule("head")


def _with_new_head(
    model: Any, pictures: list[Picture], outputs: int, options: ModelOptions
) -> tuple[Loaded, nn.Module]:
    classifier = load_backbone(model, options)
    steps = settle_preprocess(classifier, pictures)
    module = private_copy(classifier.module).to("cpu", torch.float32).eval().requires_grad_()
    example = normalise(to_pixels([steps.fit(steps.standardise(pictures[0]))]), steps).contiguous()
    if hasattr(module, "reset_classifier"):  # a timm backbone may come without a head
        module.reset_classifier(outputs)  # type: ignore[operator]
    with explained("The model fails on these images", "Check --size."):
        name = find_head(module, trace(module, example))
    head = None if name is None else module.get_submodule(name)
    if not isinstance(head, nn.Linear | nn.Conv2d):
        raise ShakenError("The model doesn't end in a linear layer, so it has no head to replace.")
    resize_head(head, outputs)
    with torch.no_grad():
        answer = scores_of(module(example))
    if answer.shape[1] != outputs or (answer.min() >= 0 and abs(answer.sum() - 1) < 1e-5):
        raise ShakenError("The model doesn't return its last layer's logits. Make it return them.")
    function = classifier._loaded.function
    architecture = None if function else classifier._loaded.architecture
    return Loaded(module, steps, None, "logits", architecture, function), head


def _compact(pixels: torch.Tensor) -> np.ndarray:
    return (pixels.clamp(0, 1) * 65535).round().numpy().astype(np.uint16)


def _pooled(logits: torch.Tensor) -> torch.Tensor:
    """A convolutional head gives a map, which its model averages."""
    return logits.flatten(2).mean(2) if logits.ndim == 4 else logits


def _features(
    forward: Callable[[torch.Tensor], torch.Tensor], head: nn.Module
) -> Callable[[torch.Tensor], np.ndarray]:
    @torch.no_grad()
    def features(pixels: torch.Tensor) -> np.ndarray:
        seen: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu())):
            for batch in pixels.split(8 if head.weight.device.type == "cpu" else 64):
                forward(batch.contiguous())
        return torch.cat(seen).numpy()

    return features


def _blocks(images: Images, preprocess: Preprocess, strict: bool) -> Iterator[Block]:
    for start in range(0, len(images), 64):
        rows = range(start, min(start + 64, len(images)))
        yield read_block(images, rows, preprocess, views=False, strict=strict)


@contextmanager
def _stored(
    images: Images,
    preprocess: Preprocess,
    keep: Callable[[torch.Tensor], np.ndarray],
    strict: bool,
    progress: bool,
) -> Iterator[tuple[np.ndarray, np.ndarray, Json, str]]:
    """Decode once, into a temporary file. Yields it, its rows, what was skipped, and a checksum."""
    rows, unreadable, checksum = [], {}, 0
    with tempfile.TemporaryFile() as file:
        with progress_bar("Reading", len(images), progress) as advance:
            for block in _blocks(images, preprocess, strict):
                unreadable |= block.unreadable
                if len(block):
                    kept = keep(block.pixels)
                    with writing(Path(tempfile.gettempdir())):
                        file.write(kept.tobytes())
                        file.flush()
                    rows += block.rows.tolist()
                    checksum += int(block.hashes.sum())
                advance(len(block) + len(block.unreadable))
        inputs = np.memmap(file, kept.dtype, "r", shape=(len(rows), *kept.shape[1:]))
        yield np.asarray(inputs), np.array(rows), name_unreadable(images, unreadable), f"{checksum:x}"


@torch.no_grad()
def _accuracy(
    forward: Callable[[torch.Tensor], torch.Tensor], images: Images, preprocess: Preprocess, classes: Classes
) -> float | None:
    if images.labels is None:
        return None
    # A class that training never saw counts as wrong; it must not cost the trained model.
    known = classes.find(images.labels.names)
    targets = np.array([known.get(name, -1) for name in images.labels.names])[images.labels.codes]
    right = [
        forward(block.pixels.contiguous()).argmax(1).cpu().numpy() == targets[block.rows]
        for block in _blocks(images, preprocess, strict=False)
        if len(block)
    ]
    return float(np.concatenate(right).mean()) if right else None
