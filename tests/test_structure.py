"""The rules on the source's shape that import-linter doesn't hold."""

import ast
from collections import Counter

from helpers import ROOT

SOURCE = ROOT / "src"
NODES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_text("utf-8")))
    )
    for path in SOURCE.rglob("*.py")
}


def imported(nodes):
    """Also inside functions, and for the type checker alone."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in NODES else node.module


def test_no_two_classes_share_a_name():
    classes = [node for nodes in NODES.values() for node in nodes if isinstance(node, ast.ClassDef)]
    counts = Counter(each.name.lstrip("_") for each in classes)
    assert counts["Gate"] and not [name for name, count in counts.items() if count > 1]


def test_no_two_files_import_each_other():
    edges = {(module, other) for module, nodes in NODES.items() for other in imported(nodes)}
    assert ("shaken", "shaken._errors") in edges
    assert not sorted(edge for edge in edges if edge[::-1] in edges)
