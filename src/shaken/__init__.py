"""Know when to trust an image classifier: shake it and count the votes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shaken._errors import ShakenError, ShakenWarning

# Imported on first use, so that jobs which only read tables never load torch.
_HOMES = {
    "Classifier": "_models.classifier",
    "train": "_jobs.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shaken' has no attribute {name!r}")
    return getattr(import_module(f"shaken.{_HOMES[name]}"), name)
