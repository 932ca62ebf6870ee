"""`file.py:factory` and `package.module:factory`."""

import importlib
import importlib.util
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from shaken._errors import ShakenError, explained

MODULE_PREFIX = "shaken_factory_"


def call_factory(spec: str) -> Any:
    where, _, name = spec.rpartition(":")
    is_file = where.endswith(".py")
    if is_file and not Path(where).is_file():
        raise ShakenError(f"{where} does not exist. Check the path in {spec}.")
    # As when Python runs a script, its neighbours can be imported.
    folder = str(Path(where).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        with (
            explained(
                f"Could not build a model from {spec}",
                "Name a function that takes no arguments and returns one.",
            ),
            redirect_stdout(sys.stderr),
        ):
            module = _import_file(Path(where)) if is_file else importlib.import_module(where)
            return getattr(module, name)()
    finally:
        sys.path.remove(folder)


def _import_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(MODULE_PREFIX + path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
