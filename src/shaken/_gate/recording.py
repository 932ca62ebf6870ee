"""A finished calibration -> the gate, as it is stored and as it runs."""

import hashlib

import numpy as np
from msgspec.structs import asdict, replace

from shaken._errors import warn
from shaken._gate.calibration_table import calibration_table, surest_mistakes
from shaken._gate.certify import accepted_at
from shaken._gate.conformal import Sets, fit_sets
from shaken._gate.cut_figures import cut_figures, foreign_examples
from shaken._gate.fit import Fit
from shaken._gate.gate import Gate
from shaken._gate.model_runner import RunningGate
from shaken._gate.neighbours import Neighbours
from shaken._gate.observe import Calibration
from shaken._gate.page.findings import gate_cautions
from shaken._gate.records import (
    EXAMPLES,
    NEIGHBOURS,
    SCREEN,
    GateManifest,
    GateModel,
    GateRecord,
    GateSetting,
    GateSummary,
)
from shaken._gate.screen import Screen
from shaken._gate.split import Parts
from shaken._gate.summary import Decided, best_answer, gate_figures
from shaken._noise.settings import Setting
from shaken._run.workspace import Workspace
from shaken._stats import Array
from shaken._stats.votes import NO_CLASS
from shaken._store.contents import Contents
from shaken._store.files import Arrays, encoded

_QUEUE, _ORDINARY = 12, 6


def recorded_gate(
    steps: Calibration, parts: Parts, fit: Fit, fitted: Decided, tested: Decided, cut: float | None
) -> Gate:
    work, readable, decide = steps.work, steps.readable, steps.reducer(fit)
    summary = _summary(steps, parts, fit, fitted, tested, cut)
    arrays = _named(NEIGHBOURS, fit.neighbours) | _named(SCREEN, fit.screen)
    if steps.examples is not None:
        tried = arrays[f"{EXAMPLES}/log_odds"] = steps.examples.log_odds(decide)
        summary = replace(summary, foreign=foreign_examples(tried, cut, summary.confidence))
    for caution in gate_cautions(summary):
        warn(caution)
    queue = readable.rows[parts.certifying[_least_trusted(tested, cut)]].tolist()
    ordinary = readable.rows[parts.certifying[_ordinary(tested)]].tolist()
    # Whatever the cut, since these are the first that any other accepts.
    surest = surest_mistakes(tested.judged, among=~tested.repeated)
    mistakes = readable.rows[parts.certifying[surest]].tolist()
    identity = work.with_pixels(steps.identity, readable.hashes)
    settings = [_described(work, setting) for setting in decide.settings]
    record = GateRecord(
        summary=summary,
        cut=cut,
        procedure=fit.procedure,
        settings=settings,
        ladders=steps.ladders,
        model=_model_of(work),
        queue=[work.images.ids[row] for row in queue],
        ordinary=[work.images.ids[row] for row in ordinary],
        key=hashlib.sha256(encoded([identity, decide.key, settings])).hexdigest(),
    )
    ids, names = work.images.take(readable.rows).ids, work.classes.ids
    stored = Contents(
        GateManifest(identity=identity, record=record),
        calibration_table(ids, readable.hashes, parts, fitted, tested, cut, fit.candidates, names),
        work.thumbnails(queue + ordinary + mistakes),
        arrays,
    )
    return Gate(stored, RunningGate(stored, work.engine, decide))


def _summary(
    steps: Calibration, parts: Parts, fit: Fit, fitted: Decided, tested: Decided, cut: float | None
) -> GateSummary:
    work, search, settings = steps.work, steps.search, steps.reducer(fit).settings
    forecast = fitted.judged if parts.fits_a_score else None
    at_the_cut = cut_figures(forecast, tested.judged, cut, steps.promise, work.classes.ids)
    best = None if search.wish.best else best_answer(tested, steps.promise)
    return GateSummary(
        **asdict(gate_figures(at_the_cut, fit, len(parts.fitting), tested, best)),
        model=work.probed.name,
        data=work.data_name,
        images=len(steps.readable.rows),
        duplicates=parts.duplicates,
        grouped=steps.readable.groups is not None,
        unreadable=work.name_unreadable(),
        draws=int(search.draws),
        seed=steps.identity.seed,
        dtype=steps.identity.precision,
        fast_paths=work.engine.fast_paths(settings),
        answer=search.answer,
        fitted=parts.fits_a_score,
        views=[setting.noise.name for setting in settings] if search.chooses_views else [],
        sets=None if search.sets is None else _sets(search.sets, tested, len(work.classes)),
        screened_layers=None if fit.screen is None else list(fit.screen.layers),
        turned_away=None if fit.screen is None else _turned_away(tested),
    )


def _named(part: str, fitted: Neighbours | Screen | None) -> Arrays:
    return {} if fitted is None else {f"{part}/{name}": v for name, v in fitted.arrays.items()}


def _turned_away(tested: Decided) -> float:
    own = tested.screened.foreign[~tested.repeated & (tested.labels != NO_CLASS)]
    return float(own.sum() / max(len(own), 1))


def _ordinary(tested: Decided) -> Array:
    usual = np.flatnonzero(~tested.screened.foreign & tested.right)
    return usual[:: len(usual) // _ORDINARY + 1]


def _sets(level: float, tested: Decided, classes: int) -> Sets:
    rivals = tested.evidence.rivals
    assert rivals is not None
    all_listed = rivals.classes.shape[1] == classes
    sets = fit_sets(level, tested.log_p_of_label, tested.repeated, all_listed)
    members = sets.members(rivals.classes, tested.belief.log_p, tested.outcome.answers)
    return replace(sets, size=float(members[~tested.repeated].sum(1).mean()))


def _least_trusted(tested: Decided, cut: float | None) -> Array:
    lowest = np.argsort(tested.outcome.log_odds, kind="stable")[:_QUEUE]
    return np.asarray(lowest[~accepted_at(tested.outcome.log_odds[lowest], cut)])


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
        () if work.probed.reading.own is None else work.probed.reading.own.names.ids,
        work.probed.reading.part,
    )
