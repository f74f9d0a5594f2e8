import doctest
import importlib
import pkgutil
import re
import shutil
import sys
from unittest import mock

import pytest

import cljax
from docs import generate
from tests.data.test_named import write_mnist
from tests.helpers import ROOT

every_page = pytest.mark.parametrize(
    "page", generate.PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


@pytest.mark.slow
def test_docstring_examples():
    modules = (module.name for module in pkgutil.walk_packages(cljax.__path__, "cljax."))
    modules = (
        name for name in modules if name != "cljax.networks.adapters.nnx"
    )  # It may not import.
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(o.attempted for o in outcomes) > 10 and not any(o.failed for o in outcomes)


@every_page
def test_a_pages_examples_run_and_its_links_and_tables_are_current(page, tmp_path, monkeypatch):
    """A block that starts with a file's name is saved. Small data stand in for downloads."""
    write_mnist(tmp_path / "mnist")
    shutil.unpack_archive(ROOT / "tests/data/tfds.zip", tmp_path)
    monkeypatch.setenv("CLJAX_DATA", str(tmp_path))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "array_record"))
    monkeypatch.setitem(sys.modules, "wandb", mock.MagicMock())
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text("utf-8"), {}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    for code in blocks if page.parent.name != "guides" else ():  # Guides have tests of their own.
        if "import nnx" in code:
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code, "utf-8")
        else:
            exec(code, names)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    assert generate.filled(text) == text, "run `python -m docs.generate`"


def test_every_public_name_exists_and_is_in_the_manual():
    page = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("api", "parts"))
    for name in cljax.__all__:
        found = getattr(cljax, name)
        for member in getattr(found, "__all__", [name]):
            assert re.search(rf"`{member}\b", page), member
