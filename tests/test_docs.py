import doctest
import importlib
import pkgutil
import re

import pytest

import cljax
from docs import generate
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_docstring_examples():
    modules = (module.name for module in pkgutil.walk_packages(cljax.__path__, "cljax."))
    outcomes = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(o.attempted for o in outcomes) > 10 and not any(o.failed for o in outcomes)


@every_page
def test_a_pages_examples_run_its_links_lead_somewhere_and_its_tables_are_current(page):
    text, names = page.read_text("utf-8"), {}
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists()
    assert generate.filled(text) == text, "run `python -m docs.generate`"


def test_every_public_name_exists_and_is_on_the_api_page():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    for name in cljax.__all__:
        found = getattr(cljax, name)
        for member in getattr(found, "__all__", [name]):
            assert re.search(rf"`{member}\b", page), member
