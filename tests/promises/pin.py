"""Records what a release offers and what it stores, for the tests beside this file.

Run it with the release's own checkout first on the path, and never rewrite what it made:

    PYTHONPATH=CHECKOUT python tests/promises/pin.py COMMIT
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
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

import cljax

TINY = {
    "stream": "--data first.npz second.npz --width 3 --batch-size 8 --epochs 1",
    "episodic": "--data few.npz shots.npz --width 3 --network mlp --ways 2 --shots 2 --queries 1 "
    "--test-queries 1 --episodes 12 --meta-batch 2 --test-episodes 2",
}
SIZES = {"memory-size": 6, "replay-size": 2, "components": 2, "pathways": 2, "anchors": 4}
READERS = {
    "table": "--method er --data week1.csv week2.csv --width 3 --batch-size 8 --epochs 1",
    "images": "--method er --data images --scenario splits --stages 2 --width 3 --batch-size 4 "
    "--epochs 1 --memory-size 6",
}
STREAM_MEMBERS = ("domains", "trained", "classes", "iterate", "stages", "tests")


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
    return found | {name: flags_of(name) for name in ("report", "reproduce")}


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
    things = {f"{n}.main": importlib.import_module(f"cljax.{n}").main for n in ("train", "report")}
    for name in cljax.__all__:
        thing = getattr(cljax, name)
        if inspect.ismodule(thing):
            things |= {f"{name}.{member}": getattr(thing, member) for member in thing.__all__}
        else:
            things[name] = thing
    found = {}
    for name, thing in things.items():
        made_by_functions = name in ("Trained", "data.Dataset", "data.Stream")
        found[name] = [] if made_by_functions else arguments_of(thing)
        if isinstance(thing, type) and not issubclass(thing, Exception):
            fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
            members = {field.name: None for field in fields} | dict(vars(thing))
            for member, value in members.items():
                hidden = member[0] == "_" or (
                    name == "data.Stream" and member not in STREAM_MEMBERS
                )
                if not hidden:
                    is_field = any(field.name == member for field in fields)
                    found[f"{name}.{member}"] = [] if is_field else arguments_of(value)
    return found


def write_data(folder):
    """Inputs that no library's version can change. Returns some of each kind to predict on."""
    x = (np.arange(160 * 4) ** 2 % 251).reshape(160, 4) / 50
    y = np.arange(160) % 4
    x += 3 * np.eye(4)[y]
    for name, table, rows in (("first", "week1", y < 2), ("second", "week2", y >= 2)):
        np.savez(folder / f"{name}.npz", x=x[rows][:40], y=y[rows][:40])
        lines = [f"{','.join(map(str, a))},kind {b}" for a, b in zip(x[rows], y[rows], strict=True)]
        (folder / f"{table}.csv").write_text("\n".join(["a,b,c,d,label", *lines[:40]]), "utf-8")
    for name, scale in (("few", 1), ("shots", -2)):
        np.savez(folder / f"{name}.npz", x=scale * x, y=np.arange(160) % 16)
    images = (np.arange(40 * 48) ** 2 % 251).astype(np.uint8).reshape(40, 4, 4, 3)
    for index, image in enumerate(images):
        (folder / "images" / f"kind {index % 4}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "images" / f"kind {index % 4}" / f"{index:02}.png")
    return x[:4], images[:4]


def predictions(folder, flags, x, images):
    run = cljax.load_run(folder)
    if "--ways" in flags:
        run = run.adapt(x + 1, [0, 1, 0, 1])
    return run.predict(images if "images" in flags else x).probabilities


def write_runs(folder):
    from cljax import train

    inputs, requests, found = write_data(folder), dict(READERS), {}
    for family, flags in TINY.items():
        for method in listed()[f"{family} methods"]:
            offered = flags_of("train", "--method", method)
            sizes = " ".join(f"--{n} {size}" for n, size in SIZES.items() if f"--{n}" in offered)
            requests[method] = f"--method {method} {flags} {sizes}"
    for name, request in requests.items():
        flags, rows = request.split(), []
        assert train.main([*flags, "--out", f"finished/{name}"], callback=rows.append) == 0
        last = rows[-1]["step"]

        def stop(row, last=last):
            if row["step"] == last - 2 and "loss" in row:
                signal.raise_signal(signal.SIGTERM)

        with mock.patch("cljax.experiment.execution._CALL_SECONDS", 0):
            assert train.main([*flags, "--out", f"stopped/{name}"], callback=stop) == 1
        (folder / "finished" / name / "accuracy.png").unlink()
        answer = predictions(folder / "finished" / name, flags, *inputs)
        found[name] = {"flags": flags, "probabilities": answer.tolist()}
    (folder / "expected.json").write_text(json.dumps(found), "utf-8")


if __name__ == "__main__":
    stem = Path(__file__).resolve().parent / sys.argv[1]
    offered = {"names": public_names(), "list": listed(), "flags": commands()}
    parts = (
        json.dumps(part) + ":{\n" + json.dumps(entries)[1:].replace("]}, ", "]},\n")
        for part, entries in offered.items()
    )
    stem.with_suffix(".json").write_text("{" + ",\n".join(parts) + "}\n", "utf-8")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_runs(Path(scratch))
        shutil.make_archive(str(stem), "xztar", scratch, owner="root", group="root")
