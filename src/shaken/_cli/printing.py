"""What a command prints of its result: the page, the files, and the next command filled in."""

import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from shaken._cli.options import OfModel
from shaken._data.predictions import holds_predictions
from shaken._report.result import page_of
from shaken._report.text import to_short_text, to_text
from shaken._report.words import Fill, with_words
from shaken._store.contents import REPORT, SUMMARY, pictures_beside

Given = dict[str, Any]  # the command's arguments and options

_MAKES = {
    "train": "MODEL",
    "calibrate": "GATE",
    "recalibrate": "GATE",
    "learn": "GATE",
    "triage": "DECISIONS.csv",
    "mosaic": "MOSAICS",
    "predict": "SCORES",
    "threshold": "THRESHOLDS",
}
_WITH_REPORT = "audit", "calibrate", "recalibrate", "learn", "threshold", "demo"
_OF_MODEL = [field.name for field in fields(OfModel)]


def filler(job: str, given: Given) -> Fill:
    def fill(command: str) -> str:
        if command.startswith(("shaken triage", "shaken learn")) and _is_own_code(
            given.get("model")
        ):
            command += " --model MODEL"  # a gate never runs code by itself
        return with_words(command, _known(job, given))

    return fill


def shareable(given: Given) -> Given:
    """Reports are passed on, so they hold no absolute path."""

    def shortened(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shortened, value))
        if not (isinstance(value, str | Path) and (path := Path(value)).is_absolute()):
            return value
        is_here = path.is_relative_to(Path.cwd())
        return type(value)(path.relative_to(Path.cwd()) if is_here else Path("…", path.name))

    return {name: shortened(value) for name, value in given.items()}


def printed(job: str, given: Given, result: Any, verbose: bool) -> str:
    fill = filler(job, given)
    written = [result.report] if job == "report" else _written(job, given)
    return (to_text if verbose else to_short_text)(page_of(result), list(map(str, written)), fill)


def _written(job: str, given: Given) -> list[Path]:
    if job == "annotate":
        files = [given["out"] / name for name in ("labels.csv", "model", REPORT)]
        return [path for path in (*files, given.get("folders")) if path and path.exists()]
    if job in _WITH_REPORT:
        names = [REPORT, SUMMARY] if "baseline" in given or "fail_if" in given else [REPORT]
        files, beside = (
            [given["out"] / name for name in names],
            pictures_beside(given["out"]) / REPORT,
        )
        return [*files, beside] if _MAKES.get(job) == "GATE" and beside.exists() else files
    files = [given[name] for name in ("out", "report", "boxes", "tasks") if name in given]
    files += [given["tasks"].with_suffix(".xml")] if "tasks" in given else []
    return [file for file in files if str(file) != "-"]


def _known(job: str, given: Given) -> dict[str, str]:
    """The capitals in a command, as this user would type them."""
    inputs = {
        "model": _OF_MODEL,
        "data": ["labels", "split", "glob"],
        "gate": [],
        "scores": ["classes"],
    }
    known = {
        name.upper(): _typed(given, name, options)
        for name, options in inputs.items()
        if name in given and not isinstance(given[name], list)
    }
    if "log" in given:
        known["LOG"] = _typed(given, "log", [])
    if "decisions" in given:
        known["DECISIONS.csv"] = shlex.join(map(str, given["decisions"]))
    if job == "train":
        known["DATA"] = _typed(given, "data", ["labels", "glob"])  # but not its training split
    if job in _MAKES and str(given["out"]) != "-":
        known[_MAKES[job]] = _typed(given, "out", [])
    if job == "train" and ":" in given["arch"] and _is_own_code(given["arch"]):
        known["MODEL"] = _typed(given | {"weights": given["out"]}, "arch", ["weights"])
    return known


def _typed(given: Given, argument: str, options: list[str]) -> str:
    words = [str(given[argument])]
    for name in options:
        words += [f"--{name.replace('_', '-')}", str(given[name])] if name in given else []
    return shlex.join(words)


def _is_own_code(model: str | None) -> bool:
    if model is None or holds_predictions(model):
        return False
    from shaken._models.classifier import runs_code  # not every command loads torch

    return runs_code(model)
