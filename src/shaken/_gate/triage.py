"""Accept or review new images."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

from shaken._data.classes import SEPARATOR
from shaken._errors import ShakenError, warn
from shaken._gate.acceptance import Handling
from shaken._gate.batch_note import write_note
from shaken._gate.decisions import Decisions
from shaken._gate.gate import Gate, as_targets
from shaken._gate.label_studio import require_free_for_tasks, write_tasks
from shaken._gate.model_runner import RunningGate
from shaken._gate.open_model import start_gate
from shaken._gate.queue import shown
from shaken._gate.records import BegunTriage, GateManifest, TriageIdentity
from shaken._models.classifier import ModelOptions
from shaken._noise.settings import Noises
from shaken._run.options import DataOptions, RunOptions
from shaken._run.workspace import Options, Workspace
from shaken._store.contents import read_contents
from shaken._store.files import Location
from shaken._store.output import REPORT_MARK, require_replaceable, write_report


def triage(
    gate: Gate | Location,
    data: object,
    *,
    out: Location | None = None,
    model: object = None,
    report: Location | None = None,
    tasks: Location | None = None,
    explain: bool = False,
    spot_check: float | None = None,
    on_drift: str | None = None,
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
        report: An HTML file in which a reviewer works through the queue.
        tasks: A JSON file with the same queue for Label Studio.
        explain: Add the column `reason`.
        spot_check: The share of the accepted images that join the queue, for `monitor`.
        on_drift: "warn", or "review" to accept nothing where the images have drifted.
        seed: Of the spot checks, and of the sample that `limit` takes.
    """
    run = RunOptions(batch_size, device, dtype, ray, progress)
    sample = DataOptions(labels, split, limit, seed, strict, needs_all_images=True)
    options = Options(sample, run, model_options)
    on_drift = on_drift or (gate.on_drift if isinstance(gate, Gate) else "warn")
    handling = Handling(on_drift, spot_check, seed, explain, for_review=True)
    if report is not None:
        require_replaceable(Path(report), REPORT_MARK)
    if tasks is not None:
        require_free_for_tasks(Path(tasks))
    running = _running(gate, model, noise, options)

    with Workspace(running.engine, data, options, out) as work:
        known = work.images.labels
        targets = None if known is None else as_targets(known, running.record.model)
        identity = TriageIdentity(running.record.key, work.images.fingerprint())
        add = work.table(BegunTriage(identity=identity), running.columns(handling))
        # Where drift can take an acceptance back, no row may leave before the last image.
        at_once = on_drift == "warn"
        seen = running.decide_all(
            work, handling, (lambda part: add(_rows(part))) if at_once else None
        )
        summary = running.checked(running.summarise(work, seen, handling), seen, targets)
        decisions = running.decisions(work.images, seen, handling, summary=summary)
        if not at_once:
            add(_rows(decisions))
    if out is not None:
        write_note(Path(out), running.record, summary.changes)
    whole = report is not None or tasks is not None
    for_people = shown(work, running.stored, seen, decisions, summary.changes, whole)
    decisions = replace(decisions, _shown=for_people)
    if report is not None:
        write_report(Path(report), decisions.to_html())
    if tasks is not None and for_people.queue is not None:
        write_tasks(Path(tasks), for_people.queue)
    return decisions


def _running(
    gate: Gate | Location, model: object, noise: Noises | None, options: Options
) -> RunningGate:
    stored = gate._contents if isinstance(gate, Gate) else read_contents(Path(gate), GateManifest)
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


def _rows(decisions: Decisions) -> list[list[object]]:
    names = decisions.columns
    return [[_cell(getattr(decision, name)) for name in names] for decision in decisions]


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return SEPARATOR.join(value)
    return round(value, 6) if isinstance(value, float) else value
