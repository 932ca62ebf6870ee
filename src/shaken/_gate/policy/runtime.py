"""What a policy needs of a model. Any library may stand behind it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shaken._arrays import Array

LOOKS = ("brightness", "contrast", "sharpness", "colour")  # what people can see of a picture


@dataclass(frozen=True)
class CleanPass:
    hashes: Array  # of each image's pixels
    logits: Array
    features: Array | None  # what the model's head received
    descriptors: tuple[Array, ...]  # the `LOOKS`, some values of each layer, and the edges


class Runtime(Protocol):
    """A model with some images in front of it, and the views or noises that it may show them in."""

    @property
    def independent(self) -> bool:
        """Whether each class has a sigmoid of its own, in place of one softmax."""

    def clean(self, features: bool, layers: Sequence[str] | None) -> CleanPass:
        """Without `layers` it gives no descriptors."""

    def shaken(self, draws: Sequence[int], rows: Array) -> Iterator[tuple[int, Array]]:
        """Each of these draws, in any order, with its logits for the images in `rows`."""

    def matmul(self, one: Array, other: Array, /) -> Array:
        """In the runtime's own threads, so that no others compete with them."""
