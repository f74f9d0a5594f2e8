"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import difflib
import graphlib
import itertools
import re

from cljax.methods.registry import METHODS
from tests.helpers import ROOT


def test_no_module_imports_from_a_higher_layer():
    rows = re.findall(
        r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.MULTILINE
    )
    depths = {name: depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (ROOT / "cljax").rglob("*.py"):
        own = path.relative_to(ROOT / "cljax").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "cljax":
                for name in node.names:
                    part = f"{node.module}.{name.name}".split(".")[1]
                    assert depths[part] >= depths[own], f"{path} imports {part}"


def imports_of(path):
    """Every file of cljax that one imports, also inside a function or for type checking."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "cljax":
            module = ROOT / node.module.replace(".", "/")
            for name in node.names:
                places = (module / name.name / "__init__.py", module / f"{name.name}.py")
                places += (module.with_suffix(".py"), module / "__init__.py")
                yield next(place for place in places if place.exists())


def test_no_file_imports_itself_through_others():
    graph = {path: set(imports_of(path)) for path in (ROOT / "cljax").rglob("*.py")}
    assert ROOT / "cljax/data/schema/units.py" in graph[ROOT / "cljax/model/trained.py"]
    graphlib.TopologicalSorter(graph).prepare()


def test_no_two_modules_have_one_name_or_names_that_differ_by_a_letter():
    """A method's file is named as its paper names it, so `er` stands beside `der`."""
    methods = {entry.factory.split(":")[0].split(".")[1] for entry in METHODS.values()}
    paths = (path for path in (ROOT / "cljax").rglob("*.py") if path.stem != "__init__")
    names = [path.stem for path in paths if path.stem not in methods]
    for first, second in itertools.combinations(names, 2):
        edits = difflib.SequenceMatcher(a=first, b=second).get_opcodes()
        changed = sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in edits if tag != "equal")
        assert changed > 1, (first, second)
