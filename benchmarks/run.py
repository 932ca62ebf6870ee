"""Time shaken beside the plain loop, the floor and its peers. Run nothing else meanwhile."""

import argparse
import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import loops
import small
import torch

import shaken
from shaken._engine.hardware import has_fast_bf16


def alone(function, *arguments, **keywords):
    """shaken is timed with the allocator tuned, as the command runs; the baselines are not."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments, **keywords).result()


def show(text):
    print(text, flush=True)


def networks(given):
    show("Passes a second. 'ours' is a whole audit of 10 draws.")
    for name in given.models:
        model, light = loops.MODELS[name], name == "resnet-18"
        images, draws = (256, 10) if light else (given.images, 2)
        for dtype in ["fp32"] + ["bf16"] * has_fast_bf16(torch.device("cpu")):
            after = alone(loops.floor, model, given.data, dtype, 8)
            for noise in ("weights", "pixels"):
                plain = alone(loops.plain, model, given.data, noise, draws)
                ours = alone(loops.ours, model, given.data, noise, images, dtype)
                # A shared machine's speed drifts, so the floor is taken on both sides.
                before, after = after, alone(loops.floor, model, given.data, dtype, 8)
                floor = (before + after) / 2
                show(
                    f"{name}, {noise}, {dtype}, {images} images: plain {plain:.1f}, floor "
                    f"{floor:.1f}, ours {ours:.1f}: {ours / plain:.2f}× plain, {floor / ours:.2f}× "
                    "the floor's time"
                )


def heads(given):
    for name in given.models:
        model = loops.MODELS[name]
        plain = alone(loops.plain, model, given.data, "weights", 2, head=True)
        ours = alone(loops.ours, model, given.data, "weights", 256, "fp32", head=True)
        show(f"{name}, head, 256 images: plain {plain:.1f}, ours {ours:.0f}: {ours / plain:.1f}×")


def peer(given):
    if importlib.util.find_spec("laplace") is None:
        show("For the peer's timing, run: pip install laplace-torch")
        return
    model = loops.MODELS["resnet-18"]
    theirs = alone(loops.laplace, model, given.data, loops.DRAWS)
    ours = alone(loops.ours, model, given.data, "weights", 128, "fp32")
    show(f"resnet-18: laplace-torch {theirs:.1f}, ours {ours:.1f}: {ours / theirs:.2f}×")


def grid(given):
    model = shaken.train("linear", given.data / "mnist", out=given.work / "linear").folder
    plain, ours = (alone(loop, model, given.data) for loop in (small.grid_plain, small.grid_ours))
    show(f"linear, the whole grid: plain {plain:.2f} s, ours {ours:.2f} s: {plain / ours:.1f}×")


def cct(given):
    folder = given.work / "cct-2"
    return shaken.train("cct-2", given.data / "cifar10", out=folder, keep_checkpoints=True).folder


def scaling(given):
    model = cct(given)
    few, many = (alone(small.scaling, model, given.data, images) for images in (500, 5000))
    show(
        f"cct-2, 500 and 5,000 images: {few[0]:.1f} and {many[0]:.1f} s ({many[0] / few[0]:.1f}×), "
        f"{few[1]:.0f} and {many[1]:.0f} MB ({many[1] / few[1] - 1:+.0%})"
    )


def knee(given):
    theirs, ours = alone(small.knees)
    show(f"knee, rows a second: kneed {theirs:,.0f}, ours {ours:,.0f}: {ours / theirs:.0f}×")


def gate(given):
    folder = given.work / "timed-best-gate"
    shaken.calibrate(cct(given), given.data / "cifar10", out=folder, max_error=0.05, answer="best")
    median, mean, slow, bare, before, peak = alone(small.latency, folder, given.data)
    show(
        f"cct-2's gate, one image: median {median:.1f} ms, mean {mean:.1f}, 99th percentile "
        f"{slow:.1f}; a bare pass {bare:.1f}; {before:.0f} MB before loading it, {peak:.0f} at the "
        "peak"
    )


def rounding(given):
    for name, model, data, images, noise in [
        ("cct-2", cct(given), "cifar10", 500, "weights-relative:0.1"),
        ("resnet-18", loops.MODELS["resnet-18"], "imagenet-500", 100, "weights-relative:0.05"),
    ]:
        changed, flips = alone(small.bf16_changes, model, given.data / data, images, noise)
        show(
            f"{name}, {noise}: bf16 changes {changed:.1%} of {2 * images} votes; the noise flips "
            f"{flips:.1%}"
        )


CASES = {f.__name__: f for f in (networks, heads, peer, grid, scaling, knee, gate, rounding)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", nargs="+", choices=loops.MODELS, default=list(loops.MODELS))
    parser.add_argument("--images", type=int, default=256, help="for ViT and ConvNeXt")
    parser.add_argument("--data", type=Path, default=os.environ.get("SHAKEN_DATA", "data"))
    parser.add_argument("--work", type=Path, default=Path("runs/studies/small/work"))
    given = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the plain loop is a CPU's
    show(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    for case in given.cases:
        CASES[case](given)
