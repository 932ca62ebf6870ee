"""Label a whole folder at a guaranteed error rate, with the least human work."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

from shaken._annotate.answers import SavedAnswers, class_names_in, without_pictures
from shaken._annotate.folders import ClassFolders
from shaken._annotate.job import PoolJob, Reviewer, as_labels
from shaken._annotate.planner import PoolPlanner
from shaken._annotate.ranks import PoolRanks
from shaken._annotate.result import MODEL, Annotation, require_own_files
from shaken._annotate.state import POOL_TABLES, Pool, PoolIdentity, PoolManifest, PoolState
from shaken._data.classes import Classes, parse_class_names
from shaken._data.images import MISSING, UNLABELLED, Images, Labels
from shaken._data.open import Data, DataOptions, describe_data
from shaken._data.predictions import PredictionTable, holds_predictions, read_predictions
from shaken._data.score_tables import ScoreSource
from shaken._data.selection import ALL_SPLITS
from shaken._data.taxonomy import Taxonomy, TaxonomySource, read_taxonomy
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, listed, require_count, require_share
from shaken._gate.tables import require_no_model_options
from shaken._labels.ledger import LEDGER, open_to_write
from shaken._options import documented
from shaken._review.server import LOOPBACK
from shaken._store.files import Location
from shaken._store.manifest import claim, earlier_work, write_manifest

if TYPE_CHECKING:
    from shaken._models.classifier import Classifier, Model, ModelOptions

Answers = Location | Mapping[str, Any] | Callable[[list[str]], Sequence[Any] | Mapping[str, Any]]
_MOST_CLASSES_OF_A_TASK = 999  # a model with more is a backbone, and its classes are not the pool's


@documented
def annotate(
    data: Data,
    *,
    max_error: float,
    out: Location,
    model: "Model | ScoreSource | None" = None,
    taxonomy: TaxonomySource | None = None,
    labels: Location | None = None,
    answers: Answers | None = None,
    folders: Location | None = None,
    host: str = LOOPBACK,
    port: int | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    strict: bool = False,
    seed: int = 0,
    device: str | None = None,
    dtype: Literal["fp32", "bf16", "auto"] = "auto",
    progress: bool = True,
    **model_options: "Unpack[ModelOptions]",
) -> Annotation:
    """Have people label some images on a local page, and a model that learns from them the rest.

    With 95% confidence, at most `max_error` of the model's labels are wrong. The same call goes on
    from the labels in `out`. `classes` names the pool's classes, and more can be added later.

    Args:
        data: The images. The pool is all of them, unless `split`, `glob` or `limit` narrows it.
            With `answers`, it may be the very table that `model` is.
        max_error: The largest share of the model's labels that may be wrong.
        out: A new or empty folder, or one with this pool's saved work.
        model: Start from this model, and not from pretrained ones that are downloaded. Or from
            its saved predictions, as `calibrate` takes them.
        taxonomy: A table with each class as `label`, and a column for each coarser rank. Where the
            model is unsure it gives a coarser class, and the limit holds for both kinds of label.
        labels: Labels that exist: a table, or "folders". The data's own are not used otherwise.
        answers: Stands in for the reviewer: a table `image,label`, or a function from a list of
            images' names to their labels. None or an empty label skips an image.
        folders: Also copy the images into a folder for each class here.
        host: Any address but this machine's own needs a token, which the printed address holds.
        port: By default 8765, or else a free one.
        dtype: auto takes bf16 where it is fast.
    """
    require_share("--max-error", math.nan if max_error is None else max_error)
    require_count("--port", port, least=0, most=65535)
    folder, run = Path(out), RunOptions(None, device, dtype, None, strict, progress)
    earlier_work(folder, PoolManifest)
    require_own_files(folder)
    if isinstance(model, str | os.PathLike) and Path(model).resolve() == (folder / MODEL).resolve():
        raise ShakenError(
            f"{model} is this pool's own, and gets replaced. Copy it, and name the copy."
        )
    column = label_column if labels is not None else None
    options = DataOptions(labels or "none", split, None, seed, column, glob, keeps_unlabelled=True)
    start, stated = _start_and_classes(model, model_options)
    if isinstance(start, PredictionTable) and _is_the_same(data, model):
        if answers is None or folders is not None:
            raise ShakenError(
                "A table has no pictures to show or to copy. Name their folder as the data, or "
                "give --answers without --folders."
            )
        whole = options.open(without_pictures(start))
    else:
        whole = options.open(data, preferred_split=ALL_SPLITS)
    images = whole.sample(limit, seed)
    copies = None if folders is None else ClassFolders(Path(folders), folder, data, whole)
    reviewer = None if answers is None else _reviewer_for(answers, whole, label_column)
    tree, nodes = _taxonomy_and_nodes(taxonomy, stated)

    with claim(folder, PoolManifest, PoolIdentity()):
        write_manifest(folder, PoolManifest(identity=PoolIdentity()))
        if copies is not None:
            copies.claim()
        with open_to_write(folder / LEDGER, POOL_TABLES) as ledger:
            state = PoolState(Pool(images), ledger, float(max_error))
            _require_within(nodes, list(ledger.names.values()))
            # Looked up first, so that names which differ only in their case stay apart.
            names = nodes.ids or stated
            for name in [name for name in names if ledger.find(name, formerly=True) is None]:
                state.change_class(None, name)
            state.set_ranks(PoolRanks(tree, nodes, ledger))
            given = _saved(start, state, stated) if isinstance(start, PredictionTable) else start
            planner, known = PoolPlanner(state, seed), _peoples_labels(images)
            job = PoolJob(planner, given, describe_data(data), folder, run, stated, known)
            result = job.with_a_page(host, port) if reviewer is None else job.with_answers(reviewer)
        if copies is not None:
            copies.write(result.to_arrow())
    return result


def _is_the_same(data: object, model: object) -> bool:
    if isinstance(data, str | os.PathLike) and isinstance(model, str | os.PathLike):
        return Path(data).resolve() == Path(model).resolve()
    return data is model


def _saved(table: PredictionTable, state: PoolState, stated: list[str]) -> SavedAnswers:
    return SavedAnswers(table, as_labels(class_names_in(table.saved), state, stated), state)


def _taxonomy_and_nodes(
    given: TaxonomySource | None, stated: list[str]
) -> tuple[Taxonomy, Classes]:
    """With a taxonomy, the pool's classes are all of its own, the coarser ones too."""
    if given is None:
        return Taxonomy(), Classes(())
    table = read_taxonomy(given)
    taxonomy = table.of(classes := Classes(tuple(table.classes)))
    _require_within(nodes := taxonomy.nodes(classes), stated)
    return taxonomy, nodes


def _require_within(nodes: Classes, names: list[str]) -> None:
    known = nodes.find(names)
    if len(nodes) and (lacking := [name for name in names if name not in known]):
        raise ShakenError(f"The taxonomy lacks {listed(lacking)}. Give each class a row.")


def _start_and_classes(
    model: "Model | ScoreSource | None", options: "ModelOptions"
) -> "tuple[Classifier | PredictionTable | None, list[str]]":
    given = options.pop("classes", None)
    names = [] if given is None else list(dict.fromkeys(parse_class_names(given)))
    if str(UNLABELLED) in names:
        raise ShakenError(f"The label {UNLABELLED} marks a skipped image. Rename that class.")
    if model is None:
        if options:
            option = next(iter(options)).replace("_", "-")
            raise ShakenError(f"--{option} describes a model of your own. Name it with --model.")
        return None, names
    if holds_predictions(model):
        require_no_model_options(options)
        table = read_predictions(cast(ScoreSource, model))
        return table, names or list(table.saved.columns.ids)
    from shaken._models.classifier import Classifier  # only a model needs torch

    classifier = Classifier(cast("Model", model), **options)
    own = classifier.classes or []
    return classifier, names or (own if len(own) <= _MOST_CLASSES_OF_A_TASK else [])


def _reviewer_for(answers: Answers, images: Images, label_column: str | None) -> Reviewer:
    if isinstance(answers, str | os.PathLike):
        options = DataOptions(
            answers, keeps_unlabelled=True, label_column=label_column, only_looks_up=True
        )
        unlabelled = replace(images, labels=None)
        answers = _peoples_labels(options.open(unlabelled))
    source = answers

    def review(names: list[str]) -> list[str]:
        given = source(list(names)) if callable(source) else source
        labels = [given.get(name) for name in names] if isinstance(given, Mapping) else list(given)
        if len(labels) != len(names):
            raise ShakenError(
                f"The function `answers` gave {len(labels)} labels for {len(names)} images. Return "
                "one for each, and None for a skipped image."
            )
        texts = ["" if label is None else str(label) for label in labels]
        return Labels.of(["" if text in MISSING else text for text in texts]).each()

    return review


def _peoples_labels(images: Images) -> dict[str, str]:
    """By image. Those that another pool's model gave are left out."""
    labels = zip(images.ids, images.labels.each(), strict=True) if images.labels else ()
    return {name: "" if name in images.by_model else label for name, label in labels}
