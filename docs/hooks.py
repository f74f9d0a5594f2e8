"""A MkDocs hook. It adds the README as the home page, and a reference made from the docstrings."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

import cljax

ROOT = Path(__file__).parent.parent
_COMMANDS = ("train --method derpp", "grid", "report", "predict", "score", "export", "reproduce")


def _documented(objects) -> str:
    paths = (f"{each.__module__}.{each.__name__}" for each in objects)
    return "".join(f"::: {path}\n\n" for path in paths if path.startswith("cljax."))


def _help(command: str) -> str:
    words = [sys.executable, "-m", *f"cljax.{command} --help".split()]
    text = subprocess.run(words, capture_output=True, encoding="utf-8", check=True).stdout
    return f"## {command}\n\n```text\n{text}```\n\n"


def _reference() -> dict[str, str]:
    public = {name: getattr(cljax, name) for name in cljax.__all__}
    modules = {name: each for name, each in public.items() if inspect.ismodule(each)}
    others = [each for name, each in public.items() if name not in modules]
    methods = [each for each in others if each.__module__.startswith("cljax.methods.")]
    pages = {
        "commands": "# Commands\n\n" + "".join(map(_help, _COMMANDS)),
        "core": "# cljax\n\n" + _documented(each for each in others if each not in methods),
        "learners": "# Learners\n\n" + _documented(methods),
    }
    for name, module in modules.items():
        members = (getattr(module, member) for member in module.__all__)
        own = _documented(filter(callable, members))
        pages[name] = f"# cljax.{name}\n\n{module.__doc__.splitlines()[0]}\n\n{own}"
    return pages


def on_files(files, config):
    beside = {"index.md": ROOT / "README.md", "CHANGELOG.md": ROOT / "CHANGELOG.md"}
    top = {n: path.read_text("utf-8").replace("](docs/", "](") for n, path in beside.items()}
    further = (ROOT / "results/README.md").read_text("utf-8")
    top["further-results.md"] = further.replace("](../docs/", "](")
    pages = {f"reference/{name}.md": text for name, text in _reference().items()}
    config.nav.append({"Reference": list(pages)})
    for name, text in (top | pages).items():
        files.append(File.generated(config, name, content=text))
    linked = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("examples/*.py")]
    for path in (ROOT / "LICENSE", ROOT / "CITATION.cff", *linked):
        name = path.relative_to(ROOT).as_posix()
        files.append(
            File.generated(config, name, abs_src_path=str(path), inclusion=InclusionLevel.INCLUDED)
        )
    return files


def on_page_markdown(markdown, **_):
    """The repository's other files stand beside the pages on the site."""
    markdown = markdown.replace("results/README.md", "further-results.md")
    return re.sub(r"\]\(((?:\.\./)*)\.\./(examples/|further-results)", r"](\1\2", markdown)
