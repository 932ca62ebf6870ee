"""Cuts on the scores of pictures with several classes: the paper's, and tuned ones. No torch."""

import copy
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shaken._errors import ShakenError, require_choice, require_share, warn
from shaken._jobs.labelling.rules import apply_rule, example_pictures
from shaken._jobs.labelling.scores import ScoreStream, open_scores
from shaken._jobs.labelling.truth import Truth, truth_path
from shaken._jobs.result import Stored
from shaken._report.page import Page
from shaken._report.thresholds import thresholds_page
from shaken._stats import Array
from shaken._stats.cuts import class_cuts, guaranteed_cuts, held_out_f1, shared_cuts
from shaken._stats.knee import TRUSTED_TOP_SCORE, knee
from shaken._stats.prevalence import Prevalence
from shaken._stats.roc import ENOUGH_VALUES, best_curve, binormal, empirical, sweep
from shaken._stats.sets import SetScore
from shaken._store.files import Json, Location
from shaken._store.manifest import earlier_work

_EXAMPLES = 24
_BINS = np.linspace(0, 1, 51)


class Thresholds(Stored):
    """The result of `shaken.threshold`. Its table has a row for each labelled picture."""

    _KIND, _TABLE = "thresholds", "pictures-scored.parquet"

    def to_dict(self) -> Json:
        return copy.deepcopy(dict(self._record["summary"]))

    @property
    def certified(self) -> bool:
        """False if a guarantee was asked for and can't be given."""
        return self._record["summary"]["tuned"]["cuts"] is not None

    def _page(self) -> Page:
        return thresholds_page(self._record, self._table.to_pydict(), self._pictures)


def threshold(
    scores: Any,
    truth: Any,
    *,
    out: Location | None = None,
    min_recall: float | None = None,
    min_precision: float | None = None,
    confidence: float = 0.95,
    cut: str = "auto",
    classes: Any = None,
    images: Location | None = None,
) -> Thresholds:
    """Methods 1 and 2 of "Knee or ROC", and the cut with the best F1.

    Args:
        scores: A CSV, Parquet or .npy file, what `predict` returned, an array or a data frame.
        truth: A table `image,labels`, a mapping or a 0/1 array. It may cover a sample of `scores`.
        min_recall: The tuned cut's mean recall a picture is at least this, with `confidence`.
        min_precision: The same for precision, over the pictures that get a label.
        cut: "shared", "per-class", or "auto", which cross-validates the two.
        classes: Names for the columns of an array.
        images: The pictures' folder, for the report. By default the folder of `truth`.
    """
    for option, share in (
        ("--min-recall", min_recall),
        ("--min-precision", min_precision),
        ("--confidence", confidence),
    ):
        require_share(option, share)
    require_choice("--cut", cut, ("auto", "shared", "per-class"))
    if min_recall is not None and min_precision is not None:
        raise ShakenError("Give --min-recall or --min-precision, not both.")
    if out is not None:
        earlier_work(Path(out), "thresholds")
    with open_scores(scores, classes) as stream:
        ids, values, present = _joined(stream, Truth(truth, stream.classes))
    names = stream.classes.ids
    whole = binormal(values[present], values[~present])
    if whole["no_cut"]:
        warn(f"Method 1 gives no cut: {whole['no_cut']}.")
    parts = sweep(values[present], values[~present])
    goals = (("recall", min_recall), ("precision", min_precision))
    goal = next(((measure, least) for measure, least in goals if least), None)
    tuned, cuts = _tune(values, present, cut, goal, confidence)
    knees, top = knee(values), values.max(1)
    trusted = top >= TRUSTED_TOP_SCORE
    rules = {
        "knee": True,
        "roc": not whole["no_cut"],
        "hybrid": not whole["no_cut"],
        "tuned": cuts is not None,
    }
    named = {
        rule: apply_rule(rule, values, whole["score_threshold"], cuts)[0]
        for rule in (*filter(rules.get, rules), "all classes", "top 1")
    }
    summary = {
        "images": len(ids),
        "roc": whole,
        "empirical_roc": empirical(values.ravel(), present.ravel()),
        "roc_sweep": parts,
        "best": best_curve(whole, parts),
        "best_of_large": best_curve(whole, parts, ENOUGH_VALUES),
        "tuned": tuned
        | {"cuts": None if cuts is None else dict(zip(names, cuts.tolist(), strict=True))},
        "knee": {
            "trusted": float(trusted.mean()),
            "naming_1_to_3": float(np.isin(len(names) - 1 - knees[trusted], (1, 2, 3)).mean())
            if trusted.any()
            else None,
            "no_knee": float((knees < 0).mean()),
        },
        "rules": {
            rule: SetScore(len(names)).add(mask, present).figures() for rule, mask in named.items()
        },
    }
    shown = named.get("tuned", named["knee"])
    record = {
        "summary": summary,
        "classes": names,
        "origin": stream.origin,
        "prevalence": {
            key: array.tolist() for key, array in asdict(Prevalence.fit(values, present)).items()
        },
        "histograms": [
            np.histogram(values[side], _BINS, density=True)[0].tolist()
            for side in (present, ~present)
        ],
        "sorted_scores": np.sort(values[:6], 1).tolist(),
        "shown_rule": "tuned" if "tuned" in named else "knee",
    }

    def sets(masks: Array) -> pa.Array:
        return pa.array(
            [[names[at] for at in np.flatnonzero(mask)] for mask in masks], pa.list_(pa.string())
        )

    table = pa.table(
        {
            "image": ids,
            "labels": sets(present),
            "named": sets(shown),
            "top_score": top,
            "knee": knees,
        }
    )
    identity = {
        "scores": sha256(values.tobytes() + repr(names).encode()).hexdigest()[:32],
        "truth": sha256(present.tobytes()).hexdigest()[:32],
        "guarantee": [min_recall, min_precision, confidence, cut],
    }
    beside = truth_path(truth)
    pictures = example_pictures(
        Path(images) if images else beside and beside.parent, ids[:_EXAMPLES]
    )
    result = Thresholds(identity, record, table, pictures)
    return result if out is None else result.save(out)


def _joined(stream: ScoreStream, truth: Truth) -> tuple[list[str], Array, Array]:
    """The labelled pictures in the order of their names, so that no row order matters."""
    ids, values, present, example = [], [], [], ""
    for images, chunk in stream.chunks:
        rows, masks = truth.join(images)
        ids += [images[row] for row in rows]
        values.append(chunk[rows])
        present.append(masks)
        example = images[0]
    truth.require_all_joined(example)
    scores, masks = np.concatenate(values), np.concatenate(present)
    order = [at for at in np.argsort(ids).tolist() if not np.isnan(scores[at, 0])]
    if len(set(ids)) < len(ids):
        raise ShakenError(f"{stream.name} has two rows for one image. Keep one.")
    if len(order) < len(ids):
        warn(f"{len(ids) - len(order)} labelled images have empty or NaN scores and are left out.")
    for side, mask in (("present", masks[order]), ("absent", ~masks[order])):
        if mask.sum() < 2 or len(order) < 2:
            raise ShakenError(
                f"In {truth.name}, {mask.sum()} classes are {side} in {len(order)} pictures. A cut "
                "needs several positives and negatives: label more pictures."
            )
    return [ids[at] for at in order], scores[order], masks[order]


def _tune(
    values: Array, present: Array, kind: str, goal: tuple[str, float] | None, confidence: float
) -> tuple[Json, Array | None]:
    cuts: Array | None
    if goal is None:
        held_out = held_out_f1(values, present)
        kind = max(held_out, key=lambda each: held_out[each]) if kind == "auto" else kind
        cuts = (shared_cuts if kind == "shared" else class_cuts)(values, present)
        tuned: Json = {"held_out_f1": held_out[kind], "guarantee": None}
    else:
        # Cuts for each class must be fitted on other pictures than those that certify them.
        kind = "shared" if kind == "auto" else kind
        fits = (
            np.random.default_rng(0).permutation(len(values)) < (kind != "shared") * len(values) / 3
        )
        base = (
            class_cuts(values[fits], present[fits]) if fits.any() else np.full(values.shape[1], 0.5)
        )
        cuts = guaranteed_cuts(values[~fits], present[~fits], base, *goal, confidence)
        promise = {
            f"min_{goal[0]}": goal[1],
            "confidence": confidence,
            "pictures": int((~fits).sum()),
        }
        tuned = {"held_out_f1": None, "guarantee": promise | {"certified": cuts is not None}}
    figures = {} if cuts is None else SetScore(len(cuts)).add(values >= cuts, present).figures()
    shared = float(cuts[0]) if cuts is not None and kind == "shared" else None
    return {"kind": kind, "threshold": shared, **figures, **tuned}, cuts
