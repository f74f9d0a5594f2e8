"""Imports run one way, in the order of the table in docs/architecture.md."""

import ast
import re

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
