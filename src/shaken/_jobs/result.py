"""What all results can do. No torch."""

from abc import ABC, abstractmethod
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa

from shaken._errors import explained
from shaken._report.html import to_html
from shaken._report.page import Page
from shaken._report.terminal import to_text
from shaken._store.files import Json, Location, write_bytes
from shaken._store.manifest import claim, read_manifest, write_manifest
from shaken._store.parquet import read_parquet, write_parquet

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT = "report.html"
_PICTURES = "pictures.parquet"


class Result(ABC):
    @abstractmethod
    def to_dict(self) -> Json:
        """What `--json` prints."""

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """The result's main table."""

    @abstractmethod
    def _page(self) -> Page: ...

    def to_pandas(self) -> Any:
        with explained("Could not make a DataFrame", "Run: pip install pandas"):
            return self.to_arrow().to_pandas()

    def to_html(self) -> str:
        """The report, as one page that needs no network."""
        return to_html([self._page()])

    def figures(self) -> "dict[str, Figure]":
        """The report's figures by name, as Matplotlib objects."""
        return {plot.name: plot.draw() for plot in self._page().plots()}

    def __repr__(self) -> str:
        return to_text(self._page())

    def _repr_html_(self) -> str:
        # A frame keeps the report's style and script out of the notebook's.
        return f'<iframe srcdoc="{escape(self.to_html())}" width="100%" height="700"></iframe>'


class Stored(Result):
    """A result that is a folder: a manifest, one table, small pictures and a report."""

    _KIND: ClassVar[str]
    _TABLE: ClassVar[str]

    def __init__(
        self, identity: Json, record: Json, table: pa.Table, pictures: dict[str, bytes]
    ) -> None:
        self._identity, self._record = identity, record
        self._table, self._pictures = table, pictures

    @classmethod
    def _read(cls, folder: Path) -> Self:
        manifest = read_manifest(folder, cls._KIND)
        pictures = read_parquet(folder / _PICTURES).to_pydict()
        by_name = dict(zip(pictures["name"], pictures["jpeg"], strict=True))
        return cls(
            manifest["identity"], manifest["record"], read_parquet(folder / cls._TABLE), by_name
        )

    def to_arrow(self) -> pa.Table:
        return self._table

    def save(self, folder: Location) -> Self:
        """Write to a new or empty folder, which `shaken.load` opens again."""
        with claim(Path(folder), self._KIND, self._identity) as earlier:
            if earlier is not None:
                self._may_replace(earlier, Path(folder))
            self._write(Path(folder))
        return self

    def _may_replace(self, earlier: Json, folder: Path) -> None:
        """Refuse where the identity is the same but the earlier result holds more."""

    def _write(self, folder: Path) -> None:
        report = self.to_html()
        body = {"record": self._record}
        write_manifest(folder, self._KIND, self._identity, body, finished=False)
        write_parquet(folder / self._TABLE, self.to_arrow())
        names, jpegs = list(self._pictures), list(self._pictures.values())
        pictures = {"name": pa.array(names, pa.string()), "jpeg": pa.array(jpegs, pa.binary())}
        write_parquet(folder / _PICTURES, pa.table(pictures))
        write_bytes(folder / REPORT, report.encode())
        write_manifest(folder, self._KIND, self._identity, body, finished=True)
