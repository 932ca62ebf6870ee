"""A fitted policy and its evidence -> the gate's record and table. No torch."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs
from scipy.special import expit

from shaken._arrays import Array, first_of_each
from shaken._data.classes import NO_LABEL
from shaken._data.open import describe_data
from shaken._gate.certificate import CalibrationSet, Promise, Sets, accepted_at, fit_sets
from shaken._gate.drift import drift_feature_names
from shaken._gate.fitting.fit import Selection
from shaken._gate.fitting.search import Parts, Search
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Policy, Predictions
from shaken._gate.policy.scores import VoteEntropy
from shaken._gate.records import (
    BestAnswer,
    EntropyMap,
    GateFacts,
    GateIdentity,
    GateManifest,
    GateModel,
    GateRecord,
    GateSetting,
    RatedScore,
    StoredStages,
)
from shaken._gate.sample import LabelledImages
from shaken._gate.stored import DRIFT_FEATURE, FOREIGN, LOG_P_OF_LABEL, StoredGate, arrays_of
from shaken._report.queue import EXAMPLES_A_CLASS
from shaken._store.contents import named_column
from shaken._store.files import encoded
from shaken._store.identity import RunIdentity
from shaken._store.model import stored_path_of, without_folder
from shaken._store.run_records import entropy_windows
from shaken.stats.selective import augrc, aurc, auroc, risk_coverage
from shaken.stats.votes import NO_CLASS, entropy

_MOST_EXAMPLES = 1000


def identity_of(run: RunIdentity, promise: Promise, search: Search) -> GateIdentity:
    return GateIdentity(
        **structs.asdict(run),
        max_error=promise.max_error,
        confidence=promise.confidence,
        max_miss=sorted(promise.max_miss.items()),
        score=search.score,
        passes=None if search.passes is None else float(search.passes),
        fit_share=search.fit_share,
        draws=int(search.draws),
        layers=search.layers,
        precision="fp32",
        answer=search.answer,
        sets=search.sets,
        mirror=search.mirror,
    )


def recorded(
    labelled: LabelledImages,
    parts: Parts,
    selection: Selection,
    certifying: LabelledEvidence,
    identity: GateIdentity,
    promise: Promise,
    model: GateModel,
    settings: list[GateSetting],
) -> StoredGate:
    """A gate that is yet to be `certified`, and so accepts nothing."""
    policy, sample, once = selection.policy, labelled.sample, ~parts.repeated
    predictions = policy(certifying.evidence)
    fresh, predicted = certifying[once], predictions[once]
    model_is_right = predicted.model_answers == fresh.labels
    of_label = log_p_of_label(policy, certifying, predictions)
    of_label[labelled.targets[parts.certifying] == NO_LABEL] = -np.inf
    sets, best = None, None
    if identity.sets is not None:
        sets = fit_sets(identity.sets, of_label, ~once, policy.shortlist == certifying.classes)
        sets = _with_size(sets, policy, fresh, predicted)
    if identity.answer != "best" and policy.shortlist:
        best = _best_answer(policy, fresh, predicted, promise)
    unreadable = labelled.unreadable
    facts = GateFacts(
        model=labelled.model,
        data=describe_data(sample.data),
        score=selection.chosen.name,
        passes_per_image=float(predicted.passes.mean()),
        clean_accuracy=float(model_is_right.mean()),
        baseline_aurc=aurc(fresh.evidence.clean["log_odds"], model_is_right),
        candidates=[
            RatedScore(
                candidate.name,
                not candidate.score.shakes,
                candidate.aurc,
                augrc(candidate.held_out, candidate.right),
                auroc(candidate.held_out, candidate.right),
                risk_coverage(candidate.held_out, candidate.right),
            )
            for candidate in selection.candidates
        ],
        entropy_map=_entropy_map(selection),
        best_would_give=best,
        fitted=parts.fits_a_score,
        sets=sets,
        ood_layers=None if policy.ood_detector is None else list(policy.ood_detector.layers),
        unreadable=dict(zip(without_folder(unreadable), unreadable.values(), strict=True)),
        groups=None if sample.groups is None else len(np.unique(labelled.group_numbers)),
        group=sample.grouping.stored,
        groups_were_named=sample.grouping.is_named,
        seen_in_training=sample.seen_in_training,
        unknown_classes=labelled.unknown_classes,
    )
    record = GateRecord(
        facts=facts,
        threshold=None,
        procedure=StoredStages(policy.power, policy.stages, policy.shortlist),
        settings=settings,
        model=model,
        key=hashlib.sha256(encoded([identity, policy.key, settings])).hexdigest(),
        data=stored_path_of(sample.data),
    )
    fitting = selection.held_out[np.arange(len(parts.fitting))]
    table = _table(labelled, parts, selection, (fitting, certifying), model.classes)
    return StoredGate(GateManifest(identity=identity, record=record), table, {}, arrays_of(policy))


def log_p_of_label(policy: Policy, labelled: LabelledEvidence, predictions: Predictions) -> Array:
    """−inf for a label outside the shortlist, and NaN where no class fits."""
    missing = np.where(labelled.labels == NO_CLASS, np.nan, -np.inf)
    if labelled.evidence.shortlists is None:
        return missing
    places = labelled.evidence.shortlists.place_of(labelled.labels)
    log_p = policy.posterior(labelled.evidence, predictions).log_p
    return np.where(places < 0, missing, log_p[np.arange(len(places)), places])


def _with_size(sets: Sets, policy: Policy, fresh: LabelledEvidence, found: Predictions) -> Sets:
    assert fresh.evidence.shortlists is not None
    log_p = policy.posterior(fresh.evidence, found).log_p
    members = sets.members(fresh.evidence.shortlists.classes, log_p, found.answers)
    return structs.replace(sets, size=float(members.sum(1).mean()))


def _best_answer(
    policy: Policy, fresh: LabelledEvidence, predictions: Predictions, promise: Promise
) -> BestAnswer:
    assert fresh.evidence.shortlists is not None
    posterior = policy.posterior(fresh.evidence, predictions)
    right = fresh.evidence.shortlists.place_of(fresh.labels) == posterior.choice
    log_odds = np.where(np.isfinite(predictions.scores), posterior.log_odds, -np.inf)
    threshold = CalibrationSet(log_odds, ~right, fresh.labels).threshold(promise)
    coverage = float(accepted_at(log_odds, threshold).mean())
    return BestAnswer(float(right.mean()), aurc(log_odds, right), coverage)


def _entropy_map(selection: Selection) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    entropies = [each for each in selection.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None:
        return None
    from sklearn.isotonic import IsotonicRegression

    votes, labels = selection.observed.under(best.source).votes, selection.observed.labels
    entropy_of_each, accuracy = entropy(votes).terms, (votes == labels[:, None]).mean(1)
    falling = IsotonicRegression(increasing=False).fit(entropy_of_each, accuracy)
    steps = np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist()
    return EntropyMap(best.name, *entropy_windows(entropy_of_each, accuracy), steps)


def _table(
    labelled: LabelledImages,
    parts: Parts,
    selection: Selection,
    used: Sequence[LabelledEvidence],
    names: Sequence[str],
) -> pa.Table:
    """`used` holds the fitting and the certifying images. Other copies are `unused`."""

    def column(values: Array | pa.Array) -> pa.Array:
        """From the values of the fitting images, and then perhaps those of the certifying ones."""
        place = np.full(len(labels), -1)
        place[parts.used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    # As the model spells them, or as the data does where the model has no such class.
    spelt = np.array(names, object)[labelled.targets.clip(0)]
    labels = np.where(labelled.targets >= 0, spelt, labelled.table.label)
    policy, predicted = (
        selection.policy,
        Predictions.unread(len(parts.used), selection.policy.drift_features),
    )
    of_label = np.zeros(len(predicted))
    for rows, each in zip(np.split(np.arange(len(predicted)), [len(used[0])]), used, strict=True):
        predicted[rows] = found = policy(each.evidence)
        of_label[rows] = log_p_of_label(policy, each, found)
    of_label[labels[parts.used] == ""] = -np.inf
    tests = np.where(parts.repeated, "repeat", "certifying")
    part = np.append(np.full(len(parts.fitting), "fitting"), tests)
    features = zip(
        drift_feature_names(policy.drift_features), predicted.drift_features.T, strict=True
    )
    columns = {
        "image": pa.array(without_folder(labelled.images.ids), pa.string()),
        "hash": labelled.hashes,
        "part": column(part).fill_null("unused"),
        "label": pa.array(labels, pa.string(), mask=labels == ""),
        "prediction": column(named_column(predicted.answers, names)),
        "log_odds": column(predicted.log_odds),
        "p_correct": column(expit(predicted.log_odds)),
        "accepted": column(np.zeros(len(predicted), bool)),
        FOREIGN: column(predicted.foreign),
        LOG_P_OF_LABEL: column(of_label),
        **{candidate.name: column(candidate.held_out) for candidate in selection.candidates},
        **{DRIFT_FEATURE + name: column(values) for name, values in features},
    }
    return pa.table(
        columns | {n: v for n, v in labelled.table.columns().items() if n not in columns}
    )


def example_rows(gate: StoredGate) -> list[int]:
    """Of its table: images of each class for reviewers to compare with, the clearest first."""
    table, found = gate.table, dict[str, list[int]]()
    labels = np.asarray(table["label"].fill_null(""))
    is_right = np.asarray(pc.equal(table["prediction"], table["label"]).fill_null(False))
    clearness = np.where(is_right, 1, -1) * np.asarray(table["p_correct"].fill_null(0))
    clearness[~np.isin(table["part"], ["certifying", "repeat"])] = 0
    order = np.argsort(-clearness, kind="stable")
    order = order[first_of_each(np.asarray(table["group"]), order)[order]]
    for row in order[np.isin(labels[order].astype(str), gate.classes)].tolist():
        found.setdefault(labels[row], []).append(row)
    each = np.clip(_MOST_EXAMPLES // max(len(found), 1), 1, EXAMPLES_A_CLASS)
    return [row for rows in found.values() for row in rows[:each]]
