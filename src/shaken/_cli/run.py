"""Call one job, print its result, and set the exit status."""

import io
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

import typer
from typer.core import TyperCommand

import shaken
from shaken._errors import as_written, printable

BAD_INPUT, NOT_MET, INTERRUPTED = 2, 3, 130

Met = Callable[[Any], bool]  # of a job's result


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    text = message if isinstance(message, str) else as_written(message)
    print("Warning:", *map(printable, text.splitlines()), file=sys.stderr)


class _TableOnTerminal(io.StringIO):
    """A table that is piped keeps its names whole, but this one must not steer the terminal."""

    def __init__(self, terminal: TextIO) -> None:
        super().__init__()
        self._terminal = terminal

    def write(self, text: str) -> int:
        return self._terminal.write("\n".join(map(printable, re.split(r"\r?\n", text))))


class WithSeveralLabels(TyperCommand):
    """`--labels a.csv b.csv`, as a shell's pattern gives it, names two tables of labels."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if words[-2:-1] == ["--labels"] and _holds_no_decisions(Path(word)):
                words.append("--labels")
            words.append(word)
        return super().parse_args(ctx, words)


def _holds_no_decisions(path: Path) -> bool:
    from shaken._store.tables import open_table

    if not path.is_file():
        return False
    with suppress(shaken.ShakenError), open_table(path) as table:
        return table.find(["accepted"]) is None
    return True


def _function(job: str) -> Any:
    if job != "report":
        return getattr(shaken, job)
    from shaken._load import write_reports  # `report` returns only the path

    return write_reports


def run(job: str, given: dict[str, Any], met: Met | None) -> None:
    from shaken._cli.printing import filler, printed, shareable
    from shaken._report.words import filling_in
    from shaken._store.files import to_json

    given = {name: value for name, value in given.items() if value is not None}
    as_json, verbose = given.pop("as_json"), given.pop("verbose")
    keywords = dict(given)
    if len(keywords.get("glob") or ()) == 1:  # the job refuses several, and so none is dropped
        (keywords["glob"],) = keywords["glob"]
    positional = keywords.pop("runs", ())
    if "decisions" in keywords:
        positional = keywords.pop("gate"), *keywords.pop("decisions")
    table_on_stdout = str(keywords.get("out")) == "-"
    if not keywords.get("progress", True) or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if table_on_stdout and (as_json or job not in ("predict", "triage", "label", "suspects")):
            raise shaken.ShakenError("--out - prints a table, and nothing beside it. Name a path.")
        stdout = sys.stderr  # a model's own prints must not end up in the JSON
        if table_on_stdout:
            stdout = _TableOnTerminal(sys.stdout) if sys.stdout.isatty() else sys.stdout
        fill = filler(job, shareable(given))
        with warnings.catch_warnings(), redirect_stdout(stdout), filling_in(fill):
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", module="PIL")  # such images are named, or harmless
            result = _function(job)(*positional, **keywords)
    except shaken.ShakenError as error:
        print(f"Error: {as_written(error)}", file=sys.stderr)
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from the saved work.", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    if as_json:
        print(to_json(result.to_dict()))
    else:
        text = printed(job, given, result, verbose)
        print(text, file=sys.stderr if table_on_stdout else sys.stdout)
    if met is not None and not met(result):
        raise typer.Exit(NOT_MET)
