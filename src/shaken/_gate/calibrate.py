"""Fit a score on some labelled images, and certify a threshold on the others."""

from dataclasses import replace
from typing import TYPE_CHECKING, Unpack, cast

from shaken._data.open import Data, DataOptions
from shaken._data.predictions import holds_predictions
from shaken._data.score_tables import ScoreSource
from shaken._data.taxonomy import TaxonomySource, read_taxonomy
from shaken._engine.options import RunOptions
from shaken._errors import Numbers, ShakenError
from shaken._gate.certificate import Misses, Promise, parse_misses
from shaken._gate.fitting.search import Search
from shaken._gate.gate import Gate, LiveGate
from shaken._gate.per_group import require_whole_groups
from shaken._gate.sample import GateRequest
from shaken._gate.tables import calibrate_table, require_no_model_options
from shaken._labels.groups import Group
from shaken._options import Answer, Dtype, documented
from shaken._store.files import Location

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._models.classifier import Model, ModelOptions


@documented
def calibrate(
    model: "Model | ScoreSource",
    data: Data | None = None,
    *,
    max_error: float | None = None,
    out: Location | None = None,
    max_miss: Misses | None = None,
    confidence: float = 0.95,
    taxonomy: TaxonomySource | None = None,
    per_group: bool = False,
    answer: Answer = "model",
    sets: float | None = None,
    foreign: Data | None = None,
    score: str | None = None,
    passes: float | None = None,
    mirror: bool = True,
    group: Group | None = None,
    fit_share: float | None = None,
    noise: "Noises | None" = None,
    sigma: Numbers | None = None,
    draws: int = 10,
    layers: str | None = None,
    labels: Location | None = None,
    label_column: str | None = None,
    split: str | None = None,
    glob: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: Dtype = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: "Unpack[ModelOptions]",
) -> Gate:
    """A gate whose accepted answers, with this `confidence`, are wrong at most `max_error` often.

    Where the data can't support that, the gate is not `certified` and reviews everything.

    Args:
        model: Anything that `Classifier` takes, or its saved predictions: a table with each
            class's score, or with the columns image, prediction and confidence.
        data: Labelled images that the model was not trained on. With saved predictions, their
            true classes unless a column `label` has them: a table, a mapping, or class folders.
        max_error: The largest share of wrong answers among the accepted ones, such as 0.02.
        out: A folder for the gate and its report. An interrupted run resumes there.
        max_miss: For a true class, the largest share of its images that may be accepted as
            another class: {"defect": 0.05} or "defect=0.05". It may name a coarser class of the
            taxonomy, and may stand without `max_error`.
        taxonomy: A table with a row for each class: `label`, then a column for each coarser rank.
            Where the class is unsure, the gate answers with the most specific rank that is safe.
        per_group: Pool the pictures of each named `group`, and give them one decision.
        answer: "model" keeps the model's own class. "best" lets the views and the image's
            neighbours change it, which accepts more.
        sets: Also give each image candidate classes, which hold its true one this often.
        foreign: Images that must be refused. Half of them fit the out-of-distribution detector,
            and the others bound the share that gets through.
        score: Use this score, such as "max-softmax", "entropy" or "fusion:views:0.2".
        passes: The most passes an image may cost on average. By default 3, but a forced
            "entropy", "probability" or "margin" gets all its draws.
        mirror: If false, no view is mirrored, as suits signs and text.
        group: What makes images related: "folder", "regex:PATTERN", a column of the label table,
            a table with a `group` column, or one value an image. With "auto" copies and bursts
            are found, and "none" turns that off. By default it is as for `train`, or else "auto".
        fit_share: The share of images that fit the score. By default nearly all of the first
            1,200 certify, and then the share grows to 0.4, or up to 4,000 images.
        noise: Search these noises, as `audit` takes them, in place of the fixed views.
        sigma: Their strengths. By default they are found on a sample.
        draws: The most draws of a noise for an image.
        layers: Shake only "head", "backbone", "each" block in turn, or "glob:PATTERN".
        dtype: "auto" means fp32 here, since a gate may run on other machines. "int8" quantises
            the model for ONNX Runtime on a CPU, and certifies the gate on that graph.
    """
    misses = parse_misses(max_miss)
    search = Search(score, passes, answer, sets, fit_share, draws, noise, sigma, layers, mirror)
    if per_group:
        require_whole_groups(limit)
    request = GateRequest(
        Promise.checked(max_error, confidence, bool(misses)),
        misses,
        replace(search, per_group=bool(per_group)),
        foreign,
        seed,
        RunOptions(batch_size, device, "fp32" if dtype == "auto" else dtype, ray, strict, progress),
        None if taxonomy is None else read_taxonomy(taxonomy),
    )
    data_options = DataOptions(
        labels,
        split,
        limit,
        seed,
        label_column,
        glob,
        needs_labels=True,
        keeps_unlabelled=True,
        certifies=True,
    )
    if holds_predictions(model):
        classes = model_options.pop("classes", None)
        require_no_model_options(model_options)
        gate, rows = calibrate_table(model, classes, data, data_options, group, request, out)
        return Gate(LiveGate.of(gate, labelled=None if gate.record.data else rows))
    if data is None:
        raise ShakenError("A model needs labelled images to calibrate on. Name them after it.")
    from shaken._gate.passes.calibration import calibrate_model  # only a model needs torch

    return Gate(
        calibrate_model(
            cast("Model", model), model_options, data, data_options, group, request, out
        )
    )
