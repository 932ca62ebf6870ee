"""Choices that are made once, on a small sample: the grid of σ and the precision."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from shaken._data.images import Images, sample_rows
from shaken._engine.blocks import Block, read_block
from shaken._engine.engine import Cell, Engine
from shaken._engine.hardware import has_fast_bf16
from shaken._engine.noise.draw import share_shaken
from shaken._engine.noise.kinds import Noise
from shaken._engine.noise.settings import NOISES, Asked, Setting, aim
from shaken._engine.runtimes import INT8
from shaken._errors import ShakenError, cause, listed, warn
from shaken._models.preprocess import Window
from shaken._progress import say
from shaken._store.run_records import Precision, SigmaGrids

_GRID_POINTS = 5
_MOST_ROUNDING = 0.25  # of the lightest noise's effect; the two add in squares, so 3% more

_FIRST_FLIPS, _NEAR_COLLAPSE = 0.04, 0.9  # shares of the votes that the heaviest σ flips
_MOST_HALVINGS = 24
_LEAST_MULTIPLICATIONS_FOR_BF16 = 1e7


def sample_block(engine: Engine, images: Images, count: int = 8, views: bool = True) -> Block:
    """Up to `count` readable images."""
    while True:
        rows = sample_rows(len(images), count, 0).tolist()
        block = read_block(images, rows, engine.probed.preprocess, views=views, strict=False)
        if len(block) or count >= len(images):
            return block
        count *= 4


def _find_grid(engine: Engine, images: Images, aimed: Setting) -> tuple[float, ...]:
    """σ from the first flipped votes to near collapse, found by halving from the heaviest."""
    large = engine.probed.is_slow
    block = sample_block(engine, images, 24 if large else 128, aimed.needs_pictures)
    draws = range(aimed.passes(2 if large else 4))
    clean = engine.clean(block).argmax(1)

    def flips(sigma: float) -> float:
        cells = [Cell(replace(aimed, sigma=sigma), draw) for draw in draws]
        logits = torch.stack([each for _, each in engine.run(block, cells)])
        return float(((logits.argmax(2) != clean) | ~logits.isfinite().all(2)).float().mean())

    curve = {aimed.noise.heaviest: flips(aimed.noise.heaviest)}
    while len(curve) < 3 or (
        curve[min(curve)] > _FIRST_FLIPS * max(curve.values()) and len(curve) < _MOST_HALVINGS
    ):
        # Longer strides while the model is still far past collapse.
        saturated = curve[min(curve)] >= max(0.97 * max(curve.values()), 0.5) and min(curve) > 2
        sigma = min(curve) / (4 if saturated else 2)
        curve[sigma] = flips(sigma)
    sigmas = np.log(sorted(curve))
    rising = np.maximum.accumulate([curve[sigma] for sigma in sorted(curve)])
    shares = rising / max(rising[-1], 1e-9) + 1e-9 * np.arange(len(rising))
    low, high = np.interp([_FIRST_FLIPS, _NEAR_COLLAPSE], shares, sigmas)
    grid = np.exp(np.linspace(min(low, high - np.log(4)), high, _GRID_POINTS))
    return tuple(float(f"{sigma:.2g}") for sigma in grid)


def _with_an_effect(engine: Engine, block: Block, settings: Sequence[Setting]) -> list[Setting]:
    """Weight noise that changes no output must not pass for stability."""
    on_weights = [setting for setting in settings if setting.reach.parameters and setting.sigma]
    heaviest = {_place(s): s for s in sorted(on_weights, key=lambda setting: setting.sigma)}
    if not heaviest:
        return list(settings)
    two = block.take(np.arange(min(len(block), 2)))
    answers = engine.run(two, [Cell(), *map(Cell, heaviest.values())])
    clean = next(answers)[1]
    # Stacked draws round otherwise than the clean pass does.
    idle = {
        _place(cell.setting)
        for cell, logits in answers
        if cell.setting and (logits - clean).abs().max() <= 1e-6 * clean.abs().max()
    }
    for name in sorted({name for name, _ in idle}):
        if all(key in idle for key in heaviest if key[0] == name):
            raise ShakenError(
                f"The noise {name} changes no output: σ is too small, or those weights are unused, "
                "quantised or frozen. Raise σ, choose other --layers, or use --noise pixels."
            )
    if idle:
        warn(f"Left out {listed(sorted({str(part) for _, part in idle}))}: they change no output.")
    for setting in heaviest.values():
        share = share_shaken(engine.probed, setting.reach.parameters)
        if setting.reach.layers == "all" and share < 0.5:
            warn(
                f"{setting.noise.name} reaches only {share:.1%} of the model's weights, so the "
                "model looks more stable than it is. Are the others quantised or frozen?"
            )
    return [s for s in settings if _place(s) not in idle]


def _place(setting: Setting) -> tuple[str, str | None]:
    return setting.noise.name, setting.reach.layers


def choose_precision(
    exact: Engine,
    images: Images,
    settings: Sequence[Setting],
    asked: str,
    stored: Precision | None = None,
    like: Precision | None = None,
) -> tuple[Engine, Precision]:
    """The engine to run, and a record of why. Saved work keeps the precision that it began in."""
    if asked == INT8:
        raise ShakenError(
            "Only a gate can run in int8, which calibrate certifies. Leave out --dtype."
        )
    block = sample_block(exact, images)
    if stored is None:
        if asked == "auto" and like is not None:
            with suppress(ShakenError):  # a quantised export runs in no other precision
                return _precision(exact, block, settings, like.dtype)
        return _precision(exact, block, settings, asked)
    if asked not in ("auto", stored.dtype):
        raise ShakenError(
            f"The saved work is in {stored.dtype}. Pass that --dtype, or write to another place."
        )
    return _precision(exact, block, settings, stored.dtype)[0], stored


def _precision(
    exact: Engine, block: Block, settings: Sequence[Setting], asked: str
) -> tuple[Engine, Precision]:
    probed = exact.probed
    lightest = {_place(s): s for s in sorted(settings, key=lambda s: -s.sigma) if s.sigma}

    def stay(reason: str, rounding: float | None = None) -> tuple[Engine, Precision]:
        return exact, Precision("fp32", reason, rounding)

    if asked == "fp32":
        return stay("asked for")
    if asked == "auto":
        if not has_fast_bf16(exact.device):
            return stay("the device has no fast bf16")
        if probed.multiplications < _LEAST_MULTIPLICATIONS_FOR_BF16 or not lightest:
            return stay("bf16 would save little")
    elif not has_fast_bf16(exact.device):
        warn("This device has no fast bf16, which may halve the speed. Leave out --dtype.")
    try:
        rounded = Engine(replace(exact.blueprint, dtype="bf16"), exact.device)
        coarse = rounded.clean(block)
    except Exception as error:  # the model's own code may reject bf16 in any way
        if asked == "auto":
            return stay("the model doesn't run in bf16")
        raise ShakenError(
            f"The model fails in bf16 ({cause(error)}). Pass --dtype fp32."
        ) from error
    answers = exact.run(block, [Cell(), *map(Cell, lightest.values())])
    clean = next(answers)[1]
    effect = min((_distance(logits, clean) for _, logits in answers), default=np.inf)
    rounding = min(_distance(coarse, clean) / max(effect, 1e-30), 1e9) if lightest else 0.0
    if rounding > _MOST_ROUNDING:
        if asked == "auto":
            return stay("bf16 rounding is not small against the lightest noise", rounding)
        warn(
            f"bf16 rounding moves the outputs {rounding:.2g} times as far as the lightest noise "
            "does, so it blurs the result. Pass --dtype fp32."
        )
    reason = "asked for" if asked == "bf16" else "its rounding is small against the lightest noise"
    return rounded, Precision("bf16", reason, rounding)


def _distance(logits: torch.Tensor, clean: torch.Tensor) -> float:
    """Of centred logits, since a shift of them all changes no vote."""
    distance = float((logits - clean).cpu().double().var(1).mean().sqrt())
    return distance if np.isfinite(distance) else 1e30


def seconds_a_pass(engine: Engine, block: Block, views: float) -> float:
    """For one image, from the second of two tries. `views` is the share that must be cut first."""
    most = 2 if engine.probed.is_slow and engine.device.type == "cpu" else 512
    batch = block.take(np.arange(min(engine.batch_size, most)) % len(block))
    engine.clean(batch).cpu()
    started = time.perf_counter()
    engine.clean(batch).cpu()
    passed = time.perf_counter()
    if views and engine.device.type == "cpu":
        batch.cutter(slice(None), [Window(left=0.1)] * len(batch))
    return (passed - started + views * (time.perf_counter() - passed)) / len(batch)


def choose_settings(
    engine: Engine,
    images: Images,
    asked: Asked,
    layers: str | None,
    stored: SigmaGrids,
    sigmas_to_use: Callable[[Noise, Sequence[float]], Sequence[float]],
    progress: bool,
    stand_ins: dict[str, str] | None = None,
) -> tuple[list[Setting], SigmaGrids]:
    """Grids of σ are found on a sample of `images`. Some noises may take those of `stand_ins`."""
    aimed = {noise: aim(engine.probed, noise, layers) for noise in asked}
    grids, settings = dict(stored), []
    for noise, sigmas in asked.items():
        source = NOISES[stand_ins[noise.name]] if stand_ins and noise.name in stand_ins else noise
        if sigmas is None and source.name not in grids:
            say(f"Finding the range of σ for {source.name} on a sample.", progress)
            whole = aim(engine.probed, source, None if layers == "each" else layers)[0]
            grids[source.name] = list(sigmas_to_use(source, _find_grid(engine, images, whole)))
        for part in aimed[noise]:
            settings += [replace(part, sigma=sigma) for sigma in sigmas or grids[source.name]]
    return _with_an_effect(engine, sample_block(engine, images), settings), grids
