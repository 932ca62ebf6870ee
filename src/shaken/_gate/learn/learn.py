"""Make a better gate from the reviews of a gate's decisions."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np
from msgspec import structs

from shaken._data.classes import Classes
from shaken._data.open import Data
from shaken._data.reviews import Reviewed
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, require_count
from shaken._gate.figures import figures_of, mean_of
from shaken._gate.fitting.search import Search
from shaken._gate.gate import Gate, LiveGate, live_gate
from shaken._gate.learn.learning_set import SCORE, LearningSet, Refitted, learning_set
from shaken._gate.learn.memory import PictureFinder, recall, remember
from shaken._gate.learn.new_pictures import new_pictures, require_usable
from shaken._gate.monitor.batches import BatchSource
from shaken._gate.monitor.reading import ReviewedDecisions, read_reviewed
from shaken._gate.policy.scores import MaxSoftmax
from shaken._gate.records import DRIFT, ERRORS, Learnt
from shaken._gate.report import publish, write_gate
from shaken._gate.sample import GateRequest
from shaken._gate.stored import StoredGate, read_gate
from shaken._gate.tables import TableRunner, table_gate
from shaken._labels.groups import Grouping
from shaken._labels.overlap import TrainingImages
from shaken._options import documented
from shaken._store.contents import pictures_beside
from shaken._store.files import Location, locked, writing
from shaken._store.model import StoredPath
from shaken._store.tables import NONE
from shaken.stats.sequential import share_of_test

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._models.classifier import Model, ModelOptions

MODEL = "model"

_FEWEST_CERTIFYING = 20
_LEAST_GAIN = 0.005


@documented
def learn(
    gate: Gate | Location,
    *decisions: BatchSource | Sequence[BatchSource],
    out: Location,
    labels: Reviewed | Sequence[Reviewed] | None = None,
    label_column: str | None = None,
    data: Data | None = None,
    model: "Model | None" = None,
    noise: "Noises | None" = None,
    foreign: Data | None = None,
    group: str | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = True,
    **model_options: "Unpack[ModelOptions]",
) -> Gate:
    """A new gate with the same promise. Reviews train it, and random ones certify it.

    Neither the old gate nor its model is changed.

    Args:
        gate: A gate, or the folder of one.
        decisions: Its batches or a service's log, as for `monitor`.
        out: A new folder. It gets the gate and any model that was trained. The labelled pictures
            go beside it, into OUT.pictures.
        labels: What the reviewers said, as for `monitor`.
        data: Where the pictures lie, if they have moved or were no files: any data, or a list of
            paths. That goes for the calibration's pictures too. For a gate on saved predictions,
            their tables.
        model: The gate's model, if it came from your own code or has moved.
        noise: The gate's noise, if it is one of your own.
        foreign: As for `calibrate`. A gate that had such images needs them again.
        group: What makes images related, as for `calibrate`. By default it is as for the gate.
    """
    require_count("--seed", seed, least=0)
    run, old = RunOptions(device=device, progress=progress), live_gate(gate)
    stored = old.stored
    if stored.identity.foreign is not None and foreign is None:
        raise ShakenError("The gate was shown images to refuse. Pass them again, with --foreign.")
    with _new_folder(Path(out)) as folder:
        reviewed = read_reviewed(stored, decisions, labels, label_column, to_learn=True)
        require_usable(reviewed, stored.names)
        tables = list(labels) if isinstance(labels, list | tuple) else [labels]
        grouping = Grouping.of(group, tables, stored.facts.group)
        if stored.per_group and group is not None:
            raise ShakenError("The decisions name their groups already. Leave out --group.")
        if stored.reads_tables:
            sources = [each for batch in reviewed.batches for each in batch.data]
            grouping = replace(grouping, tables=[*tables, *sources], has_pictures=False)
        old = old.with_model(model, noise, model_options, run, to_train=True)
        version = 1 if stored.facts.learnt is None else stored.facts.learnt.version + 1
        random = np.random.default_rng([seed, version])
        data_set = _learning_set(old, reviewed, data, grouping, version, random, progress)

        # They are counted afresh once no image of the sample has tested an earlier version.
        is_reused = np.any(data_set.table.in_sample & ~data_set.is_new)
        tests = stored.facts.learnt.tests + 1 if stored.facts.learnt and is_reused else 1
        promise = replace(stored.promise, share=share_of_test(tests))
        run = replace(run, dtype=stored.identity.precision)
        # By their names, since a new class moves the numbers of the coarser ones.
        misses = {stored.names[node]: rate for node, rate in promise.max_miss.items()}
        search, taxonomy = _search_like(stored), stored.record.model.taxonomy
        request = GateRequest(
            replace(promise, max_miss={}),
            misses,
            search,
            foreign,
            stored.identity.seed,
            run,
            taxonomy,
        )
        if stored.reads_tables:
            new, refitted = _on_tables(stored, data_set, grouping, request), Refitted(SCORE, [])
        else:
            from shaken._gate.learn.refit import refitted_gate  # only a model needs torch

            new, refitted = refitted_gate(old, data_set, grouping, request, folder / MODEL, random)
        learnt = _learnt(old, new.stored, data_set, refitted, version, tests)
        beside = pictures_beside(Path(out).absolute())
        examples = beside / f"examples-{new.stored.record.key[:12]}"
        remember(examples, data_set.to_remember(random))
        successor = _as_successor(new.stored, stored, learnt, folder, examples)
        write_gate(folder, successor, figures_of(successor), beside)
    stored = read_gate(Path(out))
    return Gate(LiveGate.of(stored, new.runner.for_gate(stored), old.on_drift))


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """A folder beside `out`, which takes its place once all is written."""
    out = out.absolute()
    scratch = out.with_name(f".{out.name}.learning")
    with locked(out, out.with_name(f".{out.name}.lock")):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise ShakenError(f"{out.name} already holds something. Name a new or empty folder.")
        shutil.rmtree(scratch, ignore_errors=True)  # of a run that was killed
        try:
            with writing(out):
                scratch.mkdir()
            yield scratch
            with writing(out):
                if out.exists():
                    out.rmdir()
                scratch.rename(out)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _learning_set(
    old: LiveGate,
    reviewed: ReviewedDecisions,
    data: object,
    grouping: Grouping,
    version: int,
    random: np.random.Generator,
    progress: bool,
) -> LearningSet:
    if isinstance(runner := old.runner, TableRunner):
        finder, trained = PictureFinder(data, runner), TrainingImages()
    else:
        assert runner.loaded is not None
        finder, trained = PictureFinder(data), runner.loaded.trained_on
    remembered = recall(old, finder)
    before, given = remembered.table, reviewed.table[reviewed.table.label != ""]
    new = new_pictures(reviewed, before.picture, finder, version, random)
    latest = dict(zip(given.picture, given.label, strict=True))
    labels = np.array(list(map(latest.get, before.picture, before.label)), object)
    if not len(new.batches) and np.array_equal(labels, before.label):
        raise ShakenError("The reviews hold nothing that this gate doesn't know. Give newer ones.")
    corrected = replace(remembered, table=replace(before, label=labels))
    data_set = learning_set(old.stored, trained, corrected, new, grouping, random, progress)
    if (
        count := np.sum(data_set.table.in_sample & (data_set.table.label != ""))
    ) < _FEWEST_CERTIFYING:
        since = "" if data_set.restarted is None else " since the images changed"
        raise ShakenError(
            f"Only {count} random images were reviewed{since}, which can't certify a gate. Run "
            "triage with --report or a higher --spot-check, have its queue reviewed, and give "
            "those decisions too. In a service's log, work through the queue first."
        )
    return data_set


def _on_tables(
    old: StoredGate, data_set: LearningSet, grouping: Grouping, request: GateRequest
) -> LiveGate:
    """There is no model to train, so the reviews that don't certify can only fit the score."""
    model = old.record.model
    assert model.units is not None
    columns = Classes(()) if model.takes_confidences else Classes(model.classes, model.aliases)
    fitting = data_set.trains & data_set.is_unseen & (old.identity.score != MaxSoftmax.name)
    sample = data_set.sample(
        fitting, grouping, columns.ids or data_set.table.label.tolist(), request
    )
    gate = table_gate(sample, columns, model.units, request, old.identity.weights)
    gate = gate.with_facts(model=old.facts.model)
    publish(gate, None)
    return LiveGate.of(gate)


def _learnt(
    old: LiveGate,
    new: StoredGate,
    data_set: LearningSet,
    refitted: Refitted,
    version: int,
    tests: int,
) -> Learnt:
    """With what the old gate does on the new one's certifying images."""
    tested = new.rows("certifying", "member")
    row_of = {name: row for row, name in enumerate(data_set.images.ids)}
    rows = np.array([row_of[name] for name in tested["image"].to_pylist()])
    order = np.argsort(rows)
    predictions, _ = old.runner.predict(images := data_set.images.take(rows[order]))
    tested = tested.take(order)
    counted = np.asarray(tested["part"]) == "certifying"
    groups = np.asarray(tested["group"]) if new.per_group else None
    given, _, accepted = old.stored.answered(old.stored.pooled(predictions, groups)[counted])
    answers, tested = np.array([*old.runner.classes(images), ""]), tested.filter(counted)
    labels = np.asarray(tested["label"].fill_null(NONE))
    wrong = ~old.stored.are_right(answers[given.clip(-1)], labels)
    gains = np.asarray(tested["accepted"]).astype(float) - accepted
    if new.taxonomy:  # a class in the place of a coarser one is a gain too
        finer, _, is_given = new.rule(*new.labelled(tested).seen)
        gains += is_given & ~new.taxonomy.is_coarse(finer)
        gains -= accepted & ~old.stored.taxonomy.is_coarse(given)
    is_clear = gains.mean() > max(_LEAST_GAIN, 2 * gains.std() / np.sqrt(len(gains)))
    has_lapsed = data_set.restarted in (DRIFT, ERRORS) or old.stored.threshold is None
    is_better = new.threshold is not None and (is_clear or bool(refitted.added_classes))
    return Learnt(
        version=version,
        tests=tests,
        refitted=refitted.what,
        new_labels=int(np.sum(data_set.is_new & (data_set.table.label != ""))),
        trained_on=int(data_set.trains.sum()),
        certified_on=len(tested),
        restarted=data_set.restarted,
        added_classes=refitted.added_classes,
        old_coverage=float(accepted.mean()),
        old_error=mean_of(wrong[accepted]),
        old_accuracy=float(1 - wrong.mean()),
        keep_old=not (is_better or has_lapsed),
    )


def _as_successor(
    new: StoredGate, old: StoredGate, learnt: Learnt, folder: Path, examples: Path
) -> StoredGate:
    weights = StoredPath(str(folder / MODEL)) if (folder / MODEL).exists() else None
    return new.with_facts(learnt=learnt, data="the random sample").with_record(
        model=structs.replace(new.record.model, weights=weights),
        data=StoredPath(str(examples)),
        ancestors=[*old.record.ancestors, old.id],
    )


def _search_like(old: StoredGate) -> Search:
    """A learnt gate's answers are no longer the given model's, so it gives the best it can."""
    asked = old.identity
    return Search(
        asked.score,
        asked.passes,
        "best",
        asked.sets,
        draws=asked.draws,
        mirror=asked.mirror,
        per_group=asked.per_group,
    )
