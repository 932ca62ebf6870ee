"""A finished calibration -> the gate's folder."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import asdict, replace
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._data.open import describe_data
from shaken._engine.engine import Engine
from shaken._engine.inputs import Inputs
from shaken._engine.noise.settings import Setting
from shaken._engine.runner import Runner
from shaken._errors import warn
from shaken._gate.certificate import Certificate, Sets, accepted_at, fit_sets
from shaken._gate.cut_figures import cut_figures, foreign_examples
from shaken._gate.fitting.fit import Selection
from shaken._gate.fitting.search import Search
from shaken._gate.fitting.split import Parts
from shaken._gate.page.findings import gate_cautions
from shaken._gate.passes.quantising import graph_response, would_pay
from shaken._gate.passes.reducers import FollowPolicy
from shaken._gate.passes.sample import LabelledImages
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Predictions
from shaken._gate.records import (
    GateIdentity,
    GateManifest,
    GateModel,
    GateRecord,
    GateSearch,
    GateSetting,
    GateSummary,
    Quantisation,
    StoredStages,
)
from shaken._gate.stored import FOREIGN_SCORES, GRAPH, StoredGate, arrays_of
from shaken._gate.summary import (
    best_answer,
    calibration_table,
    gate_figures,
    log_p_of_label,
    surest_mistakes,
)
from shaken._report.queue import EXAMPLE_SIDE, EXAMPLES_A_CLASS
from shaken._store.contents import Contents
from shaken._store.files import encoded
from shaken._store.model import whereabouts_of, without_folder
from shaken.stats.votes import NO_CLASS

_QUEUE, _ORDINARY, _MOST_EXAMPLES = 12, 6, 1000


@dataclass(frozen=True)
class Calibrated:
    """All that a calibration found."""

    labelled: LabelledImages
    parts: Parts
    selection: Selection
    reducer: FollowPolicy
    fitting: LabelledEvidence
    certifying: LabelledEvidence
    predictions: Predictions  # for the certifying images
    certificate: Certificate
    foreign_scores: Array | None
    quantisation: Quantisation | None = None


def stored_gate(
    runner: Runner,
    inputs: Inputs,
    data: object,
    search: Search,
    identity: GateIdentity,
    begun: GateSearch,
    found: Calibrated,
) -> StoredGate:
    policy, certificate, images = found.selection.policy, found.certificate, found.labelled.images
    images = dataclasses.replace(images, ids=without_folder(images.ids))
    summary = _summary(runner.engine, inputs, describe_data(data), search, identity, found)
    arrays = arrays_of(policy)
    graph = runner.engine.blueprint.quantised
    if graph is not None:
        arrays[GRAPH] = np.frombuffer(graph, np.uint8)
    if found.foreign_scores is not None:
        arrays[FOREIGN_SCORES] = found.foreign_scores
        summary = replace(summary, foreign=foreign_examples(found.foreign_scores, certificate))
    for caution in gate_cautions(summary):
        warn(caution)
    queue, ordinary, mistakes = _rows_to_show(found)
    settings = [_described(runner.engine, setting) for setting in found.reducer.settings]
    record = GateRecord(
        summary=summary,
        cut=certificate.cut,
        procedure=StoredStages(policy.power, policy.stages, policy.shortlist),
        settings=settings,
        **asdict(begun),
        model=_model_of(inputs),
        queue=[images.ids[row] for row in queue],
        ordinary=[images.ids[row] for row in ordinary],
        key=hashlib.sha256(encoded([identity, policy.key, settings])).hexdigest(),
        data=whereabouts_of(data),
        graph_response=None if graph is None else graph_response(runner.engine),
        exceeds_8_bits=found.labelled.exceed_8_bits,
    )
    labels = _label_names(found.labelled, inputs.classes.ids)
    table = calibration_table(
        dataclasses.replace(found.labelled.table, image=np.array(images.ids, object), label=labels),
        found.labelled.hashes,
        found.parts,
        found.selection,
        (found.fitting, found.certifying),
        certificate.cut,
        inputs.classes.ids,
    )
    pictures = runner.thumbnails(images, _examples(found), EXAMPLE_SIDE)
    pictures |= runner.thumbnails(images, queue + ordinary + mistakes)
    return Contents(GateManifest(identity=identity, record=record), table, pictures, arrays)


def _summary(
    engine: Engine,
    inputs: Inputs,
    data: str,
    search: Search,
    identity: GateIdentity,
    found: Calibrated,
) -> GateSummary:
    policy, parts, labelled = found.selection.policy, found.parts, found.labelled
    fresh = found.certifying[~parts.repeated]
    groups, sample = len(np.unique(labelled.units)), labelled.sample
    at_the_cut = cut_figures(found.certificate, inputs.classes.ids, groups)
    best = None if search.best else best_answer(policy, fresh, found.certificate.promise)
    return GateSummary(
        **asdict(gate_figures(at_the_cut, found.selection, len(parts.fitting), fresh, best)),
        model=inputs.probed.name,
        data=data,
        images=len(labelled.images),
        duplicates=parts.duplicates,
        grouped=sample.groups is not None,
        unreadable=dict(
            zip(without_folder(labelled.unreadable), labelled.unreadable.values(), strict=True)
        ),
        draws=int(search.draws),
        seed=identity.seed,
        dtype=identity.precision,
        fast_paths=engine.fast_paths(found.reducer.settings),
        answer=search.answer,
        fitted=parts.fits_a_score,
        views=[setting.noise.name for setting in found.reducer.settings]
        if search.chooses_views
        else [],
        sets=None if search.sets is None else _sets(search.sets, found),
        screened_layers=None if policy.screen is None else list(policy.screen.layers),
        turned_away=_turned_away(fresh),
        scenes=None if sample.groups is None else groups,
        group=sample.grouping.stored,
        groups_were_named=sample.grouping.is_named,
        seen_in_training=sample.seen_in_training,
        skipped=int(np.sum(labelled.targets == NO_LABEL)),
        unknown_classes=inputs.unknown_classes,
        quantisation=found.quantisation,
        int8_would_pay=would_pay(engine) and not search.names_noises,
    )


def _label_names(labelled: LabelledImages, classes: Sequence[str]) -> Array:
    """As the model spells them, or as the data does where the model has no such class."""
    spelt = np.array(classes, object)[labelled.targets.clip(0)]
    return np.where(labelled.targets >= 0, spelt, labelled.table.label)


def _turned_away(fresh: LabelledEvidence) -> float | None:
    if fresh.evidence.screening is None:
        return None
    own = fresh.evidence.screening.foreign[fresh.labels != NO_CLASS]
    return float(own.sum() / max(len(own), 1))


def _sets(level: float, found: Calibrated) -> Sets:
    policy, tested, parts = found.selection.policy, found.certifying, found.parts
    predictions, shortlists = found.predictions, tested.evidence.shortlists
    assert shortlists is not None
    of_label = log_p_of_label(policy, tested, predictions)
    of_label[found.certificate.sample.labels == NO_LABEL] = -np.inf
    sets = fit_sets(level, of_label, parts.repeated, policy.shortlist == tested.classes)
    log_p = policy.posterior(tested.evidence, predictions).log_p
    members = sets.members(shortlists.classes, log_p, predictions.answers)
    return replace(sets, size=float(members[~parts.repeated].sum(1).mean()))


def _rows_to_show(found: Calibrated) -> tuple[list[int], list[int], list[int]]:
    """The least trusted of those that go to review, some ordinary ones, and the surest mistakes."""
    predictions, sample = found.predictions, found.certificate.sample
    lowest = np.argsort(predictions.log_odds, kind="stable")[:_QUEUE]
    queue = lowest[~accepted_at(predictions.log_odds[lowest], found.certificate.cut)]
    usual = np.flatnonzero(~predictions.foreign & ~sample.wrong)
    ordinary = usual[:: len(usual) // _ORDINARY + 1]
    # Whatever the cut, since these are the first that any other accepts.
    mistakes = surest_mistakes(sample, among=~found.parts.repeated)
    rows = found.parts.certifying
    return rows[queue].tolist(), rows[ordinary].tolist(), rows[mistakes].tolist()


def _examples(found: Calibrated) -> list[int]:
    """Images of each class for reviewers to compare with, the clearest first."""
    labelled, predictions, rows = found.labelled, found.predictions, found.parts.certifying
    clearness = np.zeros(len(labelled.targets))
    clearness[rows] = np.sign((predictions.answers == labelled.targets[rows]) - 0.5)
    clearness[rows] *= expit(predictions.log_odds)
    order = np.argsort(-clearness, kind="stable")
    order = order[np.sort(np.unique(labelled.units[order], return_index=True)[1])]
    classes = np.unique(labelled.targets[labelled.targets >= 0])
    each = np.clip(_MOST_EXAMPLES // max(len(classes), 1), 1, EXAMPLES_A_CLASS)
    return [row for at in classes for row in order[labelled.targets[order] == at][:each].tolist()]


def _described(engine: Engine, setting: Setting) -> GateSetting:
    return GateSetting(
        noise=setting.noise.name,
        sigma=setting.sigma,
        key=setting.key,
        response=engine.response(setting),
        **setting.reach._asdict(),
    )


def _model_of(inputs: Inputs) -> GateModel:
    probed = inputs.probed
    return GateModel(
        inputs.loaded.origin,
        inputs.classes.ids,
        inputs.classes.aliases,
        probed.reading.classes is not None,
        tuple(probed.example.shape[1:]),
        probed.writes_into_input,
        () if probed.reading.own is None else probed.reading.own.names.ids,
        probed.reading.part,
    )
