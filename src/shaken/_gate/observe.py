"""The steps of a calibration that need the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from shaken._data.classes import require_joinable
from shaken._data.groups import read_groups
from shaken._data.images import Rows
from shaken._engine.engine import Cell
from shaken._errors import ShakenError, warn
from shaken._gate.fit import Fit
from shaken._gate.foreign_examples import Examples, open_examples, with_screen
from shaken._gate.promise import Limits
from shaken._gate.records import BegunGate, GateSearch
from shaken._gate.reducers import (
    HEAD_FEATURES,
    Decide,
    Observe,
    evidence_of,
    in_turn,
    settings_of,
    shows_features,
    views_for,
)
from shaken._gate.runtime import screened_layers
from shaken._gate.score_selection import CHOSEN_VIEWS, Observed
from shaken._gate.search import Search
from shaken._gate.selection_bias import warn_of_a_queue
from shaken._gate.split import Parts
from shaken._gate.summary import Decided
from shaken._gate.view_selection import best_noises, order_views, suitable_views, trial_share
from shaken._noise.draw import Reach
from shaken._noise.fixed_views import FIXED_VIEWS
from shaken._noise.kinds import Noise
from shaken._noise.settings import aim
from shaken._run.sigma_ladders import choose_settings
from shaken._run.workspace import Workspace, require_room
from shaken._stats import Array
from shaken._stats.votes import INVALID
from shaken._store.behaviour import Response

MOST_VIEWS = 7
_NOISES_KEPT = 2

Sources = Mapping[str, Sequence[Cell]]  # the ways of shaking, each with its passes in order


@dataclass(frozen=True)
class Readable:
    """The images that the model has an answer for. Parts count among these."""

    rows: Rows
    hashes: Array
    labels: Array
    groups: Array | None


class Calibration:
    def __init__(
        self, work: Workspace, limits: Limits, search: Search, group: object, foreign: object
    ) -> None:
        """Claims the folder, and makes one clean pass over all images."""
        self.work, self.search = work, search
        if work.images.labels is None:
            raise ShakenError(
                "Calibration needs labels. Use one folder a class, or pass --labels FILE."
            )
        tables = [work.options.data.labels, work.data]
        groups = None if group is None else read_groups(group, work.images, tables)
        self.promise = limits.promise(work.classes)
        if search.sets is not None:
            require_joinable(work.classes.ids)
        self._asked = search.noises(work.probed)
        dtype = work.choose_precision([]).dtype
        examples = None if foreign is None else open_examples(foreign, work.options.data.seed)
        self.identity = search.identity(
            work.identity(groups),
            self.promise,
            self._asked,
            self._noise_behaviour(),
            dtype,
            None if examples is None else examples.fingerprint(),
        )
        work.one_size = True
        earlier = work.claim(BegunGate, self.identity)
        self.ladders = {} if earlier is None else earlier.record.ladders
        self._sources: Sources = {}
        self.views_suit = False
        self._begin()
        self.readable = self._read(groups)
        self.examples = None if examples is None else Examples(work, examples, self.readable.hashes)

    def _noise_behaviour(self) -> Response:
        rows, tolerance = list[list[float]](), 0.0
        for noise, sigmas in self._asked.items():
            sigma = sigmas[0] if sigmas else noise.heaviest / 30
            part = aim(self.work.probed, noise, self.search.layers)[0]
            response = self.work.response(replace(part, sigma=sigma))
            rows, tolerance = rows + response.rows, response.tolerance
        return Response(rows, tolerance)

    def _begin(self) -> None:
        self.work.begin(BegunGate(identity=self.identity, record=GateSearch(ladders=self.ladders)))

    def _read(self, groups: Rows | None) -> Readable:
        work = self.work
        state = work.run("Reading", Observe(), name="reading")
        state = work.drop(state, evidence_of(state).answers == INVALID)
        rows, hashes = state["rows"], state["hashes"]
        work.warn_of_a_misfit(rows, evidence_of(state).answers)
        warn_of_a_queue(work, evidence_of(state).clean["log_odds"])
        if work.was_trained_on(hashes):
            warn(
                "The model was trained on these very images, so the guarantee will not hold for "
                "new ones. Calibrate on others."
            )
        assert work.targets is not None
        return Readable(rows, hashes, work.targets[rows], None if groups is None else groups[rows])

    def narrow(self, parts: Parts) -> None:
        """Try every view or noise on some of the fitting images, and keep those that tell most."""
        trying = parts.fitting[trial_share(len(parts.fitting))]
        pool = self._views() if self.search.chooses_views else self._noises(parts.fitting)
        self._announce(parts, len(trying), pool)
        self._sources = pool
        if self.search.chooses_views and pool:
            tried = self._observe("Trying views", trying, pool)
            most = min(self.search.draws, MOST_VIEWS)
            if parts.fits_a_score:
                names = order_views(tried.shaken, tried.labels, most)
            else:
                most = min(most, self.search.wish.views_for_all)
                names = suitable_views(tried.shaken, tried.labels, most)
            self.views_suit = bool(names)
            # Where none suits, two are still rated, so that the report can show it.
            names = names or [name for name in pool if not FIXED_VIEWS[name].mirrored][:2]
            self._sources = {CHOSEN_VIEWS: [pool[name][0] for name in names]}
        elif len(pool) > _NOISES_KEPT and len(trying) < len(parts.fitting) and self.search.may_drop:
            tried = self._observe("Trying noises", trying, pool)
            names = best_noises(tried.shaken, tried.labels, _NOISES_KEPT)
            self._sources = {name: pool[name] for name in names}

    def _views(self) -> Sources:
        return {name: [cell] for name, cell in views_for(self.work.probed).items()}

    def _noises(self, places: Array) -> Sources:
        # A mirror flips votes at any σ, so those views take the plain views' ladder.
        settings, self.ladders = choose_settings(
            self.work,
            self.work.images.take(self.readable.rows[places]),
            self._asked,
            self.search.layers,
            self.ladders,
            _light_middle,
            {"views-mirrored": "views"},
        )
        self._begin()
        require_room(len(places), len(settings), self.search.draws)
        return {each.name: in_turn([each], each.passes(self.search.draws)) for each in settings}

    def _announce(self, parts: Parts, trying: int, pool: Sources) -> None:
        cells = _all_cells(pool)
        kept = min(len(cells), MOST_VIEWS) if self.search.chooses_views else len(cells)
        passes = trying * len(cells) + len(parts.fitting) * (1 + kept)
        passes += len(parts.certifying) * (1 + min(kept, self.search.wish.views_for_all))
        if any(cell.reach == Reach() for cell in cells):
            self.work.engine.expect(passes)
        self.work.announce(passes, settings_of(cells), at_most=True)

    def observe(self, places: Array, features: bool = False) -> Observed:
        """All the passes that were kept, on these images."""
        features = features and shows_features(self.work.probed)
        layers = screened_layers(self.work.probed)
        return self._observe("Shaking", places, self._sources, features, layers)

    def _observe(
        self,
        title: str,
        places: Array,
        sources: Sources,
        features: bool = False,
        layers: Sequence[str] | None = None,
    ) -> Observed:
        cells = _all_cells(sources)
        reducer = Observe(settings_of(cells), cells, self.search.shortlist, features, layers)
        rows, name = self.readable.rows[places], title.split()[0].lower()
        state = self.work.run(title, reducer, rows, name)
        return Observed(
            evidence_of(state),
            {source: evidence_of(state, own) for source, own in sources.items()},
            self.readable.labels[places],
            len(self.work.classes),
            state[HEAD_FEATURES] if features else None,
            reducer.traits(state),
        )

    def screened(self, fit: Fit, parts: Parts) -> Fit:
        """With a screen from the same images as the fit."""
        readable, few = self.readable, not parts.fits_a_score
        units = readable.hashes if readable.groups is None else readable.groups
        own = units[parts.used if few else parts.fitting]
        return with_screen(fit, screened_layers(self.work.probed), own, self.examples, few)

    def reducer(self, fit: Fit) -> Decide:
        cells = [] if fit.chosen.source is None else self._sources[fit.chosen.source]
        return Decide(fit.procedure, settings_of(cells), fit.neighbours, fit.screen)

    def decide(self, parts: Parts, fit: Fit) -> Decided:
        decide, rows = self.reducer(fit), self.readable.rows[parts.certifying]
        state = self.work.run("Certifying", decide, rows, f"certifying-{decide.key}")
        labels = self.readable.labels[parts.certifying]
        evidence, screened = decide.evidence(state), decide.screened(state)
        return Decided.by(fit.procedure, evidence, labels, screened, parts.repeated)


def _all_cells(sources: Sources) -> list[Cell]:
    return list(chain.from_iterable(sources.values()))


def _light_middle(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
    """Where a tenth or so of the votes flip."""
    return ladder[1:4] if noise.needs_pictures else ladder[1:3]
