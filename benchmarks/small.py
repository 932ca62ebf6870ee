"""Timings other than those of whole audits. Each runs in a process of its own."""

import re
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from kneed import KneeLocator
from loops import BATCH, DRAWS, classifier, photos, plain_votes
from PIL import Image
from scipy import stats
from scipy.special import softmax

import shaken
from shaken._data.open import open_images
from shaken._engine import engine

warnings.simplefilter("ignore")  # collapse and flat rows are expected here

TRAINED = "timm:resnet18.a1_in1k"
SIGMAS = (0.1, 0.5, 1, 10)


def best_of(repeats, work):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def peak_megabytes():
    """Linux only. getrusage would count the parent process's peak too."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def grid_plain(model, data):
    """Seconds for the paper's whole grid, from the IDX files to PI and PSI."""
    module = shaken.Classifier(model).module

    def work():
        images = open_images(Path(data, "mnist"))
        pixels, labels = torch.tensor(images.pictures.array[:, None]) / 255, images.labels.codes
        clean = (module(pixels).argmax(1).numpy() == labels).mean()
        for noise, sigma in ((n, s) for n in ("weights", "pixels") for s in SIGMAS):
            parameters = list(module.parameters())
            parts = [
                plain_votes(module, b, noise, sigma, DRAWS, parameters) for b in pixels.split(BATCH)
            ]
            votes = torch.cat(parts).numpy()
            accuracy = (votes == labels[:, None]).mean(1)
            entropy = stats.entropy(np.eye(10)[votes].sum(1), axis=1)
            yield clean - accuracy.mean(), accuracy.mean() - np.corrcoef(accuracy, entropy)[0, 1]

    return best_of(3, lambda: list(work()))


def grid_ours(model, data, stacked=True):
    if not stacked:
        engine.why_not_stacked = lambda *_: "it is being timed without"
    shaken.tune_allocator()
    asked = {"noise": ["weights", "pixels"], "sigma": SIGMAS, "progress": False}
    return best_of(3, lambda: shaken.audit(model, Path(data, "mnist"), **asked).to_dict())


def peak_of_an_audit(data, images):
    shaken.tune_allocator()
    asked = {"noise": "pixels:0.05", "draws": 1, "progress": False, "device": "cpu"}
    shaken.audit(classifier("resnet-18"), photos(data, images), **asked)
    return peak_megabytes()


def knees():
    """Rows a second at 10 classes: kneed's, and ours."""
    rows = softmax(2 * np.random.default_rng(0).normal(size=(10_000, 10)), 1)

    def theirs():
        for row in rows:
            KneeLocator(range(10), np.sort(row), 1, "convex", "increasing", online=True)

    return len(rows) / best_of(1, theirs), len(rows) / best_of(3, lambda: shaken.knee(rows))


@torch.no_grad()
def latency(folder, data):
    """Each decoded photograph alone through a gate, and a bare pass of the model as loaded."""
    shaken.tune_allocator()
    pictures = [Image.open(path).convert("RGB") for path in photos(data, 128)]
    gate, module = shaken.load(folder), shaken.Classifier(TRAINED).module.eval()
    batch, times, passes, bare = torch.zeros(1, 3, 224, 224), [], [], []
    first = best_of(1, lambda: gate(pictures[0]))
    for at, picture in enumerate(pictures):
        times.append(best_of(1, lambda one=picture: passes.append(gate(one)[0].passes)))
        if at % 16 == 15:
            bare += [best_of(1, lambda: module(batch)) for _ in range(5)]
    unit, passes = np.median(bare), np.array(passes)
    ratios = np.array(times) / unit
    by_passes = {
        int(n): f"{np.median(ratios[passes == n]):.2f}× ({sum(passes == n)})"
        for n in np.unique(passes)
    }
    with ThreadPoolExecutor(8) as callers:
        together = best_of(1, lambda: list(callers.map(gate, pictures)))
    return (
        f"one image through a gate, in bare passes of {1000 * unit:.1f} ms: median "
        f"{np.median(ratios):.2f}, 99th percentile {np.percentile(ratios, 99):.2f}; by its passes "
        f"{by_passes}; eight callers {sum(times) / together:.2f}× as fast; first call {first:.1f} s"
    )


def bf16_changes(data, images, noise):
    """The share of votes that differ between fp32 and bf16, and what the noise itself flips."""
    runs = [
        shaken.audit(TRAINED, data, noise=noise, limit=images, draws=2, dtype=dtype, progress=False)
        for dtype in ("fp32", "bf16")
    ]
    return float((runs[0].votes != runs[1].votes).mean()), runs[0].results[0]["flips"]
