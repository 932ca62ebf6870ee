"""Names stay text in messages, in progress, on the terminal and in Markdown."""

import io
import sys
import warnings
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import shaken
from shaken._cli.run import run
from shaken._errors import warn
from shaken._progress import progress_bar, say
from shaken._report.page import Page, Section, Step, Table
from shaken._report.text import to_markdown, to_text

STEERING = "\x1b\x07\x08\x9b\r\u202e\udcff"
NAME = f"good{STEERING}[2J[/bold]:smile:"


def assert_harmless(text):
    assert "good" in text and not set(STEERING) & set(text)


def test_warnings_and_errors_in_python():
    with pytest.warns(shaken.ShakenWarning) as caught:
        warn(NAME)
    assert_harmless(str(caught[0].message))
    with pytest.raises(shaken.ShakenError) as refusal:
        shaken.load(NAME)
    assert_harmless(str(refusal.value))


def test_notes_and_progress(capsys, monkeypatch):
    say(NAME, True)
    assert capsys.readouterr().err == "good???????[2J[/bold]:smile:\n"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar(NAME, 1, True) as advance:
        advance(1)
    assert "good???????[2J[/bold]:smile:" in capsys.readouterr().err


def test_every_part_of_a_page():
    table, step = Table(NAME, [NAME], [[NAME]]), Step(NAME, NAME)
    page = Page(
        NAME,
        NAME,
        key=table,
        sections=[Section(NAME, [table])],
        cautions=[NAME],
        decision=[NAME],
        steps=[step],
    )
    assert_harmless(to_text(page, [NAME]))
    assert_harmless(to_markdown(page))


@pytest.mark.filterwarnings("always")
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_printed_table_and_a_librarys_warning(net, few, monkeypatch, capsys, is_terminal):
    def model(pixels):
        warnings.warn(NAME, stacklevel=1)
        return net(pixels)

    monkeypatch.setattr(sys, "stdout", stdout := io.StringIO())
    stdout.isatty = lambda: is_terminal
    given = {"model": model, "data": few[0][:5], "classes": ["good\x1b[2J", *"123456789"]}
    monkeypatch.setattr("shaken._cli.printing.printed", lambda *_: "")
    run("predict", given | {"out": Path("-"), "as_json": False, "verbose": False}, None)
    assert_harmless(capsys.readouterr().err)
    assert stdout.getvalue().count("\n") == 6 and ("\x1b" in stdout.getvalue()) != is_terminal


@pytest.mark.parametrize(
    "name",
    ["<b>[a](b)|*c* `d` ~~e~~ &amp; ![f](g)", "# a", "- a", "+ a", "---", "1. a", "2) a", "> a"],
)
def test_markdown_shows_a_name_as_it_is(name):
    page = Page(name, name, decision=[name], key=Table("", [name], [[name]]), cautions=[name])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(to_markdown(page))
    shown = ["".join(part.content for part in each.children) for each in tokens if each.children]
    assert shown == [name] * 4 + [f"Take care. {name}", f"{name}."]


@pytest.mark.parametrize("name", ["@all", "http://a.b", "www.a.b", "a@b.c", ":tada:", "GH-1", "#1"])
def test_markdown_mentions_and_links_nothing(name):
    text = to_markdown(Page("", "", decision=[f"a {name}"]))
    assert f" {name}" not in text and f" {name}" in text.replace("\u200b", "").replace("\\", "")
