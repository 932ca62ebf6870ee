"""Which of an audit's images are worth a look, and their captions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shaken._arrays import Array
from shaken._audit.page.setting_names import noise_name, setting_name
from shaken._audit.stability import NO_ANSWER, PerImage, Votes
from shaken._audit.summary import SettingResult
from shaken._report.page import Gallery, Tile

_MOST_SETTINGS, _MOST_PICTURES = 24, 30  # the pictures of each setting
_LEAST_STABLE, _MOST_STABLE = 4, 2  # of a class
_CLASSES_NAMED = 2


@dataclass(frozen=True)
class GalleryRows:
    focus: int  # the setting that tells the most
    settings: list[int]
    example: int
    rows: list[int]  # all that need a picture


def shaken_picture_name(setting: int) -> str:
    return f"/shaken/{setting}"


def is_sound(result: SettingResult) -> bool:
    """Whether low entropy here can mean stability."""
    return result.sigma > 0 and not result.fallback_classes and not result.invalid_votes


def choose_shown(results: list[SettingResult], found: Votes, images: list[PerImage]) -> GalleryRows:
    sound = [at for at, result in enumerate(results) if is_sound(result)]
    sound = [at for at in sound if results[at].entropy is not None] or sound
    sound = sound or list(range(len(results)))
    # Where about a fifth of the votes flip, stable and unstable images are both plentiful.
    focus = min(sound, key=lambda at: abs(results[at].flips - 0.2))
    heaviest = {noise_name(r): r.flips for r in sorted(results, key=lambda r: r.sigma)}
    ranked = sorted(
        range(len(results)), key=lambda at: (at != focus, -heaviest[noise_name(results[at])])
    )
    settings = sorted(ranked[:_MOST_SETTINGS])
    flips = np.mean([images[at].flips for at in sound], 0)
    typical = int(
        np.argmin(np.abs(flips - np.median(flips)) + (found.image_classes != found.clean))
    )
    rows, every = [typical], np.ones(len(flips), bool)
    for at in settings:
        for least, most in _extremes(images[at], found, every).values():
            rows += least + most
    return GalleryRows(focus, settings, typical, rows)


def _extremes(here: PerImage, found: Votes, among: Array) -> dict[int, tuple[list[int], list[int]]]:
    """For the classes that flip most, their least and their most stable rows."""
    entropy = here.flips if here.entropy is None else here.entropy
    extremes, room = {}, _MOST_PICTURES
    for group in np.argsort(-found.class_means(here.flips), kind="stable").tolist():
        rows = np.flatnonzero((found.image_classes == group) & among)
        rows = rows[np.lexsort((here.certainty[rows], -entropy[rows], -here.flips[rows]))].tolist()
        most = min(_MOST_STABLE, len(rows) // 2)
        least = min(_LEAST_STABLE, len(rows) - most)
        if rows:
            extremes[group] = rows[:least], rows[::-1][:most]
        if (room := room - least - most) <= 0:
            break
    return extremes


def _tally(votes: Array, names: Sequence[str], result: SettingResult) -> str:
    if result.entropy is None:  # there was one pass
        return f"With it: “{names[votes[0]]}”."
    counts = Counter(votes.tolist()).most_common(_CLASSES_NAMED)
    parts = [f"{count} for “{names[vote]}”" for vote, count in counts]
    if others := len(votes) - sum(count for _, count in counts):
        parts.append(f"{others} for others")
    return f"Votes: {', '.join(parts)}."


def galleries(
    results: Sequence[SettingResult],
    setting: int,
    names: Sequence[str],
    found: Votes,
    images: PerImage,
    example: int,
    pictures: dict[str, bytes],
) -> list[Gallery]:
    result, names = results[setting], [*names, NO_ANSWER]  # which INVALID, as −1, picks

    def tile(row: int, heading: str) -> Tile:
        lines = [f"{heading} Without noise: “{names[found.clean[row]]}”."]
        lines.append(_tally(found.votes[setting][row], names, result))
        return Tile(pictures[found.ids[row]], found.ids[row], lines)

    # Only images whose picture was stored can be shown.
    kept = np.array([image in pictures for image in found.ids])
    word, by_class = "Answered" if found.labels is None else "Labelled", []
    for at, (least, most) in _extremes(images, found, kept).items():
        tiles = [tile(row, "Least stable.") for row in least]
        by_class.append(
            (f"{word} “{names[at]}”", tiles + [tile(row, "Most stable.") for row in most])
        )
    if len(by_class) > _MOST_PICTURES // 3:  # few images a class, which would leave the rows empty
        by_class = [
            (
                "",
                [replace(t, lines=[f"{title}.", *t.lines]) for title, own in by_class for t in own],
            )
        ]
    growing = []
    for at, other in sorted(enumerate(results), key=lambda pair: pair[1].sigma):
        if noise_name(other) == noise_name(result):
            picture = pictures.get(shaken_picture_name(at), pictures.get(found.ids[example]))
            strength = f"Strength {other.sigma:g}{', as chosen' if at == setting else ''}."
            growing.append(
                Tile(picture, "", [strength, _tally(found.votes[at][example], names, other)])
            )
    return [
        Gallery(
            f"Image {found.ids[example]}, which the model calls “{names[found.clean[example]]}”, "
            "as the noise grows. Noise inside the model leaves the picture as it is.",
            [("", growing)],
        ),
        Gallery(f"The classes whose votes flip most under {setting_name(result)}.", by_class),
    ]
