"""The loops that are timed, each in a process of its own. They return passes a second."""

import io
import os
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import shaken
from shaken import audit as audit_job  # so that no import is timed
from shaken import triage as triage_job
from shaken._engine.hardware import batch_size
from shaken._engine.network import Network, choose_shortcuts
from shaken._models.classifier import loaded_of
from shaken._models.predictors import import_onnx_runtime
from shaken._models.probe import probe

warnings.simplefilter("ignore")  # fresh weights and repeated photographs are expected here

MODELS = {
    "resnet-18": "resnet18",
    "resnet-34": "resnet34",
    "resnet-50": "resnet50",
    "vit-b": "vit_base_patch16_224",
}
BATCH, DRAWS = 32, 10
SIGMAS = {"weights": 0.001, "pixels": 0.05, "views": 0.3}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def classifier(name):
    """With fresh weights, which cost what trained ones do and need no download."""
    torch.manual_seed(0)
    weights = timm.create_model(MODELS[name]).state_dict()
    return shaken.Classifier(f"timm:{MODELS[name]}", weights=weights)


def photos(data, count):
    found = sorted(Path(data, "coco-128/images").glob("*.jpg"))
    return [found[at % len(found)] for at in range(count)]


class Decoded(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths
        self.transform = timm.data.create_transform(224, mean=(0, 0, 0), std=(1, 1, 1))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return self.transform(Image.open(self.paths[row]).convert("RGB"))


def decoded(paths):
    return torch.stack(list(Decoded(paths)))


def rate(run, batch, seconds):
    """`run` must wait for its result."""
    run(batch)
    started, passes = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        run(batch)
        passes += len(batch)
    return passes / (time.perf_counter() - started)


@torch.no_grad()
def plain_votes(module, batch, noise, sigma, draws, parameters, normalise=lambda x: x):
    """What a user would write for one batch."""
    votes = []
    for _ in range(draws):
        pixels, added = batch, []
        if noise == "pixels":
            pixels = (batch + sigma * torch.randn_like(batch)).clamp(0, 1)
        else:
            added = [sigma * torch.randn_like(weight) for weight in parameters]
            torch._foreach_add_(parameters, added)
        votes.append(module(normalise(pixels)).argmax(1))
        if added:
            torch._foreach_sub_(parameters, added)
    return torch.stack(votes, 1)


def plain(model, data, noise, head=False):
    """One batch and draw. Every further one costs this loop the same again."""
    module, batch = classifier(model).module.eval(), decoded(photos(data, BATCH))
    parameters = list(module.parameters())[-2 if head else 0 :]

    def votes(pixels):
        return plain_votes(module, pixels, noise, 0.001, 1, parameters, lambda x: (x - 0.45) / 0.2)

    return rate(votes, batch, 2)


def competent(model, data, noise, images):
    """For a GPU: DataLoader workers, autocast, channels last, and noise on the device."""
    module = classifier(model).module.eval()
    torch.zeros(1, device="cuda")
    started = time.perf_counter()
    module.to("cuda", memory_format=torch.channels_last)
    workers = len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        Decoded(photos(data, images)),
        128,
        num_workers=workers,
        pin_memory=True,
        multiprocessing_context="fork",
    )
    votes, parameters = [], list(module.parameters())
    for batch in loader:
        batch = batch.to("cuda", non_blocking=True, memory_format=torch.channels_last)
        # Its cache would go on using the clean weights.
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            votes.append(module((batch - 0.45) / 0.2).argmax(1, True))
            shake = module, batch, noise, SIGMAS[noise], DRAWS, parameters
            votes.append(plain_votes(*shake, lambda x: (x - 0.45) / 0.2))
    torch.cat([each.flatten() for each in votes]).cpu()
    return images * (1 + DRAWS) / (time.perf_counter() - started)


def audit(model, data, noise, images, dtype, device, head=False):
    """All of it: probing, trials, decoding, the passes and the statistics."""
    shaken.tune_allocator()  # as the command does
    loaded = classifier(model)
    sigmas = [0.001, 0.002, 0.004, 0.008] if head else [SIGMAS[noise]]
    asked = {"layers": "head" if head else None, "dtype": dtype, "device": device}
    torch.zeros(1, device=device)
    started = time.perf_counter()
    audit_job(
        loaded, photos(data, images), noise=noise, sigma=sigmas, progress=False, **asked
    ).to_dict()
    return images * (1 + DRAWS * len(sigmas)) / (time.perf_counter() - started)


def make_gate(model, data, folder, device):
    """One that shows each image two views. Its labels are arbitrary, which changes no cost."""
    paths = photos(data, 24)
    labelled = paths, np.arange(len(paths)) % 10
    asked = {"score": "fusion:views:0.2", "draws": 2, "passes": 3, "fit_share": 0.5}
    shaken.calibrate(
        classifier(model),
        labelled,
        out=folder,
        max_error=0.5,
        device=device,
        progress=False,
        **asked,
    )


def triage(model, data, folder, images):
    """From an open gate to the table."""
    shaken.tune_allocator()
    gate = shaken.load(folder, model=classifier(model))
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        found = triage_job(gate, photos(data, images), out=Path(scratch, "out.csv"), progress=False)
        return found.passes.sum() / (time.perf_counter() - started)


def _onnx_runtime(module, batch):
    file, runtime = io.BytesIO(), import_onnx_runtime()
    torch.onnx.export(module, (batch,), file, dynamo=False, input_names=["pixels"])
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = runtime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"pixels": pixels.numpy()})


@torch.no_grad()
def bare(model, data, runtime, dtype, device, seconds=4, **without):
    """Passes over one decoded batch. "eager" is torch with our shortcuts, but for those named."""
    shaken.tune_allocator()
    pictures = {str(path): np.asarray(Image.open(path)) for path in photos(data, 2)}
    probed, device = probe(loaded_of(classifier(model)), pictures), torch.device(device)
    size = batch_size(probed, device, DTYPES[dtype])
    batch = decoded(photos(data, size))
    if runtime == "ONNX Runtime":
        return rate(_onnx_runtime(probed.module, batch), batch, seconds)
    network = Network(probed, replace(choose_shortcuts(probed), **without), device, DTYPES[dtype])
    batch, module = network.prepare(batch.to(device)), network
    if runtime == "torch.compile":
        module = torch.compile(probed.module.to(device, DTYPES[dtype]), options={"freezing": True})
    if device.type == "cpu":
        return rate(module, batch, seconds)
    return 20 * rate(lambda pixels: [module(pixels) for _ in range(20)][-1].cpu(), batch, seconds)


def laplace(model, data):
    """laplace-torch's weight-sampling predictive, with a diagonal posterior and no fitting."""
    from laplace import DiagLaplace

    module, batch = classifier(model).module.eval(), decoded(photos(data, BATCH))
    posterior = DiagLaplace(module, "classification", prior_precision=1e6)
    posterior.mean = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    posterior.n_outputs = 1000
    with torch.no_grad():
        posterior.predictive_samples(batch[:2], pred_type="nn", n_samples=1)
        started = time.perf_counter()
        posterior.predictive_samples(batch, pred_type="nn", n_samples=DRAWS)
    return BATCH * DRAWS / (time.perf_counter() - started)
