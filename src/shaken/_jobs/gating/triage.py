"""Accept or review new images."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from shaken._data.classes import Classes, match_labels
from shaken._data.images import Images, Rows
from shaken._data.truth import SEPARATOR
from shaken._errors import ShakenError, warn
from shaken._jobs.gating.decisions import Decision, Decisions, columns
from shaken._jobs.gating.gate import Gate
from shaken._jobs.gating.running import RunningGate
from shaken._jobs.gating.starting import start_gate
from shaken._models.classifier import ModelOptions
from shaken._noise.settings import Noises
from shaken._store.contents import read_contents
from shaken._store.files import Location
from shaken._store.gate import BegunTriage, GateManifest, GateModel, TriageIdentity
from shaken._store.output import REPORT_MARK, require_replaceable, write_report
from shaken._workspace.options import DataOptions, RunOptions
from shaken._workspace.workspace import Options, Workspace

_QUEUE = 120


def triage(
    gate: Gate | Location,
    data: object,
    *,
    out: Location | None = None,
    model: object = None,
    report: Location | None = None,
    noise: Noises | None = None,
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
) -> Decisions:
    """Run a gate, or the folder of one, on `data`. Labels, if any, only serve to check it.

    Args:
        out: A CSV file, written as the work goes. An interrupted run resumes.
        model: The gate's model, if it came from your own code or has moved.
        report: An HTML file that shows the review queue.
        seed: Of the sample that `limit` takes. The draws are the gate's own.
    """
    run = RunOptions(batch_size, device, dtype, ray, progress)
    options = Options(DataOptions(labels, split, limit, seed, strict), run, model_options)
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    running = _running(gate, model, noise, options)

    with Workspace(running.engine, data, options, out) as work:
        targets = _targets(work.images, running.record.model)
        identity = TriageIdentity(running.record.key, work.images.fingerprint())
        add = work.table(
            BegunTriage(identity=identity), columns(running.record.summary.sets is not None)
        )
        seen = running.decide_all(work, lambda part: add(map(_cells, part)))
    summary = running.checked(running.summarise(work, seen), seen, targets)
    decisions = running.decisions(work.images, seen, summary=summary)
    decisions = replace(decisions, _pictures=work.thumbnails(decisions.queue(_QUEUE)))
    if report is not None:
        write_report(Path(report), decisions.to_html())
    return decisions


def _running(
    gate: Gate | Location, model: object, noise: Noises | None, options: Options
) -> RunningGate:
    stored = gate.contents if isinstance(gate, Gate) else read_contents(Path(gate), GateManifest)
    precision, run = stored.manifest.identity.precision, options.run
    if run.dtype not in ("auto", precision):
        raise ShakenError(f"The gate was certified in {precision}. Leave out --dtype.")
    if stored.manifest.record.cut is None:
        warn("The gate is not certified, so every image goes to review.")
    if not isinstance(gate, Gate) or model is not None or options.model:
        return start_gate(stored, model, noise, options.model, run)
    if run.device is None and run.batch_size is None:
        return gate.running
    return gate.running.moved(run)


def _targets(images: Images, model: GateModel) -> Rows | None:
    if images.labels is None:
        return None
    # The gate knows the classes as calibration did: by their names, or else by number.
    by_name = model.named or images.labels.numbers is None
    classes = Classes(model.classes, model.aliases) if by_name else None
    return match_labels(images.labels, classes, len(model.classes))[0]


def _cells(decision: Decision) -> list[object]:
    def rounded(value: float | None) -> float | None:
        return None if value is None else round(value, 6)

    cells: list[object] = [
        decision.image,
        decision.label,
        rounded(decision.p_correct),
        str(decision.accepted).lower(),
        rounded(decision.entropy),
        decision.passes,
    ]
    return cells if decision.candidates is None else [*cells, SEPARATOR.join(decision.candidates)]
