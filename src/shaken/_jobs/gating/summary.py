"""A calibration's figures and its table. No torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.special import expit

from shaken._stats import Array
from shaken._stats.bounds import upper_bound
from shaken._stats.certify import Judged, Promise, images_needed, lowest_error
from shaken._stats.procedure import Outcome
from shaken._stats.ranking import augrc, aurc, auroc, reliability, risk_coverage
from shaken._stats.scores import FREE, ODDS, Evidence
from shaken._stats.selection import Candidate
from shaken._stats.stability import regression, windows
from shaken._stats.votes import entropy
from shaken._store.files import Json
from shaken._store.parquet import named_column

QUEUE = 24


@dataclass(frozen=True)
class Part:
    """The fitting or the certifying images, after the gate's procedure."""

    rows: Array
    labels: Array
    evidence: Evidence
    outcome: Outcome

    @property
    def right(self) -> Array:
        return np.asarray(self.evidence.answers == self.labels)

    @property
    def judged(self) -> Judged:
        return Judged(self.outcome.odds, ~self.right, self.labels)


def accepted_at(odds: Array, cut: float | None) -> Array:
    return odds >= (math.inf if cut is None else cut)


def queue_rows(fresh: Part, cut: float | None) -> list[int]:
    doubtful = np.argsort(fresh.outcome.odds, kind="stable")[:QUEUE]
    return list(fresh.rows[doubtful[~accepted_at(fresh.outcome.odds[doubtful], cut)]].tolist())


def summarise(
    fitted: Part,
    fresh: Part,
    cut: float | None,
    promise: Promise,
    candidates: Sequence[Candidate],
    chosen: Candidate,
    names: Sequence[str],
) -> Json:
    odds, right = fresh.outcome.odds, fresh.right
    accepted = accepted_at(odds, cut)
    summary: Json = {
        "certified": cut is not None,
        "max_error": promise.max_error,
        "max_miss": {names[label]: rate for label, rate in promise.max_miss.items()},
        "confidence": promise.confidence,
        "coverage": float(accepted.mean()),
        "score": chosen.name,
        "accepted": int(accepted.sum()),
        "error": float(1 - right[accepted].mean()) if accepted.any() else None,
        "least_p_correct": None if cut is None else float(expit(cut)),
        "passes_per_image": float(1 + fresh.outcome.draws.mean()),
        "clean_accuracy": float(right.mean()),
        "aurc": aurc(odds, right),
        "baseline_aurc": aurc(fresh.evidence.clean[:, ODDS], right),
        "fitting_images": len(fitted.rows),
        "certifying_images": len(fresh.rows),
        "lowest_certifiable_error": None,
        "labels_needed": None,
        "reliability": reliability(expit(odds), right),
        "classes": _classes(fresh, accepted, promise, names),
        "candidates": [
            {
                "score": candidate.name,
                "free": candidate.kind in FREE,
                "aurc": candidate.aurc,
                "augrc": augrc(candidate.held_out, fitted.right),
                "auroc": auroc(candidate.held_out, fitted.right),
                "risk_coverage": risk_coverage(candidate.held_out, fitted.right),
            }
            for candidate in candidates
        ],
    }
    if cut is None:
        both = [
            np.concatenate(pair)
            for pair in zip(*(vars(p.judged).values() for p in (fitted, fresh)), strict=True)
        ]
        needed = images_needed(Judged(*both), promise, len(fresh.rows))
        total = needed and needed * len(both[0]) / len(fresh.rows)
        summary["lowest_certifiable_error"] = lowest_error(fitted.judged, fresh.judged, promise)
        summary["labels_needed"] = total and int(float(f"{total:.2g}"))
    return summary


def _classes(fresh: Part, accepted: Array, promise: Promise, names: Sequence[str]) -> list[Json]:
    """A miss is an image of the class that is accepted as another class."""
    images, passed, missed = (
        np.bincount(fresh.labels[chosen], minlength=len(names)).tolist()
        for chosen in (slice(None), accepted, accepted & ~fresh.right)
    )
    return [
        {
            "class": name,
            "images": images[at],
            "coverage": passed[at] / images[at] if images[at] else None,
            "misses": missed[at],
            "miss_rate": missed[at] / images[at] if images[at] else None,
            "miss_bound": upper_bound(missed[at], images[at], promise.confidence),
            "max_miss": promise.max_miss.get(at),
        }
        for at, name in enumerate(names)
    ]


def entropy_map(
    candidates: Sequence[Candidate], by_setting: Sequence[Evidence], fitted: Part
) -> Json | None:
    """The paper's map from an image's entropy to its accuracy, for the best entropy score."""
    from sklearn.isotonic import IsotonicRegression

    best = min((c for c in candidates if c.kind == "entropy"), key=lambda c: c.aurc, default=None)
    if best is None or best.setting is None:
        return None
    votes = by_setting[best.setting].votes
    spread, accuracy = entropy(votes).terms, (votes == fitted.labels[:, None]).mean(1)
    means = windows(spread, accuracy)
    falling = IsotonicRegression(increasing=False).fit(spread, accuracy)
    return {
        "score": best.name,
        "windows": means,
        "regression": regression(means),
        "monotone": np.stack([falling.X_thresholds_, falling.y_thresholds_], 1).tolist(),
    }


def calibration_table(
    ids: Sequence[str],
    rows: Array,
    hashes: Array,
    fitted: Part,
    fresh: Part,
    cut: float | None,
    candidates: Sequence[Candidate],
    names: Sequence[str],
) -> pa.Table:
    """A row for each readable image. Duplicates, and a group's other shots, are `unused`."""
    used = np.searchsorted(rows, np.concatenate([fitted.rows, fresh.rows]))

    def spread(*parts: Array) -> pa.Array:
        values, place = np.concatenate(parts), np.full(len(rows), -1)
        place[used[: len(values)]] = np.arange(len(values))
        return pa.array(values).take(pa.array(place, mask=place < 0))

    def classes(*parts: Array) -> pa.Array:
        return named_column(np.asarray(spread(*parts).fill_null(-1)), names)

    odds = np.concatenate([fitted.outcome.odds, fresh.outcome.odds])
    part = spread(np.full(len(fitted.rows), "fitting"), np.full(len(fresh.rows), "certifying"))
    return pa.table(
        {
            "image": pa.array([ids[row] for row in rows.tolist()], pa.string()),
            "hash": hashes,
            "part": part.fill_null("unused"),
            "label": classes(fitted.labels, fresh.labels),
            "prediction": classes(fitted.evidence.answers, fresh.evidence.answers),
            "log_odds": spread(odds),
            "p_correct": spread(expit(odds)),
            "accepted": spread(accepted_at(odds, cut)),
            **{candidate.name: spread(candidate.held_out) for candidate in candidates},
        }
    )
