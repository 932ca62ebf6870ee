"""Opening what a job stored."""

from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Any, Unpack, get_args

from shaken._audit.compare import Comparison, compare
from shaken._audit.result import Audit, open_audit
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, as_written, require_choice, warn
from shaken._gate.gate import Gate, LiveGate
from shaken._gate.stored import read_gate
from shaken._multilabel.threshold import Thresholds, open_thresholds
from shaken._options import OnDrift
from shaken._report.html import to_html
from shaken._report.page import Page
from shaken._report.result import Stored, page_of
from shaken._store.contents import REPORT
from shaken._store.files import Json, Location
from shaken._store.manifest import finished_kind
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._models.classifier import ModelOptions

Reportable = Audit | Gate | Thresholds


def load(
    folder: Location,
    *,
    model: object = None,
    noise: "Noises | None" = None,
    device: str | None = None,
    batch_size: int | None = None,
    on_drift: OnDrift = "review",
    **model_options: "Unpack[ModelOptions]",
) -> Any:
    """The Audit, Gate, Thresholds or trained model in `folder`. No code in it is ever run.

    A gate finds its model again, unless that came from your own code: then pass `model`, and
    `noise` if the gate uses one of your own. It accepts nothing while its images have drifted,
    unless `on_drift` is "warn".
    """
    require_choice("on_drift", on_drift, get_args(OnDrift))
    path = Path(folder)
    kind = finished_kind(path)
    if kind == "model":
        from shaken._train.train import Trained

        if model is not None:
            model_options.setdefault("weights", path)
        return Trained(path if model is None else model, path, **model_options)
    if kind == "gate":
        gate = LiveGate.of(read_gate(path), on_drift=on_drift)
        return Gate(gate.with_model(model, noise, model_options, RunOptions(batch_size, device)))
    return _read(path)


def _read(folder: Path) -> Reportable:
    kind = finished_kind(folder)
    if kind == "audit":
        return open_audit(folder)
    if kind == "gate":
        return Gate(LiveGate.of(read_gate(folder)))
    if kind == "thresholds":
        return open_thresholds(folder)
    raise ShakenError(f"{folder} is of kind {kind!r}. Name an audit, a gate or thresholds.")


def report(*runs: Reportable | Location, out: Location | None = None) -> Path:
    """Write one HTML page for these results or folders. Audits are compared with the first audit.

    By default the page is the folder's own `report.html`, or for several `report.html` here.
    """
    return write_reports(*runs, out=out).report


@dataclass(repr=False)
class Reported:
    """What the command prints of a report."""

    report: Path
    comparisons: list[Comparison]
    compared: list[Page]
    results: list[Page]

    def to_dict(self) -> Json:
        compared = [comparison.to_dict() for comparison in self.comparisons]
        return {"report": str(self.report)} | ({"comparisons": compared} if compared else {})

    def _page(self) -> Page:
        pages = self.compared or self.results
        if len(pages) == 1:
            return pages[0]
        openings = [
            page.decision[0] if self.compared else f"{page.source}: {page.decision[0]}"
            for page in pages
        ]
        findings = [finding for page in pages for finding in page.decision[1:]]
        tables = [table for page in pages for table in page.headline]
        subtitle = "; ".join(str(page.source) for page in self.results)
        return Page("Report", subtitle, findings, tables, decision=openings)


def write_reports(*runs: Reportable | Location, out: Location | None = None) -> Reported:
    if not runs:
        raise ShakenError("There is nothing to report on. Name a folder that shaken wrote.")
    only = runs[0] if len(runs) == 1 and not isinstance(runs[0], Stored) else "."
    path = Path(only) / REPORT if out is None else Path(out)
    require_replaceable(path, REPORT_MARK)
    results = [run if isinstance(run, Stored) else _read(Path(run)) for run in runs]
    letters = [ascii_uppercase[at] if at < 26 else f"#{at + 1}" for at in range(len(runs))]
    pages = [page_of(result) for result in results]
    if len(runs) > 1:
        pages = [
            replace(page, source=letter if isinstance(run, Stored) else f"{letter} ({Path(run)})")
            for page, letter, run in zip(pages, letters, runs, strict=True)
        ]
    audits = {
        letter: result
        for letter, result in zip(letters, results, strict=True)
        if isinstance(result, Audit)
    }
    comparisons, compared = _against_the_first(audits)
    write_report(path, to_html([*compared, *pages]))
    return Reported(path, comparisons, compared, pages)


def _against_the_first(audits: dict[str, Audit]) -> tuple[list[Comparison], list[Page]]:
    comparisons, pages, letters = [], [], list(audits)
    for other in letters[1:]:
        first = letters[0]
        try:
            comparisons.append(compare(audits[first], audits[other]))
            page = comparisons[-1]._page([first, other])
        except ShakenError as error:
            warn(as_written(error))
            page = Page(
                "Comparison",
                "",
                [],
                decision=[f"{other} can't be paired with {first}.", as_written(error)],
            )
        pages.append(replace(page, source=f"{other} against {first}"))
    return comparisons, pages
