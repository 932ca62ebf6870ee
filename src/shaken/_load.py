"""Opening what a job stored."""

from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import TYPE_CHECKING, Unpack, get_args

from shaken._audit.result import Audit, Comparison, open_audit
from shaken._engine.options import RunOptions
from shaken._errors import ShakenError, as_written, require_choice, warn
from shaken._gate.gate import Gate, LiveGate, live_gate
from shaken._gate.stored import read_gate
from shaken._multilabel.threshold import Thresholds, open_thresholds
from shaken._options import OnDrift, documented
from shaken._report.html import to_html
from shaken._report.page import Page, Section
from shaken._report.result import Shown, Stored, page_of
from shaken._store.contents import REPORT
from shaken._store.files import Json, Location
from shaken._store.manifest import finished_kind
from shaken._store.output import REPORT_MARK, require_replaceable, write_report

if TYPE_CHECKING:
    from shaken._engine.noise.settings import Noises
    from shaken._models.classifier import Model, ModelOptions
    from shaken._train.train import Trained

Reportable = Audit | Gate | Thresholds


@documented
def load(
    folder: Location,
    *,
    model: "Model | None" = None,
    noise: "Noises | None" = None,
    device: str | None = None,
    batch_size: int | None = None,
    on_drift: OnDrift = "review",
    **model_options: "Unpack[ModelOptions]",
) -> "Audit | Gate | Thresholds | Trained":
    """The Audit, Gate, Thresholds or trained model in `folder`. No code in it is ever run.

    Args:
        folder: One that shaken wrote.
        model: A gate finds its model again, unless that came from your own code.
        noise: The gate's noise, if it is one of your own.
        on_drift: A gate accepts nothing while its images have drifted, unless this is "warn".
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
    """Write one HTML page for some results. Audits are compared with the first audit.

    Args:
        runs: Audits, gates or thresholds, or their folders.
        out: By default the folder's own `report.html`, or for several `report.html` here.
    """
    return write_reports(*runs, out=out).report


@dataclass(repr=False)
class Reported(Shown):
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
        details = [
            Section(f"{page.source}: {' '.join(page.decision[1:])}", [page.key])
            for page in pages
            if page.key
        ]
        subtitle = "; ".join(str(page.source) for page in self.results)
        return Page("Report", subtitle, decision=openings, sections=details)


def write_reports(*runs: Reportable | Location, out: Location | None = None) -> Reported:
    if not runs:
        raise ShakenError("There is nothing to report on. Name a folder that shaken wrote.")
    only = runs[0] if len(runs) == 1 and not isinstance(runs[0], Stored) else "."
    path = Path(only) / REPORT if out is None else Path(out)
    require_replaceable(path, REPORT_MARK)
    results = [run if isinstance(run, Stored) else _read(Path(run)) for run in runs]
    if out is None and only != "." and isinstance(results[0], Gate):  # its folder holds no picture
        results = [Gate(LiveGate.of(replace(live_gate(results[0]).stored, pictures={})))]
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
            comparisons.append(Comparison(audits[first], audits[other], [first, other]))
            page = page_of(comparisons[-1])
        except ShakenError as error:
            warn(as_written(error))
            page = Page(
                "Comparison",
                "",
                decision=[f"{other} can't be paired with {first}.", as_written(error)],
            )
        pages.append(replace(page, source=f"{other} against {first}"))
    return comparisons, pages
