"""A gate, a release check and label sets on scikit-learn's digits, and files for the manual."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from PIL import Image

from shaken._arrays import Array
from shaken._audit.audit import audit
from shaken._audit.result import Audit
from shaken._data.sketches import thumbnail
from shaken._errors import ShakenWarning
from shaken._gate.calibrate import calibrate
from shaken._gate.decisions import Decisions
from shaken._gate.triage import triage
from shaken._multilabel.label import LabelSets, label
from shaken._multilabel.mosaic import mosaic
from shaken._multilabel.predict import predict
from shaken._multilabel.scores import Scores
from shaken._multilabel.threshold import Thresholds, threshold
from shaken._options import documented
from shaken._progress import say
from shaken._report.html import to_html
from shaken._report.page import (
    DOUBTFUL,
    GOOD,
    Badge,
    Gallery,
    KeyFigure,
    Page,
    Section,
    Step,
    Table,
    Tile,
)
from shaken._report.result import Result, Shown, page_of
from shaken._report.text import to_short_text
from shaken._report.words import percent
from shaken._store.contents import REPORT
from shaken._store.files import Json, Location, replacing, write_bytes
from shaken._store.manifest import Manifest, claim, write_manifest
from shaken._store.output import REPORT_MARK, require_replaceable, write_report
from shaken._store.tables import csv_line
from shaken._train.train import Trained, train
from shaken.stats.paired import FAILED, PASSED

_SHOWN = 6
_TRAINING, _CALIBRATING, _MAX_ERROR = 250, 900, 0.03

Digits = tuple[Array, Array]


class Specimen(NamedTuple):
    """A picture before the gate."""

    jpeg: bytes
    answer: str | None
    p_correct: float | None
    reason: str | None  # why it was not accepted
    label: str | None  # a photograph has none


class Story(NamedTuple):
    trained_on: int
    max_error: float
    digits: Sequence[Specimen]
    photographs: Sequence[Specimen]
    accuracies: tuple[float, float]  # of the model, and of the hasty one
    outcome: str | None  # of the release check


def story_page(story: Story) -> Page:
    digits, photographs = story.digits, story.photographs
    accepted = [each for each in digits if each.reason is None]
    reviewed = [each for each in digits if each.reason is not None]
    refused = sum(each.reason is not None for each in photographs)
    kept = "within" if _error(accepted) <= story.max_error else "this time above"
    good, hasty = map(percent, story.accuracies)
    checked = {FAILED: "caught", PASSED: "passed"}.get(story.outcome or "", "was undecided on")
    decision = [
        f"Its gate accepted {percent(len(accepted) / len(digits))} of {len(digits)} new digits, "
        f"and {percent(_error(accepted))} of those answers were wrong: {kept} its promise of "
        f"{percent(story.max_error)}.",
        f"It turned away {refused} of {len(photographs)} photographs.",
        f"A release check {checked} a hastily trained model, which "
        f"is right on {hasty} of the digits instead of {good}.",
    ]
    groups = {"all": digits, "accepted": accepted, "sent to review": reviewed}
    rows = [[name, str(len(group)), percent(_error(group))] for name, group in groups.items()]
    strips = {"Accepted": accepted, "Sent to review": reviewed, "Not digits": photographs}
    gallery = Gallery(
        "The first of each kind. The digits and photographs are scikit-learn's samples.",
        [(title, list(map(_tile, group[:_SHOWN]))) for title, group in strips.items() if group],
    )
    few = [*accepted[:2], *reviewed[:1], *photographs[:1]]
    command = "shaken calibrate MODEL LABELLED_IMAGES --max-error 0.05 --answer best --out gate"
    return Page(
        "Demo",
        f"a small transformer, trained on {story.trained_on} handwritten digits",
        decision=decision,
        key=Table("", ["the gate's answers", "count", "wrong"], rows),
        steps=[Step("make a gate for your own model", command)],
        badge=Badge("Promise kept", GOOD)
        if kept == "within"
        else Badge("Above the limit", DOUBTFUL),
        figures=[
            KeyFigure(percent(len(accepted) / len(digits)), "of the new digits are accepted"),
            KeyFigure(percent(_error(accepted)), "of those answers are wrong"),
            KeyFigure(percent(_error(reviewed)), "of the others are wrong"),
        ],
        sections=[Section("More pictures", [gallery])],
        lead=[
            Gallery(
                "Two answers that are accepted, and two that are not.",
                [("", list(map(_tile, few)))],
            )
        ],
    )


def _error(group: Sequence[Specimen]) -> float:
    return sum(each.answer != each.label for each in group) / max(len(group), 1)


def _tile(each: Specimen) -> Tile:
    if each.reason == "foreign":
        return Tile(each.jpeg, "", [f"The model says “{each.answer}”.", "Turned away as foreign."])
    verdict = "Right." if each.answer == each.label else f"Wrong: it is {each.label or 'none'}."
    return Tile(each.jpeg, "", [f"“{each.answer}”, {percent(each.p_correct)} sure.", verdict])


class _NoOptions(Struct, frozen=True):
    pass


class _DemoManifest(Manifest[_NoOptions], frozen=True, kw_only=True, tag="demo"):
    files_in: str = "files"  # apart from those of an earlier demo, which have the same names


@dataclass(repr=False)
class Demo(Shown):
    """The result of `shaken.demo`."""

    report: Path  # its path
    results: dict[str, Result]  # each step's, by name
    _story: Page

    def to_dict(self) -> Json:
        return {name: result.to_dict() for name, result in self.results.items()} | {
            "report": str(self.report)
        }

    def _page(self) -> Page:
        steps = [
            [name, " ".join(page_of(each).decision[:1])] for name, each in self.results.items()
        ]
        table = Table("", ["step", "result"], steps)
        return replace(self._story, sections=[Section("Each step", [table])])

    def __repr__(self) -> str:
        return to_short_text(self._page(), [str(self.report)])


@documented
def demo(*, out: Location = "shaken-demo", progress: bool = True) -> Demo:
    """Train a small model, gate it, catch a worse one and label mosaics, offline.

    The folder also gets the models, pictures and tables that the manual's examples use.

    Args:
        out: The folder for all of it.
    """
    root = Path(out)
    with (
        claim(root, _DemoManifest, _NoOptions()) as earlier,
        warnings.catch_warnings(action="ignore", category=ShakenWarning),
    ):
        require_replaceable(root / REPORT, REPORT_MARK)
        files_in = "." if earlier is None else earlier.files_in
        write_manifest(root, _DemoManifest(identity=_NoOptions(), files_in=files_in))
        files = root / files_in
        data, steps = files / "labelled", files / "steps"
        training, new = _digits(files)

        say(f"Training a small transformer on {_TRAINING} digits.", progress)
        model = _trained(training, files / "model", epochs=8)
        _save_predictions(model, files)
        say(f"Calibrating a gate on {_CALIBRATING:,} others, and trying it.", progress)
        gate = calibrate(
            model, data, out=steps / "gate", max_error=_MAX_ERROR, answer="best", progress=False
        )
        photographs, shrunk = _photographs()
        on_digits = triage(gate, new, explain=True, progress=False)
        on_photographs = triage(gate, shrunk, explain=True, progress=False)
        say("Checking a hastily trained model against the first.", progress)
        hasty = _trained(training, files / "new-model", epochs=2)
        audited, checked = _release_check(model, hasty, data, steps)
        say("Naming the digits in mosaics.", progress)
        thresholds, sets = _label_mosaics(model, data, steps)

        story = Story(
            _TRAINING,
            _MAX_ERROR,
            _judged(on_digits, list(new[0][..., None]), list(map(str, new[1]))),
            _judged(on_photographs, photographs, [None] * len(photographs)),
            (audited.clean_accuracy or 0, checked.clean_accuracy or 0),
            checked.outcome,
        )
        page = story_page(story)
        write_report(
            root / REPORT, to_html([page, *(page_of(r) for r in (gate, checked, thresholds))])
        )
        write_manifest(root, _DemoManifest(identity=_NoOptions(), files_in=files_in, finished=True))
    results: dict[str, Result] = {
        "gate": gate,
        "triage": on_digits,
        "audit": audited,
        "check": checked,
        "thresholds": thresholds,
        "label": sets,
    }
    return Demo(root / REPORT, results, page)


def _digits(files: Path) -> tuple[Digits, Digits]:
    """Those to train on, and the new ones. Those and the labelled ones are saved as pictures."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images * 255 / 16).round().astype(np.uint8), digits.target
    training, labelled, new = np.split(order, [_TRAINING, _TRAINING + _CALIBRATING])
    paths = {row: files / f"labelled/{labels[row]}/{at:04}.png" for at, row in enumerate(labelled)}
    paths |= {row: files / f"new/{at:04}.png" for at, row in enumerate(new, len(labelled))}
    for row, path in paths.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                Image.fromarray(images[row]).save(scratch, "PNG")
    answers = [(paths[row].name, labels[row]) for row in new]
    _save_table(files / "answers.csv", ["image", "label"], answers)
    return (images[training], labels[training]), (images[new], labels[new])


def _save_predictions(model: Trained, files: Path) -> None:
    """As a model that runs elsewhere would leave them."""

    def rows(folder: str) -> Iterable[tuple[str, str, str]]:
        scores = predict(model, files / folder, dtype="fp32", progress=False)
        for image, values in zip(scores.images, scores.values, strict=True):
            yield image, scores.classes[values.argmax()], f"{values.max():.4f}"

    header = ["image", "prediction", "confidence"]
    labelled = [(*row, row[0].partition("/")[0]) for row in rows("labelled")]
    _save_table(files / "predictions.csv", [*header, "label"], labelled)
    _save_table(files / "new-predictions.csv", header, rows("new"))


def _save_table(path: Path, header: list[str], rows: Iterable[Sequence[object]]) -> None:
    if not path.exists():
        write_bytes(path, "".join(map(csv_line, [header, *rows])).encode())


def _photographs() -> tuple[list[Array], Array]:
    """As they are, and as small and grey as the digits."""
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    shrunk = [Image.fromarray(each).convert("L").resize((8, 8)) for each in photographs]
    return photographs, np.stack([np.asarray(each) for each in shrunk])


def _trained(training: Digits, folder: Path, epochs: int) -> Trained:
    return train("cct-2", training, out=folder, epochs=epochs, batch_size=64, progress=False)


def _release_check(model: Trained, hasty: Trained, data: Path, folder: Path) -> tuple[Audit, Audit]:
    noises = ["weights-relative:0.1,0.3", "pixels:0.3"]
    audited = audit(
        model, data, out=folder / "audit", noise=noises, limit=300, dtype="fp32", progress=False
    )
    failing = "accuracy_drop>0.02"
    return audited, audit(hasty, data, baseline=audited, fail_if=failing, progress=False)


def _judged(
    decisions: Decisions, pictures: list[Array], labels: Sequence[str | None]
) -> list[Specimen]:
    return [
        Specimen(thumbnail(picture), decision.label, decision.p_correct, decision.reason, true)
        for decision, picture, true in zip(decisions, pictures, labels, strict=True)
    ]


def _label_mosaics(model: Trained, data: Path, folder: Path) -> tuple[Thresholds, LabelSets]:
    def scored(part: int) -> tuple[Scores, Path]:
        where = folder / f"mosaics-{part}"
        mosaic(data, out=where, count=60, part=f"{part}/2", seed=part, progress=False)
        table = f"{where}.csv"
        return predict(model, where, out=table, views=64, dtype="fp32", progress=False), where

    thresholds = threshold(*scored(1), out=folder / "thresholds")
    scores, truth = scored(2)
    return thresholds, label(
        scores, rule="tuned", thresholds=thresholds, truth=truth, out=folder / "labels.csv"
    )
