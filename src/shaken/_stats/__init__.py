"""Arrays -> numbers. No torch, no files."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Product = Callable[[Array, Array], Array]  # of matrices
