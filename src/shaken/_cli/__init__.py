"""Parses, calls one job, prints."""

import io
import sys

from shaken._cli.commands import app


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a redirected Windows console has no σ
    app(prog_name="shaken")
