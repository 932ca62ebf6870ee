"""An audit's votes, and the figures that follow from them. No torch."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shaken._errors import ShakenError
from shaken._jobs.auditing.criteria import failures
from shaken._jobs.auditing.summary import best_sigmas, fragility, summarise
from shaken._jobs.result import Stored
from shaken._report.audit import audit_page
from shaken._report.audit_findings import cautions
from shaken._report.audit_gallery import Shown, choose_shown
from shaken._report.page import Page
from shaken._report.words import setting_name
from shaken._stats import Array
from shaken._stats.ranking import auroc
from shaken._stats.stability import PerImage, Votes
from shaken._stats.votes import INVALID
from shaken._store.files import Json
from shaken._store.parquet import named_column


class Audit(Stored):
    """The result of `shaken.audit`. Its table has one row for each image and setting."""

    _KIND, _TABLE = "audit", "images.parquet"

    @classmethod
    def _of(cls, identity: Json, record: Json, votes: Votes) -> Self:
        audit = cls(identity, record, None, {})
        vars(audit)["_votes"] = votes
        return audit

    @cached_property
    def _votes(self) -> Votes:
        table, settings = self._table, len(self._record["settings"])
        first = table.slice(0, len(table) // settings)

        def numbers(column: str) -> Array:
            return np.asarray(pc.index_in(first[column], pa.array(self.classes)))

        votes = np.asarray(pc.list_flatten(table["votes"])).reshape(settings, len(first), -1)
        return Votes(
            first["image"].to_pylist(),
            None if first["label"].null_count else numbers("label"),
            numbers("prediction"),
            np.asarray(first["confidence"]),
            list(votes),
            list(np.asarray(table["certainty"]).reshape(settings, -1)),
        )

    @cached_property
    def _measured(self) -> list[tuple[Json, PerImage]]:
        found, settings = self._votes, self._record["settings"]
        return [
            summarise(setting, votes, certainty, found.clean, found.labels, self.classes)
            for setting, votes, certainty in zip(
                settings, found.votes, found.certainty, strict=True
            )
        ]

    @cached_property
    def _summary(self) -> Json:
        record, found = self._record, self._votes
        results = [result for result, _ in self._measured]
        right = None if found.labels is None else found.clean == found.labels
        clean_accuracy = None if right is None else float(right.mean())
        return {key: record[key] for key in ("model", "data", "draws", "seed", "precision")} | {
            "dtype": record["precision"]["dtype"],
            "images": len(found.ids),
            "unreadable": record["unreadable"],
            "clean_accuracy": clean_accuracy,
            "max_softmax_auroc": None if right is None else auroc(found.confidence, right),
            "results": results,
            "best_sigma": best_sigmas(results),
            "fragility": fragility(results) if record["layers"] == "each" else [],
            "failures": failures(record["criteria"], clean_accuracy, results),
        }

    def to_dict(self) -> Json:
        return copy.deepcopy(self._summary)

    @property
    def classes(self) -> list[str]:
        """The names of the numbers in `votes`."""
        return list(self._record["classes"])

    @property
    def clean_accuracy(self) -> float | None:
        accuracy: float | None = self._summary["clean_accuracy"]
        return accuracy

    @property
    def results(self) -> list[Json]:
        """The figures for each noise, σ and choice of layers."""
        return copy.deepcopy(list(self._summary["results"]))

    @property
    def votes(self) -> Array:
        """(settings, images, draws), in the order of `results`. An invalid vote is -1."""
        return np.stack(self._votes.votes)

    @property
    def failures(self) -> list[str]:
        """The `fail_if` criteria that were met."""
        return list(self._summary["failures"])

    def to_arrow(self) -> pa.Table:
        found, settings = self._votes, self._record["settings"]
        count, every = len(found.ids), len(settings)

        def per_setting(key: str, kind: pa.DataType) -> pa.Array:
            values = pa.array([setting[key] for setting in settings], kind)
            return values.take(np.repeat(np.arange(every), count))

        def per_image(key: str) -> Any:
            parts = [getattr(images, key) for _, images in self._measured]
            return (
                pa.nulls(count * every, pa.float64()) if parts[0] is None else np.concatenate(parts)
            )

        votes = np.concatenate(found.votes)
        labels = np.full(count, -1) if found.labels is None else found.labels
        return pa.table(
            {
                "image": pa.array(found.ids, pa.string()).take(np.tile(np.arange(count), every)),
                "noise": per_setting("noise", pa.string()),
                "sigma": per_setting("sigma", pa.float64()),
                "layers": per_setting("layers", pa.string()),
                "label": named_column(np.tile(labels, every), self.classes),
                "prediction": named_column(np.tile(found.clean, every), self.classes),
                "confidence": np.tile(found.confidence, every),
                **{key: per_image(key) for key in ("entropy", "accuracy", "certainty", "flips")},
                "invalid_votes": (votes == INVALID).sum(1),
                "votes": pa.FixedSizeListArray.from_arrays(votes.ravel(), votes.shape[1]),
            }
        )

    def _cautions(self) -> list[str]:
        return cautions(self._summary["results"])

    @cached_property
    def _shown(self) -> Shown:
        return choose_shown(self._summary, self._votes, [images for _, images in self._measured])

    def _page(self) -> Page:
        images = [images for _, images in self._measured]
        return audit_page(
            self._summary, self.classes, self._votes, images, self._shown, self._pictures
        )

    def _may_replace(self, earlier: Json, folder: Path) -> None:
        if earlier["record"]["precision"]["dtype"] != self._record["precision"]["dtype"]:
            raise ShakenError(f"{folder} holds work in another precision. Name a new folder.")
        refuse_to_shrink(earlier["record"], self._record, folder)


def refuse_to_shrink(earlier: Json, record: Json, folder: Path) -> None:
    """A finished audit may grow by more settings or draws. Anything else would lose results."""
    keys = {setting["key"] for setting in record["settings"]}
    lost = [setting_name(setting) for setting in earlier["settings"] if setting["key"] not in keys]
    if earlier["draws"] > record["draws"]:
        lost.append(f"{earlier['draws']} draws")
    if lost:
        raise ShakenError(
            f"{folder} holds an audit with {'; '.join(lost[:4])}, which this one lacks. "
            "Ask for those too, and only what is new is computed; or name a new folder."
        )
