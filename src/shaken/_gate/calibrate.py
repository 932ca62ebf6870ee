"""Fit a score on some labelled images, and certify a cut on the others."""

from typing import Unpack

from shaken._errors import Numbers
from shaken._gate.certify import certify
from shaken._gate.fit import fit_gate, unfitted_gate
from shaken._gate.gate import Gate
from shaken._gate.observe import Calibration
from shaken._gate.promise import Limits, Misses
from shaken._gate.recording import recorded_gate
from shaken._gate.records import BegunGate
from shaken._gate.search import Search
from shaken._gate.split import split as split_images
from shaken._gate.summary import Decided, decided_parts
from shaken._models.classifier import ModelOptions
from shaken._noise.settings import Noises
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace
from shaken._store.files import Location


def calibrate(
    model: object,
    data: object,
    *,
    max_error: float,
    out: Location | None = None,
    max_miss: Misses | None = None,
    confidence: float = 0.95,
    answer: str = "model",
    sets: float | None = None,
    foreign: object = None,
    score: str | None = None,
    passes: float | None = None,
    group: object = None,
    fit_share: float | None = None,
    noise: Noises | None = None,
    sigma: Numbers | None = None,
    draws: int = 10,
    layers: str | None = None,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Gate:
    """A gate whose accepted answers, with this `confidence`, are wrong at most `max_error` often.

    Where the data can't support that, the gate is not `certified` and reviews everything.

    Args:
        max_miss: For a true class, the largest share of its images that may be accepted as
            another class: {"defect": 0.05} or "defect=0.05".
        answer: "model" keeps the model's own class. "best" lets the views and the image's
            neighbours change it, which accepts more.
        sets: Also give each image candidate classes, which hold its true one this often.
        foreign: Images that must be refused. Half of them fit the screen, and the others bound
            the share that gets through.
        score: Use this score, such as "max-softmax", "entropy" or "fusion:views:0.2".
        passes: The most passes an image may cost on average. By default 3, but a forced
            "entropy", "probability" or "margin" gets all its draws.
        group: What makes images related: "folder", "regex:PATTERN", a column of the label table,
            a table with a `group` column, or one value an image.
        fit_share: The share of images that fit the score. By default 0.4, up to 4,000 images;
            with fewer than 1,200 images no score is fitted, and nearly all of them certify.
        dtype: "auto" means fp32 here, since a gate may run on other machines.
    """
    limits = Limits(max_error, confidence, max_miss)
    search = Search(score, passes, fit_share, noise, sigma, draws, layers, answer, sets)
    run = RunOptions(batch_size, device, "fp32" if dtype == "auto" else dtype, ray, progress)
    sample = DataOptions(labels, split, limit, seed, strict, needs_labels=True)
    options = Options(sample, run, model_options)

    with Workspace(model, data, options, out, BegunGate) as work:
        steps = Calibration(work, limits, search, group, foreign)
        parts = split_images(steps.readable.hashes, steps.readable.groups, search.needs, seed)
        steps.narrow(parts)
        if parts.fits_a_score:
            # All that shapes the score sees the fitting images only.
            fit = fit_gate(steps.observe(parts.fitting, features=True), parts.folds, search.wish)
            fit = steps.screened(fit, parts)
            fitted = Decided.by(fit.procedure, fit.evidence, fit.observed.labels, fit.screened)
            # The very procedure that will run on new images is what gets certified.
            tested = steps.decide(parts, fit)
            cut = certify(fitted.judged, tested.judged, steps.promise)
        else:
            fit = unfitted_gate(steps.observe(parts.used), search.wish, steps.views_suit)
            fit = steps.screened(fit, parts)
            fitted, tested = decided_parts(fit, parts)
            cut = certify(None, tested.judged, steps.promise)
        return recorded_gate(steps, parts, fit, fitted, tested, cut)._written_to(work.out)
