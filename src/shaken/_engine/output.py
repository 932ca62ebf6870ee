"""Where a job writes: a folder or a table, with the saved work from which it resumes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from shaken._arrays import Array
from shaken._engine.noise.keys import NEWEST_SAMPLER
from shaken._store.contents import REPORT
from shaken._store.files import Location
from shaken._store.identity import RunIdentity
from shaken._store.manifest import AnyManifest, Manifest, claim, earlier_work, write_manifest
from shaken._store.output import (
    REPORT_MARK,
    AddRows,
    growing_table,
    require_replaceable,
    work_beside,
)

AnyRun = TypeVar("AnyRun", bound=RunIdentity)


def sampler_for(out: Location | None, form: type[Manifest[RunIdentity]], if_new: int) -> int:
    """Work that is there keeps its own. A folder of another kind is refused at once."""
    earlier = None if out is None else earlier_work(Path(out), form)
    return min(if_new if earlier is None else earlier.identity.sampler, NEWEST_SAMPLER)


@dataclass(frozen=True)
class OutputFolder(Generic[AnyManifest]):
    path: Path | None  # without one, nothing is written
    form: type[AnyManifest]
    earlier: AnyManifest | None  # of the work to go on with

    @property
    def blocks(self) -> Path | None:
        return None if self.path is None else self.path / "blocks"

    def begin(self, manifest: AnyManifest) -> None:
        """Store the choices that saved work rests on. A finished result keeps its own manifest."""
        if self.path is not None and not (self.earlier and self.earlier.finished):
            write_manifest(self.path, manifest)

    def with_pixels(self, identity: AnyRun, hashes: Array) -> AnyRun:
        """`identity` with the images' pixels, which an earlier result here must share."""
        whole = replace(identity, pixels=hashlib.sha256(hashes.tobytes()).hexdigest()[:32])
        if self.path is not None:
            earlier_work(self.path, self.form, whole)
        return whole


@contextmanager
def output_folder(
    out: Location | None, form: type[AnyManifest], identity: Struct
) -> Iterator[OutputFolder[AnyManifest]]:
    """Be the folder's only writer."""
    if out is None:
        yield OutputFolder(None, form, None)
        return
    with claim(Path(out), form, identity) as earlier:
        require_replaceable(Path(out) / REPORT, REPORT_MARK)
        yield OutputFolder(Path(out), form, earlier)


@contextmanager
def output_table(
    out: Location | None, begun: Manifest[Struct], header: Sequence[str], of_scores: bool = False
) -> Iterator[tuple[AddRows, Path | None]]:
    """What writes `out` row by row, and the folder for the blocks until the table is whole."""
    path = None if out is None else Path(out)
    with (
        work_beside(path, begun) as blocks,
        growing_table(path, header, of_scores=of_scores) as add,
    ):
        yield add, blocks
