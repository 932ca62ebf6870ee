"""A model's scores for each picture, from one look or from many views."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from shaken._data.classes import Classes
from shaken._data.images import as_uint8
from shaken._data.open import open_images
from shaken._engine.blocks import Block
from shaken._engine.choices import choose_precision, sample_block
from shaken._engine.engine import Engine
from shaken._errors import ShakenError, require_count
from shaken._jobs.labelling.scores import Scores, sidecar
from shaken._jobs.start import SAMPLE, announce, check_run_options, running, start_engine
from shaken._jobs.unreadable import name_unreadable
from shaken._models.classifier import Classifier, ModelOptions
from shaken._models.preprocess import Window, resample
from shaken._models.probe import probe, readable_sample
from shaken._noise.settings import NOISES, Setting
from shaken._stats import Array
from shaken._stats.pooling import filled, pool, windows
from shaken._store.files import Arrays, Location, to_json, write_json, writing
from shaken._store.manifest import FORMAT
from shaken._store.output import growing_table, require_replaceable, work_beside
from shaken._store.tables import STANDARD_STREAM

_MOST_VIEWS = 1024
_SKETCH = (64, 64)  # the size at which a picture is searched for blank parts
_DIGITS = 7  # all that fp32 holds


def predict(
    model: Any,
    data: Any,
    *,
    out: Location | None = None,
    views: int = 1,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Scores:
    """One score for each image and class.

    One view is the model's own output for the whole picture, squashed to its input so that no
    object is cut off; `resize="crop"` gives the model's usual crop. More views are windows of
    several sizes, pooled so that a class counts where it holds. Such scores don't sum to 1.
    """
    require_count("--views", views, most=_MOST_VIEWS)
    check_run_options(batch_size, dtype)
    path = None if out is None else Path(out)
    to_file = (
        path is not None and str(path) != STANDARD_STREAM and (path.is_file() or not path.exists())
    )
    if path is not None and to_file:
        require_replaceable(sidecar(path), b'"kind": "scores"')
    images = open_images(
        data,
        labels="none" if labels in (None, "folders") else labels,
        split=split,
        limit=limit,
        seed=seed,
    )
    classifier = Classifier(model, **model_options)
    if not classifier._states_resize and classifier._loaded.function is None:
        classifier = Classifier(classifier, resize="squash")
    probed = probe(classifier, readable_sample(images))
    if views > 1 and probed.reading.kind == "class":
        raise ShakenError("Views are pooled by their scores, and this model returns only a class.")
    classes = probed.reading.classes or Classes.numbered(probed.reading.count)
    engine = start_engine(probed, seed, device, batch_size, ray)
    sample = sample_block(engine, images, SAMPLE)
    felt = [Setting(NOISES["views"], 0.2)] * (views > 1)
    engine, precision = choose_precision(engine, sample, felt, dtype, None)
    origin = probed.identity() | {"views": int(views)}
    job = origin | {
        "data": images.fingerprint(),
        "seed": int(seed),
        "precision": precision["dtype"],
    }
    values = np.full((len(images), len(classes)), np.nan, np.float32)
    unreadable: dict[int, str] = {}
    announce(engine, sample, felt, len(images) * views, progress, less=False)
    with (
        work_beside(path, "scores", job) as blocks,
        growing_table(path, ["image", *classes.ids]) as add,
        running(engine, ray, device, strict, progress) as runner,
    ):
        for work in runner.run("Looking", images, _Look(views), blocks):
            unreadable |= work.unreadable
            if len(work.state["rows"]):
                values[work.state["rows"]] = work.state["scores"]
            add([images.ids[row], *_cells(values[row])] for row in work.span)
        about = {
            "format": FORMAT,
            "kind": "scores",
            "model": probed.name,
            "views": int(views),
            "dtype": precision["dtype"],
            "origin": origin,
            "unreadable": name_unreadable(images, unreadable),
            "classes": classes.ids,
            "aliases": classes.aliases,
        }
        if path is not None and to_file:
            # An older table must not stand beside the new model's description, even for a moment.
            with writing(path):
                path.unlink(missing_ok=True)
            write_json(sidecar(path), about)
    return Scores(list(images.ids), list(classes.ids), values, json.loads(to_json(about)))


def _cells(scores: Array) -> list[str]:
    return (
        [""] * len(scores)
        if np.isnan(scores).any()
        else [f"{s:.{_DIGITS}g}" for s in scores.tolist()]
    )


@dataclass(frozen=True)
class _Look:
    views: int

    @property
    def needs_pictures(self) -> bool:
        return self.views > 1

    def __call__(self, engine: Engine, block: Block, state: Arrays) -> Iterator[float]:
        if "scores" in state:
            return
        reading = engine.probed.reading
        if self.views == 1:
            state["scores"] = reading.probabilities(engine.clean(block)).cpu().numpy()
            return
        shapes = [picture.shape[:2] for picture in block.pictures]
        boxes = {shape: windows(shape[0], shape[1], self.views) for shape in set(shapes)}
        names = [f"view/{view}" for view in range(self.views)]
        for view, name in enumerate(names):
            if name not in state:
                logits = engine.look(block, [Window(*boxes[s][view].tolist()) for s in shapes])
                state[name] = reading.probabilities(logits).nan_to_num().cpu().numpy()
                yield (view + 1) / self.views
        seen = np.stack([state.pop(name) for name in names], 1)
        state["scores"] = np.zeros((len(block), reading.count), np.float32)
        for row, picture in enumerate(block.pictures):
            own = boxes[shapes[row]]
            fullness = filled(resample(as_uint8(picture), _SKETCH, "bilinear").mean(2), own)
            state["scores"][row] = pool(own, seen[row], fullness, not reading.independent)
