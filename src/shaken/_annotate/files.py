"""The files of a finished pool. Its ledger is the source of them all."""

from pathlib import Path

from msgspec.structs import replace

from shaken._annotate.records import PoolIdentity, PoolManifest
from shaken._annotate.result import Annotation
from shaken._annotate.state import PoolState
from shaken._annotate.teaching import MODEL
from shaken._data.classes import Classes
from shaken._errors import ShakenError
from shaken._store.contents import REPORT
from shaken._store.manifest import MANIFEST, read_manifest, require_unchanged, write_manifest
from shaken._store.model import WEIGHTS, ModelManifest
from shaken._store.output import (
    REPORT_MARK,
    discard,
    replacing_own,
    require_replaceable,
    set_aside,
    write_report,
)
from shaken._store.tables import csv_line

LABELS = "labels.csv"

_MARK = b"image,label,by,p_correct"


def require_own_files(folder: Path) -> None:
    require_replaceable(folder / LABELS, _MARK)
    require_replaceable(folder / REPORT, REPORT_MARK)
    _require_own_model(folder / MODEL)


def _require_own_model(folder: Path) -> None:
    """Each round of training replaces it."""
    manifest = read_manifest(folder, ModelManifest) if (folder / MANIFEST).exists() else None
    is_from_train = manifest is not None and manifest.training.data  # a pool's names no data
    if folder.is_symlink() or is_from_train or (manifest is None and (folder / WEIGHTS).exists()):
        raise ShakenError(
            f"{folder} is not this pool's model, and would be replaced. Move it away."
        )
    if manifest is not None:
        require_unchanged(folder, manifest)


def write_pool_files(folder: Path, result: Annotation, state: PoolState) -> None:
    table = result.to_arrow()
    rows = [table.column_names, *zip(*table.to_pydict().values(), strict=True)]
    with replacing_own(folder / LABELS, _MARK) as scratch:
        scratch.write_bytes("".join(map(csv_line, rows)).encode())
    write_report(folder / REPORT, result.to_html())
    _rename_the_models_classes(folder / MODEL, state)
    write_manifest(folder, PoolManifest(identity=PoolIdentity(), finished=True))


def withdraw_pool_files(folder: Path) -> None:
    """Their guarantee may no longer hold."""
    if (folder / LABELS).exists():
        write_manifest(folder, PoolManifest(identity=PoolIdentity()))
        discard(folder / REPORT)
        set_aside(folder / LABELS)


def _rename_the_models_classes(folder: Path, state: PoolState) -> None:
    """People may have changed them since it was trained."""
    if state.ranking is None or not (folder / MANIFEST).exists():
        return
    manifest = read_manifest(folder, ModelManifest)
    names = Classes.named(list(map(state.ledger.name_of, state.ranking.round.classes))).ids
    if len(names) == len(manifest.classes) and names != manifest.classes:
        write_manifest(folder, replace(manifest, classes=names))
