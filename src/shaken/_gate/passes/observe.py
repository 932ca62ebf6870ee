"""The passes of a calibration: labelled images in, evidence out."""

from functools import partial
from itertools import accumulate, chain

from shaken._data.images import Images, Rows
from shaken._engine.engine import Cell
from shaken._gate.fitting.search import CHOSEN_VIEWS, Search
from shaken._gate.fitting.split import Parts
from shaken._gate.fitting.view_selection import MOST_VIEWS, choose_views, trial_share
from shaken._gate.passes.engine_runtime import screened_layers, shows_features, views_for
from shaken._gate.passes.labelled_images import LabelledImages
from shaken._gate.passes.noise_search import best_noises
from shaken._gate.passes.reducers import FollowPolicy, Observe, Sources, settings_of
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._noise.draw import Reach
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._run.runner import Runner


def choose_sources(
    runner: Runner, labelled: LabelledImages, parts: Parts, search: Search, noises: Sources
) -> tuple[Sources, bool]:
    """The views or `noises` that tell most on some fitting images, and whether they suit."""
    trying, pool = parts.fitting[trial_share(len(parts.fitting))], noises
    if search.chooses_views:
        views = views_for(runner.engine.probed)
        pool = {n: [views[n]] for n in views if search.mirror or not FIXED_VIEWS[n].mirrored}
    _announce(runner, labelled.images, parts, search, len(trying), _all_cells(pool))
    reducer = Observe(_all_cells(pool), search.shortlist)
    title = "Trying views" if search.chooses_views else "Trying noises"
    trial = partial(_observed, runner, labelled, trying, pool, reducer, title)
    if not (search.chooses_views and pool):
        is_cheaper = len(trying) < len(parts.fitting)
        return best_noises(pool, search, trial) if is_cheaper else pool, True
    names = choose_views(trial(), search, parts.fits_a_score)
    # Where none suits, two are still rated, so that the report can show it.
    rated = names or [name for name in pool if not FIXED_VIEWS[name].mirrored][:2]
    return {CHOSEN_VIEWS: [pool[name][0] for name in rated]}, bool(names)


def observe(
    runner: Runner, labelled: LabelledImages, parts: Parts, search: Search, sources: Sources
) -> LabelledEvidence:
    """All that a fit may look at, under every source."""
    probed, fits = runner.engine.probed, parts.fits_a_score
    features = fits and shows_features(probed) and not probed.features_are_pixels
    reducer = Observe(_all_cells(sources), search.shortlist, features, screened_layers(probed))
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
    labels, units = labelled.labels[rows], labelled.units[rows]
    return LabelledEvidence(evidence, labels, labelled.classes, draws, units)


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
