"""What all results can do. No torch."""

import shlex
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Self

import pyarrow as pa
from msgspec import Struct

from shaken._errors import explained, install_command
from shaken._report.html import to_html
from shaken._report.page import Page
from shaken._report.text import to_markdown, to_text
from shaken._report.words import filling_in, with_words
from shaken._store.contents import Contents
from shaken._store.files import Json, Location, as_dict
from shaken._store.identity import Preprocessing
from shaken._store.manifest import AnyManifest, claim

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Shown(ABC):
    """What a command can print."""

    @abstractmethod
    def _page(self) -> Page:
        """What its report is made of."""

    @property
    def _preprocessing(self) -> Preprocessing | None:
        return None


class Result(Shown):
    @property
    @abstractmethod
    def _summary(self) -> Struct | Json: ...

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """The result's main table."""

    def to_dict(self) -> Json:
        """What `--json` prints."""
        return as_dict(self._summary)

    def to_pandas(self) -> Any:
        """The same as a DataFrame. It needs pandas."""
        with explained("Could not make a DataFrame", f"Run: {install_command('pandas')}"):
            return self.to_arrow().to_pandas()

    def to_html(self) -> str:
        """The report, as one page that needs no network."""
        return to_html([page_of(self)])

    def to_markdown(self) -> str:
        """The verdict and the main table, as for a pull request."""
        return to_markdown(self._page())

    def figures(self) -> "dict[str, Figure]":
        """The report's figures by name, as Matplotlib objects."""
        return {plot.name: plot.draw() for plot in self._page().plots()}

    def __repr__(self) -> str:
        return to_text(self._page())

    def _repr_html_(self) -> str:
        # A frame keeps the report's style and script out of the notebook's.
        return f'<iframe srcdoc="{escape(self.to_html())}" width="100%" height="700"></iframe>'


def page_of(result: Shown) -> Page:
    """For the command, and for reports on several results."""
    page, steps = result._page(), result._preprocessing  # noqa: SLF001
    return page if steps is None else replace(page, preprocessing=str(steps))


class Stored(Result, Generic[AnyManifest]):
    """A result that can be a folder."""

    def __init__(self, contents: Contents[AnyManifest]) -> None:
        self._contents = contents

    def to_arrow(self) -> pa.Table:
        return self._contents.table

    def save(self, folder: Location) -> Self:
        """Write to a new or empty `folder`, which `shaken.load` opens again."""
        manifest = self._contents.manifest
        with claim(Path(folder), type(manifest), manifest.identity) as earlier:
            if earlier is not None:
                self._may_replace(earlier, Path(folder))
            return self._written_to(Path(folder))

    def _written_to(self, claimed: Path | None) -> Self:
        """For a job, which has claimed the folder if there is one."""
        if claimed is not None:
            self._contents.write(claimed, report_of(claimed, page_of(self)))
        return self

    def _may_replace(self, earlier: AnyManifest, folder: Path) -> None:
        """Refuse where the identity is the same but the earlier result holds more."""


def contents_of(result: Stored[AnyManifest]) -> Contents[AnyManifest]:
    """For a job that is given a result. Jobs work on what it stores."""
    return result._contents  # noqa: SLF001


def report_of(folder: Path, page: Page, drawings: dict[str, str] | None = None) -> str:
    """Its next command names the result's folder, unless that would show an absolute path."""
    capitals = () if folder.is_absolute() else ("GATE", "THRESHOLDS")
    place = dict.fromkeys(capitals, shlex.quote(str(folder)))
    with filling_in(partial(with_words, words=place)):
        return to_html([page], drawings)
