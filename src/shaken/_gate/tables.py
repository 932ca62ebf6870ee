"""A table of saved predictions as a gate's evidence, in place of a model's passes. No torch."""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import bdtrc, logit

from shaken._arrays import Array, log_softmax
from shaken._data.classes import Classes, Names, match_sample, require_joinable
from shaken._data.images import Images, Labels, Picture, name_unreadable, natural_order
from shaken._data.open import DataOptions, describe_data
from shaken._data.predictions import SavedPredictions, Units, pictures_of, read_predictions
from shaken._data.sketches import read_sketches, thumbnail
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, listed
from shaken._gate.figures import CONFIDENCE, OTHERS, certified
from shaken._gate.fitting.fit import plain_selection, select
from shaken._gate.per_group import group_names, with_one_label_a_group
from shaken._gate.policy.evidence import (
    ANSWER_FIELDS,
    CLEAN_FIELDS,
    CleanPass,
    Evidence,
    LabelledEvidence,
    unobserved,
)
from shaken._gate.policy.policy import Predictions
from shaken._gate.policy.scores import MaxSoftmax
from shaken._gate.recording import example_rows, identity_of, recorded
from shaken._gate.records import GateManifest, GateModel
from shaken._gate.report import publish, shown_rows
from shaken._gate.sample import (
    GateRequest,
    LabelledImages,
    Sample,
    asked_about,
    require_independent_labels,
    untrained_sample,
)
from shaken._gate.stored import StoredGate
from shaken._labels.groups import Grouping
from shaken._labels.overlap import TrainingImages, label_table
from shaken._labels.table import LabelTable, require_peoples_labels
from shaken._report.queue import EXAMPLE_SIDE
from shaken._store.files import Location
from shaken._store.identity import Preprocessing, RunIdentity, same_weights
from shaken._store.manifest import claim
from shaken._store.run_records import FastPath
from shaken._store.tables import NONE

_NO_PREPROCESSING = Preprocessing(None, "", None, "", None, None, None, False, False)
_SUREST = 40  # log-odds, past those of any float below 1
_NEARLY_ALL = 0.99
_ROWS_THAT_TELL, _BY_CHANCE = 20, 1e-6


def confidences(values: Array, units: Units) -> Array:
    """Each row's, as a plain threshold is stated: its own, or else the softmax's top share."""
    if values.shape[1] > 1 and units == "logits":
        return np.asarray(np.exp(log_softmax(values.clip(-1e30, 1e30)).max(1)))
    return np.asarray(values.max(1))


def evidence_of(
    saved: SavedPredictions, classes: Classes, units: Units, shortlist: int
) -> Evidence:
    """Of rows that all have an answer. `classes` must hold each of those."""
    values, count, whole = saved.values, len(saved.names), 100 if units == "per cent" else 1
    log_odds = confidences(values, units)
    if units != "logits" or values.shape[1] > 1:
        log_odds = logit((log_odds / whole).clip(0, 1)).clip(-_SUREST, _SUREST)
    if saved.answers:
        clean, outputs = np.zeros(count, CLEAN_FIELDS), classes.find(set(saved.answers))
        clean["vote"] = [outputs[name] for name in saved.answers]
        evidence = Evidence(saved.hashes(), clean, unobserved(count, 0, ANSWER_FIELDS))
    else:
        logits = values if units == "logits" else np.log((values / whole).clip(1e-30))
        clean_pass = CleanPass(saved.hashes(), logits.clip(-1e30, 1e30), None, ())
        evidence = Evidence.begun(clean_pass, False, 0, shortlist)
    # From the row's own top score, since rounded ones don't add up, and a softmax would move it.
    evidence.clean["log_odds"] = log_odds.clip(-1e6, 1e6)
    return evidence


def with_names(classes: Classes, names: Iterable[str]) -> Classes:
    """With those added that it lacks. A table of confidences can't list all of its model's."""
    distinct = sorted(set(names) - {""}, key=natural_order)
    known, added = classes.find(distinct), dict[str, str]()
    for name in (name for name in distinct if name not in known):
        added.setdefault(name.casefold(), name)
    return Classes((*classes.ids, *added.values())) if added else classes


@dataclass(eq=False)
class TableRunner:
    """It decides on the rows of a table as a `ModelRunner` does on images."""

    gate: StoredGate
    fast_paths: list[FastPath] = field(default_factory=list)

    def open(self, given: Any, label_column: str | None = None, group: object = None) -> Images:
        model = self.gate.record.model
        is_an_array = not hasattr(given, "__arrow_c_stream__") and not _is_text_or_parquet(given)
        table = read_predictions(
            given,
            model.classes if is_an_array else None,
            label_column,
            self.gate.facts.group if group is None else group,
        )
        saved = table.saved
        known = self.gate.identity.weights
        if known and table.weights and not same_weights(known, table.weights):
            raise ShakenError(
                "These predictions come from another model than the gate's did. Calibrate a gate "
                "for that one."
            )
        if bool(saved.answers) != model.takes_confidences:
            form = (
                "an answer and its confidence" if model.takes_confidences else "each class's score"
            )
            raise ShakenError(f"The gate was calibrated on {form}. Give a table like that one.")
        # Low scores in per cent, or small logits, may pass for something else in a row or two.
        could_be = {"shares": {"per cent", "logits"} if len(saved.names) < 10 else set[str]()}
        if model.units not in {saved.units, *could_be.get(saved.units, ["logits"])}:
            raise ShakenError(
                f"The gate was calibrated on scores in {model.units}, and these seem to be in "
                f"{saved.units}. Give them as in calibration."
            )
        if saved.answers:
            self._require_known_answers(saved.answers)
            return table.images
        order = Classes(model.classes, model.aliases).require(saved.columns.ids, "the predictions")
        if lacking := set(range(len(model.classes))) - set(order):
            names = listed(model.classes[at] for at in sorted(lacking))
            raise ShakenError(f"The predictions have no column for {names}. Give every class one.")
        saved = replace(saved, values=np.ascontiguousarray(saved.values[:, np.argsort(order)]))
        return replace(table.images, pictures=saved)

    def _require_known_answers(self, answers: Sequence[str]) -> None:
        """New ones are about as common as those that the calibration saw only once."""
        known = self.gate.record.model.nodes.find(set(answers))
        new = [name for name in answers if name and name not in known]
        if len(new) <= len(answers) / 10:
            return
        counts = np.unique(self.gate.table["prediction"].drop_null(), return_counts=True)[1]
        expected = (np.sum(counts == 1) + 1) / counts.sum()
        if bdtrc(len(new) - 1, len(answers), min(2 * expected, 1)) < _BY_CHANCE:
            raise ShakenError(
                f"{len(new):,} of these answers, such as {listed(dict.fromkeys(new), 3)}, are new "
                f"to the gate, which knows {listed(self.gate.classes, 3)}. Name the classes as in "
                "calibration, or calibrate again."
            )

    def classes(self, images: Images) -> tuple[str, ...]:
        """The gate's own, and any further ones that these rows answer with."""
        return with_names(self.gate.record.model.nodes, self._saved(images).answers).ids

    def _saved(self, images: Images) -> SavedPredictions:
        model = self.gate.record.model
        return SavedPredictions.of(
            images, Classes(() if model.takes_confidences else model.classes)
        )

    def predict(self, images: Images) -> tuple[Predictions, dict[str, str]]:
        policy, units = self.gate.policy, self.gate.record.model.units
        assert units is not None
        classes, predictions = Classes(self.classes(images)), policy.unread(len(images))
        lacks_an_answer = np.isnan(self._saved(images).values[:, 0])
        answered = np.flatnonzero(~lacks_an_answer)
        for rows in np.array_split(answered, len(answered) * len(classes) // 10**7 + 1):
            saved = self._saved(images.take(rows))
            evidence = evidence_of(saved, classes, units, policy.shortlist)
            predictions[rows] = self._as_stated(policy(evidence), confidences(saved.values, units))
        unread = dict.fromkeys(np.flatnonzero(lacks_an_answer).tolist(), "it has no answer")
        return predictions, name_unreadable(images, unread)

    def _as_stated(self, found: Predictions, stated: Array) -> Predictions:
        """So that no rounding sets the gate apart from the user's own comparison."""
        gate, facts = self.gate, self.gate.facts
        plain = facts.thresholds if facts.threshold is None else {OTHERS: facts.threshold}
        if not plain:
            return found
        least, passes = np.full(len(found), gate.rule.least_for(-1)), stated >= plain[OTHERS]
        for answer in (at for at, name in enumerate(gate.names) if name in plain):
            own = found.answers == answer
            least[own] = gate.rule.least_for(answer)
            passes[own] = stated[own] >= plain[gate.names[answer]]
        below = np.minimum(found.log_odds, np.nextafter(least, -np.inf))
        return replace(found, log_odds=np.where(passes, found.log_odds.clip(least), below))

    def predict_for_review(
        self, images: Images, run: RunOptions, blocks: Path | None
    ) -> tuple[Predictions, dict[str, str]]:
        return self.predict(images)

    def picture_ids(self, images: Images, predictions: Predictions) -> Array:
        """As `picture_id` gives them, from the hashes that are at hand."""
        digits = predictions.hashes.astype(">i8").tobytes().hex()
        ids = np.array([f"p{digits[at : at + 16]}" for at in range(0, len(digits), 16)])
        return np.where(predictions.passes > 0, ids, "")

    def hashes(self, images: Images) -> Iterable[tuple[int, int]]:
        return enumerate(self._saved(images).hashes().tolist())

    def thumbnails(self, images: Images, names: Iterable[str]) -> dict[str, bytes]:
        return {}

    def standardised(self, picture: Picture) -> Picture:
        return picture

    def moved(self, run: RunOptions) -> "TableRunner":
        return self

    def for_gate(self, gate: StoredGate) -> "TableRunner":
        return TableRunner(gate)


def _is_text_or_parquet(given: object) -> bool:
    return isinstance(given, str | os.PathLike) and Path(given).suffix.lower() != ".npy"


def calibrate_table(
    predictions: Any,
    classes: Names | None,
    truth: object,
    options: DataOptions,
    group: object,
    request: GateRequest,
    out: Location | None,
) -> tuple[StoredGate, Images]:
    """The gate, and the rows that it was calibrated on."""
    if request.search.per_group and group is None:
        raise ShakenError("--per-group needs to know the groups. Name their column with --group.")
    truth = options.labels if truth is None else truth
    own_column = options.label_column if truth is None else None
    table = read_predictions(predictions, classes, own_column, group)
    _require_confidence_of_answers(table.saved)
    rows, pictures, places = _with_truth(table.images, truth, options)
    if rows.labels is None:
        raise ShakenError(
            "Calibration needs the true classes. Add a column 'label', or name a table "
            "image,label or class folders after the predictions."
        )
    require_peoples_labels(rows)
    tables = [truth, None if pictures is None else pictures.pictures]
    grouping = replace(Grouping.of(group, tables), by_row=table.saved.groups or None)
    if request.search.per_group:
        rows = with_one_label_a_group(rows, group_names(rows, grouping))
    asked, unlabelled = asked_about(rows, options)
    rows, places = rows.take(asked), places[asked]
    groups = hashes = SavedPredictions.of(rows, table.saved.columns).hashes()
    if grouping.is_named:
        groups = grouping.named(rows.ids, rows.rows, np.zeros(len(rows), np.int64))
    elif pictures is not None:
        groups, shown = hashes.copy(), pictures.take(places[places >= 0])
        sketches = read_sketches(shown, request.run.progress)
        groups[places >= 0] = label_table(shown, sketches, grouping, TrainingImages()).group
    labels = LabelTable.of(rows.ids, label=rows.each_label(), group=groups)
    labels = labels.after_training_on(
        np.array(list(map(set(table.trained).__contains__, rows.ids)))
    )
    sample = untrained_sample(predictions, rows, labels, hashes, grouping, unlabelled)
    gate = table_gate(sample, table.saved.columns, table.saved.units, request, table.weights)
    gate = gate.with_facts(
        model=describe_data(predictions), bursts_were_sought=pictures is not None
    )
    if pictures is not None:
        gate = _with_pictures(gate, dict(zip(rows.ids, places.tolist(), strict=True)), pictures)
    if out is None:
        publish(gate, None)
    else:
        with claim(Path(out), GateManifest, gate.identity):
            publish(gate, Path(out))
    return gate, sample.images


def _require_confidence_of_answers(saved: SavedPredictions) -> None:
    """A model of two classes often gives the probability of one, whatever it answers."""
    if len(names := sorted(set(saved.answers) - {""})) != 2:
        return
    answers = np.array(saved.answers)
    half = {"shares": 0.5, "per cent": 50, "logits": 0}[saved.units]
    for positive, negative in (names, names[::-1]):
        high, low = (saved.values[answers == name, 0] for name in (positive, negative))
        if (
            len(low) >= _ROWS_THAT_TELL
            and np.nanmax(low) <= np.nanmin(high)
            and np.nanmedian(low) < half
        ):
            raise ShakenError(
                f"The confidence seems to be the score of {positive!r}, also where the answer is "
                f"{negative!r}. Give the confidence of each row's own answer, or a column for each "
                "class."
            )


def _require_only_classes(saved: SavedPredictions, targets: Array) -> None:
    """Among logits, another number such as a time shows by being high in every row."""
    medians, columns = np.median(saved.values, 0), np.arange(saved.values.shape[1])
    is_a_label = np.isin(columns, targets)
    if is_a_label.any() and len(targets) >= _ROWS_THAT_TELL:
        own = saved.values[:, is_a_label]
        if len(odd := columns[~is_a_label & (medians > np.median(own, 0).max() + own.std())]):
            raise ShakenError(
                f"The columns {listed(saved.columns.ids[at] for at in odd)} are high in most rows "
                "and are no image's label, so they seem to be no classes. Drop them."
            )


def _with_truth(
    rows: Images, truth: Any, options: DataOptions
) -> tuple[Images, Images | None, Array]:
    """The rows with their labels; and if the truth is a folder, its pictures and each row's."""
    nowhere, whole = np.full(len(rows), -1), replace(options, limit=None)
    if truth is None:
        return rows, None, nowhere
    if isinstance(truth, str | os.PathLike):
        if Path(truth).is_file() and Path(truth).suffix.lower() != ".zip":
            return replace(whole, labels=truth).open(replace(rows, labels=None)), None, nowhere
        pictures = replace(whole, labels=options.labels if truth != options.labels else None).open(
            truth
        )
        places = pictures_of(rows, pictures)
        found = np.flatnonzero(places >= 0)
        labels = pictures.labels and pictures.labels.take(places[found]).spread(found, len(rows))
        by_model = {
            rows.ids[row]
            for row in found.tolist()
            if pictures.ids[places[row]] in pictures.by_model
        }
        return replace(rows, labels=labels, by_model=by_model), pictures, places
    if hasattr(truth, "__arrow_c_stream__") and hasattr(truth, "columns"):
        columns = pa.table(truth).to_pydict()
        if not {"image", options.label_column or "label"} <= columns.keys():
            raise ShakenError("A table of labels needs the columns 'image' and 'label'.")
        truth = dict(zip(columns["image"], columns[options.label_column or "label"], strict=True))
    if isinstance(truth, Mapping):
        by_name = {str(name): label for name, label in truth.items()}
        found = np.flatnonzero([name in by_name for name in rows.ids])
        if not len(found):
            raise ShakenError(f"The labels name none of the rows, such as {rows.ids[0]!r}.")
        labels = Labels.of([by_name[rows.ids[row]] for row in found.tolist()]).spread(
            found, len(rows)
        )
        return replace(rows, labels=labels), None, nowhere
    labelled = Images.numbered(rows.pictures, len(rows), Labels.of(truth))
    return replace(labelled, ids=rows.ids), None, nowhere


def table_gate(
    sample: Sample, columns: Classes, units: Units, request: GateRequest, weights: str
) -> StoredGate:
    """Fit a score of one pass if all classes' scores allow it, and certify a threshold."""
    search, saved = request.search, SavedPredictions.of(sample.images, columns)
    _require_no_model(request, has_all_scores=bool(len(columns)))
    is_plain = not len(columns) or search.score == MaxSoftmax.name
    search = replace(search, answer="model" if is_plain else search.answer)
    search = replace(search, passes=1, score=MaxSoftmax.name if is_plain else search.score)
    has_answer = ~np.isnan(saved.values[:, 0])
    unread = dict.fromkeys(np.flatnonzero(~has_answer).tolist(), "it has no answer")
    images = sample.images.take(np.flatnonzero(has_answer))
    saved, table = SavedPredictions.of(images, columns), sample.table[has_answer]
    labels = request.fine_labelled(images).labels
    assert labels is not None
    classes = columns if len(columns) else _classes_of(saved.answers, labels)
    # Columns 0, 1, 2 may stand for any labels that are numbered.
    is_named = classes != Classes.numbered(len(classes)) or not len(columns)
    targets, classes, unknown = match_sample(labels, classes if is_named else None, len(classes))
    if len(columns) and units == "logits":
        _require_only_classes(saved, targets)
    evidence = evidence_of(saved, classes, units, search.shortlist)
    _require_true_labels(sample, evidence, targets, table, columns, units)
    labelled = LabelledImages(
        model="saved predictions",
        images=images,
        sample=sample,
        targets=targets,
        answers=evidence.answers,
        classes=len(classes),
        hashes=evidence.hashes,
        group_numbers=table.group,
        table=table,
        unreadable=name_unreadable(sample.images, unread),
        unknown_classes=unknown,
    )
    model = GateModel(
        None,
        classes.ids,
        classes.aliases,
        True,
        (),
        False,
        taxonomy=request.taxonomy,
        units=units,
        takes_confidences=not len(columns),
    )
    labelled, parts = labelled.with_coarse_labels(model.nodes).divided(
        search, request.seed, gradually=True
    )
    everything = LabelledEvidence(evidence, labelled.labels, len(classes), related=table.group)
    observed = everything[parts.observed]
    selection = plain_selection(observed) if is_plain else select(observed, parts, search, False)

    promise = request.promise.with_misses(request.misses, model.nodes)
    if search.sets is not None:
        require_joinable(classes.ids)
    run = RunIdentity(
        weights=weights,
        preprocessing=_NO_PREPROCESSING,
        outputs=units,
        data=images.fingerprint(sample.groups),
        classes=classes.fingerprint(),
        seed=int(request.seed),
        pixels=hashlib.sha256(evidence.hashes.tobytes()).hexdigest()[:32],
    )
    identity, certifying = identity_of(run, promise, search, model), everything[parts.certifying]
    gate = recorded(labelled, parts, selection, certifying, identity, promise, model, [])
    gate = gate.with_facts(bursts_were_sought=False)
    if (
        selection.chosen.name == MaxSoftmax.name
        and not search.per_group
        and not (model.tree and len(columns))
    ):
        with_confidences = gate.table.append_column(CONFIDENCE, [confidences(saved.values, units)])
        gate = replace(gate, table=with_confidences)
    return certified(gate, promise)


def require_no_model_options(options: Mapping[str, object]) -> None:
    for name in (name for name, value in options.items() if value is not None):
        flag = "--" + name.replace("_", "-")
        raise ShakenError(f"{flag} needs the model itself, and not a table. Leave it out.")


def _require_no_model(request: GateRequest, has_all_scores: bool) -> None:
    search = request.search
    given = {
        "--foreign": request.foreign is not None,
        "--passes": (search.passes or 1) > 1,
        "--noise": any(each is not None for each in (search.noise, search.sigma, search.layers)),
        "--dtype": request.run.dtype != "fp32",
        "--score": search.forced is not None and search.forced.shakes,
    }
    if needless := [option for option, is_given in given.items() if is_given]:
        raise ShakenError(f"{needless[0]} needs the model itself, and not a table. Leave it out.")
    given = {
        "--sets": search.sets is not None,
        "--score": search.score not in (None, MaxSoftmax.name),
        "--fit-share": search.fit_share is not None,
    }
    if not has_all_scores and (needless := [option for option in given if given[option]]):
        raise ShakenError(f"{needless[0]} needs a column for each class's score. Leave it out.")


def _classes_of(answers: Iterable[str], labels: Labels) -> Classes:
    answered = with_names(Classes(()), answers)
    names = [name for name in labels.names if name.casefold() != NONE]
    known = answered.find(names)
    if np.mean([name in known for name in labels.each() if name]) < 0.1:
        raise ShakenError(
            f"The labels, such as {listed(names, 3)}, are not among the answers, such as "
            f"{listed(answered.ids, 3)}. Name the classes alike in both."
        )
    return with_names(answered, names)


def _require_true_labels(
    sample: Sample,
    evidence: Evidence,
    targets: Array,
    table: LabelTable,
    columns: Classes,
    units: Units,
) -> None:
    clean, of_others = evidence.clean.copy(), np.zeros(0)
    # The runner-up is unknown, so a low confidence is taken for a near tie only in a plain case.
    if not len(columns) and np.mean(targets == evidence.answers) >= _NEARLY_ALL:
        clean["margin"] = clean["log_odds"].clip(0) * (units != "logits")
    if sample.unlabelled is not None:
        others = SavedPredictions.of(sample.unlabelled, columns)
        others = SavedPredictions.of(
            sample.unlabelled.take(np.flatnonzero(~np.isnan(others.values[:, 0]))), columns
        )
        classes = with_names(columns, others.answers)
        of_others = evidence_of(others, classes, units, 0).clean["log_odds"]
    require_independent_labels(targets, replace(evidence, clean=clean), table, of_others)


def _with_pictures(gate: StoredGate, places: Mapping[str, int], pictures: Images) -> StoredGate:
    names, kept = gate.table["image"].to_pylist(), dict[str, bytes]()
    for rows, side in ((example_rows(gate), EXAMPLE_SIDE), (np.concatenate(shown_rows(gate)), 224)):
        for name in (names[row] for row in rows if places.get(names[row], -1) >= 0):
            for picture in pictures.readable([places[name]]):
                kept[name] = thumbnail(picture, side)
    return replace(gate, pictures=kept)
