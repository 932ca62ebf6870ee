"""A gate's figures whatever its threshold, and its table of calibration images."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import asdict
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._gate.certificate import CalibrationSet, Promise, accepted_at
from shaken._gate.cut_figures import CutFigures
from shaken._gate.drift import sign_names
from shaken._gate.fitting.fit import Selection
from shaken._gate.fitting.split import Parts
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.policy import Policy, Predictions, past_the_screen
from shaken._gate.policy.scores import VoteEntropy
from shaken._labels.table import LabelTable
from shaken._store.parquet import class_numbers, named_column
from shaken._store.run_records import EntropyWindow, Line, entropy_windows
from shaken.stats.selective import Reliability, augrc, aurc, auroc, reliability, risk_coverage
from shaken.stats.votes import NO_CLASS, entropy


def log_p_of_label(policy: Policy, labelled: LabelledEvidence, predictions: Predictions) -> Array:
    """−inf for a label outside the shortlist, and NaN where no class fits."""
    assert labelled.evidence.shortlists is not None
    places = labelled.evidence.shortlists.place_of(labelled.labels)
    log_p = policy.posterior(labelled.evidence, predictions).log_p
    missing = np.where(labelled.labels == NO_CLASS, np.nan, -np.inf)
    return np.where(places < 0, missing, log_p[np.arange(len(places)), places])


class RatedScore(Struct, frozen=True):
    score: str
    free: bool
    aurc: float
    augrc: float
    auroc: float | None
    risk_coverage: list[list[float]]


class EntropyMap(Struct, frozen=True):
    """The paper's map from an image's entropy to its accuracy."""

    score: str
    windows: list[EntropyWindow]
    regression: Line | None
    monotone: list[list[float]]


class BestAnswer(Struct, frozen=True):
    """What the likeliest class would give from the same passes. An estimate, and not certified."""

    accuracy: float
    aurc: float
    coverage: float


class GateFigures(CutFigures, frozen=True, kw_only=True):
    score: str
    passes_per_image: float
    clean_accuracy: float  # of the model's own answers, as `baseline_aurc` is
    accuracy: float  # of the gate's
    aurc: float
    baseline_aurc: float
    fitting_images: int
    certifying_images: int
    reliability: Reliability
    candidates: list[RatedScore]
    entropy_map: EntropyMap | None
    best_would_give: BestAnswer | None = None


def gate_figures(
    at_the_cut: CutFigures,
    selection: Selection,
    fitting_images: int,
    fresh: LabelledEvidence,
    best: BestAnswer | None,
) -> GateFigures:
    """`fresh` holds each certifying image once."""
    predictions = selection.policy(fresh.evidence)
    log_odds, right = predictions.log_odds, predictions.answers == fresh.labels
    model_is_right = predictions.model_answers == fresh.labels
    return GateFigures(
        **asdict(at_the_cut),
        score=selection.chosen.name,
        passes_per_image=float(predictions.passes.mean()),
        clean_accuracy=float(model_is_right.mean()),
        accuracy=float(right.mean()),
        aurc=aurc(log_odds, right),
        baseline_aurc=aurc(fresh.evidence.clean["log_odds"], model_is_right),
        fitting_images=fitting_images,
        certifying_images=len(fresh.labels),
        reliability=reliability(expit(log_odds), right),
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
    )


def best_answer(policy: Policy, fresh: LabelledEvidence, promise: Promise) -> BestAnswer:
    predictions, shortlists = policy(fresh.evidence), fresh.evidence.shortlists
    assert shortlists is not None
    posterior = policy.posterior(fresh.evidence, predictions)
    right = shortlists.place_of(fresh.labels) == posterior.choice
    log_odds = np.where(np.isfinite(predictions.scores), posterior.log_odds, -np.inf)
    cut = CalibrationSet(log_odds, ~right, fresh.labels).threshold(promise)
    coverage = float(accepted_at(log_odds, cut).mean())
    return BestAnswer(float(right.mean()), aurc(log_odds, right), coverage)


def _entropy_map(selection: Selection) -> EntropyMap | None:
    """For the best entropy score, if any was tried."""
    from sklearn.isotonic import IsotonicRegression

    entropies = [each for each in selection.candidates if isinstance(each.score, VoteEntropy)]
    best = min(entropies, key=lambda candidate: candidate.aurc, default=None)
    if best is None:
        return None
    votes, labels = selection.observed.under(best.source).votes, selection.observed.labels
    entropy_of_each, accuracy = entropy(votes).terms, (votes == labels[:, None]).mean(1)
    falling = IsotonicRegression(increasing=False).fit(entropy_of_each, accuracy)
    steps = np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist()
    return EntropyMap(best.name, *entropy_windows(entropy_of_each, accuracy), steps)


LOG_P_OF_LABEL = "log_p_of_label"
FOREIGN = "foreign"
SIGN = "sign/"
_MISTAKES_SHOWN = 24


def calibration_table(
    labels: LabelTable,
    hashes: Array,
    parts: Parts,
    selection: Selection,
    used: Sequence[LabelledEvidence],
    cut: float | None,
    names: Sequence[str],
) -> pa.Table:
    """`used` holds the fitting and the certifying images. Other copies are `unused`."""

    def column(values: Array | pa.Array) -> pa.Array:
        """From the values of the fitting images, and then perhaps those of the certifying ones."""
        place = np.full(len(labels), -1)
        place[parts.used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    policy = selection.policy
    predicted = [policy(each.evidence) for each in used]
    log_odds = np.concatenate([each.log_odds for each in predicted])
    answers = np.concatenate([each.answers for each in predicted])
    foreign = np.concatenate([each.foreign for each in predicted])
    signs = np.vstack([each.signs for each in predicted]).T
    of_label = np.concatenate(list(map(partial(log_p_of_label, policy), used, predicted)))
    of_label[labels.label[parts.used] == ""] = -np.inf
    tests = np.where(parts.repeated, "repeat", "certifying")
    part = np.append(np.full(len(parts.fitting), "fitting"), tests)
    return pa.table(
        {
            "image": pa.array(labels.image, pa.string()),
            "hash": hashes,
            "part": column(part).fill_null("unused"),
            "label": pa.array(labels.label, pa.string(), mask=labels.label == ""),
            "prediction": column(named_column(answers, names)),
            "log_odds": column(log_odds),
            "p_correct": column(expit(log_odds)),
            "accepted": column(accepted_at(past_the_screen(log_odds, foreign), cut)),
            FOREIGN: column(foreign),
            LOG_P_OF_LABEL: column(of_label),
            **{candidate.name: column(candidate.held_out) for candidate in selection.candidates},
            **{SIGN + name: column(signs[at]) for at, name in enumerate(sign_names(len(signs)))},
            **{
                name: each
                for name, each in labels.columns().items()
                if name not in ("image", "label")
            },
        }
    )


def table_parts(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The fitting rows, and the certifying ones with their repeats."""
    fitting = table.filter(pc.field("part") == "fitting")
    return fitting, table.filter(pc.field("part").isin(["certifying", "repeat"]))


def surest_mistakes(sample: CalibrationSet, among: Array) -> Array:
    """The rows whose pictures a gate keeps for its report."""
    wrong = np.flatnonzero(sample.wrong & among & (sample.labels != NO_LABEL))
    return wrong[np.argsort(-sample.log_odds[wrong], kind="stable")[:_MISTAKES_SHOWN]]


def calibration_set(rows: pa.Table, names: Sequence[str]) -> CalibrationSet:
    skipped = np.asarray(rows["label"].is_null())
    labels = np.where(skipped, NO_LABEL, class_numbers(rows["label"], names))
    wrong = class_numbers(rows["prediction"], names) != labels
    log_odds = past_the_screen(np.asarray(rows["log_odds"]), np.asarray(rows[FOREIGN], bool))
    repeated, trained = np.asarray(rows["part"]) == "repeat", np.asarray(rows["trained"])
    return CalibrationSet(log_odds, wrong, labels, repeated, trained)


def with_cut(table: pa.Table, cut: float | None) -> pa.Table:
    accepted = pc.greater_equal(table["log_odds"], np.inf if cut is None else cut)
    accepted = pc.and_not(accepted, table[FOREIGN])
    return table.set_column(table.column_names.index("accepted"), "accepted", accepted)
