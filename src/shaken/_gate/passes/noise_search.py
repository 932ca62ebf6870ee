"""The search over the audit's noises, which a gate makes only where a user asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shaken._data.images import Images
from shaken._engine.engine import Engine
from shaken._errors import ShakenError
from shaken._gate.fitting.search import Search
from shaken._gate.passes.reducers import Sources, in_turn
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Stage
from shaken._gate.policy.scores import Pooled
from shaken._models.probe import Probed
from shaken._noise.kinds import Noise
from shaken._noise.settings import Asked, aim, check_layers, find_noise, parse_noises
from shaken._run.options import require_room
from shaken._run.sigma_ladders import choose_settings
from shaken._store.behaviour import Response
from shaken._store.run_records import Ladders
from shaken.stats.selective import aurc

_MIRRORED = "views-mirrored"
_ON_THE_INPUT = ["pixels", "views", _MIRRORED]
_KEPT = 2


def asked_noises(search: Search, probed: Probed | None) -> Asked:
    """Without a model it only checks the names."""
    if not search.names_noises or (search.forced is not None and not search.forced.shakes):
        return {}
    has_weights = probed is None or probed.has_weights
    defaults = ["weights-relative", *_ON_THE_INPUT] if has_weights else _ON_THE_INPUT
    defaults = [name for name in defaults if search.mirror or name != _MIRRORED]
    asked = parse_noises(defaults if search.noise is None else search.noise, search.sigma, probed)
    if named := (search.score or "").partition(":")[2]:
        name, _, own = named.partition("@")[0].partition(":")
        only = find_noise(name, search.noise)
        asked = parse_noises(only, own or asked.get(only) or search.sigma)
    if not search.mirror and any(noise.name == _MIRRORED for noise in asked):
        raise ShakenError(f"--no-mirror rules out the noise {_MIRRORED}. Use views instead.")
    check_layers(search.layers, asked)
    return asked if search.shakes else {}


def noise_behaviour(engine: Engine, asked: Asked, layers: str | None) -> Response:
    rows, tolerance = list[list[float]](), 0.0
    for noise, sigmas in asked.items():
        sigma = sigmas[0] if sigmas else noise.heaviest / 30
        response = engine.response(replace(aim(engine.probed, noise, layers)[0], sigma=sigma))
        rows, tolerance = rows + response.rows, response.tolerance
    return Response(rows, tolerance)


def noises_to_try(
    exact: Engine, images: Images, search: Search, asked: Asked, stored: Ladders, progress: bool
) -> tuple[Sources, Ladders]:
    # A mirror flips votes at any σ, so those views take the plain views' ladder.
    stand_ins = {_MIRRORED: "views"}
    settings, ladders = choose_settings(
        exact, images, asked, search.layers, stored, _light_middle, progress, stand_ins
    )
    require_room(len(images), len(settings), search.draws)
    return {each.name: in_turn([each], each.passes(search.draws)) for each in settings}, ladders


def best_noises(pool: Sources, search: Search, trial: Callable[[], LabelledEvidence]) -> Sources:
    """Noises are dropped by the pooled score, which says little of another, forced one."""
    if len(pool) <= _KEPT or not (search.forced is None or search.forced.pools):
        return pool
    tried = trial()

    def area(name: str) -> float:
        evidence = tried.under(name)
        answers, log_odds = Stage.unfitted(Pooled(), evidence.draws, best=False)(evidence, 0)
        return aurc(log_odds, answers == tried.labels)

    best = sorted(pool, key=area)[:_KEPT]
    return {name: cells for name, cells in pool.items() if name in best}


def _light_middle(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
    """Where a tenth or so of the votes flip."""
    return ladder[1:4] if noise._needs_pictures else ladder[1:3]
