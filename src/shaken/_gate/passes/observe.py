"""The passes of a calibration: labelled images in, evidence out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice

import numpy as np

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._data.images import Images, Rows, name_unreadable
from shaken._data.open import DataOptions
from shaken._engine.blocks import Block
from shaken._engine.choices import choose_settings
from shaken._engine.engine import Cell, Engine
from shaken._engine.job import Inputs, warn_if_at_chance
from shaken._engine.noise.draw import Reach
from shaken._engine.noise.fixed_views import FIXED_VIEWS
from shaken._engine.noise.kinds import Noise, ViewNoise
from shaken._engine.noise.settings import Asked, aim, check_layers, find_noise, parse_noises
from shaken._engine.options import require_room
from shaken._engine.runner import Runner
from shaken._errors import ShakenError
from shaken._gate.fitting.search import CHOSEN_VIEWS, MANY_LABELS, Parts, Search
from shaken._gate.fitting.view_selection import MOST_VIEWS, choose_views, trial_share
from shaken._gate.passes.reducers import (
    FollowPolicy,
    Observe,
    Sources,
    in_turn,
    ood_layers,
    settings_of,
    shows_features,
    views_for,
)
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.ood import FEWEST_EXAMPLES
from shaken._gate.policy.policy import Stage
from shaken._gate.policy.scores import Pooled
from shaken._gate.sample import LabelledImages, Sample, require_independent_labels
from shaken._labels.overlap import trained_on_them
from shaken._models.probe import Probed
from shaken._store.files import Arrays
from shaken._store.identity import Response
from shaken._store.run_records import SigmaGrids
from shaken.stats.selective import aurc
from shaken.stats.votes import INVALID

_MOST_EXAMPLES = 4000
_MIRRORED = "views-mirrored"
_ON_THE_INPUT = ["pixels", "views", _MIRRORED]
_KEPT = 2
_FIRST_VIEWS = 4
_EXCEEDS_8_BITS = "exceeds_8_bits"


class _ObserveWithBitDepth(Observe):
    def __call__(self, engine: Engine, block: Block, saved: Arrays) -> Iterator[float]:
        saved[_EXCEEDS_8_BITS] = np.full(len(block), block.exceeds_8_bits)
        return super().__call__(engine, block, saved)


def read_labelled(
    runner: Runner, inputs: Inputs, sample: Sample, search: Search
) -> tuple[LabelledImages, Arrays]:
    """With all that `observe` needs of their clean pass, if they are few enough to keep that."""
    keeps = len(inputs.images) < MANY_LABELS and not (search.quantises or search.needs_a_fit)
    reducer = _ObserveWithBitDepth()
    if keeps:
        reducer = replace(reducer, shortlist=search.shortlist, layers=ood_layers(inputs.probed))
    read = runner.run("Reading", inputs.images, reducer, name="reading")
    read = read.without_invalid(read.found.answers == INVALID)
    if inputs.loaded.trained_on.includes_whole(read.hashes):
        raise trained_on_them(len(read), len(read))
    usable, answers = inputs.take(read.rows), read.found.answers
    assert usable.targets is not None
    labelled = np.flatnonzero(usable.targets != NO_LABEL)
    table = sample.table[read.rows]
    if not sample.is_divided:  # a learnt gate's images include the hard ones
        warn_if_at_chance(usable.take(labelled), answers[labelled])
    of_others = np.zeros(0)
    if sample.unlabelled is not None:
        others = runner.run("Reading unlabelled", sample.unlabelled, Observe(), name="others")
        of_others = others.found.clean["log_odds"] if len(others) else of_others
    require_independent_labels(usable.targets, read.found, table, of_others)
    images = LabelledImages(
        inputs.probed.name,
        usable.images,
        sample,
        usable.targets,
        answers,
        len(inputs.classes),
        read.hashes,
        read.hashes if sample.groups is None else sample.groups[read.rows],
        table,
        name_unreadable(inputs.images, read.unreadable),
        inputs.unknown_classes,
        bool(read.saved[_EXCEEDS_8_BITS].any()),
    )
    return images, read.saved if keeps else {}


@dataclass(frozen=True)
class ForeignImages:
    """`--foreign`. Half of them fit the OOD detector, and the others test it."""

    images: Images
    descriptors: Array  # of the half that fits the detector
    tested: Rows  # the other half


def open_foreign(foreign: object, seed: int) -> Images:
    return DataOptions(labels="none", limit=_MOST_EXAMPLES, seed=seed, glob="*").open(foreign)


def read_foreign(runner: Runner, images: Images, labelled_hashes: Array) -> ForeignImages:
    observe = Observe(layers=ood_layers(runner.engine.probed))
    read = runner.run("Reading foreign images", images, observe, name="foreign")
    name_unreadable(images, read.unreadable)
    hashes, firsts = np.unique(read.hashes, return_index=True)
    # One that is among the labelled images too would be both fitted on and tested.
    firsts = firsts[~np.isin(hashes, labelled_hashes)]
    if len(firsts) < 2 * FEWEST_EXAMPLES:
        raise ShakenError(
            f"--foreign has {len(firsts)} distinct, readable images that are not among the "
            f"labelled ones. Give at least {2 * FEWEST_EXAMPLES}."
        )
    descriptors = np.hstack(read.found.descriptors)[firsts[::2]]
    return ForeignImages(images, descriptors, np.sort(read.rows[firsts[1::2]]))


def score_foreign(runner: Runner, foreign: ForeignImages, reducer: FollowPolicy) -> Array:
    """The scores of those that no fit has seen, under the whole policy."""
    name = f"foreign-{reducer.policy.key}"
    read = runner.run("Trying foreign images", foreign.images, reducer, foreign.tested, name)
    return reducer.policy(read.found).scores


def choose_sources(
    runner: Runner, labelled: LabelledImages, parts: Parts, search: Search, noises: Sources
) -> tuple[Sources, bool]:
    """The views or `noises` that tell most on some fitting images, and whether they suit."""
    trying, pool = parts.fitting[trial_share(len(parts.fitting))], noises
    if search.chooses_views:
        views = views_for(runner.engine.probed)
        pool = {n: [views[n]] for n in views if search.mirror or not FIXED_VIEWS[n].mirrored}
    _announce(runner, labelled.images, parts, search, len(trying), _all_cells(pool))
    title = "Trying views" if search.chooses_views else "Trying noises"

    def trial(sources: Sources) -> LabelledEvidence:
        reducer = Observe(_all_cells(sources), search.shortlist)
        return _observed(runner, labelled, trying, sources, reducer, title)

    if not (search.chooses_views and pool):
        is_cheaper = len(trying) < len(parts.fitting)
        return best_noises(pool, search, partial(trial, pool)) if is_cheaper else pool, True
    names = []
    if not parts.fits_a_score:  # it takes the first views that suit, so a few mostly do
        names = choose_views(trial(dict(islice(pool.items(), _FIRST_VIEWS))), search, False)
    if len(names) < search.draws_for_all or parts.fits_a_score:
        names = choose_views(trial(pool), search, parts.fits_a_score)
    # Where none suits, two are still rated, so that the report can show it.
    rated = names or [name for name in pool if not FIXED_VIEWS[name].mirrored][:2]
    return {CHOSEN_VIEWS: [pool[name][0] for name in rated]}, bool(names)


def observe(
    runner: Runner,
    labelled: LabelledImages,
    parts: Parts,
    search: Search,
    sources: Sources,
    clean: Arrays,
) -> LabelledEvidence:
    """All that a fit may look at, under every source."""
    probed, fits = runner.engine.probed, parts.fits_a_score
    features = fits and shows_features(probed) and not probed.features_are_pixels
    reducer = Observe(_all_cells(sources), search.shortlist, features, ood_layers(probed))
    reducer = replace(reducer, known={name: each[parts.observed] for name, each in clean.items()})
    return _observed(runner, labelled, parts.observed, sources, reducer, "Shaking")


def follow(
    runner: Runner, labelled: LabelledImages, rows: Rows, reducer: FollowPolicy
) -> LabelledEvidence:
    """The passes that a policy asks for on these images, as it will on new ones."""
    name = f"certifying-{reducer.policy.key}"
    evidence = runner.run("Certifying", labelled.images, reducer, rows, name).found
    return LabelledEvidence(evidence, labelled.labels[rows], labelled.classes)


def _observed(
    runner: Runner,
    labelled: LabelledImages,
    rows: Rows,
    sources: Sources,
    reducer: Observe,
    title: str,
) -> LabelledEvidence:
    evidence = runner.run(title, labelled.images, reducer, rows, title.split()[0].lower()).found
    ends = accumulate(map(len, sources.values()))
    draws = {
        name: range(end - len(sources[name]), end) for name, end in zip(sources, ends, strict=True)
    }
    labels, groups = labelled.labels[rows], labelled.group_numbers[rows]
    return LabelledEvidence(evidence, labels, labelled.classes, draws, groups)


def _announce(
    runner: Runner, images: Images, parts: Parts, search: Search, trying: int, cells: list[Cell]
) -> None:
    kept = min(len(cells), MOST_VIEWS) if search.chooses_views else len(cells)
    passes = trying * len(cells) + len(parts.fitting) * (1 + kept)
    passes += len(parts.certifying) * (1 + min(kept, search.draws_for_all))
    if any(cell.reach == Reach() for cell in cells):
        runner.engine.expect(passes)
    runner.announce(images, passes, settings_of(cells), at_most=True)


def _all_cells(sources: Sources) -> list[Cell]:
    return list(chain.from_iterable(sources.values()))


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
    exact: Engine, images: Images, search: Search, asked: Asked, stored: SigmaGrids, progress: bool
) -> tuple[Sources, SigmaGrids]:
    # A mirror flips votes at any σ, so those views take the plain views' grid of σ.
    stand_ins = {_MIRRORED: "views"}
    settings, sigma_grids = choose_settings(
        exact, images, asked, search.layers, stored, _light_middle, progress, stand_ins
    )
    require_room(len(images), len(settings), search.draws)
    return {each.name: in_turn([each], each.passes(search.draws)) for each in settings}, sigma_grids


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


def _light_middle(noise: Noise, grid: Sequence[float]) -> Sequence[float]:
    """Where a tenth or so of the votes flip."""
    return grid[1:4] if isinstance(noise, ViewNoise) else grid[1:3]
