"""Writes reference.md from the public signatures and docstrings: `python docs/reference.py`."""

import ast
import inspect
import re
from pathlib import Path

import shaken
from shaken._options import MEANINGS
from shaken._report.result import Result

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
# Reference

`python docs/reference.py` makes this page from the docstrings. A command has its function's name
and options, with hyphens for underscores. A heading leaves out the optional keywords."""


def paragraphs(text):
    """Each on one line, without the examples."""
    parts = [" ".join(part.split()) for part in (text or "").split("\n\n")]
    return [part for part in parts if part and not part.startswith(">>>")]


def bullet(name, meaning):
    return f"- `{name}`: {meaning}"


def names(listed):
    return ", ".join(f"`{name}`" for name in listed)


def spelled(parameter):
    has_value = parameter.default not in (None, parameter.empty)
    return f"{parameter.name}={parameter.default!r}" if has_value else parameter.name


def call(name, function):
    """Without its optional keywords."""
    kept = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind < each.KEYWORD_ONLY
        or (each.kind == each.KEYWORD_ONLY and each.default is each.empty)
    ]
    return name + str(inspect.Signature([each for each in kept if each.name != "self"]))


def described(function):
    """Its text, its own parameters, and the names of those that jobs share."""
    text, _, arguments = inspect.getdoc(function).partition("\nArgs:\n")
    parameters = inspect.signature(function).parameters if arguments else {}
    entries = re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.M)
    meanings = {name: " ".join(meaning.split()) for name, meaning in entries}
    shared = [name for name in meanings if meanings[name] == MEANINGS.get(name)]
    own = [bullet(spelled(parameters[n]), meanings[n]) for n in meanings if n not in shared]
    if shared:
        own.append(f"- Shared: {names(spelled(parameters[name]) for name in shared)}.")
    return [" ".join(paragraphs(text)), "\n".join(own)]


def function_entry(name):
    function = getattr(shaken, name)
    result = getattr(function.__annotations__["return"], "__name__", None)
    arrow = f" → `{result}`" if result in shaken.__all__ else ""
    return [f"### `{call(name, function)}`{arrow}", *described(function)]


def members_of(kind):
    """The public ones, each with its docstring or else the comment on its line."""
    found = {}
    for base in (base for base in kind.__mro__[::-1] if base.__module__.startswith("shaken.")):
        source = inspect.getsource(base)
        body = ast.parse(source).body[0].body
        fields = [each.target for each in body if isinstance(each, ast.AnnAssign)]
        fields += [each.targets[0] for each in body if isinstance(each, ast.Assign)]
        for node in (node for each in body for node in ast.walk(each)):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                fields.append(node)
        for node in fields:
            name = ast.unparse(node).removeprefix("self.")
            comment = source.splitlines()[node.lineno - 1].partition("  # ")[2]
            found[name] = found.get(name) or (comment and comment[0].upper() + comment[1:] + ".")
        for name in (each.name for each in body if isinstance(each, ast.FunctionDef)):
            member = getattr(kind, name)
            name = call(name, member) if inspect.isfunction(member) else name
            found[name] = " ".join(paragraphs(inspect.getdoc(member)))
    return {name: meaning for name, meaning in found.items() if not name.startswith("_")}


def member_list(members, told):
    """`told` holds the meanings that the page has given, so that it gives each once."""
    new = [member for member in members.items() if member[1] and member not in told]
    bare = [name for name in members if name not in dict(new)]
    told.update(new)
    lines = [bullet(*member) for member in new]
    return "\n".join(lines + [f"- {'Also ' * bool(new)}{names(bare)}."] * bool(bare))


def class_entry(name, told):
    kind = getattr(shaken, name)
    members = members_of(kind)
    if issubclass(kind, Result):
        members = {each: members[each] for each in members if each not in members_of(Result)}
    return [f"### `{name}`", *described(kind), member_list(members, told)]


def reference():
    public = [name for name in shaken.__all__ if name not in ("stats", *shaken.stats.__all__)]
    classes = [name for name in public if inspect.isclass(getattr(shaken, name))]
    of_arrays = {name: getattr(shaken.stats, name) for name in shaken.stats.__all__}
    functions = {name: each for name, each in of_arrays.items() if inspect.isfunction(each)}
    told = set()
    parts = [
        OPENING,
        "## Shared options",
        "\n".join(bullet(*entry) for entry in MEANINGS.items()),
        "## Functions",
        *(part for name in public if name not in classes for part in function_entry(name)),
        "## Classes",
        "Each result with a report has these members.",
        member_list(members_of(Result), told),
        *(part for name in classes for part in class_entry(name, told)),
        "## `shaken.stats`",
        "Each docstring has the source and an example. `certify` and `knee` are in `shaken` too.",
        "\n".join(bullet(call(name, each), first_line(each)) for name, each in functions.items()),
        f"Its classes are {names(name for name in of_arrays if name not in functions)}.",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def first_line(documented):
    return inspect.getdoc(documented).partition("\n")[0]


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
