"""The steps that every job with a model begins with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shaken._engine.blocks import Block
from shaken._engine.choices import seconds_a_pass
from shaken._engine.cluster import cluster
from shaken._engine.engine import Blueprint, Engine
from shaken._engine.hardware import choose_device
from shaken._engine.network import choose_shortcuts
from shaken._engine.runner import Runner
from shaken._errors import require_choice, require_count, warn
from shaken._models.probe import Probed
from shaken._noise.settings import Setting
from shaken._progress import duration, say
from shaken._stats import Array
from shaken._stats.bounds import binomial_p
from shaken._store.files import Json
from shaken._store.manifest import claim

MOST_DRAWS = 100_000
SAMPLE = 8  # images that quick checks run on


def check_run_options(batch_size: int | None, dtype: str | None) -> None:
    require_count("--batch-size", batch_size)
    require_choice("--dtype", dtype, ("fp32", "bf16", "auto"))


def start_engine(
    probed: Probed,
    seed: int,
    device: str | None,
    batch_size: int | None,
    ray: str | None = None,
    dtype: str = "fp32",
) -> Engine:
    """With Ray, `device` is the workers'; this machine only runs the first checks."""
    here = choose_device(None if ray and device != "cpu" else device)
    return Engine(Blueprint(probed, choose_shortcuts(probed), int(seed), dtype, batch_size), here)


@contextmanager
def running(
    engine: Engine, ray: str | None, device: str | None, strict: bool, progress: bool
) -> Iterator[Runner]:
    if ray is None:
        yield Runner(engine, strict=strict, progress=progress)
    else:
        with cluster(ray, device) as workers:
            yield Runner(engine, workers, strict, progress)


@contextmanager
def workplace(folder: Path | None, kind: str, identity: Json) -> Iterator[Json | None]:
    """As `claim`, for a job that may have no folder."""
    if folder is None:
        yield None
    else:
        with claim(folder, kind, identity) as earlier:
            yield earlier


def announce(
    engine: Engine,
    sample: Block,
    settings: Sequence[Setting],
    passes: int,
    progress: bool,
    less: bool,
) -> None:
    """`less` says that some passes will be cheaper than whole ones, or are saved already."""
    if progress:
        views = sum(setting.needs_pictures for setting in settings) / max(len(settings), 1)
        expected = duration(passes * seconds_a_pass(engine, sample, views))
        where = f"{engine.device.type} in {engine.blueprint.dtype}"
        say(f"{passes:,} passes on {where}: {'at most ' * less}about {expected}.", True)


def warn_if_at_chance(right: Array, classes: int) -> None:
    by_luck = binomial_p((~right).sum(), np.array(right.size), 1 - 1 / classes)
    if by_luck > 0.01 and right.mean() < 1.5 / classes:
        warn(
            f"The clean accuracy, {right.mean():.1%}, is at chance. Check the labels, --classes, "
            "the weights and the preprocessing."
        )
