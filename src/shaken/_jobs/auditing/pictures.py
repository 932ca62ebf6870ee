"""The small pictures that an audit keeps, so that its report needs no data."""

from collections.abc import Sequence

from shaken._data.images import Rows
from shaken._data.thumbnails import thumbnail
from shaken._engine.engine import Cell
from shaken._noise.settings import Setting
from shaken._report.audit_gallery import Shown, shaken_picture_name
from shaken._workspace.workspace import Workspace


def audit_pictures(
    work: Workspace, rows: Rows, shown: Shown, settings: Sequence[Setting]
) -> dict[str, bytes]:
    """`shown` counts among the `rows` that have votes."""
    pictures = work.thumbnails(rows[shown.rows()].tolist())
    example = work.read(int(rows[shown.example]), views=True)
    for at, setting in enumerate(settings if len(example) else ()):
        pixels = work.engine.shown(example, Cell(setting))
        if pixels is not None:
            pictures[shaken_picture_name(at)] = thumbnail(pixels[0].permute(1, 2, 0).numpy())
    return pictures
