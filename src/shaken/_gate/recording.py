"""A fitted policy and its evidence -> the gate's record and table. No torch."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs
from scipy.special import expit

from shaken._arrays import Array, first_of_each, picked, replaced
from shaken._data.open import describe_data
from shaken._gate.certificate import CalibrationSet, Promise, fit_sets
from shaken._gate.drift import drift_feature_names
from shaken._gate.fitting.fit import Selection
from shaken._gate.fitting.search import Parts, Search
from shaken._gate.per_group import pooled
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Predictions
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
from shaken._gate.stored import DRIFT_FEATURE, FOREIGN, LOG_P_OF_LABEL, SHARE, StoredGate, arrays_of
from shaken._report.queue import EXAMPLES_A_CLASS
from shaken._store.contents import named_column
from shaken._store.files import encoded
from shaken._store.identity import RunIdentity
from shaken._store.model import stored_path_of, without_folder
from shaken._store.run_records import entropy_windows
from shaken.stats.logistic import fit_logistic
from shaken.stats.selective import augrc, aurc, auroc, risk_coverage
from shaken.stats.votes import NO_CLASS, entropy

_MOST_EXAMPLES = 1000


def identity_of(
    run: RunIdentity, promise: Promise, search: Search, model: GateModel
) -> GateIdentity:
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
        taxonomy=hashlib.sha256(encoded(model.tree)).hexdigest()[:32] if model.tree else None,
        per_group=search.per_group,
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
    used, targets = parts.used, labelled.targets[parts.used]
    of_certifying = slice(len(parts.fitting), None)
    predictions, per_group = policy.unread(len(used)), None
    predictions[: len(parts.fitting)] = policy(
        selection.held_out.evidence[np.arange(len(parts.fitting))]
    )
    predictions[of_certifying] = policy(certifying.evidence)
    tested = len(parts.fitting) + np.flatnonzero(once)
    part = np.full(len(used), "fitting", object)
    part[of_certifying] = np.where(once, "certifying", "repeat")
    if identity.per_group:
        groups = labelled.group_numbers[used]
        plain = pooled(predictions, groups, None)[tested]
        per_group = fit_logistic(
            plain.log_odds.clip(-1e3)[:, None], plain.answers == targets[tested]
        )
        predictions = pooled(predictions, groups, per_group)
        is_leader = first_of_each(groups, np.argsort(part != "certifying", kind="stable"))
        part[(part == "repeat") & ~is_leader] = "member"

    predicted, of_label = predictions[tested], log_p_of_label(predictions, targets)
    model_is_right = predicted.model_answers == targets[tested]
    sets, best = None, None
    if identity.sets is not None:
        rows, all_listed = (
            np.isin(part, ["certifying", "repeat"]),
            policy.shortlist == labelled.classes,
        )
        of_label[targets >= labelled.classes] = np.nan  # no list of classes holds a coarser one
        sets = fit_sets(identity.sets, of_label[rows], part[rows] == "repeat", all_listed)
        members = sets.members(predicted.shortlists, predicted.log_p, predicted.answers)
        sets = structs.replace(sets, size=float(members.sum(1).mean()))
    if identity.answer != "best" and policy.shortlist and not (per_group or model.tree):
        best = _best_answer(predicted, targets[tested], promise)
    unreadable = labelled.unreadable
    facts = GateFacts(
        model=labelled.model,
        data=describe_data(sample.data),
        score=selection.chosen.name,
        passes_per_image=float(predicted.passes.mean()),
        clean_accuracy=float(model_is_right.mean()),
        baseline_aurc=aurc(predicted.model_log_odds, model_is_right),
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
        per_group=per_group,
        procedure=StoredStages(policy.power, policy.stages, policy.shortlist),
        settings=settings,
        model=model,
        key=hashlib.sha256(encoded([identity, policy.key, settings])).hexdigest(),
        data=stored_path_of(sample.data),
    )
    columns = {"part": part, LOG_P_OF_LABEL: of_label}
    table = _table(labelled, used, selection, predictions, columns, model)
    return StoredGate(GateManifest(identity=identity, record=record), table, {}, arrays_of(policy))


def log_p_of_label(found: Predictions, targets: Array) -> Array:
    """−inf for a label outside the shortlist or a skipped image, and NaN where no class fits."""
    log_p = np.where(found.shortlists == targets[:, None], found.log_p, -np.inf).max(1)
    return np.where(targets == NO_CLASS, np.nan, log_p.astype(np.float64))


def _best_answer(found: Predictions, labels: Array, promise: Promise) -> BestAnswer:
    places, shares = found.log_p.argmax(1), np.exp(found.log_p, dtype=np.float64)
    answers = picked(found.shortlists, places)
    against = replaced(shares, places[:, None], 0).sum(1) + (1 - 1e-6 - shares.sum(1)).clip(1e-30)
    log_odds = np.where(np.isfinite(found.scores), np.log(shares.max(1) / against), -np.inf)
    sample = CalibrationSet(log_odds, answers != labels, labels, answers=answers)
    coverage = float(sample.rule(promise)(*sample.seen).accepted.mean())
    return BestAnswer(float(np.mean(~sample.wrong)), aurc(log_odds, ~sample.wrong), coverage)


def _entropy_map(selection: Selection) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    entropies = [each for each in selection.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None:
        return None
    from scipy.optimize import isotonic_regression

    votes, labels = selection.observed.under(best.source).votes, selection.observed.labels
    entropy_of_each, accuracy = entropy(votes).terms, (votes == labels[:, None]).mean(1)
    levels, level_of, counts = np.unique(
        entropy_of_each.round(12), return_inverse=True, return_counts=True
    )
    means = np.bincount(level_of, accuracy) / counts
    falling = isotonic_regression(means, weights=counts, increasing=False)
    ends = np.union1d(falling.blocks[:-1], falling.blocks[1:] - 1)
    steps = np.stack([levels[ends], falling.x[ends]], 1).tolist()
    return EntropyMap(best.name, *entropy_windows(entropy_of_each, accuracy), steps)


def _table(
    labelled: LabelledImages,
    used: Array,
    selection: Selection,
    predicted: Predictions,
    of_used: dict[str, Array],
    model: GateModel,
) -> pa.Table:
    """`used` holds the fitting and the certifying images. Other copies are `unused`."""

    def column(values: Array | pa.Array) -> pa.Array:
        """From the values of the fitting images, and then perhaps those of the certifying ones."""
        place = np.full(len(labels), -1)
        place[used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    # As the model spells them, or as the data does where the model has no such class.
    names, policy = model.nodes.ids, selection.policy
    spelt = np.array(names, object)[labelled.targets.clip(0)]
    labels = np.where(labelled.targets >= 0, spelt, labelled.table.label)
    shares = zip(model.tree.ranks, predicted.shares(model.tree).T, strict=True)
    features = zip(
        drift_feature_names(policy.drift_features), predicted.drift_features.T, strict=True
    )
    columns = {
        "image": pa.array(without_folder(labelled.images.ids), pa.string()),
        "hash": labelled.hashes,
        "part": column(of_used["part"]).fill_null("unused"),
        "label": pa.array(labels, pa.string(), mask=labels == ""),
        "prediction": column(named_column(predicted.answers, names)),
        "log_odds": column(predicted.log_odds),
        "p_correct": column(expit(predicted.log_odds)),
        "accepted": column(np.zeros(len(predicted), bool)),
        FOREIGN: column(predicted.foreign),
        LOG_P_OF_LABEL: column(of_used[LOG_P_OF_LABEL]),
        **{SHARE + rank: column(values) for rank, values in shares},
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
