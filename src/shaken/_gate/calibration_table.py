"""A gate's table: a row for each image of its calibration."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from shaken._arrays import Array
from shaken._data.classes import NO_LABEL
from shaken._gate.certificate import CalibrationSet, accepted_at
from shaken._gate.drift import sign_names
from shaken._gate.fitting.fit import Selection
from shaken._gate.fitting.split import Parts
from shaken._gate.policy.evidence import LabelledEvidence
from shaken._gate.policy.predictions import past_the_screen
from shaken._gate.summary import log_p_of_label
from shaken._labels.table import LabelTable
from shaken._store.parquet import class_numbers, named_column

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
