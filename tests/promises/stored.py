"""The things that a release stores, and the small data that they are made from.

`pin.py` writes them with the release. The tests open them with today's code, on the same data, so
the data must never change. They use no random generator, whose numbers a library may change.
"""

import datetime
import json
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import cljax
from cljax import encoders, export, grid, train
from tests.encoders import tiny

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])
PARTS = {"first": (0, 1), "second": (2, 3), "later": (4,), "asked": (0, 1, 2, 3)}
"""The classes in each file. No stored model has met the class of "later"."""

_SMALL = "--width 8 --batch-size 8 --epochs 2 --learning-rate 0.02"
_ARRAYS, _TABLES = "--data first.npz second.npz", "--data first.csv second.csv"
_RANDOM, _MEMORY = "--random-features 40", "--memory-size 12"
_EPISODES = (
    "--data few.npz shots.npz --ways 2 --shots 2 --queries 1 --test-queries 1 --episodes 12 "
    "--meta-batch 2 --test-episodes 2 --components 2"
)
CLOSED_FORM = {
    "ncm": f"--method ncm {_ARRAYS} --batch-size 8",
    "slda": f"--method slda {_ARRAYS} --batch-size 8",
    "fecam": f"--method fecam {_ARRAYS} --batch-size 8",
    "acil": f"--method acil {_ARRAYS} --batch-size 8 {_RANDOM}",
    "ranpac": f"--method ranpac {_ARRAYS} --batch-size 8 {_RANDOM}",
    "klda": f"--method klda {_ARRAYS} --batch-size 8 {_RANDOM}",
    "ranpac-adapted": f"--method ranpac-adapted {_ARRAYS} {_SMALL} {_RANDOM}",
    "table-slda": f"--method slda {_TABLES} --batch-size 8",
    "table-ranpac": f"--method ranpac {_TABLES} --batch-size 8 {_RANDOM}",
    "from": "--from finished/table-slda --data more.csv",
    "encoder": f"--method ranpac --encoder bert --data first.tsv second.tsv {_RANDOM}",
}
RUNS = CLOSED_FORM | {
    "er": f"--method er {_ARRAYS} {_SMALL} {_MEMORY}",
    "ewc": f"--method ewc {_ARRAYS} {_SMALL}",
    "derpp": f"--method derpp {_ARRAYS} {_SMALL} {_MEMORY}",
    "icarl": f"--method icarl {_ARRAYS} {_SMALL} {_MEMORY}",
    "bic": f"--method bic {_ARRAYS} {_SMALL} {_MEMORY}",
    "gdumb": f"--method gdumb {_ARRAYS} {_SMALL} {_MEMORY}",
    "table-er": f"--method er {_TABLES} {_SMALL} {_MEMORY}",
    "ordered": "--method sgd --data first.csv second.csv --order given --width 8",
    "regression": f"--method er {_ARRAYS} --regression {_SMALL} {_MEMORY}",
    "spare": f"--method derpp {_ARRAYS} --spare-classes 2 {_SMALL} {_MEMORY}",
    "splits": "--method er --data more.npz --scenario splits --stages 2 --no-name-classes "
    f"{_SMALL} {_MEMORY}",
    "vcbml": f"--method vcbml {_EPISODES} --width 3 --network mlp",
    "routed": f"--method routed {_EPISODES} --width 3 --network mlp",
    "plda": f"--method plda {_EPISODES}",
}
NEVER_STOPPED = ("encoder",)
"""A stopped run names its encoder's folder, which no test could put back."""

GRID = f"{_ARRAYS} --batch-size 8 --width 8 --epochs 1 --in-process --out grid --methods sgd ncm"


def classes_of(part, count=40):
    return np.resize(PARTS[part], count)


def arrays(y):
    """Four numbers for each row, in which the classes lie well apart."""
    noise = (np.arange(len(y) * 4) ** 2 % 251).reshape(len(y), 4) / 251
    centres = np.vstack([4 * np.eye(4), [3, 3, 3, 0]])
    return centres[y] + noise


def with_gaps(y):
    x = arrays(y)
    x[2::7, 3] = np.nan
    return x


def as_bytes(y):
    return (arrays(y) * 40).astype(np.uint8)


def numbers(y):
    return pd.DataFrame(with_gaps(y), columns=list("abcd"))


def table(y):
    """Numbers with gaps, dates, and categories of which the later classes bring more."""
    rows, frame = np.arange(len(y)), numbers(y)
    cities = np.array(["Bern", "Cork", "Graz", "Lyon"])[y // 2 + rows // 3 % 2]
    frame["city"] = np.where(rows % 11 == 5, None, cities)
    frame["day"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(rows * 5 % 28, unit="D")
    return frame


def images(y):
    return [np.tile(row, (8, 2))[..., None].repeat(3, axis=2) for row in as_bytes(y)]


def texts(y):
    words = ["lost card", "send money", "new pin", "where is", "how to"]
    return [f"{words[c]} {words[c]} my {words[c]} {row % 10}" for row, c in enumerate(y)]


def letters(some):
    """An encoder of texts that is a plain function."""
    return [[text.count(letter) for letter in "cdehnops"] for text in some]


OBJECTS = np.array(["ant", 2, ("cat", 3), datetime.date(2024, 3, 1), "eel"], object)
_THREE_AT_FIRST = NAMES[[0, 1, 2, 2, 4]]
_FEATURES, _NETWORK = {"random_features": 40}, {"width": 8, "learning_rate": 0.02}
CLASSIFIERS = {
    # Name: (parameters, inputs, labels, the rows in each of two calls).
    "slda": ({"method": "slda"}, arrays, NAMES, 160),
    "slda-young": ({"method": "slda"}, arrays, NAMES, 20),
    "ranpac": (_FEATURES, arrays, np.arange(5), 160),
    "ranpac-young": (_FEATURES, arrays, np.arange(5), 20),
    "gaps": ({"method": "slda"}, with_gaps, NAMES, 160),
    "bytes": ({"method": "ncm"}, as_bytes, NAMES, 20),
    "numbers": (_FEATURES, numbers, NAMES, 160),
    "table-sgd": ({"method": "sgd", **_NETWORK}, table, NAMES, 160),
    "table-slda": ({"method": "slda"}, table, NAMES, 160),
    "spare-output": ({"method": "er", "memory_size": 12, **_NETWORK}, arrays, _THREE_AT_FIRST, 160),
    "objects": ({"method": "ncm"}, arrays, OBJECTS, 20),
    "images": ({"method": "ncm"}, images, NAMES, 20),
    "function": ({"encoder": letters, **_FEATURES}, texts, NAMES, 20),
    "encoder": ({"encoder": "bert", **_FEATURES}, texts, NAMES, 20),
}


def write_data():
    for part in (*PARTS, "more"):
        y = classes_of("asked", 60) if part == "more" else classes_of(part)
        np.savez(f"{part}.npz", x=arrays(y), y=y)
        table(y).assign(label=NAMES[y]).to_csv(f"{part}.csv", index=False)
        pd.DataFrame({"text": texts(y), "label": NAMES[y]}).to_csv(
            f"{part}.tsv", sep="\t", index=False
        )
    x = arrays(classes_of("asked", 160))
    for name, scale in (("few", 1), ("shots", -2), ("later-episodes", 3)):
        np.savez(f"{name}.npz", x=scale * x, y=np.arange(160) % 16)
    tiny.write_bert("bert", layers=1)
    tiny.write_vit("vit", layers=1)


def inputs_of(name):
    """The function that gives a run's inputs, and the ending of its files."""
    if name == "encoder":
        return texts, "tsv"
    return (table, "csv") if ".csv" in RUNS[name] else (arrays, "npz")


def answers(name, folder, y):
    """A run's probabilities, or its values, for inputs of these classes."""
    run = cljax.load_run(folder, **({"encoder": "bert"} if name == "encoder" else {}))
    if "--ways" in RUNS[name]:
        run = run.adapt(arrays(classes_of("first", 4)) + 0.5, classes_of("first", 4))
    answer = run.predict(inputs_of(name)[0](y))
    return np.asarray(answer.values if name == "regression" else answer.probabilities)


def write_run(name):
    flags, rows = RUNS[name].split(), []
    assert train.main([*flags, "--out", f"finished/{name}"], callback=rows.append) == 0
    Path("finished", name, "accuracy.png").unlink()
    steps = [row["step"] for row in rows if not any(key.startswith("test/") for key in row)]

    def stop(row):
        if row["step"] == steps[-3]:
            signal.raise_signal(signal.SIGTERM)

    if name not in NEVER_STOPPED:
        with mock.patch("cljax.experiment.executor._CALL_SECONDS", 0):
            assert train.main([*flags, "--out", f"stopped/{name}"], callback=stop) == 1
    return answers(name, f"finished/{name}", classes_of("asked", 8)).tolist()


def write_classifier(name):
    parameters, inputs, labels, count = CLASSIFIERS[name]
    classifier = cljax.Classifier(**parameters)
    for part in ("first", "second"):
        y = classes_of(part, count)
        classifier.partial_fit(inputs(y), labels[y])
    Path("classifiers").mkdir(exist_ok=True)
    classifier.save(f"classifiers/{name}.npz")
    asked = inputs(classes_of("asked", 8))
    return {
        "classes": list(map(str, classifier.classes_)),
        "probabilities": classifier.predict_proba(asked).tolist(),
        "novelty": classifier.novelty(asked).tolist(),
    }


def write_others():
    assert export.main(["finished/encoder", "--out", "export"]) == 0
    y = classes_of("asked", 8)
    encoders.cached(encoders.load("bert"), "features")(texts(y))
    encoders.cached(encoders.load("vit"), "features")(images(y))
    assert grid.main(GRID.split()) == 0
    shutil.rmtree("grid/report")
    for picture in Path("grid").rglob("accuracy.png"):
        picture.unlink()


def write_all():
    """Fills the working folder."""
    write_data()
    expected = {
        "runs": {name: write_run(name) for name in RUNS},
        "classifiers": {name: write_classifier(name) for name in CLASSIFIERS},
    }
    write_others()
    Path("expected.json").write_text(json.dumps(expected), "utf-8")
