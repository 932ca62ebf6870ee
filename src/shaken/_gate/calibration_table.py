"""A gate's table: a row for each image of its calibration."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from shaken._gate.certify import Judged, accepted_at, past_the_screen
from shaken._gate.drift import sign_names
from shaken._gate.score_selection import Candidate
from shaken._gate.split import Parts, every_so_often
from shaken._gate.summary import Decided
from shaken._stats import Array
from shaken._store.parquet import class_numbers, label_column, named_column

LOG_P_OF_LABEL = "log_p_of_label"  # format 1 has none of these
FOREIGN = "foreign"
SIGN = "sign/"
_MISTAKES_SHOWN = 24


def calibration_table(
    ids: Sequence[str],
    hashes: Array,
    parts: Parts,
    fitted: Decided,
    tested: Decided,
    cut: float | None,
    candidates: Sequence[Candidate],
    names: Sequence[str],
) -> pa.Table:
    """Copies that neither fit nor certify are `unused`."""

    def column(values: Array | pa.Array) -> pa.Array:
        """From the values of the fitting images, and then perhaps those of the certifying ones."""
        place = np.full(len(ids), -1)
        place[parts.used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    log_odds = np.append(fitted.outcome.log_odds, tested.outcome.log_odds)
    answers = np.append(fitted.outcome.answers, tested.outcome.answers)
    foreign = np.append(fitted.screened.foreign, tested.screened.foreign)
    signs = np.vstack([fitted.screened.signs, tested.screened.signs]).T
    tests = np.where(parts.repeated, "repeat", "certifying")
    part = np.append(np.full(len(parts.fitting), "fitting"), tests)
    return pa.table(
        {
            "image": pa.array(ids, pa.string()),
            "hash": hashes,
            "part": column(part).fill_null("unused"),
            "label": column(label_column(np.append(fitted.labels, tested.labels), names)),
            "prediction": column(named_column(answers, names)),
            "log_odds": column(log_odds),
            "p_correct": column(expit(log_odds)),
            "accepted": column(accepted_at(past_the_screen(log_odds, foreign), cut)),
            FOREIGN: column(foreign),
            LOG_P_OF_LABEL: column(np.append(fitted.log_p_of_label, tested.log_p_of_label)),
            **{candidate.name: column(candidate.held_out) for candidate in candidates},
            **{SIGN + name: column(signs[at]) for at, name in enumerate(sign_names(len(signs)))},
        }
    )


def table_parts(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The fitting rows, and the certifying ones with their repeats."""
    fitting = table.filter(pc.field("part") == "fitting")
    tested = table.filter(pc.field("part").isin(["certifying", "repeat"]))
    if LOG_P_OF_LABEL in table.column_names:
        return fitting, tested
    # Format 1 left all copies unused. Each fared as the image that it is a copy of.
    used = pa.concat_tables([fitting, tested])
    copies = table.filter(pc.field("part") == "unused")["hash"]
    firsts = np.sort(pc.index_in(copies, used["hash"].combine_chunks()).drop_null())
    repeats = used.take(firsts[every_so_often(len(firsts), len(tested) / len(used))])
    part = pa.array(["repeat"] * len(repeats), table["part"].type)
    repeats = repeats.set_column(table.column_names.index("part"), "part", part)
    return fitting, pa.concat_tables([tested, repeats])


def surest_mistakes(judged: Judged, among: Array) -> Array:
    """The rows whose pictures a gate keeps for its report."""
    wrong = np.flatnonzero(judged.wrong & among)
    return wrong[np.argsort(-judged.log_odds[wrong], kind="stable")[:_MISTAKES_SHOWN]]


def judged_rows(rows: pa.Table, names: Sequence[str]) -> Judged:
    labels = class_numbers(rows["label"], names)
    wrong = class_numbers(rows["prediction"], names) != labels
    log_odds = np.asarray(rows["log_odds"])
    if FOREIGN in rows.column_names:
        log_odds = past_the_screen(log_odds, np.asarray(rows[FOREIGN]))
    return Judged(log_odds, wrong, labels, np.asarray(rows["part"]) == "repeat")


def with_cut(table: pa.Table, cut: float | None) -> pa.Table:
    accepted = pc.greater_equal(table["log_odds"], np.inf if cut is None else cut)
    if FOREIGN in table.column_names:
        accepted = pc.and_not(accepted, table[FOREIGN])
    return table.set_column(table.column_names.index("accepted"), "accepted", accepted)
