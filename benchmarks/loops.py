"""The loops that are timed. Each runs in a process of its own and returns passes a second."""

import time
from pathlib import Path

import timm
import torch
from PIL import Image

import shaken

CONVNEXT = "timm:convnext_base"  # with fresh weights, which cost what trained ones do
MODELS = {
    "resnet-18": "timm:resnet18.a1_in1k",
    "vit-b": "hf:google/vit-base-patch16-224",
    "convnext-b": CONVNEXT,
}
BATCH, DRAWS = 32, 10


def classifier(name):
    weights = timm.create_model("convnext_base").state_dict() if name == CONVNEXT else None
    return shaken.Classifier(name, weights=weights)


def photos(data, count):
    return sorted(Path(data, "imagenet-500").glob("*/*"))[:count]


def logits_of(answer):
    return getattr(answer, "logits", answer)


@torch.no_grad()
def plain_votes(module, batch, noise, sigma, draws, parameters, normalise=lambda x: x):
    """What a user would write for one batch."""
    votes = []
    for _ in range(draws):
        pixels, added = batch, []
        if noise == "pixels":
            pixels = (batch + sigma * torch.randn_like(batch)).clamp(0, 1)
        else:
            for weight in parameters:
                added.append(sigma * torch.randn_like(weight))
                weight += added[-1]
        votes.append(logits_of(module(normalise(pixels))).argmax(1))
        for weight, values in zip(parameters, added, strict=False):
            weight -= values
    return torch.stack(votes, 1)


def decoded(paths):
    transform = timm.data.create_transform(224, mean=(0, 0, 0), std=(1, 1, 1))
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def plain(model, data, noise, draws, head=False):
    """One batch. Every further batch, draw and σ costs this loop the same again."""
    module, batch = classifier(model).module.eval(), decoded(photos(data, BATCH))
    parameters = list(module.parameters())[-2 if head else 0 :]
    plain_votes(module, batch[:2], noise, 0.001, 1, parameters)
    started = time.perf_counter()
    plain_votes(module, batch, noise, 0.001, draws, parameters, lambda x: (x - 0.45) / 0.225)
    return BATCH * draws / (time.perf_counter() - started)


def ours(model, data, noise, images, dtype, head=False):
    """The whole audit: decoding, probing, the passes and the statistics."""
    shaken.tune_allocator()  # as the command does
    loaded, sigmas = classifier(model), [0.001, 0.002, 0.004, 0.008] if head else [0.001]
    started = time.perf_counter()
    shaken.audit(
        loaded,
        photos(data, images),
        noise=noise,
        sigma=sigmas,
        layers="head" if head else None,
        dtype=dtype,
        progress=False,
    ).to_dict()
    return images * (1 + DRAWS * len(sigmas)) / (time.perf_counter() - started)


@torch.inference_mode()
def floor(model, data, dtype, seconds):
    """Bare forward passes at our fastest settings."""
    from shaken._data.open import open_images
    from shaken._models.probe import probe, readable_sample
    from shaken._workspace.options import RunOptions
    from shaken._workspace.workspace import start_engine

    shaken.tune_allocator()
    with torch.inference_mode(False):
        probed = probe(classifier(model).loaded, readable_sample(open_images(photos(data, 4))))
    engine = start_engine(probed, 0, RunOptions(), dtype)
    batch = engine.network.prepare(decoded(photos(data, engine.batch_size)).to(engine.device))
    engine.network(batch).cpu()
    started, passes = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        passes += len(engine.network(batch).cpu())
    return passes / (time.perf_counter() - started)


def laplace(model, data, draws):
    """laplace-torch's weight-sampling predictive, with a diagonal posterior and no fitting."""
    from laplace import DiagLaplace

    module, batch = classifier(model).module.eval(), decoded(photos(data, BATCH))
    posterior = DiagLaplace(module, "classification", prior_precision=1e6)
    posterior.mean = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    posterior.n_outputs = 1000
    with torch.no_grad():
        posterior.predictive_samples(batch[:2], pred_type="nn", n_samples=1)
        started = time.perf_counter()
        posterior.predictive_samples(batch, pred_type="nn", n_samples=draws)
    return BATCH * draws / (time.perf_counter() - started)
