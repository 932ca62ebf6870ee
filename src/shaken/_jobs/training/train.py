"""Train one of the papers' models, fine-tune another, or fit a new head on it."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import nn

from shaken._data.classes import Classes, match_labels
from shaken._data.images import SPLITS, Images, Labels
from shaken._data.open import describe_data, open_images
from shaken._data.randomness import private_randomness
from shaken._engine.hardware import choose_device
from shaken._errors import ShakenError, require_count, warn
from shaken._jobs.training.inputs import HeadFeatures, compact_pixels, in_blocks, stored_inputs
from shaken._jobs.training.start import fresh_model, with_new_head
from shaken._models.architectures import ARCHITECTURES
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.outputs import scores_of
from shaken._models.preprocess import Preprocess, normalise
from shaken._models.probe import readable_sample
from shaken._models.recipes import CCT_RECIPE, Recipe
from shaken._models.sources.from_folder import WEIGHTS
from shaken._models.training import Trainer
from shaken._models.weights import fingerprint, write_state
from shaken._progress import progress_bar, say
from shaken._store.files import Json, Location
from shaken._store.manifest import claim, earlier_work, read_manifest, write_manifest

_CHECKPOINT = "checkpoint.safetensors"


class Trained(Classifier):
    """A model that `train` wrote, ready to hand to any job."""

    def __init__(self, model: Any, folder: Path, **options: Unpack[ModelOptions]) -> None:
        super().__init__(model, **options)
        self.name = folder.absolute().name
        self.folder = folder

    def to_dict(self) -> Json:
        manifest = read_manifest(self.folder, "model")
        return {"classes": manifest["classes"], **manifest["training"]}

    def __repr__(self) -> str:
        told = self.to_dict()
        accuracy = told.get("test_accuracy")
        return (
            f"{self.folder}: {len(told['classes'])} classes, {len(told['losses'])} epochs on "
            f"{told['images']:,} images, loss {told['losses'][-1]:.4f}"
            + ("" if accuracy is None else f", test accuracy {accuracy:.1%}")
        )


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
    images = open_images(
        data, labels=labels, split=split, limit=limit, seed=seed, preferred_split="train"
    )
    targets, classes = _targets(images, model_options.pop("classes", None))
    with private_randomness(seed):
        start = fresh_model if ours else with_new_head
        loaded, head = start(
            arch, readable_sample(images, 256 if ours else 16), len(classes), model_options
        )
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

    # A finished folder only needs its pixels checked, not its features computed again.
    finished = (earlier_work(folder, "model", identity) or {}).get("finished")
    keep = HeadFeatures(module, head, preprocess) if head_only and not finished else compact_pixels
    with (
        claim(folder, "model", identity) as earlier,
        stored_inputs(images, preprocess, keep, strict, progress) as (
            inputs,
            rows,
            unreadable,
            pixels,
        ),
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
            if split is None and _has_test_split(images):
                held_out = open_images(data, labels=labels, limit=limit, seed=seed)
                accuracy = _accuracy(forward, held_out, preprocess, classes)
            save(folder, training | {"losses": trainer.losses, "test_accuracy": accuracy})
            (folder / _CHECKPOINT).unlink()
    return Trained(loaded if loaded.architecture is None else folder, folder, weights=folder)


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
    labels.warn_if_guessed()
    folded = Labels.of([name.casefold() for name in labels.names])
    if len(folded.names) < len(labels.names):
        warn("Some class names differ only in letter case. They are trained as separate classes.")
    return labels.codes, Classes.named(labels.names)


def _has_test_split(images: Images) -> bool:
    return len(images.splits) > 1 and any(s.casefold() in SPLITS["test"] for s in images.splits)


def _pooled(logits: torch.Tensor) -> torch.Tensor:
    """A convolutional head gives a map, which its model averages."""
    return logits.flatten(2).mean(2) if logits.ndim == 4 else logits


@torch.no_grad()
def _accuracy(
    forward: Callable[[torch.Tensor], torch.Tensor],
    images: Images,
    preprocess: Preprocess,
    classes: Classes,
) -> float | None:
    if images.labels is None:
        return None
    # A class that training never saw counts as wrong; it must not cost the trained model.
    known = classes.find(images.labels.names)
    targets = np.array([known.get(name, -1) for name in images.labels.names])[images.labels.codes]
    right = [
        forward(block.pixels.contiguous()).argmax(1).cpu().numpy() == targets[block.rows]
        for block in in_blocks(images, preprocess, strict=False)
        if len(block)
    ]
    return float(np.concatenate(right).mean()) if right else None
