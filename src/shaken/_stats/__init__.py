"""Arrays -> numbers. No torch, no files."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
