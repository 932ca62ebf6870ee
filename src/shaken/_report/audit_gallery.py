"""Which of an audit's images are worth a look, and their captions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shaken._report.page import Gallery, Section, Tile
from shaken._report.words import noise_name, setting_name
from shaken._stats import Array
from shaken._stats.audit_summary import SettingResult
from shaken._stats.stability import PerImage, Votes
from shaken._stats.votes import INVALID
from shaken._store.audit import AuditSummary

_MOST_PICTURES = 600


@dataclass(frozen=True)
class Shown:
    focus: int  # the setting that tells the most
    extremes: dict[int, tuple[list[int], list[int]]]  # class -> its least and most stable rows
    example: int

    def rows(self) -> list[int]:
        rows = [self.example]
        for least, most in self.extremes.values():
            rows += least + most
        return rows


def shaken_picture_name(setting: int) -> str:
    return f"/shaken/{setting}"


def is_sound(result: SettingResult) -> bool:
    """Whether low entropy here can mean stability."""
    return result.sigma > 0 and not result.fallback_classes and not result.invalid_votes


def choose_shown(results: list[SettingResult], found: Votes, images: list[PerImage]) -> Shown:
    sound = [at for at, result in enumerate(results) if is_sound(result)]
    sound = [at for at in sound if results[at].entropy is not None] or sound
    sound = sound or list(range(len(results)))
    # Where about a fifth of the votes flip, stable and unstable images are both plentiful.
    focus = min(sound, key=lambda at: abs(results[at].flips - 0.2))
    here, groups = images[focus], found.groups
    entropy = here.flips if here.entropy is None else here.entropy
    order = np.lexsort((here.certainty, -entropy, -here.flips, groups))
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    members.sort(key=lambda rows: -here.flips[rows].mean())
    each = 3 if len(members) <= 50 else 1
    extremes = {
        int(groups[rows[0]]): (
            rows[: min(each, (len(rows) + 1) // 2)].tolist(),
            rows[::-1][: min(each, len(rows) // 2)].tolist(),
        )
        for rows in members[: _MOST_PICTURES // 2]
    }
    flips = np.mean([images[at].flips for at in sound], 0)
    typical = np.argmin(np.abs(flips - np.median(flips)) + (groups != found.clean))
    return Shown(focus, extremes, int(typical))


def _tally(votes: Array, names: Sequence[str], result: SettingResult) -> str:
    if result.entropy is None:  # there was one pass
        return "invalid" if votes[0] == INVALID else str(names[votes[0]])
    counts = Counter(votes.tolist()).most_common()
    parts = [f"{count}× {'invalid' if at == INVALID else names[at]}" for at, count in counts[:3]]
    if len(counts) > 3:
        parts.append("…")
    return ", ".join(parts)


def galleries(
    summary: AuditSummary,
    names: Sequence[str],
    found: Votes,
    shown: Shown,
    pictures: dict[str, bytes],
) -> list[Section]:
    results = summary.results
    where = setting_name(results[shown.focus])

    def tile(row: int, heading: str) -> Tile:
        votes = _tally(found.votes[shown.focus][row], names, results[shown.focus])
        return Tile(pictures.get(found.ids[row]), found.ids[row], [heading, votes])

    by_class = []
    for at, (least, most) in shown.extremes.items():
        tiles = [tile(row, "least stable") for row in least]
        by_class.append((names[at], tiles + [tile(row, "most stable") for row in most]))
    example, strips = found.ids[shown.example], dict[str, list[Tile]]()
    for at, result in sorted(enumerate(results), key=lambda pair: pair[1].sigma):
        picture = pictures.get(shaken_picture_name(at), pictures.get(example))
        lines = [f"σ = {result.sigma:g}", _tally(found.votes[at][shown.example], names, result)]
        strips.setdefault(noise_name(result), []).append(Tile(picture, "", lines))
    return [
        Section(
            "One image as σ grows",
            [
                Gallery(
                    f"Image {example}, which the clean model calls "
                    f"{names[found.clean[shown.example]]}"
                    ", with its votes. Noise on weights leaves the picture as it is.",
                    list(strips.items())[:10],
                )
            ],
        ),
        Section(
            "The least and most stable images",
            [Gallery(f"Votes under {where}. The weakest classes come first.", by_class)],
        ),
    ]
