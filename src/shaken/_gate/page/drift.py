"""Drift in the user's terms."""

from collections.abc import Mapping, Sequence

from shaken._gate.drift import SCORE
from shaken._gate.records import DriftSign
from shaken._report.page import Gallery, Section, Tile
from shaken._report.words import series

CHANGES_SHOWN = 4

_LESS_AND_MORE = {
    "brightness": ("darker", "brighter"),
    "contrast": ("lower in contrast", "higher in contrast"),
    "sharpness": ("blurrier", "grainier or sharper"),
    "colour": ("less colourful", "more colourful"),
    SCORE: ("harder for the model", "easier for the model"),
}
_OF_A_LAYER = ("plainer in shape or texture", "stranger in shape or texture")


def in_words(sign: str, has_risen: bool) -> str:
    less, more = _LESS_AND_MORE.get(sign, _OF_A_LAYER)
    return more if has_risen else less


def another_mix(grown: str) -> str:
    return f"another mix of classes (more {grown})"


def changes_in_words(changes: Sequence[DriftSign]) -> str:
    return series([change.what for change in changes[:CHANGES_SHOWN]])


def drift_message(changes: Sequence[DriftSign]) -> str:
    return (
        f"The images differ from the calibration's: {changes_in_words(changes)}. So the guarantee "
        "lapses. Fix the cause, or review these images and run shaken learn."
    )


def what_changed(
    changes: Sequence[DriftSign], pictures: Mapping[str, bytes], ordinary: Mapping[str, bytes]
) -> list[Section]:
    if not changes:
        return []
    strips = [
        (
            change.what,
            [
                Tile(pictures.get(name), name, [f"New, and {change.what}."])
                for name in change.examples
            ],
        )
        for change in changes[:CHANGES_SHOWN]
    ]
    if ordinary:
        strips.append(
            (
                "in calibration",
                [Tile(jpeg, name, ["An ordinary one."]) for name, jpeg in ordinary.items()],
            )
        )
    return [Section("What has changed", [Gallery("The images that show it most.", strips)])]
