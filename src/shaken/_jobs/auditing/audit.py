"""Shake a model, and count its votes."""

from typing import Unpack

from msgspec.structs import replace

from shaken._errors import Numbers, warn
from shaken._jobs.auditing.counting import count_votes
from shaken._jobs.auditing.pictures import audit_pictures
from shaken._jobs.auditing.request import Request, plan_audit, sample_like
from shaken._jobs.auditing.result import Audit, Measured, open_audit
from shaken._models.classifier import ModelOptions
from shaken._noise.settings import Noises
from shaken._report.audit_findings import cautions
from shaken._store.audit import AuditManifest, votes_table
from shaken._store.contents import Contents
from shaken._store.files import Location
from shaken._workspace.options import DataOptions, RunOptions
from shaken._workspace.workspace import Options, Workspace


def audit(
    model: object,
    data: object,
    *,
    out: Location | None = None,
    noise: Noises | None = None,
    sigma: Numbers | None = None,
    draws: int | None = None,
    layers: str | None = None,
    like: Audit | Location | None = None,
    fail_if: str | list[str] | None = None,
    labels: Location | None = None,
    split: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    device: str | None = None,
    dtype: str = "auto",
    ray: str | None = None,
    strict: bool = False,
    progress: bool = True,
    **model_options: Unpack[ModelOptions],
) -> Audit:
    """Run `model` on `data` `draws` times (10) under each noise and σ, and measure its votes.

    PI = α − α_σ is the accuracy lost. PSI(λ) = α_σ − λ·corr(a, H) also rewards a model whose vote
    entropy H shows which images it gets wrong.

    Args:
        out: A folder for the result. Work saved there is resumed, or extended by more σ or draws.
        noise: Names, as "pixels" or "pixels:0.1,0.5", or your own objects. By default
            weights-relative and pixels.
        sigma: For each noise that names none. By default a ladder found on a sample.
        layers: "head", "backbone", "each" or "glob:PATTERN", for noise on weights.
        like: Another audit, whose settings, sample and precision fill in what is not given here.
        fail_if: Criteria such as "pi>0.05". Those that are met are listed in `failures`.
    """
    other = None if like is None else open_audit(like)
    request = Request.of(noise, sigma, draws, layers, fail_if, other)
    sample = DataOptions(labels, split, limit, seed or 0, strict)
    if other is not None:
        sample = sample_like(other, data, sample, seed)
        dtype = other.record.precision.dtype if dtype == "auto" else dtype
    options = Options(sample, RunOptions(batch_size, device, dtype, ray, progress), model_options)

    with Workspace(model, data, options, out, AuditManifest) as work:
        settings, begun = plan_audit(work, request)
        work.begin(begun)
        rows, hashes, votes = count_votes(work, settings, request.draws)
        record = replace(begun.record, unreadable=work.name_unreadable())
        measured = Measured(record, votes)
        for caution in cautions(measured.summary.results):
            warn(caution)
        contents = Contents(
            AuditManifest(identity=work.with_pixels(begun.identity, hashes), record=record),
            votes_table(record, votes, measured.images),
            audit_pictures(work, rows, measured.shown, settings),
        )
        return Audit(contents, measured, [setting.noise for setting in settings]).written_to(
            work.out
        )
