"""Timings that need no pretrained model. Each runs in a process of its own."""

import re
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from kneed import KneeLocator
from loops import BATCH, DRAWS, plain_votes
from scipy import stats
from scipy.special import softmax

import shaken
from shaken._data.images import Split
from shaken._data.open import open_images

warnings.simplefilter("ignore")  # collapse and flat rows are expected here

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


def grid_ours(model, data):
    shaken.tune_allocator()
    asked = {"noise": ["weights", "pixels"], "sigma": SIGMAS, "progress": False}
    return best_of(3, lambda: shaken.audit(model, Path(data, "mnist"), **asked).to_dict())


def scaling(model, data, images):
    """Seconds and peak megabytes."""
    shaken.tune_allocator()
    asked = {"noise": ["weights-relative:0.1", "pixels:0.05"], "progress": False, "dtype": "fp32"}
    seconds = best_of(1, lambda: shaken.audit(model, Path(data, "cifar10"), limit=images, **asked))
    return seconds, peak_megabytes()


def knees():
    """Rows a second at 10 classes: kneed's, and ours."""
    rows = softmax(2 * np.random.default_rng(0).normal(size=(10_000, 10)), 1)

    def theirs():
        for row in rows:
            KneeLocator(range(10), np.sort(row), 1, "convex", "increasing", online=True)

    return len(rows) / best_of(1, theirs), len(rows) / best_of(3, lambda: shaken.knee(rows))


def latency(gate, data):
    """Milliseconds for one image (median, mean, 99th percentile, bare pass), and megabytes."""
    shaken.tune_allocator()
    images = open_images(Path(data, "cifar10"), split=Split("train"), limit=500)
    pictures, before = images.readable(range(len(images))), peak_megabytes()
    loaded = shaken.load(gate)
    times = 1000 * np.array([best_of(1, lambda one=one: loaded(one)) for one in pictures])
    module, batch = loaded.running.engine.probed.module, torch.zeros(1, 3, 32, 32)
    bare = 1000 * np.median([best_of(1, lambda: module(batch)) for _ in range(200)])
    return np.median(times), times.mean(), np.percentile(times, 99), bare, before, peak_megabytes()


def bf16_changes(model, data, images, noise):
    """The share of votes that differ between fp32 and bf16, and what the noise itself flips."""
    runs = [
        shaken.audit(model, data, noise=noise, limit=images, draws=2, dtype=dtype, progress=False)
        for dtype in ("fp32", "bf16")
    ]
    return float((runs[0].votes != runs[1].votes).mean()), runs[0].results[0]["flips"]
