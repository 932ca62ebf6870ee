"""Noises -> settings. Where no σ is given, a ladder is found once and then stored."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shaken._data.images import Images
from shaken._engine.choices import find_ladder, only_felt, sample_block
from shaken._engine.engine import Engine
from shaken._noise.kinds import Noise
from shaken._noise.settings import NOISES, Asked, Setting, aim
from shaken._progress import say
from shaken._store.run_records import Ladders


def choose_settings(
    engine: Engine,
    images: Images,
    asked: Asked,
    layers: str | None,
    stored: Ladders,
    rungs_to_use: Callable[[Noise, Sequence[float]], Sequence[float]],
    progress: bool,
    stand_ins: dict[str, str] | None = None,
) -> tuple[list[Setting], Ladders]:
    """Ladders are found on a sample of `images`. Some noises may take those of `stand_ins`."""
    aimed = {noise: aim(engine.probed, noise, layers) for noise in asked}
    ladders, settings = dict(stored), []
    for noise, sigmas in asked.items():
        source = NOISES[stand_ins[noise.name]] if stand_ins and noise.name in stand_ins else noise
        if sigmas is None and source.name not in ladders:
            say(f"Finding the range of σ for {source.name} on a sample.", progress)
            whole = aim(engine.probed, source, None if layers == "each" else layers)[0]
            ladders[source.name] = list(rungs_to_use(source, find_ladder(engine, images, whole)))
        for part in aimed[noise]:
            settings += [replace(part, sigma=sigma) for sigma in sigmas or ladders[source.name]]
    return only_felt(engine, sample_block(engine, images), settings), ladders
