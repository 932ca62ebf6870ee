"""Parses, calls one job, prints."""

import gc
import io
import signal
import sys

from shaken._cli.commands import app
from shaken._engine.allocator import tune_allocator

_MIDDLE_COLLECTIONS_TO_A_FULL_ONE = 1000


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a redirected Windows console has no σ
    tune_allocator()  # the command owns its process
    # So that a job that is told to stop still removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # Importing torch makes millions of objects that live to the end. Searching them all for
    # cycles, again and again and once more on the way out, takes a third of a short command.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _MIDDLE_COLLECTIONS_TO_A_FULL_ONE)
    try:
        app(prog_name="shaken")
    finally:
        gc.freeze()
