"""Records what a release offers and what it stores, for the tests beside this file.

Run it with the release's own checkout first on the path, and never rewrite what it made:

    PYTHONPATH=CHECKOUT:. python tests/promises/pin.py COMMIT
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import cljax
from tests.promises import stored

COMMANDS = ("report", "reproduce", "predict", "export", "grid")
PUBLIC_MEMBERS = {
    "data.Stream": ("domains", "trained", "classes", "iterate", "stages", "tests"),
    "data.Schema": (
        *("shape", "dtype", "class_names", "counts", "columns", "modality", "encoder", "sizes"),
        *("notes", "describe", "inputs", "to_json", "from_json"),
    ),
}
"""Of these classes, the other members are internal."""


def output_of(command, *arguments):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        importlib.import_module(f"cljax.{command}").main(list(arguments))
    return text.getvalue()


def listed():
    """The names under each heading of --list."""
    blocks = [block.splitlines() for block in output_of("train", "--list").split("\n\n")]
    return {block[0].lower(): [line.split()[0] for line in block[1:]] for block in blocks}


def flags_of(command, *arguments):
    """Each flag that --help offers, and the values that it lists."""
    found = {}
    for entry in re.split(r"\n  (?=-)", output_of(command, *arguments, "--help"))[1:]:
        usage, text = re.split(r"\s{2,}|$", entry, maxsplit=1)
        text = re.sub(r"-\s+", "-", " ".join(text.split()))
        values = re.search(r"\{(.*)\}", usage) or re.search(r"It is one of (.*?)\. Default", text)
        for flag in re.findall(r"--[\w-]+", usage):
            found[flag] = re.split(r", ?", values[1]) if values else []
    return found


def commands():
    names = listed()
    methods = names["stream methods"] + names["episodic methods"]
    found = {f"train {name}": flags_of("train", "--method", name) for name in methods}
    return found | {name: flags_of(name) for name in COMMANDS}


def arguments_of(thing):
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return []
    marks = {"KEYWORD_ONLY": ":", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(thing).parameters.values()
    ]


def public_names():
    """Each name's arguments. A colon marks a keyword-only one, and "=" one with a default."""
    mains = ("train", "report", "predict", "export", "grid")
    things = {f"{name}.main": importlib.import_module(f"cljax.{name}").main for name in mains}
    for name in cljax.__all__:
        thing = getattr(cljax, name)
        if inspect.ismodule(thing):
            things |= {f"{name}.{member}": getattr(thing, member) for member in thing.__all__}
        else:
            things[name] = thing
    found = {}
    for name, thing in things.items():
        made_by_functions = name in ("Trained", "data.Dataset", *PUBLIC_MEMBERS)
        found[name] = [] if made_by_functions else arguments_of(thing)
        if isinstance(thing, type) and not issubclass(thing, Exception):
            fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
            members = {field.name: None for field in fields} | dict(vars(thing))
            for member, value in members.items():
                hidden = member.startswith("_") or member.endswith("_request")  # scikit-learn's.
                if not hidden and member in PUBLIC_MEMBERS.get(name, members):
                    is_field = any(field.name == member for field in fields)
                    found[f"{name}.{member}"] = [] if is_field else arguments_of(value)
    return found


def programs():
    """The Python blocks of each page of the manual that has any."""
    root = Path(cljax.__file__).parent.parent
    found = {}
    for page in (root / "README.md", *sorted(root.glob("docs/**/*.md"))):
        if blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            found[page.relative_to(root).as_posix()] = blocks
    return found


def write_interface(path):
    """A JSON file with a line for each name, command and page."""
    offered = {"names": public_names(), "list": listed(), "flags": commands()}
    parts = []
    for part, entries in (offered | {"programs": programs()}).items():
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        parts.append(f'"{part}": {{\n' + ",\n".join(lines) + "}")
    path.write_text("{" + ",\n".join(parts) + "}\n", "utf-8")


if __name__ == "__main__":
    stem = Path(__file__).resolve().parent / sys.argv[1]
    write_interface(stem.with_suffix(".json"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        stored.write_all()
        shutil.make_archive(str(stem), "xztar", scratch, owner="root", group="root")
