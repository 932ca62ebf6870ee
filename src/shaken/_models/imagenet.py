"""ImageNet's classes, so that WordNet ids and every library's spelling find the same output."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from shaken._data.classes import Classes


@cache
def imagenet_classes(subset: str = "imagenet-1k") -> Classes:
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    synsets = {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}
    first_words = {wnid: text.split(", ")[0] for wnid, text in synsets.items()}
    counts = Counter(first_words.values())
    return Classes(
        tuple(
            word if counts[word] == 1 else f"{word} ({id_})" for id_, word in first_words.items()
        ),
        tuple((wnid, text, *text.split(", ")) for wnid, text in synsets.items()),
    )


def recognise(names: Sequence[str]) -> Classes:
    """ImageNet's classes if these are they in some library's spelling, else just these names."""
    if len(names) == 1000:
        known = imagenet_classes()
        pairs = list(zip(names, known.aliases, strict=True))
        if sum(name in aliases for name, aliases in pairs) >= 990 or tuple(names) == known.ids:
            return Classes(known.ids, tuple((*aliases, name) for name, aliases in pairs))
    own = Classes.named(names)
    if len(names) == 1001 and (rest := recognise(names[1:])).ids == imagenet_classes().ids:
        return Classes(own.ids, ((), *rest.aliases))  # with a background class in front
    return own


def by_wordnet_ids(labels: Sequence[str], outputs: int) -> Classes | None:
    """For a model that names no outputs, on data that is labelled with ImageNet's ids."""
    if outputs not in (1000, 1001) or not all(re.fullmatch(r"n\d{8}", name) for name in labels):
        return None
    return recognise(["background", *imagenet_classes().ids][-outputs:])
