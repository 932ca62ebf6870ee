"""An int8 gate and its exported file, beside a plain loop. Each returns images a second."""

import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from loops import BATCH, photos
from PIL import Image

import shaken
from shaken import triage as triage_job  # so that no import is timed
from shaken._engine.blocks import Block
from shaken._gate.gate import live_gate
from shaken._models.predictors import import_onnx_runtime

TRAINED = {"resnet-18": "resnet18.a1_in1k", "resnet-50": "resnet50.a1_in1k"}


def make_gate(model, data, folder):
    """One that gives every image 3 passes."""
    asked = {"max_error": 0.4, "score": "pooled", "limit": 120, "dtype": "int8", "progress": False}
    gate = shaken.calibrate(f"timm:{TRAINED[model]}", data / "imagenet-500", out=folder, **asked)
    assert gate.to_dict()["passes_per_image"] == 3
    shaken.export(gate, out=folder.with_suffix(".onnx"))


@torch.inference_mode()
def plain(model, data, images):
    """One pass an image, as a user would write it."""
    module = timm.create_model(TRAINED[model], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    paths, started = photos(data, images), time.perf_counter()
    for start in range(0, images, BATCH):
        batch = [
            transform(Image.open(path).convert("RGB")) for path in paths[start : start + BATCH]
        ]
        module(torch.stack(batch)).softmax(1).max(1)
    return images / (time.perf_counter() - started)


def triage(folder, data, images):
    """From an open gate to the table."""
    shaken.tune_allocator()
    gate = shaken.load(folder)
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        triage_job(gate, photos(data, images), out=Path(scratch, "out.csv"), progress=False)
        return images / (time.perf_counter() - started)


def file_against_gate(folder, data, repeats):
    """Both get photographs that are cut to the model's size already, in batches of 8."""
    shaken.tune_allocator()
    cut = [Image.open(path).convert("RGB").resize((224, 224)) for path in photos(data, 64)]
    gate, batches = shaken.load(folder), np.split(np.stack(cut), 8)
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(folder.with_suffix(".onnx"), options)
    runner = live_gate(gate).runner

    def seconds(run):
        started = time.perf_counter()
        for batch in batches:
            run(batch)
        return time.perf_counter() - started

    def in_the_gate(batch):
        """Its passes and its policy alone, without resizing, drift or tables."""
        runner.predict_block(Block.of_pictures(list(batch), runner.engine.probed.preprocess))

    ways = in_the_gate, lambda batch: session.run(None, {"image": batch})
    times = np.array([[seconds(way) for way in ways] for _ in range(1 + repeats)])[1:]
    return float(np.median(times[:, 0] / times[:, 1]))
