"""Opening what a job stored."""

from pathlib import Path
from typing import Any

from shaken._errors import ShakenError, warn
from shaken._jobs.auditing.compare import compare
from shaken._jobs.auditing.result import Audit
from shaken._jobs.gating.gate import Gate
from shaken._jobs.labelling.threshold import Thresholds
from shaken._jobs.result import REPORT, Stored
from shaken._report.html import to_html
from shaken._report.page import Page
from shaken._store.files import Location
from shaken._store.manifest import read_manifest
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

_KINDS: dict[str, type[Stored]] = {kind._KIND: kind for kind in (Audit, Gate, Thresholds)}


def load(
    folder: Location,
    *,
    model: Any = None,
    noise: Any = None,
    device: str | None = None,
    batch_size: int | None = None,
    **model_options: Any,
) -> Any:
    """The Audit, Gate, Thresholds or trained model in `folder`. No code in it is ever run.

    A gate finds its model again, unless that came from your own code: then pass `model`, and
    `noise` if the gate uses one of your own.
    """
    path = Path(folder)
    if read_manifest(path)["kind"] == "model":
        from shaken._jobs.training.train import Trained

        options: Any = model_options if model is None else {"weights": path} | model_options
        return Trained(path if model is None else model, path, **options)
    result = _read(path)
    if isinstance(result, Gate):
        from shaken._jobs.gating.live import bring_to_life

        options = model_options
        result._live = bring_to_life(
            result._identity, result._record, model, options, noise, device, batch_size
        )
    return result


def _read(folder: Path) -> Stored:
    kind = read_manifest(folder)["kind"]
    if kind not in _KINDS:
        raise ShakenError(f"{folder} is of kind {kind!r}. Name an audit, a gate or thresholds.")
    return _KINDS[kind]._read(folder)


def report(*runs: Stored | Location, out: Location | None = None) -> Path:
    """Write one HTML page for these results or folders. Audits are compared with the first audit.

    By default the page is the folder's own `report.html`, or for several `report.html` here.
    """
    if not runs:
        raise ShakenError("There is nothing to report on. Name a folder that shaken wrote.")
    only = runs[0] if len(runs) == 1 and not isinstance(runs[0], Stored) else "."
    path = Path(only) / REPORT if out is None else Path(out)
    require_replaceable(path, REPORT_MARK)
    results = [run if isinstance(run, Stored) else _read(Path(run)) for run in runs]
    audits = [result for result in results if isinstance(result, Audit)]
    pages = []
    for other in audits[1:]:
        try:
            pages.append(compare(audits[0], other)._page())
        except ShakenError as error:
            warn(str(error))
            pages.append(
                Page("Comparison", "", ["These runs can't be paired."], cautions=[str(error)])
            )
    write_report(path, to_html([*pages, *(result._page() for result in results)]))
    return path
