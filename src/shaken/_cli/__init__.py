"""Parses, calls one job, prints."""

import io
import signal
import sys

from shaken._cli.commands import app
from shaken._engine.allocator import tune_allocator


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a redirected Windows console has no σ
    tune_allocator()  # the command owns its process
    # So that a job that is told to stop still removes its temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="shaken")
