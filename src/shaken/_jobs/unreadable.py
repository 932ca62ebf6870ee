"""Telling the user which images were skipped."""

from shaken._data.images import Images
from shaken._errors import warn


def name_unreadable(images: Images, reasons: dict[int, str]) -> dict[str, str]:
    named = {images.ids[row]: reason for row, reason in sorted(reasons.items())}
    if named:
        first = "; ".join(f"{name} ({reason})" for name, reason in list(named.items())[:5])
        warn(f"Could not read {len(named)} of {len(images)} images: {first}.")
    return named
