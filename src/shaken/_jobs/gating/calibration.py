"""The steps of a calibration that need the model."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec.structs import asdict

from shaken._data.groups import read_groups
from shaken._data.images import Rows
from shaken._errors import ShakenError, warn
from shaken._jobs.gating.gate import Gate
from shaken._jobs.gating.observing import Decide, Observe, evidence_of
from shaken._jobs.gating.request import Limits, Search
from shaken._jobs.gating.running import RunningGate
from shaken._noise.kinds import Noise
from shaken._noise.settings import Setting, aim
from shaken._report.gate import gate_cautions
from shaken._stats import Array
from shaken._stats.certify import accepted_at
from shaken._stats.fitting import Fit, Observed
from shaken._stats.gate_summary import Decided, gate_figures
from shaken._stats.split import Parts
from shaken._stats.votes import INVALID
from shaken._store.behaviour import Response
from shaken._store.contents import Contents
from shaken._store.files import encoded
from shaken._store.gate import (
    BegunGate,
    GateManifest,
    GateModel,
    GateRecord,
    GateSearch,
    GateSetting,
    GateSummary,
    calibration_table,
)
from shaken._workspace.ladders import choose_settings
from shaken._workspace.workspace import Workspace, require_room

_QUEUE = 24


@dataclass(frozen=True)
class Readable:
    """The images that the model has an answer for. Parts count among these."""

    rows: Rows
    hashes: Array
    labels: Array
    groups: Array | None


class Calibration:
    def __init__(
        self, work: Workspace, limits: Limits, search: Search, group: object, data: object
    ) -> None:
        """Claims the folder, and makes one clean pass over all images."""
        self._work, self._search = work, search
        if work.images.labels is None:
            raise ShakenError(
                "Calibration needs labels. Use one folder a class, or pass --labels FILE."
            )
        tables = [work.options.data.labels, data]
        groups = None if group is None else read_groups(group, work.images, tables)
        self.promise = limits.promise(work.classes)
        self._asked = search.noises(work.probed.has_weights)
        dtype = work.choose_precision([]).dtype
        self._identity = search.identity(
            work.identity(groups), self.promise, self._asked, self._noise_behaviour(), dtype
        )
        work.one_size = True
        earlier = work.claim(BegunGate, self._identity)
        self._ladders = {} if earlier is None else earlier.record.ladders
        self._settings: list[Setting] = []
        self._begin()
        self.readable = self._read(groups)

    def _noise_behaviour(self) -> Response:
        rows, tolerance = list[list[float]](), 0.0
        for noise, sigmas in self._asked.items():
            sigma = sigmas[0] if sigmas else noise.heaviest / 30
            part = aim(self._work.probed, noise, self._search.layers)[0]
            response = self._work.response(replace(part, sigma=sigma))
            rows, tolerance = rows + response.rows, response.tolerance
        return Response(rows, tolerance)

    def _begin(self) -> None:
        self._work.begin(
            BegunGate(identity=self._identity, record=GateSearch(ladders=self._ladders))
        )

    def _read(self, groups: Rows | None) -> Readable:
        work = self._work
        state = work.run("Reading", Observe(), name="reading")
        state = work.drop(state, evidence_of(state).answers == INVALID)
        rows = state["rows"]
        work.warn_if_at_chance(rows, evidence_of(state).answers)
        trained_on = work.loaded.trained_on
        if (
            trained_on is not None
            and int(trained_on, 16) % 2**64 == state["hashes"].view("u8").sum()
        ):
            warn(
                "The model was trained on these very images, so the guarantee will not hold for "
                "new ones. Calibrate on others."
            )
        assert work.targets is not None
        return Readable(
            rows, state["hashes"], work.targets[rows], None if groups is None else groups[rows]
        )

    def observe(self, parts: Parts) -> Observed:
        """Every candidate's evidence on the fitting images."""
        work, draws, rows = self._work, self._search.draws, self.readable.rows[parts.fitting]
        # A mirror flips votes at any σ, so those views take the plain views' ladder.
        self._settings, self._ladders = choose_settings(
            work,
            work.images.take(rows),
            self._asked,
            self._search.layers,
            self._ladders,
            _light_middle,
            {"views-mirrored": "views"},
        )
        self._begin()
        passes = len(rows) * (1 + len(self._settings) * draws) + 3 * len(parts.certifying)
        require_room(len(rows), len(self._settings), draws)
        work.announce(passes, self._settings)
        state = work.run("Fitting", Observe(self._settings, draws), rows, "fitting")
        shaken = {setting.name: evidence_of(state, setting, draws) for setting in self._settings}
        labels = self.readable.labels[parts.fitting]
        return Observed(evidence_of(state), shaken, labels, len(work.classes))

    def _reducer(self, fit: Fit) -> Decide:
        chosen = [setting for setting in self._settings if setting.name == fit.chosen.setting]
        return Decide(fit.procedure, chosen)

    def decide(self, parts: Parts, fit: Fit) -> Decided:
        places = parts.certifying
        decide, rows = self._reducer(fit), self.readable.rows[places]
        state = self._work.run("Certifying", decide, rows, f"certifying-{decide.key}")
        return Decided(self.readable.labels[places], *decide.outcome(state), parts.repeated)

    def gate(
        self,
        parts: Parts,
        observed: Observed,
        fit: Fit,
        fitted: Decided,
        fresh: Decided,
        cut: float | None,
    ) -> Gate:
        work, readable, decide = self._work, self.readable, self._reducer(fit)
        names, ids = work.classes.ids, work.images.take(readable.rows).ids
        summary = GateSummary(
            **asdict(gate_figures(observed, fit, fitted, fresh, cut, self.promise, names)),
            model=work.probed.name,
            data=work.data_name,
            images=len(ids),
            duplicates=parts.duplicates,
            grouped=readable.groups is not None,
            unreadable=work.name_unreadable(),
            draws=int(self._search.draws),
            seed=self._identity.seed,
            dtype=self._identity.precision,
            fast_paths=work.engine.fast_paths(decide.settings),
        )
        for caution in gate_cautions(summary):
            warn(caution)
        queue = readable.rows[parts.certifying[_least_trusted(fresh, cut)]].tolist()
        identity = work.with_pixels(self._identity, readable.hashes)
        record = GateRecord(
            summary=summary,
            cut=cut,
            procedure=fit.procedure,
            setting=None if decide.setting is None else _described(work, decide.setting),
            ladders=self._ladders,
            model=_model_of(work),
            queue=[work.images.ids[row] for row in queue],
            key=hashlib.sha256(encoded([identity, fit.procedure, fit.chosen.name])).hexdigest(),
        )
        table = calibration_table(
            ids, readable.hashes, parts, fitted, fresh, cut, fit.candidates, names
        )
        manifest = GateManifest(identity=identity, record=record)
        stored = Contents(manifest, table, work.thumbnails(queue))
        return Gate(stored, RunningGate(stored, work.engine, decide))


def _light_middle(noise: Noise, ladder: Sequence[float]) -> Sequence[float]:
    """Where a tenth or so of the votes flip."""
    return ladder[1:4] if noise.needs_pictures else ladder[1:3]


def _least_trusted(fresh: Decided, cut: float | None) -> Array:
    lowest = np.argsort(fresh.outcome.log_odds, kind="stable")[:_QUEUE]
    return np.asarray(lowest[~accepted_at(fresh.outcome.log_odds[lowest], cut)])


def _described(work: Workspace, setting: Setting) -> GateSetting:
    return GateSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        key=setting.key,
        response=work.response(setting),
        **setting.reach._asdict(),
    )


def _model_of(work: Workspace) -> GateModel:
    return GateModel(
        work.loaded.origin,
        work.classes.ids,
        work.classes.aliases,
        work.probed.reading.classes is not None,
        tuple(work.probed.example.shape[1:]),
        work.probed.writes_into_input,
    )
