"""Time audits beside bare passes, plain loops and its peers. Run nothing else meanwhile."""

import argparse
import importlib.util
import multiprocessing
import os
import re
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import loops
import small
import torch

import shaken

CPU_IMAGES, GPU_IMAGES = {"resnet-18": 128, "resnet-50": 64, "vit-b": 48}, 4096


def alone(function, *arguments, **keywords):
    """In a fresh process, so that no timing gains from another's caches or settings."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["loops"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(function, *arguments, **keywords).result()


def show(text):
    print(text, flush=True)


def against(given, title, ours, floor):
    """A shared machine's speed drifts, so the floor is taken on both sides of each repeat."""
    floors, rates = [floor()], []
    for _ in range(given.repeats):
        rates.append(ours())
        floors.append(floor())
    ratios = sorted((floors[at] + floors[at + 1]) / 2 / rate for at, rate in enumerate(rates))
    show(
        f"{title}: bare {median(floors):,.1f}, ours {median(rates):,.1f}: {median(ratios):.2f}× "
        f"the time of bare passes ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
    return median(rates)


def triaging(given, model, images, device):
    folder = Path(given.scratch, f"{model}-{device}")
    alone(loops.make_gate, model, given.data, folder, device)
    return partial(alone, loops.triage, model, given.data, folder, images)


def cpu(given):
    runtimes = ["eager", "ONNX Runtime"] + ["torch.compile"] * bool(shutil.which("g++"))
    for model in given.models:
        images = given.images or CPU_IMAGES[model]
        floors = {
            r: partial(alone, loops.bare, model, given.data, r, "fp32", "cpu") for r in runtimes
        }
        rates = {runtime: floor() for runtime, floor in floors.items()}
        rates |= {
            f"plain loop, {n}": alone(loops.plain, model, given.data, n)
            for n in ("pixels", "weights")
        }
        show(f"{model}, {images} images; " + "; ".join(f"{k} {v:.1f}" for k, v in rates.items()))
        fastest = max(runtimes, key=rates.get)
        for noise in loops.SIGMAS:
            runtime = "eager" if noise == "weights" else fastest
            ours = partial(alone, loops.audit, model, given.data, noise, images, "fp32", "cpu")
            against(given, f"  {noise}, against {runtime}", ours, floors[runtime])


def gpu(given):
    if not torch.cuda.is_available():
        show("There is no GPU to time.")
        return
    images = given.images or GPU_IMAGES
    for model in given.models:
        show(f"{model}, {images} images, on {alone(torch.cuda.get_device_name)}")
        floor = partial(alone, loops.bare, model, given.data, "eager", device="cuda", seconds=0.5)
        for noise in loops.SIGMAS:
            ours = partial(alone, loops.audit, model, given.data, noise, images, "bf16", "cuda")
            rate = against(given, f"  {noise}, bf16", ours, partial(floor, "bf16"))
            if noise != "views":
                loop = partial(alone, loops.competent, model, given.data, noise, images)
                theirs = median(loop() for _ in range(given.repeats))
                show(f"    a competent loop {theirs:,.1f}: ours is {rate / theirs:.2f}× as fast")
        against(
            given, "  triage, fp32", triaging(given, model, images, "cuda"), partial(floor, "fp32")
        )


def short(given):
    """Audits so small that their fixed costs show: of all weights, and of the head alone."""
    images = given.images or 64
    for title, head in (("all weights", False), ("the head", True)):
        plain = partial(alone, loops.plain, "resnet-34", given.data, "weights", head)
        ours = partial(
            alone, loops.audit, "resnet-34", given.data, "weights", images, "fp32", "cpu", head
        )
        ratios = sorted(ours() / plain() for _ in range(given.repeats))
        show(
            f"resnet-34, {title}, {images} images: {median(ratios):.1f}× as fast as the plain "
            f"loop ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )


def peer(given):
    if importlib.util.find_spec("laplace") is None:
        show("For the peer's timing, run: pip install laplace-torch")
        return
    theirs = alone(loops.laplace, "resnet-18", given.data)
    ours = alone(loops.audit, "resnet-18", given.data, "weights", 128, "fp32", "cpu")
    show(f"resnet-18: laplace-torch {theirs:.1f}, ours {ours:.1f}: {ours / theirs:.2f}×")


def grid(given):
    model = shaken.train("linear", given.data / "mnist", out=given.work / "linear").folder
    plain, ours = (alone(loop, model, given.data) for loop in (small.grid_plain, small.grid_ours))
    show(f"linear, the whole grid: plain {plain:.2f} s, ours {ours:.2f} s: {plain / ours:.1f}×")


def shortcuts(given):
    """What each fast path gains. Cached layers are timed by `short`, and ONNX Runtime by `cpu`."""
    for title, model, without in (
        ("channels last", "resnet-18", {"channels_last": False}),
        ("folded batch norm", "resnet-18", {"folds": ()}),
        ("oneDNN products", "vit-b", {"onednn": False}),
    ):
        bare = partial(alone, loops.bare, model, given.data, "eager", "fp32", "cpu", seconds=2)
        gain = median(bare() / bare(**without) for _ in range(given.repeats))
        show(f"{title}, {model}: {gain:.2f}× as fast")
    model = shaken.train("linear", given.data / "mnist", out=given.work / "linear").folder
    alike = partial(alone, small.grid_ours, model, given.data)
    show(f"stacked draws, the linear grid: {alike(stacked=False) / alike():.2f}× as fast")


def memory(given):
    few, many = (alone(small.peak_of_an_audit, given.data, images) for images in (384, 3840))
    show(f"resnet-18, 384 and 3,840 images: {few:.0f} and {many:.0f} MB ({many / few - 1:+.0%})")


def knee(given):
    theirs, ours = alone(small.knees)
    show(f"knee, rows a second: kneed {theirs:,.0f}, ours {ours:,.0f}: {ours / theirs:.0f}×")


def latency(given):
    folder = given.work / "resnet-18-gate"
    asked = {
        "max_error": 0.2,
        "answer": "best",
        "fit_share": 0.6,
        "score": "pooled",
        "progress": False,
    }
    if not (folder / "report.html").exists():
        alone(shaken.calibrate, small.TRAINED, given.data / "imagenet-500", out=folder, **asked)
    for _ in range(given.repeats):
        show(alone(small.latency, folder, given.data))


def rounding(given):
    noise = "weights-relative:0.05"
    changed, flips = alone(small.bf16_changes, given.data / "imagenet-500", 100, noise)
    show(
        f"resnet-18, {noise}: bf16 changes {changed:.1%} of 200 votes; the noise flips {flips:.1%}"
    )


def processor():
    described = Path("/proc/cpuinfo")
    found = (
        re.findall(r"(?:model name|cpu family|model)\s*: (.*)", described.read_text())
        if described.exists()
        else []
    )
    return " ".join(found[:3]) or "an unnamed processor"


CASES = {
    case.__name__: case
    for case in (cpu, gpu, short, latency, memory, shortcuts, peer, grid, knee, rounding)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", nargs="+", choices=CPU_IMAGES, default=list(CPU_IMAGES))
    parser.add_argument("--images", type=int, help="of an audit; the photographs repeat")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, default=os.environ.get("SHAKEN_DATA", "data"))
    parser.add_argument("--work", type=Path, default=Path("runs/studies/small/work"))
    given = parser.parse_args()
    # Where the fork server finds `loops`.
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    show(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    show("Rates are passes a second.")
    with tempfile.TemporaryDirectory() as given.scratch:
        for case in given.cases:
            CASES[case](given)
